"""Plain, transposed, deformable and causal convolutions."""

import numpy as np
import pytest

from onnxjit.base.errors import Fail, InvalidGraph
from tests.ops.neural.checks import check, normal, run_reference
from tests.support import assert_close, run_op

CONVOLUTIONS = [
    ((2, 3, 20), (5, 3, 4), {"strides": [3], "pads": [2, 1], "opset": 10}),
    ((1, 6, 9, 8), (4, 3, 3, 2), {"group": 2, "dilations": [2, 1]}),
    ((1, 5, 9, 8), (10, 1, 3, 3), {"group": 5, "auto_pad": "SAME_LOWER", "strides": [2, 2]}),
    ((1, 2, 7, 8), (3, 2, 2, 3), {"auto_pad": "SAME_UPPER", "strides": [3, 2]}),
    ((1, 2, 4, 5, 6), (3, 2, 2, 3, 1), {"auto_pad": "VALID"}),
]
TRANSPOSED = [
    ((2, 3, 9), (3, 9, 8), {"strides": [4], "pads": [2, 2]}),
    ((1, 3, 9), (3, 8, 3), {"dilations": [2], "pads": [5, 1], "opset": 10}),
    ((1, 4, 5, 6), (4, 5, 2, 2), {"strides": [2, 2], "group": 2}),
    ((1, 4, 5, 6), (4, 8, 4, 3), {"strides": [2, 1], "pads": [3, 0, 1, 2]}),
    ((2, 3, 5, 4), (3, 17, 3, 3), {"strides": [2, 2], "pads": [1] * 4, "output_padding": [1, 1]}),
    ((1, 4, 5, 4), (4, 1, 3, 2), {"strides": [2, 3], "dilations": [2, 2], "group": 4}),
    ((1, 2, 4, 4), (2, 3, 1, 2), {"strides": [3, 2], "output_padding": [2, 1]}),
    ((1, 2, 4, 5), (2, 3, 3, 4), {"strides": [2, 1], "auto_pad": "SAME_LOWER"}),
    ((1, 2, 3, 3, 4), (2, 8, 2, 2, 2), {"strides": [2, 2, 2], "output_padding": [1, 0, 1]}),
]


def grown(shape):
    return normal(shape[0] + 1, shape[1], *(size + 3 for size in shape[2:]))


@pytest.mark.parametrize("shape, weights, attributes", CONVOLUTIONS)
def test_conv(shape, weights, attributes):
    inputs = normal(*shape), normal(*weights), normal(weights[0])
    check("Conv", *inputs, others=[grown(shape)], constants=(1, 2), **attributes)


@pytest.mark.parametrize("shape, weights, attributes", TRANSPOSED)
def test_conv_transpose(shape, weights, attributes):
    inputs = normal(*shape), normal(*weights), normal(weights[1] * attributes.get("group", 1))
    check("ConvTranspose", *inputs, others=[grown(shape)], constants=(1, 2), **attributes)


@pytest.mark.parametrize("taps, size", [(3, 8), (4, 7), (4, 11)])
def test_conv_transpose_to_a_given_shape(taps, size):
    check("ConvTranspose", normal(1, 2, 4), normal(2, 8, taps), strides=[2], output_shape=[size])


def test_an_infinity_reaches_only_the_outputs_that_it_touches():
    x, weights = np.float32([[[1, np.inf, 1]]]), np.ones((1, 1, 3), np.float32)
    got = run_op("ConvTranspose", x, weights, strides=[2])
    assert_close(got, np.float32([[[1, 1, np.inf, np.inf, np.inf, 1, 1]]]))


@pytest.mark.parametrize("op_type", ["Conv", "ConvTranspose"])
@pytest.mark.parametrize(
    "attributes, error, message",
    [
        ({"kernel_shape": [2]}, Fail, "kernel_shape"),
        ({"group": 3}, Fail, "3 groups"),
        ({"strides": [0]}, InvalidGraph, "strides"),
        ({"pads": [1]}, InvalidGraph, "pads"),
        ({"auto_pad": "SAME"}, InvalidGraph, "auto_pad"),
    ],
)
def test_bad_attributes_are_refused(op_type, attributes, error, message):
    with pytest.raises(error, match=message):
        run_op(op_type, normal(1, 2, 5), normal(2, 2, 3), **attributes)


def test_deform_conv():
    x, weights = normal(2, 8, 6, 5), normal(6, 4, 2, 3)
    offsets, mask = normal(2, 48, 3, 5) * 2, normal(2, 24, 3, 5)
    attributes = {"group": 2, "offset_group": 4, "strides": [2, 1], "pads": [0, 1, 1, 1]}
    check("DeformConv", x, weights, offsets, normal(6), mask, opset=19, **attributes)


@pytest.mark.parametrize("spatial", [(7,), (4, 5, 3)])
def test_deform_conv_by_whole_steps_is_a_shifted_conv(spatial):
    rank = len(spatial)
    x, weights = normal(1, 2, *spatial), normal(3, 2, *(2,) * rank)
    offsets = np.ones((1, rank * 2**rank, *(size - 1 for size in spatial)), np.float32)
    shifted = np.pad(x, [(0, 0)] * 2 + [(0, 1)] * rank)[(..., *(slice(1, None),) * rank)]
    windows = np.lib.stride_tricks.sliding_window_view(shifted[0], weights.shape[1:])[0]
    expected = np.moveaxis(
        np.inner(windows.reshape(*offsets.shape[2:], -1), weights.reshape(3, -1)), -1, 0
    )
    assert_close(run_op("DeformConv", x, weights, offsets, opset=19), expected[None])


@pytest.mark.parametrize("taps", [1, 4, 10])
def test_causal_conv_with_state(taps):
    inputs = normal(2, 3, 20), normal(3, 1, taps), normal(3), normal(2, 3, 2 * taps - 2)
    attributes = {"dilation": 2, "activation": "silu", "opset": 29, "outputs": 2}
    check(
        "CausalConvWithState", *inputs, others=[normal(2, 3, 1)], peer=run_reference, **attributes
    )


@pytest.mark.parametrize("features, group", [(1, 1), (3, 1), (2, 2)])
def test_few_features(features, group):
    weights = normal(features, 38 // group, 3, 3)
    check("Conv", normal(2, 38, 7, 9), weights, pads=[1, 0, 2, 1], dilations=[1, 2], group=group)

"""Normalizations, softmax and the losses."""

import numpy as np
import pytest

from onnxjit.base.errors import Fail, InvalidArgument
from tests.ops.neural.checks import check, floats, normal
from tests.support import assert_close, assert_like_onnxruntime, parse, run_op

CHANNELS = normal(6), normal(6) * 2 + 1
STATISTICS = normal(6) - 1, abs(normal(6)) + 0.5


@pytest.mark.parametrize(
    "op_type, parameters, attributes",
    [
        ("Softmax", (), {"axis": 1}),
        ("Softmax", (), {"opset": 11}),
        ("LogSoftmax", (), {"axis": 2}),
        ("LogSoftmax", (), {"axis": -2, "opset": 11}),
        ("LayerNormalization", (normal(5, 19), normal(19)), {"axis": 2, "outputs": 3}),
        ("RMSNormalization", (normal(19),), {"opset": 23}),
        ("InstanceNormalization", CHANNELS, {"epsilon": 0.1}),
        ("GroupNormalization", CHANNELS, {"num_groups": 2}),
        ("BatchNormalization", CHANNELS + STATISTICS, {"opset": 9}),
        ("BatchNormalization", CHANNELS + STATISTICS, {"training_mode": 1, "outputs": 3}),
        ("BatchNormalization", (abs(normal(6, 5, 19)),) * 4, {"spatial": 0, "opset": 7}),
        ("LpNormalization", (), {"axis": 1, "p": 1}),
        ("MeanVarianceNormalization", (), {"opset": 9}),
        ("LRN", (), {"size": 3, "alpha": 0.5}),
        ("LRN", (), {"size": 5, "beta": 0.6, "bias": 2.0}),
    ],
)
def test_like_onnxruntime(op_type, parameters, attributes):
    check(op_type, normal(2, 6, 5, 19), *parameters, **attributes)


def test_group_normalization_of_opset_18_scales_groups():
    x, scale, bias = normal(2, 6, 4), normal(2), normal(2) + 1
    groups = x.reshape(2, 2, -1)
    groups = (groups - groups.mean(2, keepdims=True)) / np.sqrt(groups.var(2, keepdims=True) + 1e-5)
    expected = (groups * scale[:, None] + bias[:, None]).reshape(x.shape)
    assert_close(run_op("GroupNormalization", x, scale, bias, num_groups=2, opset=18), expected)


def test_a_large_mean_does_not_swamp_the_variance():
    x = normal(3, 64).round() + 30000
    wide = x.astype(np.float64)
    expected = (wide - wide.mean(1, keepdims=True)) / np.sqrt(wide.var(1, keepdims=True) + 1e-5)
    assert_close(run_op("LayerNormalization", x, np.ones(64, "f")), expected.astype("f"), 1e-4)


def test_a_zero_vector_stays_zero():
    assert_close(
        run_op("LpNormalization", np.float32([[0, 0], [3, 4]])), floats([0, 0], [0.6, 0.8])
    )


def test_log_softmax_keeps_small_and_special_values():
    x = floats([0, -30, -np.inf], [5, 5, -1000], [1, np.nan, 2])
    expected = floats(
        [-np.exp(-30), -30, -np.inf], np.array([0, 0, -1005]) - np.log(2), [np.nan] * 3
    )
    np.testing.assert_allclose(run_op("LogSoftmax", x), expected, rtol=1e-5)


def test_parameters_must_fit_the_channels():
    with pytest.raises(Fail, match="each channel"):
        run_op("InstanceNormalization", normal(1, 4, 3), *CHANNELS)


@pytest.mark.parametrize("op_type", ["NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"])
def test_an_ignored_sample_adds_nothing(op_type):
    x = np.log(floats([0.25, 0.75], [np.nan, np.nan], [0.5, 0.5]))
    got = run_op(op_type, x, np.array([1, -100, 0]), floats(2, 3), ignore_index=-100)
    assert_close(got, np.float32(-(3 * np.log(0.75) + 2 * np.log(0.5)) / 5))


def test_an_unknown_label_is_refused():
    with pytest.raises(InvalidArgument, match="label 3 is not one of 3"):
        run_op("SoftmaxCrossEntropyLoss", normal(2, 3), np.array([0, 3]))


def test_long_rows_whose_channels_are_neighbours():
    text = """g (float[2, n, 70] x) => (float[2, 70, n] y) {
        t = Transpose <perm = [0, 2, 1]> (x)
        y = InstanceNormalization (t, scale, bias)
    }"""
    model = parse(text, scale=normal(70), bias=normal(70))
    feeds = [{"x": normal(2, length, 70) + 10} for length in (1500, 3)]
    assert_like_onnxruntime(model, *feeds, tolerance=1e-4)

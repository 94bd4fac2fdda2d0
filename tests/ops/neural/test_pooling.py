"""Pools over windows and over regions."""

import numpy as np
import pytest

from onnxjit.base.errors import Fail, InvalidArgument
from tests.ops.neural.checks import check, floats, normal
from tests.support import assert_close, run_op

WINDOWS = [
    {"kernel_shape": [3, 2], "strides": [2, 3], "pads": [1, 0, 2, 1], "ceil_mode": 1},
    {"kernel_shape": [2, 3], "dilations": [2, 1], "pads": [1, 1, 1, 1]},
    {"kernel_shape": [3, 4], "strides": [2, 3], "auto_pad": "SAME_LOWER"},
]


@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize(
    "op_type, attributes",
    [
        ("MaxPool", {}),
        ("AveragePool", {}),
        ("AveragePool", {"count_include_pad": 1}),
        ("LpPool", {"p": 3}),
    ],
)
def test_windows_over_varying_sizes(op_type, attributes, window):
    others = [normal(1, 3, size, size + 13) for size in (4, 5, 6)]
    check(op_type, normal(2, 3, 9, 8), others=others, **attributes, **window)


@pytest.mark.parametrize("op_type", ["MaxPool", "AveragePool", "LpPool"])
def test_windows_of_opset_7(op_type):
    check(op_type, normal(1, 2, 5, 4, 6), kernel_shape=[2, 2, 3], pads=[1] * 6, opset=7)


@pytest.mark.parametrize("op_type", ["GlobalMaxPool", "GlobalAveragePool", "GlobalLpPool"])
def test_global_pools(op_type):
    check(op_type, normal(2, 3, 4, 5), others=[normal(1, 19, 7, 7)])


@pytest.mark.parametrize("storage_order", [0, 1])
@pytest.mark.parametrize("dtype", [np.float32, np.int8])
def test_indices_name_the_first_largest_element(dtype, storage_order):
    x = normal(2, 3, 7, 6).round().astype(dtype)
    check("MaxPool", x, outputs=2, storage_order=storage_order, **WINDOWS[0])


@pytest.mark.parametrize(
    "x, largest, indices",
    [
        (floats(-np.inf, -np.inf), floats(-np.inf, -np.inf), [0, 0]),
        (floats(1, np.nan, 2, 3), floats(np.nan, np.nan, np.nan, 3), [1, 1, 1, 3]),
        (np.int8([-128, -128]), np.int8([-128, -128]), [0, 0]),
    ],
)
def test_padding_never_wins(x, largest, indices):
    got = run_op("MaxPool", x[None, None], kernel_shape=[3], pads=[1, 1], outputs=2)
    assert_close(got[0][0, 0], largest)
    assert got[1][0, 0].tolist() == indices


@pytest.mark.parametrize("op_type", ["MaxPool", "AveragePool"])
def test_an_input_short_by_less_than_a_stride_has_one_window(op_type):
    check(op_type, normal(1, 3, 2, 40), kernel_shape=[3, 2], strides=[3, 2])


def test_a_window_larger_than_the_input_is_refused():
    with pytest.raises(Fail, match="window of 5"):
        run_op("MaxPool", normal(1, 1, 3), kernel_shape=[5])


def test_max_unpool():
    indices = np.random.default_rng(0).permutation(2 * 3 * 36)[:54].reshape(2, 3, 3, 3)
    check("MaxUnpool", normal(2, 3, 3, 3), indices, kernel_shape=[2, 2], strides=[2, 2], opset=9)
    with pytest.raises(InvalidArgument, match="outside an output of 96"):
        run_op("MaxUnpool", normal(2, 3, 3, 3), indices, kernel_shape=[2, 2])


BOXES = np.float32(
    [[0, 0, 9, 9], [2.3, 1.1, 17.9, 6.4], [-6, -5, 3, 30], [4, 4, 4, 4], [7, 7, 2, 2]]
)
IMAGES = np.array([0, 1, 1, 0, 1])


@pytest.mark.parametrize(
    "attributes",
    [
        {"opset": 10},
        {"sampling_ratio": 2, "spatial_scale": 0.5},
        {"mode": "max", "coordinate_transformation_mode": "output_half_pixel"},
        {},
    ],
)
def test_roi_align(attributes):
    inputs = normal(2, 19, 10, 12), BOXES[:4], IMAGES[:4]
    others = [normal(3, 2, 5, 20)]
    check("RoiAlign", *inputs, others=others, output_height=2, output_width=3, **attributes)


def test_roi_align_of_no_regions():
    assert run_op("RoiAlign", normal(2, 3, 4, 4), BOXES[:0], IMAGES[:0]).shape == (0, 3, 1, 1)


@pytest.mark.parametrize(
    "box, image, message", [([0, 0, 1, 1], 2, "batch of 2"), ([0, 0, np.inf, 1], 0, "samples wide")]
)
def test_bad_regions_are_refused(box, image, message):
    with pytest.raises(InvalidArgument, match=message):
        run_op("RoiAlign", normal(2, 3, 4, 4), np.float32([box]), np.array([image]))


def test_max_roi_pool():
    rois = np.column_stack([IMAGES, BOXES]).astype(np.float32)
    check("MaxRoiPool", normal(2, 19, 10, 12), rois, pooled_shape=[2, 4], spatial_scale=0.75)

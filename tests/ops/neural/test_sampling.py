"""Resize, Upsample, GridSample and AffineGrid."""

import numpy as np
import pytest

from onnxjit.base.errors import InvalidArgument, InvalidGraph
from tests.ops.neural.checks import check, floats, normal, run_reference
from tests.support import assert_close, run_op

IMAGE, OTHERS = normal(2, 3, 9, 20), [normal(2, 3, 14, 7), normal(2, 3, 3, 34)]


@pytest.mark.parametrize(
    "mode, transformation, attributes",
    [
        ("nearest", "half_pixel", {}),
        ("nearest", "asymmetric", {"nearest_mode": "floor"}),
        ("nearest", "align_corners", {"nearest_mode": "ceil"}),
        ("linear", "pytorch_half_pixel", {}),
        ("linear", "half_pixel_symmetric", {"antialias": 1}),
        ("cubic", "align_corners", {"exclude_outside": 1}),
        ("cubic", "half_pixel", {"antialias": 1, "cubic_coeff_a": -0.5}),
    ],
)
@pytest.mark.parametrize(
    "target", [(floats(1, 1, 0.375, 2),), (None, np.array([2, 3, 5, 9]))], ids=["scales", "sizes"]
)
def test_resize_over_varying_sizes(mode, transformation, attributes, target):
    attributes = {"mode": mode, "coordinate_transformation_mode": transformation, **attributes}
    options = {"others": OTHERS, "constants": [len(target) + 1], "peer": run_reference}
    # An axis is smoothed only if it shrinks, which takes a plan of its own.
    plans = len(OTHERS) + 1 if "antialias" in attributes else 1
    check("Resize", IMAGE, None, *target, plans=plans, **options, **attributes)


@pytest.mark.parametrize("transformation", ["half_pixel", "asymmetric", "align_corners"])
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_resize_by_whole_factors(mode, transformation):
    attributes = {"mode": mode, "coordinate_transformation_mode": transformation}
    scales = floats(1, 1, 3, 2)
    check("Resize", IMAGE, None, scales, constants=[2], peer=run_reference, **attributes)


@pytest.mark.parametrize("policy", ["not_larger", "not_smaller"])
def test_resize_keeps_the_aspect_ratio(policy):
    attributes = {"axes": [3, -2], "keep_aspect_ratio_policy": policy, "mode": "linear"}
    inputs = IMAGE, None, None, np.array([10, 8])
    check("Resize", *inputs, plans=2, others=OTHERS, peer=run_reference, **attributes)


def test_crop_and_resize():
    roi, sizes = floats(0, 0, -0.2, 0.3, 1, 1, 0.9, 1.3), np.array([2, 3, 6, 8])
    attributes = {"coordinate_transformation_mode": "tf_crop_and_resize", "mode": "linear"}
    check("Resize", IMAGE, roi, None, sizes, extrapolation_value=7.0, **attributes)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_old_forms(mode):
    check("Resize", IMAGE, floats(1, 1, 0.75, 1.5), mode=mode, opset=10)
    check("Upsample", IMAGE, floats(1, 1, 2.5, 1.5), mode=mode, opset=9)
    check("Upsample", IMAGE, scales=[1.0, 1.0, 2.0, 3.0], mode=mode, opset=7)


def test_resize_of_opset_11_takes_empty_inputs():
    attributes = {"coordinate_transformation_mode": "tf_half_pixel_for_nn", "opset": 11}
    check("Resize", IMAGE, floats(), floats(), np.array([2, 3, 4, 8]), **attributes)


def test_a_decimal_scale_means_its_decimal():
    assert run_op("Resize", normal(10), None, floats(0.7)).shape == (7,)


@pytest.mark.parametrize(
    "x", [np.array([2**62 + 1, -3]), np.array([True, False]), np.array(["a", "bc"], object)]
)
def test_nearest_copies_elements(x):
    assert run_op("Resize", x, None, floats(2)).tolist() == x.repeat(2).tolist()


def test_integers_round_and_saturate():
    x = np.uint8([0, 255, 255, 0, 10, 200])
    check("Resize", x, None, floats(3), mode="cubic", peer=run_reference)


@pytest.mark.parametrize(
    "inputs, attributes, error, message",
    [
        ((floats(1, 0),), {}, InvalidArgument, "positive"),
        ((floats(1, np.nan),), {}, InvalidArgument, "positive"),
        ((floats(2),), {}, InvalidArgument, "each of the axes"),
        ((floats(1, 2), np.array([2, 4])), {}, InvalidArgument, "either"),
        ((None, np.array([2, -4])), {}, InvalidArgument, "negative"),
        ((floats(1, 2),), {"mode": "area"}, InvalidGraph, "area"),
    ],
)
def test_bad_targets_are_refused(inputs, attributes, error, message):
    with pytest.raises(error, match=message):
        run_op("Resize", normal(2, 2), None, *inputs, **attributes)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize(
    "padding_mode, align_corners",
    [("zeros", 0), ("border", 1), ("reflection", 0), ("reflection", 1)],
)
def test_grid_sample(mode, padding_mode, align_corners):
    attributes = {"mode": mode, "padding_mode": padding_mode, "align_corners": align_corners}
    check(
        "GridSample", IMAGE, normal(2, 4, 9, 2) * 1.5, others=OTHERS, tolerance=1e-4, **attributes
    )


@pytest.mark.parametrize(
    "x, zero", [(np.int64([2**62 + 1, 5]), 0), (np.array(["a", "b"], object), "")]
)
def test_the_nearest_sample_of_any_type(x, zero):
    got = run_op("GridSample", x[None, None], floats(0.5, -0.5, 9).reshape(1, 3, 1), mode="nearest")
    assert got[0, 0].tolist() == [x[1], x[0], zero]


def test_points_outside_read_nothing():
    x, grid = np.full((1, 1, 4), np.inf, np.float32), floats(-1e30, 3, 1e9).reshape(1, 3, 1)
    assert_close(run_op("GridSample", x, grid), np.zeros((1, 1, 3), np.float32))


@pytest.mark.parametrize("align_corners", [0, 1])
def test_affine_grid(align_corners):
    check("AffineGrid", normal(2, 3, 4), np.array([2, 1, 3, 4, 5]), align_corners=align_corners)


@pytest.mark.parametrize("rounding", ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
@pytest.mark.parametrize("transformation", ["half_pixel", "asymmetric", "align_corners"])
def test_nearest_by_whole_factors(transformation, rounding):
    modes = {"coordinate_transformation_mode": transformation, "nearest_mode": rounding}
    check("Resize", normal(1, 2, 4, 18), None, floats(1, 1, 3, 2), **modes)

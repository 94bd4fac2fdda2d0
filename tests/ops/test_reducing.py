"""Reductions, running totals, ranking and the determinant."""

import numpy as np
import pytest

import onnxjit
from onnxjit.base.errors import InvalidArgument
from tests.support import assert_close, assert_like_onnxruntime, node_model, run_op


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(0).standard_normal(shape).astype(dtype)


def with_ties(shape, dtype):
    """Few distinct values, with the extremes of the type among them."""
    if np.issubdtype(dtype, np.integer):
        values = [np.iinfo(dtype).min, np.iinfo(dtype).max, *range(9)]
    else:
        values = [-np.inf, np.inf, -0.0, *range(-4, 5)]
    return np.random.default_rng(0).choice(np.array(values, dtype), shape)


def open_dynamic(op_type, *inputs, **options):
    """A function that runs the node on any first input, through one session."""
    constants = range(1, len(inputs))
    model, _ = node_model(op_type, *inputs, constants=constants, dynamic=True, **options)
    session = onnxjit.InferenceSession(model)
    return lambda x: session.run(None, {"x0": x})


NAMES = ["Sum", "Prod", "Max", "Min", "Mean", "L1", "L2", "SumSquare", "LogSum", "LogSumExp"]


@pytest.mark.parametrize("name", NAMES)
def test_axes_as_an_attribute(name):
    x = abs(normal(3, 5, 19)) + 0.5
    model = node_model(f"Reduce{name}", x, axes=[0, -1], keepdims=0, opset=11)
    assert_like_onnxruntime(*model)


@pytest.mark.parametrize("axes", [(0,), (1,), (2,), (0, 2), (0, 1), (0, 1, 2)])
def test_one_plan_sums_every_shape(axes):
    run = open_dynamic("ReduceSum", normal(1, 1, 1), np.array(axes))
    for shape in [(5, 67, 131), (70, 3, 2), (2, 0, 3), (1, 1, 1), (40, 50, 60)]:
        x = normal(*shape)
        assert_close(run(x)[0], x.sum(axes, np.float64, keepdims=True).astype(np.float32))


@pytest.mark.parametrize(
    "name, x, expected",
    [
        ("Mean", np.int32([2**31 - 1, 2**31 - 3]), 2**31 - 2),
        ("Mean", np.int64([-7, 0]), -3),
        ("Sum", np.int64([2**62 + 1, 2]), 2**62 + 3),
        ("L2", np.int32([300_000, 400_000]), 500_000),
        ("Max", np.array([False, True]), True),
        ("Min", np.zeros(0, np.uint8), 255),
        ("LogSumExp", np.float32([-np.inf, -np.inf]), -np.inf),
        ("LogSumExp", np.float32([np.inf, 1000]), np.inf),
        ("LogSumExp", np.float32([-1000, 1000]), 1000),
        ("Sum", np.ones(4096, np.float16), 4096),
    ],
)
def test_extreme_values(name, x, expected):
    assert_close(run_op(f"Reduce{name}", x, keepdims=0), np.array(expected, x.dtype), 0)


def test_no_axes_skips_only_the_sum():
    x = np.float32([-2, 3])
    assert_close(run_op("ReduceSumSquare", x, noop_with_empty_axes=1), x * x, 0)


SHAPES = [(3, 4), (2, 1000), (300, 35), (1, 1)]


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.uint8, np.int64])
@pytest.mark.parametrize("name, axis, last", [("Max", 1, 0), ("Min", 1, 1), ("Max", 0, 1)])
def test_arg_reduce_breaks_ties_by_position(name, axis, last, dtype):
    run = open_dynamic(f"Arg{name}", np.ones((1, 1), dtype), axis=axis, select_last_index=last)
    for shape in SHAPES:
        x = with_ties(shape, dtype)
        found = getattr(np, f"arg{name.lower()}")(np.flip(x, axis) if last else x, axis)
        expected = shape[axis] - 1 - found if last else found
        assert_close(run(x)[0], np.expand_dims(expected, axis))


@pytest.mark.parametrize("name, axis", [("Max", 0), ("Max", 1), ("Min", 1)])
def test_arg_reduce_finds_the_first_nan(name, axis):
    x = normal(40, 150)
    x[normal(150, 40).T > 2] = np.nan
    expected = getattr(np, f"arg{name.lower()}")(x, axis)
    assert_close(run_op(f"Arg{name}", x, axis=axis, keepdims=0), expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32, np.int64])
@pytest.mark.parametrize("axis, largest", [(1, 1), (0, 0)])
def test_top_k_agrees_with_onnxruntime(axis, largest, dtype):
    options = {"axis": axis, "largest": largest, "outputs": 2, "dynamic": True}
    model, _ = node_model("TopK", np.ones((1, 1), dtype), np.array([1]), **options)
    feeds = [
        {"x0": np.moveaxis(x, 1, axis).copy(), "x1": np.array([count])}
        for length, count in [(5, 2), (40, 40), (3000, 7), (3000, 300), (700, 700), (9, 1)]
        for x in (with_ties((3, length), dtype), (normal(2, length) * 1000).astype(dtype))
    ]
    assert_like_onnxruntime(model, *feeds, tolerance=0)


@pytest.mark.parametrize(
    "x, largest, expected",
    [
        (np.float32([1, np.nan, np.inf, -np.nan]), 1, [1, 3, 2]),
        (np.float32([1, -np.nan, np.inf, np.nan]), 0, [0, 2, 1]),
        (np.float16([0.0, -0.0, 0.0, -1]), 1, [0, 1, 2]),
        (np.uint64([2**63, 1, 2**64 - 1]), 1, [2, 0, 1]),
        (np.int8([3, -128, 127]), 0, []),
    ],
)
def test_top_k_orders_special_values(x, largest, expected):
    values, positions = run_op("TopK", x, np.array([len(expected)]), largest=largest, outputs=2)
    assert positions.tolist() == expected
    assert values.tobytes() == x[expected].tobytes()


@pytest.mark.parametrize(
    "op_type, inputs, options",
    [
        ("TopK", [normal(3, 9)], {"k": 4, "outputs": 2, "opset": 9}),
        ("Hardmax", [normal(2, 3, 4)], {"opset": 11}),
        ("Hardmax", [with_ties((2, 30, 4), np.float32)], {"axis": 1}),
        ("CumSum", [normal(4, 37), np.int32(1)], {"exclusive": 1, "reverse": 1}),
        ("CumSum", [normal(4, 37), np.int64(0)], {"reverse": 1}),
        ("CumSum", [normal(4, 0), np.int64(1)], {"exclusive": 1}),
    ],
)
def test_agrees_with_onnxruntime(op_type, inputs, options):
    assert_like_onnxruntime(*node_model(op_type, *inputs, **options))


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(
    "op_type, function, dtype",
    [
        ("CumSum", np.add, np.float32),
        ("CumSum", np.add, np.int64),
        ("CumProd", np.multiply, np.int32),
        ("LogCumSumExp", np.logaddexp, np.float32),
        ("LogCumSumExp", np.logaddexp, np.float64),
    ],
)
def test_running_totals(op_type, function, dtype, axis):
    inputs, options = ([], {"axis": axis}) if op_type == "LogCumSumExp" else ([np.array(axis)], {})
    run = open_dynamic(op_type, np.ones((1, 1), dtype), *inputs, opset=29, **options)
    for shape in SHAPES:
        x = (normal(*shape) * 100).astype(dtype)
        assert_close(run(x)[0], function.accumulate(x, axis, dtype))


def test_running_log_sum_exp_of_special_values():
    x = np.float32([-np.inf, -np.inf, -1e30, 5, np.inf, np.inf, -np.inf, np.nan, 0])
    expected = np.float32([-np.inf, -np.inf, -1e30, 5, np.inf, np.inf, np.inf, np.nan, np.nan])
    assert_close(run_op("LogCumSumExp", x, opset=29), expected, 0)


def test_determinant():
    run = open_dynamic("Det", normal(1, 1, 1))
    needs_pivoting, singular = np.eye(4)[None, ::-1], np.zeros((1, 3, 3))
    lopsided = np.diag([1e30, 1e30, 1e-30, 1e-30])[None]
    for x in [normal(5, 1, 1), normal(3, 20, 20), needs_pivoting, singular, lopsided]:
        expected = np.linalg.det(x.astype(np.float64)).astype(np.float32)
        assert_close(run(x.astype(np.float32))[0], expected, 1e-4)


@pytest.mark.parametrize(
    "op_type, inputs, options, message",
    [
        ("ArgMax", [normal(0, 2)], {}, "empty axis 0"),
        ("TopK", [normal(3), np.array([4])], {"outputs": 2}, "choose 4"),
        ("TopK", [normal(3), np.array([-1])], {"outputs": 2}, "choose -1"),
        ("Det", [normal(2, 3)], {}, "square"),
    ],
)
def test_refuses(op_type, inputs, options, message):
    with pytest.raises(InvalidArgument, match=message):
        run_op(op_type, *inputs, **options)


@pytest.mark.parametrize("op_type, axis", [("CumSum", 0), ("ReduceMean", [0]), ("ReduceMax", [0])])
def test_many_long_columns(op_type, axis):
    x = np.random.default_rng(0).normal(size=(40, 1100)).astype(np.float32)
    assert_like_onnxruntime(*node_model(op_type, x, np.array(axis), constants=[1]))

"""Operators that write at computed positions."""

import numpy as np
import pytest

from onnxjit.base.errors import InvalidArgument, InvalidGraph
from tests.support import assert_close, assert_like_onnxruntime, node_model, run_op

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def ints(*values):
    return np.array(values, np.int64)


@pytest.mark.parametrize("reduction", ["none", "add", "mul", "max", "min"])
@pytest.mark.parametrize("axis", [0, 1])
def test_repeated_indices_apply_in_order(reduction, axis):
    inputs = normal(6, 40), RANDOM.integers(-6, 6, (5, 37)), normal(5, 37)
    model = node_model("ScatterElements", *inputs, axis=axis, reduction=reduction, dynamic=True)
    assert_like_onnxruntime(*model)


@pytest.mark.parametrize(
    "op_type, inputs, options",
    [
        ("Scatter", [normal(3, 3), ints(1, 0, 2)[None], normal(1, 3)], {"opset": 9}),
        ("ScatterND", [normal(4, 3, 37), ints(3, -1, 0, 0).reshape(2, 2), normal(2, 37)], {}),
        ("ScatterND", [normal(4, 5), ints(3, 4), normal()], {}),
        ("ScatterND", [normal(4, 5), ints().reshape(0, 1), normal(0, 5)], {}),
        ("ScatterND", [normal(3, 70), ints(2, 2, 0)[:, None], normal(3, 70)], {"reduction": "add"}),
        (
            "ScatterND",
            [normal(300, 900), RANDOM.integers(0, 300, (500, 1)), normal(500, 900)],
            {"reduction": "add"},
        ),
        (
            "ScatterElements",
            [normal(400, 500), RANDOM.integers(0, 500, (400, 300)), normal(400, 300)],
            {"axis": 1, "reduction": "add"},
        ),
        ("ScatterElements", [np.array(["a", "b"], object), ints(1), np.array(["c"], object)], {}),
        ("Col2Im", [normal(2, 12, 76), ints(5, 20), ints(2, 2)], {}),
        (
            "Col2Im",
            [normal(1, 12, 12), ints(7, 8), ints(3, 2)],
            {"strides": [2, 2], "dilations": [1, 3], "pads": [1, 0, 1, 1]},
        ),
    ],
)
def test_agrees_with_onnxruntime(op_type, inputs, options):
    assert_like_onnxruntime(*node_model(op_type, *inputs, **options))


@pytest.mark.parametrize(
    "x, updates, expected",
    [
        (np.int8([-100, 7]), [-100, -101], [-101, 7]),
        (np.int64([2**63 - 1, -(2**63)]), [2**63 - 1, 2**63 - 3], [2**63 - 2, -(2**63)]),
        (np.uint64([2**64 - 1, 3]), [2**64 - 1, 2**64 - 4], [2**64 - 2, 3]),
        (np.float64([2.0**1023, 5e-324]), [2.0**1023, 2.0**1023], [2.0**1023, 5e-324]),
        (np.float16([60000, 1]), [60000, 60000], [60000, 1]),
    ],
)
def test_the_mean_never_overflows(x, updates, expected):
    updates = np.array(updates, x.dtype)
    got = run_op("ScatterElements", x, ints(0, 0), updates, reduction="mean", opset=29)
    assert_close(got, np.array(expected, x.dtype), 0)


@pytest.mark.parametrize("mode, starts", [("linear", [0, 3]), ("circular", [4, 13])])
def test_tensor_scatter_writes_each_sample_at_its_own_place(mode, starts):
    cache, update = normal(2, 3, 5, 19), normal(2, 3, 2, 19)
    expected = cache.copy()
    for sample, start in enumerate(starts):
        expected[sample][:, np.arange(start, start + 2) % 5] = update[sample]
    got = run_op("TensorScatter", cache, update, ints(*starts), mode=mode, opset=24)
    assert_close(got, expected, 0)


@pytest.mark.parametrize(
    "op_type, inputs, options, error, message",
    [
        ("ScatterElements", [normal(3), ints(3), normal(1)], {}, InvalidArgument, "index 3"),
        ("ScatterElements", [normal(3), ints(0), normal(2)], {}, InvalidArgument, "differ"),
        ("ScatterND", [normal(3, 2), ints(-4), normal(2)], {}, InvalidArgument, "index -4"),
        ("ScatterND", [normal(3, 2), ints(0), normal(3)], {}, InvalidArgument, r"shape \[2\]"),
        (
            "ScatterND",
            [normal(3), ints(0), normal()],
            {"reduction": "max", "opset": 16},
            InvalidGraph,
            '"max"',
        ),
        (
            "TensorScatter",
            [normal(1, 4, 2), normal(1, 2, 2), ints(3)],
            {"opset": 24},
            InvalidArgument,
            "write index 3",
        ),
        ("Col2Im", [normal(1, 4, 5), ints(3, 3), ints(2, 2)], {}, InvalidArgument, "blocks"),
    ],
)
def test_refuses(op_type, inputs, options, error, message):
    with pytest.raises(error, match=message):
        run_op(op_type, *inputs, **options)

"""Operators that make, reshape, cut, pad and gather tensors."""

import ml_dtypes
import numpy as np
import pytest

import onnxjit
from onnxjit.base.errors import Fail, InvalidArgument, InvalidGraph
from tests.support import assert_close, assert_like_onnxruntime, node_model, parse, run_op

LAST, FIRST = 2**63 - 1, -(2**63)


def ramp(*shape, dtype=np.float32):
    return np.arange(1, np.prod(shape, dtype=int) + 1).reshape(shape).astype(dtype)


def ints(*values):
    return np.array(values, np.int64)


def case(op_type, *inputs, **options):
    return pytest.param(op_type, inputs, options, id=op_type)


X = ramp(2, 3, 4)
WORDS = np.array([["a", "b", "c"], ["d", "e", "f"]], object)

LIKE_ONNXRUNTIME = [
    case("Reshape", X, ints(0, -1)),
    case("Reshape", ramp(0, 4), ints(2, 0, 2), allowzero=1),
    case("Flatten", X, axis=3, opset=9),
    case("Flatten", X, axis=-1),
    case("Squeeze", ramp(1, 3, 1), opset=11),
    case("Squeeze", ramp(1, 3, 1), axes=[-1], opset=11),
    case("Unsqueeze", X, axes=[4, 0], opset=9),
    case("Unsqueeze", X, ints(-1, 1)),
    case("Expand", ramp(3, 1), ints(2, 1, 5)),
    case("Expand", ramp(3, 1), ints(0)),
    case("Tile", X, ints(2, 1, 5)),
    case("Tile", X, ints(1, 0, 2)),
    case("Concat", ramp(2, 0), ramp(2, 3), ramp(2, 17), axis=-1),
    case("Concat", WORDS, WORDS, axis=0),
    case("Split", ramp(2, 7), axis=1, split=[2, 0, 5], outputs=3, opset=11),
    case("Split", ramp(6, 2), outputs=3, opset=13),
    case("Split", ramp(7, 2), num_outputs=3, outputs=3),
    case("Slice", X, starts=[1, -3], ends=[9, -1], axes=[0, 2], opset=9),
    case("Slice", X, ints(-1), ints(FIRST), ints(2), ints(-1)),
    case("Slice", X, ints(LAST), ints(0), ints(1), ints(-2)),
    case("Slice", X, ints(1), ints(LAST), ints(2), ints(LAST)),
    case("Slice", X, ints(3), ints(1), ints(2)),
    case("Slice", ramp(0, 3), ints(-1), ints(FIRST), ints(0), ints(-1)),
    case("Pad", X, pads=[0, 1, 2, 0, 2, -1], value=1.5, opset=10),
    case("Pad", X, ints(-1, 2, 1, 1), None, ints(1, -1), mode="edge"),
    case("Gather", X, ints(2, -3, 1, 1).reshape(2, 2), axis=1),
    case("Gather", X, ints(3, 2, 1), axis=-1),
    case("Gather", X, ints(-4, -2), axis=-1),
    case("Gather", X, ints(-1, 0, 1), axis=-1),
    case("Gather", X, np.int32(-1), axis=1),
    case("Gather", X, ints(), axis=1),
    case("Gather", WORDS, ints(2, 0, 1), axis=1),
    case("GatherElements", X, ints(3, -1, 0, 2).reshape(1, 2, 2), axis=2),
    case("GatherND", X, ints(1, -1, 0, 2).reshape(2, 2), opset=11),
    case("GatherND", X, ints(1, -1, 0, 2).reshape(2, 2, 1), batch_dims=1),
    case("Range", np.int64(10), np.int64(-3), np.int64(-4)),
    case("Range", np.int16(3), np.int16(1), np.int16(1)),
    case("Range", np.float32(0.5), np.float32(3), np.float32(0.25)),
    case("Trilu", ramp(2, 5, 19), np.int64(-2), upper=0),
    case("EyeLike", ramp(3, 19), k=2, dtype=7),
    case("OneHot", ints(0, -1, 5, -6), np.int64(5), np.float32([2, 7]), axis=0),
    case("DepthToSpace", ramp(1, 8, 2, 19), blocksize=2, opset=9),
    case("DepthToSpace", ramp(2, 9, 2, 3), blocksize=3, mode="CRD"),
    case("SpaceToDepth", ramp(2, 3, 4, 38), blocksize=2),
    case("ReverseSequence", X, ints(2, 0, 1)),
    case("CenterCropPad", X, ints(6, 1), axes=[1, 2]),
    case("ConstantOfShape", ints(2, 3), opset=9),
    case("Shape", X, start=-2, end=9),
]


@pytest.mark.parametrize("op_type, inputs, options", LIKE_ONNXRUNTIME)
@pytest.mark.parametrize("fixed", [True, False], ids=["fixed", "dynamic"])
def test_agrees_with_onnxruntime(op_type, inputs, options, fixed):
    constants = [n for n, x in enumerate(inputs) if fixed and n and x is not None]
    model = node_model(op_type, *inputs, constants=constants, dynamic=not fixed, **options)
    assert_like_onnxruntime(*model, tolerance=0)


@pytest.mark.parametrize(
    "op_type, inputs, options, expected",
    [
        ("Reshape", [X], {"shape": [4, 0, -1], "opset": 4}, X.reshape(4, 3, 2)),
        ("Reshape", [ramp(0, 6), ints(0, 2, -1)], {}, ramp(0, 2, 3)),
        ("Concat", [X, X], {"opset": 3}, np.concatenate([X, X], 1)),
        ("Tile", [X, np.float32(2), np.float32(1)], {"opset": 5}, np.tile(X, (1, 2, 1))),
        ("Pad", [ramp(2)], {"paddings": [1, 0], "opset": 1}, np.float32([0, 1, 2])),
        ("Pad", [WORDS[0], ints(1, -1)], {}, np.array(["", "a", "b"], object)),
        ("Pad", [ramp(3), ints(-4, 3), np.float32(9)], {}, np.float32([9, 9])),
        ("OneHot", [ints(-1), np.int64(2), ints(0, 1)], {"opset": 9}, ints(0, 0)[None]),
        ("Constant", [], {"value_floats": [1.5]}, np.float32([1.5])),
        ("Constant", [], {"value_int": 3}, np.array(3)),
        ("Constant", [], {"value_strings": ["a", "é"]}, np.array(["a", "é"], object)),
    ],
)
def test_forms_that_onnxruntime_lacks(op_type, inputs, options, expected):
    assert_close(run_op(op_type, *inputs, **options), expected, 0)


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
def test_pad_takes_any_width_and_size(mode):
    model, _ = node_model("Pad", ramp(1, 1), ints(0, 0, 0, 0), mode=mode, dynamic=True)
    session = onnxjit.InferenceSession(model)
    for shape, widths in [((3, 40), [(1, 2), (2, 17)]), ((1, 3), [(2, 1), (7, 9)])]:
        x, pads = ramp(*shape), np.array(widths).T.ravel()
        assert_close(session.run(None, {"x0": x, "x1": pads})[0], np.pad(x, widths, mode), 0)


@pytest.mark.parametrize(
    "dtype", [bool, np.uint8, np.float16, ml_dtypes.bfloat16, np.float32, np.int64, np.complex128]
)
@pytest.mark.parametrize("shape, order", [((37, 70), (1, 0)), ((2, 19, 3), (0, 2, 1))])
def test_transpose_moves_every_width_of_element(dtype, shape, order):
    x = np.random.default_rng(0).integers(0, 2 if dtype is bool else 200, shape).astype(dtype)
    assert_close(run_op("Transpose", x, perm=order), x.transpose(order), 0)


def test_sizes_computed_from_shapes_never_recompile():
    model = parse(
        """g (float[B, L, 8] x, float[64, 8] table) => (float[] y, float[] z) {
            shape = Shape(x)
            length = Gather(shape, one)
            positions = Range(zero, length, one)
            rows = Gather(table, positions)
            sum = Add(x, rows)
            leading = Slice(shape, zeros, twos)
            split = Concat <axis = 0> (leading, twos, last)
            heads = Reshape(sum, split)
            shifted = Slice(heads, ones, end, ones)
            y = Reshape(shifted, flat)
            real = Cast <to = 1> (length)
            ramp = Range(nought, real, unit)
            z = Expand(ramp, leading)
        }""",
        zero=np.int64(0),
        one=np.int64(1),
        nought=np.float32(0),
        unit=np.float32(1),
        zeros=ints(0),
        ones=ints(1),
        twos=ints(2),
        last=ints(-1),
        end=ints(LAST),
        flat=ints(0, -1),
    )
    sizes = [(2, 5), (3, 33), (1, 64), (7, 2)]
    feeds = [{"x": ramp(*size, 8), "table": ramp(64, 8)} for size in sizes]
    assert assert_like_onnxruntime(model, *feeds).compilation_count == 1


@pytest.mark.parametrize(
    "op_type, inputs, options, error, message",
    [
        ("Reshape", [X, ints(5, -1)], {}, Fail, "no size fits"),
        ("Reshape", [X, ints(-1, -1)], {}, Fail, "a single -1"),
        ("Reshape", [X, ints(24, 1, 1, 0)], {}, Fail, "no axis 3"),
        ("Reshape", [ramp(0, 2), ints(0, -1)], {"allowzero": 1}, Fail, "no size fits"),
        ("Squeeze", [X, ints(0)], {}, Fail, "size 1"),
        ("Unsqueeze", [X, ints(1, -4)], {}, InvalidArgument, "twice"),
        ("Transpose", [X], {"perm": [0, 0, 1]}, InvalidGraph, "not an order"),
        ("Expand", [X, ints(-1)], {}, InvalidArgument, "0 or more"),
        ("Tile", [X, ints(2)], {}, InvalidArgument, "3 repeats"),
        ("Split", [X, ints(1, 2)], {"outputs": 2}, Fail, "cannot split"),
        ("Split", [X], {"axis": 1, "outputs": 2, "opset": 13}, Fail, "cannot split"),
        ("Slice", [X, ints(0), ints(1), ints(0), ints(0)], {}, InvalidArgument, "step"),
        ("Slice", [X, ints(0, 0), ints(1)], {}, InvalidArgument, "unequal"),
        ("Pad", [X, ints(1, 1)], {}, InvalidArgument, "6 pads"),
        ("Pad", [ramp(3), ints(-2, -2)], {}, InvalidArgument, "remove 4"),
        ("Pad", [ramp(0), ints(1, 0)], {"mode": "edge"}, InvalidArgument, "empty"),
        ("Pad", [ramp(2), ints(1, 0)], {"mode": "mirror"}, InvalidGraph, "mirror"),
        ("Gather", [X, ints(0, 2)], {}, InvalidArgument, "index 2 .* size 2"),
        ("Gather", [X, np.int64(-3)], {"constants": [1]}, InvalidArgument, "index -3"),
        ("Gather", [ramp(0, 2), ints(0)], {}, InvalidArgument, "empty"),
        ("GatherElements", [ramp(3), ints(FIRST)], {}, InvalidArgument, str(FIRST)),
        ("GatherElements", [ramp(2, 2), ints(0, 0, 0)[None]], {}, InvalidArgument, "do not fit"),
        ("GatherND", [X, ints(0, 3)], {}, InvalidArgument, "index 3"),
        ("Range", [np.int64(0), np.int64(1), np.int64(0)], {}, InvalidArgument, "step"),
        ("Range", [*np.float32([0, np.inf, 1])], {}, InvalidArgument, "cannot count"),
        ("ReverseSequence", [X, ints(1, 3, 1)], {}, InvalidArgument, "length 3"),
        ("DepthToSpace", [ramp(1, 3, 2, 2)], {"blocksize": 2}, InvalidArgument, "blocks"),
        ("Constant", [], {"value_int": 1, "value_float": 1.0}, InvalidGraph, "exactly one"),
    ],
)
def test_refuses(op_type, inputs, options, error, message):
    with pytest.raises(error, match=message):
        run_op(op_type, *inputs, **options)

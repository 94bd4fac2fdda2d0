"""The standard quantization operators."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto
from onnx.reference import ReferenceEvaluator

import onnxjit
from onnxjit.base.errors import Fail, InvalidArgument, InvalidGraph
from onnxjit.frontend.ops.quantization import gguf
from tests.support import assert_close, assert_like_onnxruntime, node_model, parse, run_op

f32, u8, i8 = np.float32, np.uint8, np.int8


def codes(dtype, *shape, seed=0):
    limits = ml_dtypes.iinfo(dtype)
    values = np.random.default_rng([seed, *shape]).integers(limits.min, limits.max + 1, shape)
    return values.astype(dtype)


def reals(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, f32)


def scales(*shape):
    return np.asarray(np.abs(reals(*shape, seed=1)) / 50 + 0.01, f32)


def assert_like_reference(op_type, *inputs, **options):
    model, feeds = node_model(op_type, *inputs, **options)
    expected = ReferenceEvaluator(model).run(None, feeds)
    for got, wanted in zip(onnxjit.InferenceSession(model).run(None, feeds), expected, strict=True):
        assert_close(got, wanted, tolerance=0)


@pytest.mark.parametrize(
    "opset, dtype, shape, attributes",
    [
        (10, u8, (), {}),
        (13, i8, (5,), {}),
        (19, u8, (37,), {"axis": -1}),
        (21, np.int16, (3, 5, 3), {"axis": 2, "block_size": 16}),
        (21, np.uint16, (3, 3, 37), {"block_size": 2}),
        (21, ml_dtypes.int4, (3,), {"axis": 0}),
        (25, ml_dtypes.uint2, (3, 5, 5), {"axis": -1, "block_size": 8}),
    ],
)
def test_quantize_and_dequantize(opset, dtype, shape, attributes):
    parameters = scales(*shape), codes(dtype, *shape)
    options = {"opset": opset, "dynamic": True, **attributes}
    assert_like_reference("QuantizeLinear", reals(3, 5, 37), *parameters, **options)
    inputs = "DequantizeLinear", codes(dtype, 3, 5, 37), *parameters
    if opset < 19:  # The reference has no earlier version.
        assert_like_onnxruntime(*node_model(*inputs, **options), tolerance=0)
    else:
        assert_like_reference(*inputs, **options)


def test_quantize_rounds_to_even_before_the_zero_point_and_saturates():
    x = f32([0.5, 1.5, 2.5, -0.5, 3e9, -3e9, np.inf, -np.inf])
    expected = [1, 3, 3, 1, 127, -128, 127, -128]
    assert run_op("QuantizeLinear", x, f32(1), i8(1)).tolist() == expected


@pytest.mark.parametrize("precision, expected", [(0, 2049), (TensorProto.FLOAT16, 2048)])
def test_quantize_divides_at_the_precision_asked_for(precision, expected):
    y = run_op("QuantizeLinear", f32([2049]), f32(1), np.int16(0), opset=23, precision=precision)
    assert y.tolist() == [expected]


@pytest.mark.parametrize(
    "x", [reals(7, 45), np.abs(reals(9)) + 1, -np.abs(reals(9)), np.zeros(4, f32), reals(0, 3)]
)
def test_dynamic_quantize(x):
    model, feeds = node_model("DynamicQuantizeLinear", x, outputs=3, dynamic=True)
    assert_like_onnxruntime(model, feeds, tolerance=0)


@pytest.mark.parametrize("nan", [np.nan, -np.nan])
def test_dynamic_quantize_shows_a_nan_in_its_scale(nan):
    assert np.isnan(run_op("DynamicQuantizeLinear", f32([1, nan, -2]), outputs=3)[1])


def test_dynamic_quantize_sees_every_element_of_merged_heads():
    model = parse(
        """g (float[n, 2, tokens, 16] x) => (uint8[n, tokens, 32] y, float scale, uint8 zero)
        <int64[3] shape = {0, 0, 32}> {
            swapped = Transpose <perm = [0, 2, 1, 3]> (x)
            merged = Reshape (swapped, shape)
            y, scale, zero = DynamicQuantizeLinear (merged)
        }"""
    )
    assert_like_onnxruntime(model, {"x": reals(2, 2, 7, 16)}, tolerance=0)


@pytest.mark.parametrize(
    "a, b, a_zero, b_zero, constants",
    [
        (codes(u8, 13, 67), codes(i8, 67, 83), u8(131), None, (1,)),
        (codes(u8, 2, 7, 64), codes(u8, 64, 130), u8(3), codes(u8, 130), (1, 3)),
        (codes(i8, 1, 300), codes(i8, 300, 17), i8(-5), i8(9), ()),
        (codes(i8, 3, 5, 9), codes(u8, 3, 9, 20), codes(i8, 3, 5, 1), codes(u8, 3, 1, 20), ()),
        (codes(u8, 5, 9), codes(i8, 2, 9, 4), codes(u8, 5), None, ()),
        (codes(u8, 9), codes(i8, 9, 4), u8(1), codes(i8, 4), ()),
        (codes(u8, 3, 9), codes(i8, 9), u8(1), i8(2), ()),
        (codes(u8, 3, 0), codes(i8, 0, 4), u8(1), i8(2), ()),
        (np.full((7, 512), 255, u8), np.full((512, 40), -128, i8), None, None, (1,)),
    ],
)
def test_integer_products_are_exact(target, a, b, a_zero, b_zero, constants):
    left = 0 if a_zero is None else a_zero[:, None] if a_zero.ndim == 1 else a_zero
    expected = (a.astype(np.int32) - left) @ (
        b.astype(np.int32) - (0 if b_zero is None else b_zero)
    )
    got = run_op("MatMulInteger", a, b, a_zero, b_zero, constants=constants, dynamic=True)
    assert_close(got, expected)


@pytest.mark.parametrize(
    "x, w, attributes",
    [
        (codes(u8, 2, 8, 9, 11), codes(i8, 20, 8, 3, 3), {"pads": [1, 0, 2, 1]}),
        (codes(u8, 1, 3, 17, 17), codes(u8, 70, 3, 5, 5), {"strides": [2, 2], "pads": [2] * 4}),
        (codes(i8, 1, 36, 6, 7), codes(i8, 33, 36, 1, 1), {}),
        (codes(i8, 1, 19, 8, 8), codes(u8, 19, 1, 3, 3), {"group": 19, "pads": [1] * 4}),
        (codes(u8, 1, 64, 7, 7), codes(i8, 10, 32, 3, 3), {"group": 2, "dilations": [2, 1]}),
        (codes(u8, 2, 6, 30), codes(i8, 5, 6, 4), {"pads": [1, 2]}),
    ],
)
def test_integer_convolutions_are_exact(target, x, w, attributes):
    x_zero, w_zero = codes(x.dtype), codes(w.dtype, len(w))
    centered = x - f32(x_zero), w - w_zero.astype(f32).reshape(-1, *[1] * (w.ndim - 1))
    model, feeds = node_model("Conv", *(each.astype(np.float64) for each in centered), **attributes)
    [expected] = ReferenceEvaluator(model).run(None, feeds)
    got = run_op("ConvInteger", x, w, x_zero, w_zero, constants=(1, 3), **attributes)
    assert_close(got, expected.astype(np.int32))


@pytest.mark.parametrize("dtype", [u8, i8])
def test_qlinear_products(dtype):
    def operand(kind, parameters, *shape):
        return codes(kind, *shape) // 2, scales(*parameters), np.zeros(parameters, kind)

    x, result = (scales(), dtype(7)), (f32(0.05), dtype(21))
    product = [codes(dtype, 2, 5, 40), *x, *operand(i8, [19], 40, 19), *result]
    assert_like_onnxruntime(*node_model("QLinearMatMul", *product, constants=range(1, 8)))
    bias = codes(np.int16, 6).astype(np.int32)
    convolution = [codes(dtype, 1, 4, 7, 7), *x, *operand(i8, [6], 6, 4, 3, 3), *result, bias]
    assert_like_onnxruntime(
        *node_model("QLinearConv", *convolution, constants=range(1, 9), auto_pad="SAME_LOWER")
    )


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", gguf.FORMATS)
def test_gguf_formats(name):
    format = gguf.FORMATS[name]
    blocks = 400 if name.startswith("iq1") else 64  # Enough to reach the whole codebook.
    model, feeds = node_model(
        "DequantizePacked",
        codes(u8, blocks * format.bytes),
        opset=29,
        format=f"gguf:{name}",
        shape=[2, blocks // 2 * format.values],
    )
    [got] = onnxjit.InferenceSession(model).run(None, feeds)
    np.testing.assert_array_equal(got, ReferenceEvaluator(model).run(None, feeds)[0], strict=True)


@pytest.mark.parametrize(
    "grouping, word, count",
    [
        ({"bits": 1}, TensorProto.UINT32, 70),
        ({"bits": 7}, TensorProto.UINT8, 19),
        ({"bits": 8}, TensorProto.UINT32, 5),
        ({"radix": 3, "group_size": 5}, TensorProto.UINT8, 23),
        ({"radix": 5, "group_size": 27}, TensorProto.UINT8, 100),
        ({"radix": 7, "group_size": 13}, TensorProto.UINT32, 90),
    ],
)
def test_pack_and_unpack(grouping, word, count):
    x = (
        codes(u8, 2, count, 3).astype(int) % grouping.get("radix", 1 << grouping.get("bits", 0))
    ).astype(u8)
    options = {"opset": 29, "axis": 1, "dynamic": True, **grouping}
    model, feeds = node_model("Pack", x, output_type=word, **options)
    [packed] = ReferenceEvaluator(model).run(None, feeds)
    assert_close(onnxjit.InferenceSession(model).run(None, feeds)[0], packed)
    assert_close(run_op("Unpack", packed, np.int64(count), **options), x)


@pytest.mark.parametrize(
    "op_type, inputs, attributes, error, message",
    [
        ("QuantizeLinear", [reals(2, 3), scales(4)], {}, Fail, r"shape \[3\]"),
        ("QuantizeLinear", [reals(2), f32(1), i8(0)], {"output_dtype": 2}, InvalidGraph, "uint8"),
        ("DequantizeLinear", [codes(u8, 2, 9), scales(2, 2)], {"block_size": 4}, Fail, "2, 3"),
        ("DequantizeLinear", [codes(u8, 2), f32(1), i8(0)], {}, InvalidGraph, "one type"),
        ("MatMulInteger", [codes(u8, 2, 3), codes(u8, 4, 2)], {}, Fail, "3 columns against 4"),
        (
            "DequantizePacked",
            [codes(u8, 17)],
            {"format": "gguf:q4_0", "shape": [32]},
            InvalidArgument,
            "18",
        ),
        (
            "DequantizePacked",
            [codes(u8, 18)],
            {"format": "q4_0", "shape": [32]},
            InvalidGraph,
            "q4_0",
        ),
        ("Pack", [codes(u8, 4)], {"bits": 3, "radix": 3}, InvalidGraph, "either"),
        ("Unpack", [codes(u8, 4), np.int64(30)], {"bits": 3}, InvalidArgument, "30 codes"),
    ],
)
def test_bad_operands_are_named(op_type, inputs, attributes, error, message):
    with pytest.raises(error, match=message):
        run_op(op_type, *inputs, opset=29, **attributes)

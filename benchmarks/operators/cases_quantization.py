"""Quantized operators and graphs, and the operators of ONNX Runtime's own domain."""

import numpy as np

from benchmarks.operators.drawing import Drawn, floats, node_case
from tests.support import parse

CASES = {}
f32, u8, i8, i32 = np.float32, np.uint8, np.int8, np.int32
CONTRIB = "com.microsoft"


def quantized(*shape, fed=True):
    return Drawn(shape, u8, 0, 256, fed)


def weights(*shape):
    return Drawn(shape, i8, -64, 64, fed=False)


def scales(*shape):
    return np.linspace(0.001, 0.002, int(np.prod(shape)), dtype=f32).reshape(shape)


def add(op_type, *inputs, note="", **options):
    shapes = [str(list(x.shape)) for x in inputs if isinstance(x, Drawn)][:2]
    CASES[" ".join([op_type, *shapes, note]).strip()] = node_case(op_type, *inputs, **options)


def add_qdq(op_type, shape, weight_shape, axis, attributes=""):
    """Add `op_type` between DequantizeLinear and QuantizeLinear, as static quantizers write it."""

    def make():
        random, count = np.random.default_rng(0), weight_shape[axis]
        text = f"""g (uint8{list(shape)} x) => (uint8[{",".join("?" * len(shape))}] y) {{
            a = DequantizeLinear (x, x_scale, zero)
            b = DequantizeLinear <axis = {axis}> (w, scales, zeros)
            c = {op_type} {attributes} (a, b)
            y = QuantizeLinear (c, x_scale, zero)
        }}"""
        parameters = {"x_scale": f32(0.05), "zero": u8(120), "zeros": np.zeros(count, i8)}
        model = parse(
            text, w=weights(*weight_shape).draw(random), scales=scales(count), **parameters
        )
        return model, {"x": quantized(*shape).draw(random)}

    CASES[f"QDQ {op_type} {list(shape)} {list(weight_shape)}"] = make


UNIT = f32(0.05), u8(120)

for shape in [(1, 77), (8, 128, 384)]:
    add("QuantizeLinear", floats(*shape), *UNIT)
    add("DequantizeLinear", quantized(*shape), *UNIT)
    add("DynamicQuantizeLinear", floats(*shape), outputs=3)
add("DequantizeLinear", quantized(512, 512), scales(512, 16), axis=1, block_size=32, note="blocked")
add("QuantizeLinear", floats(1, 64, 56, 56), scales(64) * 20, np.zeros(64, i8), note="per axis")

for m, k, n in [(1, 768, 768), (128, 384, 1536), (37, 301, 113)]:
    left, right = quantized(m, k), weights(k, n)
    per_column = scales(n), np.zeros(n, i8)
    add("MatMulInteger", left, right, u8(120))
    add("QLinearMatMul", left, *UNIT, right, *per_column, *UNIT)
    add("DynamicQuantizeMatMul", floats(m, k), right, *per_column, domain=CONTRIB)
    add_qdq("MatMul", (m, k), (k, n), 1)
add("MatMulInteger", quantized(12, 128, 64), quantized(12, 64, 128), u8(120), u8(9))
add(
    "QGemm",
    quantized(16, 1280),
    *UNIT,
    weights(1000, 1280),
    f32(0.001),
    i8(0),
    domain=CONTRIB,
    transB=1,
)

for image, kernels, stride in [
    ((1, 3, 224, 224), (32, 3, 3, 3), 2),
    ((1, 64, 56, 56), (64, 64, 3, 3), 1),
    ((1, 256, 14, 14), (1024, 256, 1, 1), 1),
    ((1, 144, 56, 56), (144, 1, 3, 3), 1),
]:
    geometry = {
        "pads": [kernels[2] // 2] * 4,
        "strides": [stride] * 2,
        "group": image[1] // kernels[1],
    }
    per_feature = scales(kernels[0]), np.zeros(kernels[0], i8)
    add("QLinearConv", quantized(*image), *UNIT, weights(*kernels), *per_feature, *UNIT, **geometry)
    add(
        "ConvInteger",
        quantized(*image),
        quantized(*kernels, fed=False),
        u8(120),
        u8(128),
        **geometry,
    )
    listed = ", ".join(f"{name} = {value}" for name, value in geometry.items())
    add_qdq("Conv", image, kernels, 0, f"<{listed}>")

for m, bits, block, level in [
    (1, 4, 32, 4),
    (1, 4, 32, 0),
    (1, 8, 32, 4),
    (5, 4, 32, 4),
    (64, 4, 32, 4),
    (64, 4, 32, 0),
    (64, 8, 32, 4),
    (5, 4, 128, 0),
]:
    add(
        "MatMulNBits",
        floats(m, 1024),
        quantized(2048, 1024 // block, block * bits // 8, fed=False),
        scales(2048, 1024 // block),
        note=f"{bits} bits, accuracy {level}",
        domain=CONTRIB,
        K=1024,
        N=2048,
        bits=bits,
        block_size=block,
        accuracy_level=level,
    )


def add_contrib(op_type, *inputs, **options):
    add(op_type, *inputs, domain=CONTRIB, **options)


FEATURES, TOKENS, VECTOR = quantized(1, 64, 56, 56), floats(2, 128, 384), floats(384, fed=False)
IDS = Drawn((2, 128), i32, 0, 2000)

add_contrib("QLinearAdd", FEATURES, *UNIT, FEATURES, *UNIT, *UNIT)
add_contrib("QLinearMul", FEATURES, *UNIT, quantized(1, 64, 1, 1), *UNIT, *UNIT)
add_contrib("QLinearSigmoid", FEATURES, *UNIT, f32(1 / 256), u8(0))
add_contrib("QLinearLeakyRelu", FEATURES, *UNIT, *UNIT)
add_contrib("QLinearConcat", *UNIT, FEATURES, *UNIT, FEATURES, f32(0.03), u8(0), axis=1)
add_contrib("QLinearGlobalAveragePool", quantized(1, 1280, 7, 7), *UNIT, *UNIT)
add_contrib("QLinearAveragePool", FEATURES, *UNIT, *UNIT, kernel_shape=[2, 2], strides=[2, 2])
add_contrib(
    "GatherBlockQuantized", quantized(2000, 192, fed=False), IDS, scales(2000, 12), block_size=32
)
add_contrib("BiasGelu", TOKENS, VECTOR)
add_contrib("FastGelu", TOKENS, VECTOR)
add_contrib("QuickGelu", TOKENS)
add_contrib("FusedMatMul", TOKENS, TOKENS, transB=1, alpha=0.125)
add_contrib("SkipLayerNormalization", TOKENS, TOKENS, VECTOR, VECTOR, VECTOR)
add_contrib("SkipSimplifiedLayerNormalization", TOKENS, TOKENS, VECTOR)
add_contrib(
    "EmbedLayerNormalization",
    *[IDS, None, floats(2000, 384, fed=False), floats(512, 384, fed=False), None, VECTOR, VECTOR],
    outputs=2,
)
add_contrib(
    "Attention",
    *[TOKENS, floats(384, 1152, fed=False), floats(1152, fed=False), Drawn((2,), i32, 99, 128)],
    num_heads=12,
)
add_contrib("MultiHeadAttention", TOKENS, TOKENS, TOKENS, num_heads=6)
add_contrib("RotaryEmbedding", TOKENS, np.int64([0]), *[floats(256, 32, fed=False)] * 2)
for tokens, past in [(1, 500), (128, 0)]:
    add_contrib(
        "GroupQueryAttention",
        *[floats(1, tokens, 960), None, None, *[floats(1, 3, past, 64)] * 2],
        *[Drawn((1,), i32, past + tokens - 1, past + tokens), i32(past + tokens)],
        *[floats(512, 32, fed=False)] * 2,
        num_heads=9,
        kv_num_heads=3,
        do_rotary=1,
        outputs=3,
    )
add_contrib(
    "DynamicQuantizeLSTM",
    *[floats(50, 1, 128), weights(1, 128, 512), weights(1, 128, 512), *[None] * 5],
    *[f32([0.001]), i8([0])] * 2,
    hidden_size=128,
)

for m, k in [(1, 64), (37, 301), (256, 384)]:
    x, vector, x_quantized = floats(m, k), floats(k, fed=False), quantized(m, k)
    add("SimplifiedLayerNormalization", x, vector)
    add_contrib("Gelu", x)
    add_contrib("QuantizeLinear", x, f32(0.001), np.uint16(30000))
    add_contrib("DequantizeLinear", Drawn((m, k), np.uint16, 0, 60000), f32(0.001))
    add_contrib("FusedGemm", x, floats(k, k, fed=False), vector, activation="Relu")
    add_contrib("TransposeMatMul", x, x, transB=1)
    add_contrib("MatMulIntegerToFloat", x_quantized, weights(k, k), f32(0.05), f32(0.01), u8(9))
    add_contrib("QLinearSoftmax", x_quantized, *UNIT, f32(1 / 256), u8(0), axis=1, opset_=13)
    add_contrib("QLinearWhere", Drawn(x.shape, np.bool_, 0, 2), *[x_quantized, *UNIT] * 2, *UNIT)
add_contrib("FusedConv", floats(1, 64, 56, 56), floats(64, 64, 1, 1, fed=False), activation="Relu")
add_contrib(
    "QLinearConv",
    *[quantized(1, 28, 28, 64), *UNIT, weights(64, 64, 3, 3), f32(0.001), i8(0), *UNIT],
    channels_last=1,
)
add_contrib(
    "QAttention",
    *[quantized(2, 128, 384), weights(384, 1152), floats(1152, fed=False), f32(0.01), f32(0.001)],
    *[None, u8(128), i8(0)],
    num_heads=12,
)
add_contrib(
    "QEmbedLayerNormalization",
    *[IDS, None, quantized(2000, 384, fed=False), quantized(512, 384, fed=False), None],
    *[quantized(384, fed=False), quantized(384, fed=False), None],
    *[f32(0.01), f32(0.01), None, f32(0.01), f32(0.01), u8(9), u8(9), None, u8(9), u8(9)],
    outputs=2,
)

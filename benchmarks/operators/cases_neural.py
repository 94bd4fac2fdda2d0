"""GEMMs, convolutions, pools, normalizations, sampling, transforms and recurrent layers."""

import numpy as np

from tests.support import node_model, parse

CASES = {}


class Weights(tuple):
    """The shape of a random initializer. A plain tuple is the shape of a random input."""


def weights(*shape):
    return Weights(shape)


def add(op_type, *inputs, outputs=1, opset=None, **attributes):
    """Add a case. Arrays among the inputs become initializers."""

    def make():
        random = np.random.default_rng(0)

        def draw(shape):
            if isinstance(shape, Weights):
                return random.uniform(-0.1, 0.1, shape).astype(np.float32)
            return random.standard_normal(shape, np.float32)

        arrays = [draw(x) if isinstance(x, tuple) else x for x in inputs]
        constants = [n for n, x in enumerate(inputs) if x is not None and type(x) is not tuple]
        options = {"constants": constants, "outputs": outputs, "opset": opset}
        return node_model(op_type, *arrays, **options, **attributes)

    def show(x):
        return list(x) if isinstance(x, tuple) else x.tolist() if x.size < 6 else list(x.shape)

    words = [show(x) for x in inputs if x is not None][:2]
    words += [f"{name}={value}" for name, value in attributes.items()]
    words += [f"outputs={outputs}"] * (outputs > 1)
    CASES[" ".join([op_type, *(str(word).replace(" ", "") for word in words)])] = make


def add_between_convolutions(call, channels=64, **constants):
    """Add a case as networks use it: between other layers, on an image of any size."""

    def make():
        random = np.random.default_rng(0)
        shapes = {"first": weights(64, 8, 1, 1), "last": weights(16, channels, 1, 1), **constants}
        arrays = {
            name: random.uniform(-0.1, 0.1, x).astype(np.float32) if isinstance(x, Weights) else x
            for name, x in shapes.items()
        }
        text = f"""g (float[n, 8, h, w] image) => (float[n, 16, 1, 1] result) {{
            x = Conv(image, first)
            y = {call}
            z = Conv(y, last)
            result = GlobalMaxPool(z)
        }}"""
        return parse(text, **arrays), {"image": random.standard_normal((1, 8, 56, 56), np.float32)}

    CASES[f"between convolutions: {call}"] = make


IMAGE, PHOTO, SOUND, VOLUME = (1, 64, 56, 56), (1, 3, 480, 640), (1, 128, 1000), (1, 16, 16, 32, 32)
TOKENS = (1, 128, 768)

for left, right in [
    ((1, 64), weights(64, 64)),
    ((1, 1024), weights(1024, 1000)),
    ((129, 301), weights(301, 77)),
    ((4096, 64), weights(64, 1)),
    ((256, 256), (256, 256)),
    ((1, 512), (512, 512)),
    ((512, 512), (512,)),
    ((12, 128, 64), (12, 64, 128)),
    ((1000, 4, 4), (1000, 4, 4)),
]:
    add("MatMul", left, right)
add("Gemm", (32, 512), weights(1000, 512), weights(1000), transB=1)
add("Gemm", (256, 128), (200, 256), transA=1, transB=1)

for equation, *shapes in [
    ("bqhd,bkhd->bhqk", (2, 128, 8, 64), (2, 128, 8, 64)),
    ("bsd,dhk->bshk", (1, 64, 512), weights(512, 8, 64)),
    ("bchw,bkc->bkhw", (1, 64, 32, 32), (1, 100, 64)),
    ("bd,bd->b", (1000, 256), (1000, 256)),
    ("bi,bj->bij", (32, 64), (32, 64)),
    ("ij,jk,kl->il", (256, 16), (16, 256), (256, 64)),
]:
    add("Einsum", *shapes, equation=equation)

for x, shape, attributes in [
    ((1, 4, 8, 8), (4, 4, 3, 3), {}),
    (IMAGE, (64, 64, 3, 3), {"pads": [1] * 4}),
    (IMAGE, (128, 64, 1, 1), {}),
    (IMAGE, (64, 64, 3, 3), {"pads": [2] * 4, "dilations": [2, 2]}),
    (IMAGE, (64, 16, 3, 3), {"pads": [1] * 4, "group": 4}),
    ((1, 128, 28, 28), (128, 4, 3, 3), {"pads": [1] * 4, "group": 32}),
    (IMAGE, (64, 1, 3, 3), {"pads": [1] * 4, "group": 64}),
    (IMAGE, (64, 1, 7, 7), {"pads": [3] * 4, "group": 64}),
    (IMAGE, (128, 1, 3, 3), {"pads": [1] * 4, "group": 64}),
    (IMAGE, (1, 64, 3, 3), {"pads": [1] * 4}),
    (IMAGE, (3, 64, 3, 3), {"pads": [1] * 4}),
    ((1, 37, 45, 45), (51, 37, 3, 3), {"strides": [2, 2]}),
    ((1, 3, 224, 224), (32, 3, 3, 3), {"pads": [1] * 4, "strides": [2, 2]}),
    ((1, 1, 256, 256), (1, 1, 5, 5), {"pads": [2] * 4}),
    ((1, 3, 256, 256), (3, 1, 5, 5), {"pads": [2] * 4, "group": 3}),
    (SOUND, (128, 128, 3), {"pads": [1, 1]}),
    (SOUND, (128, 128, 7), {"pads": [9, 9], "dilations": [3]}),
    (SOUND, (128, 1, 31), {"pads": [15, 15], "group": 128}),
    ((1, 1, 16000), (512, 1, 10), {"strides": [5]}),
    (VOLUME, (32, 16, 3, 3, 3), {"pads": [1] * 6}),
]:
    add("Conv", x, weights(*shape), weights(shape[0]), **attributes)

for x, shape, attributes in [
    (IMAGE, (64, 32, 2, 2), {"strides": [2, 2]}),
    (IMAGE, (64, 1, 2, 2), {"strides": [2, 2]}),
    (IMAGE, (64, 32, 4, 4), {"strides": [2, 2], "pads": [1] * 4}),
    (IMAGE, (64, 3, 4, 4), {"strides": [2, 2], "pads": [1] * 4}),
    (IMAGE, (64, 32, 3, 3), {"strides": [2, 2], "pads": [1] * 4, "output_padding": [1, 1]}),
    (IMAGE, (64, 3, 3, 3), {"strides": [2, 2]}),
    (IMAGE, (64, 1, 4, 4), {"strides": [2, 2], "pads": [1] * 4, "group": 64}),
    (SOUND, (128, 64, 16), {"strides": [8], "pads": [4, 4]}),
    (VOLUME, (16, 8, 2, 2, 2), {"strides": [2, 2, 2]}),
]:
    add("ConvTranspose", x, weights(*shape), **attributes)
add("DeformConv", (1, 64, 28, 28), weights(64, 64, 3, 3), (1, 18, 28, 28), pads=[1] * 4)

for op_type in ("MaxPool", "AveragePool"):
    add(op_type, IMAGE, kernel_shape=[2, 2], strides=[2, 2])
    add(op_type, IMAGE, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    add(op_type, (1, 256, 20, 20), kernel_shape=[5, 5], pads=[2] * 4)
    add(op_type, (1, 3, 225, 225), kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1)
    add(op_type, SOUND, kernel_shape=[4], strides=[4])
    add(op_type, VOLUME, kernel_shape=[2, 2, 2], strides=[2, 2, 2])
add("AveragePool", (1, 512, 7, 7), kernel_shape=[7, 7])
add("MaxPool", IMAGE, kernel_shape=[2, 2], strides=[2, 2], outputs=2)
add("LpPool", IMAGE, kernel_shape=[3, 3])
add(
    "MaxUnpool",
    IMAGE,
    np.arange(64 * 56 * 56).reshape(IMAGE) * 4,
    kernel_shape=[2, 2],
    strides=[2, 2],
)
add("GlobalLpPool", IMAGE)
for op_type in ("GlobalAveragePool", "GlobalMaxPool"):
    add(op_type, IMAGE)
    add(op_type, (1, 2048, 7, 7))

for op_type in ("Softmax", "LogSoftmax"):
    for x, axis in [((1, 10), 1), ((4096, 10), 1), (TOKENS, 2), ((1, 50257), 1), (IMAGE, 1)]:
        add(op_type, x, axis=axis)
add("LayerNormalization", TOKENS, weights(768), weights(768))
add("LayerNormalization", (3136, 33), weights(33), weights(33))
add("RMSNormalization", TOKENS, weights(768), opset=23)
add("InstanceNormalization", IMAGE, weights(64), weights(64))
add("GroupNormalization", IMAGE, weights(64), weights(64), num_groups=32)
add("BatchNormalization", IMAGE, *[np.linspace(1, 2, 64, dtype=np.float32)] * 4)
add("LpNormalization", (1000, 384))
add("LpNormalization", IMAGE, axis=1)
add("MeanVarianceNormalization", IMAGE)
add("LRN", IMAGE, size=5)
add("SoftmaxCrossEntropyLoss", (256, 1000), np.arange(256))
add("NegativeLogLikelihoodLoss", (256, 1000), np.arange(256))

for mode in ("nearest", "linear", "cubic"):
    add("Resize", IMAGE, None, np.float32([1, 1, 2, 2]), mode=mode)
    add("Resize", PHOTO, None, None, np.array([1, 3, 224, 224]), mode=mode)
    add("GridSample", IMAGE, (1, 56, 56, 2), mode=mode)
add("Resize", (1, 256, 20, 20), None, np.float32([1, 1, 2, 2]))
add("Resize", (1, 21, 65, 65), None, None, np.array([1, 21, 257, 257]), mode="linear")
add("Resize", (1, 240, 320, 3), None, np.float32([1, 2, 2, 1]), mode="linear")
add("Resize", PHOTO, None, None, np.array([1, 3, 224, 224]), mode="linear", antialias=1)
add("Resize", PHOTO, None, None, np.array([1, 3, 224, 224]), mode="cubic", antialias=1)
add("Resize", VOLUME, None, np.float32([1, 1, 2, 2, 2]), mode="linear")
add("GridSample", (1, 3, 256, 256), (1, 256, 256, 2), padding_mode="border")
add("AffineGrid", (1, 2, 3), np.array([1, 3, 256, 256]))

BOXES = np.sort(np.random.default_rng(0).uniform(0, 55, (100, 2, 2)), 1).reshape(100, 4).astype("f")
for ratio in (0, 2):
    images = np.zeros(100, np.int64)
    add("RoiAlign", IMAGE, BOXES, images, output_height=7, output_width=7, sampling_ratio=ratio)
add("MaxRoiPool", IMAGE, np.pad(BOXES, [(0, 0), (1, 0)]), pooled_shape=[7, 7])

for x in [(100, 64, 2), (100, 400, 1), (16, 1024, 2), (1, 65536, 2), (32, 257, 2)]:
    add("DFT", x)
for frame in (400, 1024):
    add("STFT", (1, 48000, 1), np.int64(160), np.hanning(frame).astype(np.float32))

for op_type, gates in [("RNN", 1), ("GRU", 3), ("LSTM", 4)]:
    for steps, batch, size, directions in [
        (1, 1, 128, 1),
        (100, 1, 32, 1),
        (50, 1, 256, 2),
        (30, 16, 128, 1),
    ]:
        matrix = weights(directions, gates * size, size)
        attributes = {"linear_before_reset": directions - 1} if op_type == "GRU" else {}
        inputs = (steps, batch, size), matrix, matrix, weights(directions, 2 * gates * size)
        direction = "forward" if directions == 1 else "bidirectional"
        add(op_type, *inputs, hidden_size=size, direction=direction, **attributes)

add("Attention", *[(1, 12, 128, 64)] * 3, opset=23)
add("Attention", *[(1, 8, 512, 64)] * 3, is_causal=1, opset=23)
add("Attention", (1, 32, 1, 64), *[(1, 8, 1024, 64)] * 2, opset=23)
for interleaved in (0, 1):
    inputs = (1, 8, 128, 64), weights(512, 32), weights(512, 32), np.arange(128)[None]
    add("RotaryEmbedding", *inputs, interleaved=interleaved, opset=23)

for mode in ("nearest", "linear"):
    add_between_convolutions(
        f'Resize<mode="{mode}">(x, "", scales)', scales=np.float32([1, 1, 2, 2])
    )
add_between_convolutions('Resize<mode="linear">(x, "", "", sizes)', sizes=np.array([1, 64, 75, 75]))
for op_type in ("MaxPool", "AveragePool"):
    add_between_convolutions(f"{op_type}<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(x)")
    add_between_convolutions(f"{op_type}<kernel_shape=[5,5], pads=[2,2,2,2]>(x)")
for taps, pad in [(2, 0), (3, 1), (4, 1)]:
    call = f"ConvTranspose<strides=[2,2], pads={[pad] * 4}>(x, taps{taps})"
    add_between_convolutions(call, 32, **{f"taps{taps}": weights(64, 32, taps, taps)})
for call in ("InstanceNormalization", "GroupNormalization<num_groups=8>"):
    add_between_convolutions(f"{call}(x, scale, scale)", scale=weights(64))
add_between_convolutions("LRN<size=5>(x)")
add_between_convolutions("Softmax<axis=1>(x)")
add_between_convolutions("GridSample(x, grid)", grid=weights(1, 56, 56, 2))

for tokens in (1, 64):
    packed, gates = (1, tokens, 512), np.full((1, tokens, 8), 0.01, np.float32)
    inputs = packed, packed, packed, (1, 8, 64, 64), -gates, gates
    add("LinearAttention", *inputs, q_num_heads=8, kv_num_heads=8, outputs=2, opset=27)
    inputs = (1, 2048, tokens), weights(2048, 1, 4), weights(2048), (1, 2048, 3)
    add("CausalConvWithState", *inputs, activation="silu", outputs=2, opset=27)

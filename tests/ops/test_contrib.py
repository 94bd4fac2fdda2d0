"""The operators of ONNX Runtime's own domain, node by node against ONNX Runtime."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto

import onnxjit
from onnxjit.base.errors import Fail, InvalidArgument, Unsupported
from tests.ops.test_quantization import codes, reals, scales
from tests.support import (
    assert_close,
    assert_like_onnxruntime,
    node_model,
    parse,
    run_onnxruntime,
    run_op,
)

f32, u8, i8, i32 = np.float32, np.uint8, np.int8, np.int32


def case(op_type, *inputs, domain="com.microsoft", **options):
    return pytest.param(node_model(op_type, *inputs, domain=domain, **options), id=op_type)


X, PADDING = reals(2, 5, 16), i32([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])
IDS, KINDS = i32([[3, 0, 9, 1, 1], [8, 2, 7, 0, 0]]), i32([[0, 0, 1, 1, 1], [0, 1, 1, 0, 0]])
TABLES = [(10, 16), (8, 16), (2, 16), (16,), (16,)]
PROJECTION = reals(16, 48) / 4, reals(48)
ANGLES = np.cos(reals(12, 8)), np.sin(reals(12, 8))
IMAGE, KERNELS = reals(1, 4, 6, 6), reals(5, 4, 3, 3)

FLOATS = [
    case("Gelu", X),
    case("BiasGelu", X, reals(16)),
    case("FastGelu", X, reals(16)),
    case("QuickGelu", X, alpha=1.5),
    case("FusedMatMul", X, reals(2, 7, 16), transB=1, alpha=0.25),
    case("FusedMatMul", reals(4, 2, 3), reals(4, 2, 5), transA=1, transBatchA=1, transBatchB=1),
    case("FusedGemm", X[0], reals(16, 3), reals(3), activation="LeakyRelu", activation_alpha=0.2),
    case("FusedConv", IMAGE, KERNELS, reals(5), activation="Clip", activation_params=[0.0, 6.0]),
    case("FusedConv", IMAGE, KERNELS, reals(5), reals(1, 5, 4, 4), activation="Relu"),
    case("LayerNormalization", X, reals(16), reals(16, seed=1), domain="", opset=11, outputs=3),
    case("SimplifiedLayerNormalization", X, reals(16), domain="", opset=14, outputs=2),
    case("SkipLayerNormalization", X, reals(5, 16), *reals(3, 16), outputs=4, dynamic=True),
    case("SkipSimplifiedLayerNormalization", X, -X / 3, *reals(2, 16), outputs=4),
    case("EmbedLayerNormalization", IDS, KINDS, *(reals(*s) for s in TABLES), PADDING, outputs=3),
    case(
        "EmbedLayerNormalization",
        *[IDS, None, reals(10, 16), reals(8, 16), None, *reals(2, 16), None, IDS[:1] % 8],
        outputs=2,
    ),
    case("RotaryEmbedding", reals(2, 5, 32), IDS.astype(np.int64), *ANGLES),
    case("RotaryEmbedding", reals(2, 3, 5, 16), np.int64([4]), *ANGLES, interleaved=1),
    case(
        "RotaryEmbedding",
        reals(1, 5, 48),
        np.int64([0]),
        *ANGLES,
        num_heads=2,
        rotary_embedding_dim=16,
    ),
]

ATTENTIONS = [
    case("Attention", X, *PROJECTION, PADDING, num_heads=2, dynamic=True),
    case("Attention", X, *PROJECTION, i32([5, 2]), num_heads=4, scale=0.2),
    case("Attention", X, *PROJECTION, i32([5, 4, 1, 2]), num_heads=2, mask_filter_value=-3.0),
    case("Attention", X, *PROJECTION, None, None, reals(1, 2, 5, 5), num_heads=2),
    case("Attention", X, *PROJECTION, num_heads=2, qkv_hidden_sizes=[12, 12, 24]),
    case(
        "Attention",
        X,
        *PROJECTION,
        None,
        reals(2, 2, 2, 3, 8),
        num_heads=2,
        unidirectional=1,
        outputs=2,
    ),
    case("MultiHeadAttention", X, reals(2, 7, 16), reals(2, 7, 8), reals(40), num_heads=2),
    case("MultiHeadAttention", X, X, -X, None, PADDING, reals(2, 1, 5, 5), num_heads=2),
    case("MultiHeadAttention", X, X, -X, None, i32(reals(2, 5, 5) > -1), num_heads=2),
    case("MultiHeadAttention", X, *reals(2, 2, 2, 7, 8), reals(48), num_heads=2),
    case(
        "MultiHeadAttention",
        *[X, X, -X, None, None, None, *reals(2, 2, 2, 3, 8)],
        num_heads=2,
        unidirectional=1,
        outputs=4,
    ),
]


def grouped(tokens, room, lengths, *more, packed=False, **attributes):
    """Four heads on two, with `room` places in the cache and `lengths` tokens after the step."""
    batch = len(lengths)
    new = [reals(batch, tokens, 64), *reals(2, batch, tokens, 32)]
    inputs = [np.concatenate(new, -1), None, None] if packed else new
    inputs += [*reals(2, batch, 2, room, 16), i32(lengths) - 1, i32(max(lengths)), *more]
    options = {"num_heads": 4, "kv_num_heads": 2, "outputs": 3, "dynamic": True}
    return case("GroupQueryAttention", *inputs, **options, **attributes)


DECODERS = [
    grouped(5, 0, [5, 5]),
    grouped(1, 6, [7, 4], *ANGLES, do_rotary=1),
    grouped(3, 4, [7], *ANGLES, packed=True, do_rotary=1, rotary_interleaved=1),
    grouped(1, 10, [4, 6], scale=0.1, softcap=0.5),
    grouped(6, 0, [6], local_window_size=2),
    grouped(1, 6, [7], local_window_size=3, smooth_softmax=1),
    grouped(1, 6, [7], *ANGLES, np.int64([[9]]), reals(1, 4, 1, 7), reals(4), do_rotary=1),
    grouped(4, 0, [4], causal=0),
]


def weights(*shape):
    """Seven bits, since ONNX Runtime's sums of two full products saturate on some processors."""
    return codes(i8, *shape) // 2


def lstm_weights(*shape):
    return [weights(2, 16, 24), weights(2, 6, 24)], [scales(*shape) / 4, np.zeros(shape, i8)] * 2


def nbits(bits, block, depth, columns, zero_points=None, groups=None, bias=None, **options):
    blocks = -(-depth // block)
    packed = codes(u8, columns, blocks, block * bits // 8)
    inputs = [reals(2, 5, depth), packed, scales(columns, blocks), zero_points, groups, bias]
    attributes = {"K": depth, "N": columns, "bits": bits, "block_size": block, **options}
    fixed = [number for number, x in enumerate(inputs) if number and x is not None]
    return case("MatMulNBits", *inputs, **{"constants": fixed, **attributes})


WEIGHTS = [
    case("DynamicQuantizeMatMul", X, weights(16, 9), scales(9), weights(9), reals(9)),
    case("MatMulIntegerToFloat", codes(u8, 5, 16), weights(16, 9), scales(), scales(9), u8(9)),
    case(
        "QAttention",
        *[codes(u8, 2, 5, 16), weights(16, 48), reals(48), f32(0.01), scales(48) / 4],
        *[i32([5, 3]), u8(128), np.zeros(48, i8)],
        num_heads=2,
    ),
    case(
        "QEmbedLayerNormalization",
        *[IDS, KINDS, *(codes(u8, *s) for s in TABLES), PADDING, *scales(5), *codes(u8, 5)],
        outputs=2,
    ),
    *(
        case(
            "DynamicQuantizeLSTM",
            *[X, *matrices, reals(2, 48), None, None, None, None, *parameters],
            hidden_size=6,
            direction="bidirectional",
            outputs=3,
        )
        for matrices, parameters in (lstm_weights(2), lstm_weights(2, 24))
    ),
    nbits(4, 32, 96, 70),
    nbits(4, 16, 41, 5, codes(u8, 5, 2), bias=reals(5), constants=()),
    nbits(4, 32, 64, 5, reals(5, 2) + 8),
    nbits(4, 16, 32, 5, groups=i32(np.arange(32) % 2)),
    nbits(8, 64, 128, 33, codes(u8, 33, 2)),
    nbits(2, 32, 96, 16),
    case(
        "GatherBlockQuantized",
        *[codes(u8, 10, 24), IDS - 2, scales(10, 3), codes(u8, 10, 2)],
        block_size=16,
        constants=(0, 2, 3),
    ),
    case("GatherBlockQuantized", codes(u8, 8, 32), IDS, scales(8, 2), bits=8, block_size=16),
    case(
        "GatherBlockQuantized",
        *[codes(ml_dtypes.int4, 20, 10), IDS, scales(2, 10), codes(ml_dtypes.int4, 2, 10)],
        block_size=16,
        gather_axis=1,
        quantize_axis=0,
        constants=(0, 2, 3),
    ),
    case("DequantizeLinear", codes(np.int16, 3, 4), scales(4), codes(np.int16, 4), axis=1),
    case("QuantizeLinear", X, f32(0.001), np.uint16(1000)),
    case("QGemm", codes(u8, 8, 3), scales(), u8(9), weights(8, 5), scales(), i8(0), transA=1),
]


@pytest.mark.parametrize("built", [*FLOATS, *ATTENTIONS, *DECODERS, *WEIGHTS])
def test_agrees_with_onnxruntime(built):
    graph = built[0].graph
    if graph.node[0].op_type == "MultiHeadAttention":  # ONNX Runtime cannot infer the last type.
        graph.output[-1].type.tensor_type.elem_type = TensorProto.FLOAT
    assert_like_onnxruntime(*built)


def coded(*shape, dtype=u8):
    return codes(dtype, *shape), f32(0.031), dtype(100)


RESULT = f32(0.043), u8(90)


@pytest.mark.parametrize(
    "built",
    [
        case("QLinearAdd", *coded(3, 40), *coded(40), *RESULT),
        case("QLinearMul", *coded(3, 40, dtype=i8), *coded(3, 1, dtype=i8), f32(0.3)),
        case("QLinearSigmoid", *coded(99), f32(1 / 256), u8(0)),
        case("QLinearLeakyRelu", *coded(99), *RESULT, alpha=0.1),
        case("QLinearSoftmax", *coded(2, 3, 4), f32(1 / 256), u8(0), axis=1, opset_=13),
        case("QLinearSoftmax", *coded(2, 3, 4), f32(1 / 256), u8(0), axis=1, opset_=11),
        case("QLinearConcat", *RESULT, *coded(2, 3), *coded(2, 9), axis=1),
        case("QLinearWhere", reals(3, 9) > 0, *coded(3, 9), *coded(9), *RESULT),
        case("QLinearGlobalAveragePool", *coded(2, 4, 5, 6), *RESULT, channels_last=1),
        case("QLinearAveragePool", *coded(2, 4, 5, 6), *RESULT, kernel_shape=[3, 2], pads=[1] * 4),
        case(
            "QGemm",
            *[*coded(3, 8), weights(5, 8), scales(5), np.zeros(5, i8), i32(weights(5)) * 9],
            *RESULT,
            transB=1,
            alpha=0.5,
        ),
    ],
)
def test_quantized_results_are_within_a_step_of_onnxruntime(built):
    model, feeds = built
    [got], [expected] = onnxjit.InferenceSession(model).run(None, feeds), run_onnxruntime(*built)
    assert got.dtype == expected.dtype
    difference = np.abs(got.astype(int) - expected)
    assert difference.max() <= 1 and difference.mean() < 0.1


@pytest.mark.parametrize(
    "bits, block, blocks, columns, zero_points, level",
    [
        (4, 32, 3, 70, False, 4),
        (4, 128, 2, 32, True, 4),
        (8, 16, 5, 9, True, 4),
        (2, 16, 3, 40, False, 4),
        (4, 16, 3, 33, True, 0),
    ],
)
def test_block_products_serve_any_number_of_rows(
    target, bits, block, blocks, columns, zero_points, level
):
    def packed(x):
        x = np.pad(x, [(0, 0), (0, -x.shape[1] % (8 // bits))]).reshape(columns, -1, 8 // bits)
        return (x << np.arange(0, 8, bits)).sum(-1).astype(u8)

    depth = block * blocks
    values = codes(u8, columns, depth) >> 8 - bits
    values[0], values[1] = (1 << bits) - 1, 0
    zeros = codes(u8, columns, blocks) >> 8 - bits
    if not zero_points:
        zeros[:] = 1 << bits - 1
    steps = scales(columns, blocks).astype(ml_dtypes.bfloat16 if bits == 4 else f32).astype(f32)
    exact = (values - np.repeat(zeros, block, 1).astype(float)) * np.repeat(steps, block, 1)
    model, _ = node_model(
        "MatMulNBits",
        *[reals(1, depth), packed(values).reshape(columns, blocks, -1), steps],
        packed(zeros) if zero_points else None,
        K=depth,
        N=columns,
        bits=bits,
        block_size=block,
        accuracy_level=level,
        constants=range(1, 3 + zero_points),
        domain="com.microsoft",
        dynamic=True,
    )
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_value = depth
    session = onnxjit.InferenceSession(model)
    for rows in (1, 0, 15, 131):
        # Rounding to eight bits leaves these exact: each run holds integers that span 240.
        a = np.minimum(codes(u8, rows, depth), 240).astype(f32)
        a[:, ::16], a[:, 1::16] = 0, 240
        a -= np.minimum(codes(u8, rows, blocks), 240).repeat(block, 1)
        a *= f32(2) ** codes(ml_dtypes.int4, rows, blocks).astype(f32).repeat(block, 1)
        a[1:2, 5], a[2:3] = np.nan, 0
        assert_close(session.run(None, {"x0": a})[0], (a @ exact.T).astype(f32))


@pytest.mark.parametrize("rows, constants", [(33, (1, 2)), (33, (0, 1, 2))])
def test_rounded_activations_lose_less_than_symmetric_ones(rows, constants):
    a, packed, steps = reals(rows, 2048), codes(u8, 256, 64, 16), scales(256, 64)
    values = (packed[..., None] >> u8([0, 4]) & 15).reshape(256, 64, 32) - 8.0
    matrix = (values * steps[..., None]).reshape(256, 2048).T
    options = {"K": 2048, "N": 256, "block_size": 32, "accuracy_level": 4}
    model, feeds = node_model(
        "MatMulNBits", a, packed, steps, constants=constants, domain="com.microsoft", **options
    )
    [got] = onnxjit.InferenceSession(model).run(None, feeds)
    # The usual rounding, to 127 steps on either side of zero.
    runs = a.reshape(rows, 64, 32).astype(float)
    step = np.abs(runs).max(-1, keepdims=True) / 127
    symmetric = (np.rint(runs / step) * step).reshape(rows, 2048)
    assert np.std(got - a @ matrix) < np.std((symmetric - a) @ matrix)


def test_block_products_read_rows_that_are_unevenly_spaced():
    model = parse(
        """g (float[3, 5, 32] x) => (y) {
            turned = Transpose<perm=[1, 0, 2]>(x)
            y = com.microsoft.MatMulNBits<K=32, N=7, block_size=32>(turned, packed, steps)
        }""",
        packed=codes(u8, 7, 1, 16),
        steps=scales(7, 1),
    )
    assert_like_onnxruntime(model, {"x": reals(3, 5, 32)})


def test_packed_queries_keys_and_values_are_the_separate_ones():
    parts = reals(3, 2, 5, 2, 8)
    options = {"domain": "com.microsoft", "num_heads": 2}
    query, key, value = parts.reshape(3, 2, 5, 16)
    [expected] = run_onnxruntime(*node_model("MultiHeadAttention", query, key, value, **options))
    for inputs in ([np.stack(parts, 3)], [query, np.stack(parts[1:], 3)]):
        model, feeds = node_model("MultiHeadAttention", *inputs, **options)
        assert_close(onnxjit.InferenceSession(model).run(None, feeds)[0], expected)


@pytest.mark.parametrize(
    "built, error, message",
    [
        (case("Attention", X, *PROJECTION, num_heads=2, do_rotary=1), Unsupported, "do_rotary"),
        (case("Attention", X, *PROJECTION, i32([1, 2, 3]), num_heads=2), Fail, "batch of 2"),
        (case("BiasGelu", X, reals(5)), Fail, r"\[16\]"),
        (case("FusedConv", IMAGE, KERNELS, activation="Odd"), Unsupported, "Odd"),
        (case("RotaryEmbedding", X, np.int64([8]), *ANGLES), InvalidArgument, "12"),
        (grouped(1, 6, [7], *[None] * 5, f32([1])), Unsupported, "k_scale"),
        (grouped(1, 6, [7], sliding_window_cache=1), Unsupported, "sliding_window_cache"),
        (grouped(1, 2, [7]), Fail, "total_sequence_length is 7"),
        (grouped(1, 6, [7, 0]), InvalidArgument, "seqlens_k holds -1"),
        (nbits(3, 32, 32, 1), Unsupported, "bits"),
        (case("PagedAttention", X, num_heads=1), Unsupported, "GPU"),
        (case("QOrderedGelu", X, order_X=1), Unsupported, "GPU"),
        (case("EPContext", X, embed_mode=1), Unsupported, "original model"),
        (case("Conv", X, X, domain="com.microsoft.nchwc"), Unsupported, "ORT_ENABLE_EXTENDED"),
    ],
)
def test_refusals_name_the_cause(built, error, message):
    [(model, feeds)] = built.values
    with pytest.raises(error, match=message):
        onnxjit.InferenceSession(model).run(None, feeds)


def test_padded_chunks_of_a_prompt():
    """Only the rows of real tokens, and the places that they fill, have set values."""
    counts, lengths = i32([2, 3, 0]), i32([6, 3, 4])
    inputs = [reals(3, 3, 64), *reals(2, 3, 3, 32), *reals(2, 3, 2, 8, 16), lengths - 1, i32(6)]
    inputs += [*ANGLES, *[None] * 7, counts]
    options = {"num_heads": 4, "kv_num_heads": 2, "do_rotary": 1, "outputs": 3}
    model, feeds = node_model("GroupQueryAttention", *inputs, domain="com.microsoft", **options)
    got, expected = onnxjit.InferenceSession(model).run(None, feeds), run_onnxruntime(model, feeds)
    for row, (count, length) in enumerate(zip(counts, lengths, strict=True)):
        assert_close(got[0][row, :count], expected[0][row, :count])
        for cache in (1, 2):
            assert_close(got[cache][row, :, :length], expected[cache][row, :, :length])


def test_queries_and_keys_have_their_own_norms():
    query, key, value, gains = reals(1, 3, 64), reals(1, 3, 32), -reals(1, 3, 32), reals(2, 16)

    def normalized(x, gain, epsilon):
        heads = x.reshape(-1, 16)
        unit = heads / np.sqrt((heads * heads).mean(-1, keepdims=True) + f32(epsilon))
        return (unit * gain).reshape(x.shape)

    rest = [value, None, None, i32([2]), i32(3)]
    options = {"domain": "com.microsoft", "num_heads": 4, "kv_num_heads": 2, "outputs": 3}
    inputs, epsilons = [query, key, *rest, *[None] * 7, *gains], {"qk_norm_epsilon": 0.5}
    got = run_op("GroupQueryAttention", *inputs, k_norm_epsilon=2.0, **epsilons, **options)
    inputs = [normalized(query, gains[0], 0.5), normalized(key, gains[1], 2), *rest]
    expected = run_onnxruntime(*node_model("GroupQueryAttention", *inputs, **options))
    assert_close(got[0], expected[0])

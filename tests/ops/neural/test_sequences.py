"""Recurrent layers, attention and rotary embeddings."""

import numpy as np
import pytest

import onnxjit
from onnxjit.base.errors import Fail, InvalidArgument, InvalidGraph
from tests.ops.neural.checks import check, normal, run_reference
from tests.support import assert_close, parse, run_op

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def weights(op_type, directions=1):
    rows = GATES[op_type] * 5
    return (
        normal(directions, rows, 4),
        normal(directions, rows, 5) / 2,
        normal(directions, 2 * rows),
    )


@pytest.mark.parametrize(
    "op_type, attributes",
    [
        ("RNN", {"activations": ["Softsign", "Elu"], "activation_alpha": [0.5]}),
        ("GRU", {"clip": 0.8, "opset": 7}),
        ("GRU", {"linear_before_reset": 1}),
        ("LSTM", {"clip": 1.5}),
        ("LSTM", {"input_forget": 1}),
        (
            "LSTM",
            {
                "activations": [
                    "HardSigmoid",
                    "LeakyRelu",
                    "ScaledTanh",
                    "Sigmoid",
                    "Relu",
                    "Tanh",
                ],
                "activation_alpha": [0.3, 0.1, 1.2],
                "activation_beta": [0.4, 0.7],
            },
        ),
    ],
)
def test_both_directions_with_lengths(op_type, attributes):
    state = [normal(2, 3, 5)]
    if op_type == "LSTM":
        state += [normal(2, 3, 5) * 2, normal(2, 15)]
    inputs = normal(6, 3, 4), *weights(op_type, 2), np.int32([6, 2, 0]), *state
    outputs = 3 if op_type == "LSTM" else 2
    options = {"direction": "bidirectional", "hidden_size": 5, "constants": (1, 2, 3)}
    check(op_type, *inputs, others=[normal(9, 3, 4)], outputs=outputs, **options, **attributes)


@pytest.mark.parametrize("op_type", GATES)
@pytest.mark.parametrize("steps", [1, 4])
def test_reverse(op_type, steps):
    inputs = normal(steps, 2, 4), *weights(op_type)
    check(op_type, *inputs, direction="reverse", hidden_size=5, outputs=2)


def test_batch_first():
    inputs = normal(3, 6, 4), *weights("GRU")
    check("GRU", *inputs, layout=1, hidden_size=5, outputs=2, peer=run_reference)


def test_no_steps_leave_the_state_alone():
    state = normal(1, 2, 5)
    sequence, final = run_op("GRU", normal(0, 2, 4), *weights("GRU"), None, state, outputs=2)
    assert sequence.shape == (0, 1, 2, 5)
    assert_close(final, state)


@pytest.mark.parametrize(
    "more, attributes, error, message",
    [
        ((np.int32([7]),), {}, InvalidArgument, r"length 7 is outside \[0, 6\]"),
        ((), {"hidden_size": 4}, Fail, "W must have the shape"),
        ((), {"direction": "up"}, InvalidGraph, "directions"),
        ((), {"activations": ["Gelu", "Tanh"]}, InvalidGraph, "Gelu"),
    ],
)
def test_bad_layers_are_refused(more, attributes, error, message):
    with pytest.raises(error, match=message):
        run_op("GRU", normal(6, 1, 4), *weights("GRU"), *more, **attributes)


@pytest.mark.parametrize(
    "more, attributes",
    [
        ((), {"is_causal": 1}),
        ((normal(1, 30) > 0, normal(2, 2, 17, 8), normal(2, 2, 17, 6)), {"outputs": 3}),
        ((normal(2, 1, 1, 21), None, None, np.array([21, 3])), {"softcap": 2.0}),
        ((None, None, None, np.array([21, 3])), {"is_causal": 1, "left_window_size": 4}),
    ],
)
def test_attention_over_varying_lengths(more, attributes):
    inputs = normal(2, 4, 5, 8), normal(2, 2, 21, 8), normal(2, 2, 21, 6), *more
    others = [normal(2, 4, 1, 8), normal(2, 4, 37, 8)]
    check("Attention", *inputs, others=others, opset=25, peer=run_reference, **attributes)


def test_a_masked_row_is_zero_but_nan_in_the_data_shows():
    query, key = normal(1, 1, 2, 4), normal(1, 1, 3, 4)
    query[..., 0] = np.nan
    mask = np.array([[False] * 3, [True] * 3])
    got = run_op("Attention", query, key, key, mask, opset=23)
    assert_close(got[0, 0], np.float32([[0] * 4, [np.nan] * 4]))


def test_heads_must_divide():
    with pytest.raises(Fail, match="3 heads cannot share"):
        run_op("Attention", normal(1, 3, 2, 4), normal(1, 2, 2, 4), normal(1, 2, 2, 4), opset=23)


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("width", [8, 40])
def test_rotary_embedding(interleaved, width):
    cache, positions = normal(9, width // 2), np.array([[8, 0, 3], [1, 1, 2]])
    attributes = {"interleaved": interleaved, "rotary_embedding_dim": width, "num_heads": 2}
    inputs = normal(2, 3, 80), np.cos(cache), np.sin(cache), positions
    check("RotaryEmbedding", *inputs, opset=23, **attributes)


def test_a_position_past_the_cache_is_refused():
    inputs = normal(1, 1, 1, 4), normal(9, 2), normal(9, 2), np.array([[9]])
    with pytest.raises(InvalidArgument, match="index 9"):
        run_op("RotaryEmbedding", *inputs, opset=23)


@pytest.mark.parametrize("tokens", [0, 5])
def test_linear_attention(tokens):
    query, value = normal(2, tokens, 8) / 2, normal(2, tokens, 12)
    gates = -abs(normal(2, tokens, 16)), abs(normal(2, tokens, 1))
    heads = {"q_num_heads": 2, "kv_num_heads": 2, "v_num_heads": 4}
    inputs = query, query[::-1].copy(), value, normal(2, 4, 4, 3), *gates
    check("LinearAttention", *inputs, opset=29, outputs=3, peer=run_reference, **heads)


def test_attention_spelled_out_in_float16_rounds_once():
    model = parse("""g (float16[2,9,8] q, float16[2,8,20] k, float16[2,20,8] v, float16[20] mask)
        => (float16[2,9,8] y) {
            scores = MatMul(q, k)
            masked = Add(scores, mask)
            weights = Softmax(masked)
            y = MatMul(weights, v)
        }""")
    shapes = {"q": (2, 9, 8), "k": (2, 8, 20), "v": (2, 20, 8), "mask": (20,)}
    feeds = {name: normal(*shape, dtype=np.float16) for name, shape in shapes.items()}
    q, k, v, mask = (x.astype(np.float64) for x in feeds.values())
    weights = np.exp(q @ k + mask)
    expected = weights / weights.sum(-1, keepdims=True) @ v
    [got] = onnxjit.InferenceSession(model).run(None, feeds)
    np.testing.assert_allclose(got, expected, rtol=2**-11, atol=1e-6)

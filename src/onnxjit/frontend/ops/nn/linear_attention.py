"""Layers that carry a state of fixed size from one token to the next."""

from __future__ import annotations

from collections.abc import Sequence

from onnxjit import ir
from onnxjit.base.dtypes import FLOAT32
from onnxjit.base.errors import Fail, InvalidGraph
from onnxjit.frontend.ops.nn.activations import swish
from onnxjit.frontend.ops.nn.attention import default_scale, merge_heads, repeat_heads, split_heads
from onnxjit.frontend.ops.nn.normalization import wide
from onnxjit.frontend.ops.nn.window_geometry import fitted, per_channel
from onnxjit.frontend.ops.vision.interpolation import choose, total
from onnxjit.frontend.registry import op
from onnxjit.ir import Tensor, dims


@op("LinearAttention", since=27, widen=False)
def linear_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    past_state: Tensor | None = None,
    decay: Tensor | None = None,
    beta: Tensor | None = None,
    *,
    q_num_heads: int,
    kv_num_heads: int,
    chunk_size: int = 64,
    scale: float = 0.0,
    update_rule: str = "gated_delta",
    v_num_heads: int = 0,
    output_count: int = 2,
) -> list[Tensor]:
    choose("update_rule", update_rule, ("linear", "gated", "delta", "gated_delta"))
    for name, given, word in (("decay", decay, "gated"), ("beta", beta, "delta")):
        if (given is None) == (word in update_rule):
            need = "needs" if given is None else "does not take"
            raise InvalidGraph(f'the update_rule "{update_rule}" {need} the input {name}')
    if v_num_heads and q_num_heads != kv_num_heads:
        raise InvalidGraph("with v_num_heads, q_num_heads must equal kv_num_heads")
    heads = v_num_heads or kv_num_heads
    queries = repeat_heads(split_heads(wide(query), q_num_heads), v_num_heads or q_num_heads)
    batch, query_heads, tokens, head_dim = queries.shape
    keys = repeat_heads(split_heads(wide(key), kv_num_heads), heads)
    keys = fitted("the key's heads", keys, (batch, heads, tokens, head_dim))
    values = split_heads(wide(value), heads)
    values = fitted("the value's heads", values, (batch, heads, tokens, values.shape[3]))
    shape = (batch, heads, head_dim, values.shape[3])
    start = ir.full(shape, 0, FLOAT32) if past_state is None else wide(past_state)
    start = fitted("past_state", start, shape)
    state_type = (query if past_state is None else past_state).dtype
    kept = None if decay is None else ir.exp(split_heads(wide(decay), heads)).broadcast(keys.shape)
    rates = None if beta is None else wide(beta).broadcast((batch, tokens, heads)).transposed

    def advance(token: Tensor, state: Sequence[Tensor]) -> ir.Iteration:
        def column(sequence: Tensor) -> Tensor:
            return ir.take(sequence, token, 2).unsqueeze(-1)

        memory = state[0] if kept is None else state[0] * column(kept)
        update = ir.take(values, token, 2)
        if rates is not None:
            update = column(rates) * (update - (memory * column(keys)).sum(2))
        memory = memory + column(keys) * update.unsqueeze(2)
        read = (repeat_heads(memory, query_heads) * column(queries)).sum(2)
        snapshots = [memory.cast(state_type)] if output_count > 2 else []
        return ir.Iteration([memory], [read * (scale or default_scale(queries)), *snapshots])

    if tokens < 1:
        empty = [
            ir.full((0, batch, count, *shape[2:]), 0, state_type) for count in (query_heads, heads)
        ]
        whole = ir.Iteration([start], [empty[0].at(3, 0), empty[1]])
    else:
        whole = ir.loop(tokens, [start], advance)
    output, *snapshots = whole.stacked
    return [
        merge_heads(output.move_axis(0, 2)).cast(query.dtype),
        whole.state[0].cast(state_type),
        *(each.move_axis(0, 1) for each in snapshots),
    ]


@op("CausalConvWithState", since=27)
def causal_conv_with_state(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    past_state: Tensor | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
) -> list[Tensor]:
    choose("activation", activation, ("none", "silu", "swish"))
    if x.rank != 3 or weights.rank != 3 or weights.shape[2] < 1 or dilation < 1:
        raise Fail(f"cannot convolve {x} with the weights {weights} at the dilation {dilation}")
    (batch, channels, length), taps = x.shape, weights.shape[2]
    weights, history = fitted("weight", weights, (channels, 1, taps)), (taps - 1) * dilation
    shape = (batch, channels, history)
    past = ir.full(shape, 0, x.dtype) if past_state is None else past_state
    samples = ir.concat([fitted("past_state", past, shape), x], 2)
    if taps <= 8:
        shifted = (samples.slice(2, tap * dilation, length) for tap in range(dims.pin(taps)))
        y = total(each * weights.at(2, tap) for tap, each in enumerate(shifted))
    else:
        every_tap = (batch, channels, taps, length)
        spread = ir.reindex(samples, every_tap, lambda n, c, tap, t: (n, c, t + tap * dilation))
        y = (spread * weights.transposed).sum(2)
    y = y if bias is None else y + per_channel(bias, y)
    return [y if activation == "none" else swish(y), samples.slice(2, length, history)]

"""Scaled dot-product attention. The functions work on [batch, heads, tokens, head_dim]."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

from onnxjit import ir
from onnxjit.base.dtypes import BOOL, FLOAT64, INT64, from_number
from onnxjit.base.errors import Fail, InvalidGraph
from onnxjit.frontend.ops.nn.normalization import wide
from onnxjit.frontend.ops.nn.window_geometry import fitted
from onnxjit.frontend.registry import op
from onnxjit.ir import Dim, Tensor, dims


def split_heads(x: Tensor, heads: int) -> Tensor:
    """[batch, tokens, heads * head_dim] as [batch, heads, tokens, head_dim]."""
    if x.rank != 3 or heads < 1 or not dims.same(x.shape[2] % heads, 0):
        raise Fail(f"cannot split {x} into {heads} heads")
    return x.reshape((*x.shape[:2], heads, x.shape[2] // heads)).move_axis(2, 1)


def merge_heads(x: Tensor) -> Tensor:
    batch, heads, tokens, head_dim = x.shape
    return x.move_axis(1, 2).reshape((batch, tokens, heads * head_dim))


def repeat_heads(x: Tensor, heads: Dim) -> Tensor:
    """Let neighbouring heads share each entry of axis 1."""
    if dims.same(x.shape[1], heads):
        return x
    if x.shape[1] < 1 or not dims.same(heads % x.shape[1], 0):
        raise Fail(f"{dims.hint(heads)} heads cannot share the heads of {x} evenly")
    group = heads // x.shape[1]
    shape = (x.shape[0], heads, *x.shape[2:])
    return ir.reindex(x, shape, lambda batch, head, *rest: (batch, head // group, *rest))


def scaled_scores(query: Tensor, key: Tensor, scale: float | None = None) -> Tensor:
    """[batch, heads, queries, keys]. The default scale is `1 / sqrt(head_dim)`."""
    if query.rank != 4 or key.rank != 4:
        raise Fail(f"the query {query} and the key {key} must have rank 4")
    scores = query @ repeat_heads(key, query.shape[1]).transposed
    return scores * (default_scale(query) if scale is None else scale)


def default_scale(query: Tensor) -> Tensor | float:
    head_dim = query.shape[-1]
    if isinstance(head_dim, int):
        return 1 / math.sqrt(max(head_dim, 1))
    return 1 / ir.sqrt(ir.as_tensor(dims.maximum(head_dim, 1), query.dtype))


def band(
    queries: Dim, keys: Dim, offset: Tensor | Dim, *, left: int = -1, right: int = -1
) -> Tensor | None:
    """Which keys lie at most `left` before and `right` after each query; -1 is no limit.

    The first query is at the position `offset`: a size, or an int64 vector over the batch.
    A causal mask has `right=0`.
    """
    if left < 0 and right < 0:
        return None
    if isinstance(offset, Tensor):
        lead = ir.from_index((queries, keys), lambda query, key: key - query)
        lead = lead - offset.reshape((offset.size, 1, 1, 1))
    else:
        lead = ir.from_index((queries, keys), lambda query, key: key - query - offset)
    return all_of(lead >= -left if left >= 0 else None, lead <= right if right >= 0 else None)


def all_of(*conditions: Tensor | None) -> Tensor | None:
    given = [each for each in conditions if each is not None]
    return reduce(operator.and_, given) if given else None


@dataclass(frozen=True)
class AttentionResult:
    """The result of `attend` and its intermediates. One that nobody reads costs nothing."""

    scores: Tensor
    capped: Tensor
    masked: Tensor
    weights: Tensor
    output: Tensor


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    scale: float | None = None,
    softcap: float = 0.0,
    bias: Tensor | None = None,
    allowed: Tensor | None = None,
    zero_empty_rows: bool = False,
) -> AttentionResult:
    """Attend with `bias` added to the scores, to the keys that are `allowed`.

    Both broadcast to [batch, heads, queries, keys]. Keys and values may have fewer heads than
    queries. A query that the two leave no key gives NaN, or zeros with `zero_empty_rows`.
    """
    scores = scaled_scores(query, key, scale)
    capped = ir.tanh(scores / softcap) * softcap if softcap > 0 else scores
    masked = capped if bias is None else capped + bias.broadcast(scores.shape)
    if allowed is not None:
        masked = ir.where(allowed.broadcast(scores.shape), masked, -math.inf)
    weights = ir.softmax(masked, -1)
    output = weights @ repeat_heads(value, query.shape[1])
    visible = all_of(allowed, None if bias is None else ~ir.equal(bias, -math.inf))
    if zero_empty_rows and visible is not None:
        # The mask decides, and not the weights, so that a NaN in the data still shows.
        sees = visible.cast(scores.dtype).max(-1, keepdims=True) > 0 if visible.rank else visible
        weights, output = ir.where(sees, weights, 0), ir.where(sees, output, 0)
    return AttentionResult(scores, capped, masked, weights, output)


@op("Attention", since=23, widen=False)
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    key_lengths: Tensor | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 0,
) -> list[Tensor]:
    if min(left_window_size, right_window_size) < -1:
        raise InvalidGraph(f"a window of ({left_window_size}, {right_window_size}) is negative")
    if qk_matmul_output_mode not in range(4):
        raise InvalidGraph(f"qk_matmul_output_mode must be 0 to 3, not {qk_matmul_output_mode}")
    if not query.rank == key.rank == value.rank or query.rank not in (3, 4):
        raise Fail(f"{query}, {key} and {value} must all have rank 3, or all rank 4")
    packed = query.rank == 3
    if packed:
        query = split_heads(query, q_num_heads)
        key, value = split_heads(key, kv_num_heads), split_heads(value, kv_num_heads)

    offset: Tensor | Dim = 0
    if past_key is not None and past_value is not None and key_lengths is None:
        key, value = ir.concat([past_key, key], 2), ir.concat([past_value, value], 2)
        offset = past_key.shape[2]
    elif past_key is not None or past_value is not None:
        raise InvalidGraph("past_key and past_value go together, and without nonpad_kv_seqlen")
    queries, keys = query.shape[2], key.shape[2]
    conditions = []
    if key_lengths is not None:
        lengths = key_lengths.cast(INT64).reshape((query.shape[0], 1, 1, 1))
        conditions.append(ir.arange(keys) < lengths)
        offset = lengths - queries

    dtype = FLOAT64 if softmax_precision == FLOAT64.number else wide(query).dtype
    bias = None
    if mask is not None and mask.dtype is BOOL:
        conditions.append(_extended(mask, keys, False))
    elif mask is not None:
        bias = _extended(mask.cast(dtype), keys, -math.inf)
    right = 0 if is_causal else right_window_size
    result = attend(
        query.cast(dtype),
        key.cast(dtype),
        value.cast(dtype),
        scale=scale,
        softcap=softcap,
        bias=bias,
        allowed=all_of(
            *conditions, band(queries, keys, offset, left=left_window_size, right=right)
        ),
        zero_empty_rows=mask is not None or key_lengths is not None or left_window_size >= 0,
    )
    output = merge_heads(result.output) if packed else result.output
    intermediates = result.scores, result.capped, result.masked, result.weights
    intermediate = intermediates[qk_matmul_output_mode]
    return [output.cast(query.dtype), key, value, intermediate.cast(query.dtype)]


def _extended(mask: Tensor, keys: Dim, fill: float) -> Tensor:
    """Hide the keys past the end of a short mask."""
    if mask.rank == 0 or dims.same(mask.shape[-1], keys) or mask.shape[-1] > keys:
        return mask
    return ir.pad(mask, [*[(0, 0)] * (mask.rank - 1), (0, keys - mask.shape[-1])], fill)


Modifier = Callable[[Tensor], Sequence[Tensor]]


@op("FlexAttention", domain="ai.onnx.preview", widen=False)
def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    prob_mod: Modifier | None = None,
    scale: float | None = None,
    score_mod: Modifier | None = None,
    softmax_precision: int = 0,
) -> Tensor:
    seen = from_number(softmax_precision) if softmax_precision else wide(query).dtype
    dtype = FLOAT64 if seen is FLOAT64 else wide(query).dtype

    if {query.rank, key.rank, value.rank} != {4}:
        raise Fail(f"the query, key and value need four axes, and are {query}, {key} and {value}")

    def modified(x: Tensor, modifier: Modifier | None) -> Tensor:
        if modifier is None:
            return x
        results = modifier(x.cast(seen))
        if len(results) != 1 or results[0].dtype is not seen:
            raise InvalidGraph(f"a modifier must return one tensor of {seen}, not {list(results)}")
        return fitted("a modifier's result", results[0], x.shape).cast(dtype)

    scores = modified(scaled_scores(query.cast(dtype), key.cast(dtype), scale), score_mod)
    weights = modified(ir.softmax(scores, -1), prob_mod)
    return (weights @ repeat_heads(value.cast(dtype), query.shape[1])).cast(query.dtype)

"""Attention as decoders use it: grouped heads, a cache of keys and values, and rotary positions."""

from __future__ import annotations

from onnxjit import ir
from onnxjit.base.dtypes import INT64
from onnxjit.base.errors import Fail, InvalidArgument, InvalidGraph
from onnxjit.frontend.ops.contrib.common import contrib, floating, refuse, shaped, split
from onnxjit.frontend.ops.contrib.normalization import rows_of
from onnxjit.frontend.ops.nn.attention import attend, band, merge_heads, repeat_heads, split_heads
from onnxjit.frontend.ops.nn.normalization import affine
from onnxjit.frontend.ops.nn.rotary import rotate
from onnxjit.ir import Dim, Tensor, dims
from onnxjit.ir.primitives import views

_LAST_IN_RANGE = ir.Check(InvalidArgument, "seqlens_k holds {value}, outside a total of {limit}")
_COUNT_IN_RANGE = ir.Check(
    InvalidArgument, "query_seqlens holds {value}, which does not fit seqlens_k or {limit} tokens"
)


@contrib("RotaryEmbedding")
def rotary_embedding(
    x: Tensor,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Tensor:
    refuse(is_packed_batching=is_packed_batching, scale=scale != 1)
    pairs = shaped("cos_cache", cos, None, None).shape[1]
    if rotary_embedding_dim:
        pairs = rotary_embedding_dim // 2
        cos, sin = cos.slice(1, 0, pairs), sin.slice(1, 0, pairs)
    heads = floating(x)
    if x.rank != 4:
        hidden = shaped("the input", x, None, None, None).shape[2]
        heads = split_heads(x, num_heads or dims.pin(hidden // (2 * pairs)))
    if positions.rank < 2:
        positions = positions.cast(INT64).reshape(()) + ir.arange(heads.shape[2])
    angles = rows_of(cos, positions), rows_of(sin, positions)
    rotated = rotate(heads, *angles, interleaved=bool(interleaved))
    return rotated if x.rank == 4 else merge_heads(rotated)


def _appended(past: Tensor | None, new: Tensor, start: Tensor, capacity: Dim) -> Tensor:
    """A cache that has `new` from each sequence's `start` on, `past` before, and zeros behind."""
    batch, heads, tokens, head_dim = new.shape
    shape = (batch, heads, capacity, head_dim)
    # Where each position of the cache lies among the new tokens.
    offsets = ir.arange(capacity).unsqueeze(1) - start.reshape((batch, 1, 1, 1))
    cache = ir.reindex(new, shape, lambda entry, head, _, channel: (entry, head, offsets, channel))
    cache = ir.where(offsets < tokens, cache, 0)
    if past is None:
        return cache
    past = shaped("the past", past, batch, heads, None, head_dim)
    room = capacity - past.shape[2]
    padded = ir.pad(past, [(0, 0), (0, 0), (0, room), (0, 0)])
    # In row-major order, attention can read the output itself.
    return views.store(ir.where(offsets < 0, padded, cache))


def _with_sink(scores: Tensor, sink: Tensor) -> Tensor:
    """Softmax beside one more score for each head, whose weight goes nowhere."""
    largest = ir.maximum(scores.max(-1, keepdims=True), sink)
    weights = ir.exp(scores - largest)
    return weights / (weights.sum(-1, keepdims=True) + ir.exp(sink - largest))


def _normalized(x: Tensor, weight: Tensor | None, epsilon: float) -> Tensor:
    return x if weight is None else affine(ir.normalize(x, -1, epsilon, center=False), weight)


@contrib("GroupQueryAttention")
class GroupQueryAttention:
    def __init__(
        self,
        *,
        num_heads: int,
        kv_num_heads: int,
        causal: int = 1,
        do_rotary: int = 0,
        k_norm_epsilon: float = 0.0,
        k_quant_type: str = "NONE",
        local_window_size: int = -1,
        q_norm_epsilon: float = 0.0,
        qk_norm_epsilon: float = 1e-6,
        qk_output: int = 0,
        rotary_interleaved: int = 0,
        scale: float = 0.0,
        sliding_window_cache: int = 0,
        smooth_softmax: int = -1,
        softcap: float = 0.0,
        v_quant_type: str = "NONE",
    ) -> None:
        refuse(
            k_quant_type=k_quant_type != "NONE",
            v_quant_type=v_quant_type != "NONE",
            sliding_window_cache=sliding_window_cache,
        )
        if min(num_heads, kv_num_heads) < 1 or num_heads % kv_num_heads:
            raise InvalidGraph(f"{num_heads} heads cannot share {kv_num_heads} heads evenly")
        self.heads, self.shared_heads = num_heads, kv_num_heads
        self.causal, self.window = causal, local_window_size
        self.rotary, self.interleaved = do_rotary, bool(rotary_interleaved)
        self.scale, self.softcap, self.smooth = scale or None, softcap, smooth_softmax == 1
        self.query_epsilon = q_norm_epsilon or qk_norm_epsilon
        self.key_epsilon, self.qk_output = k_norm_epsilon or qk_norm_epsilon, qk_output

    def _in_heads(self, query: Tensor, key: Tensor | None, value: Tensor | None) -> list[Tensor]:
        counts = (self.heads, self.shared_heads, self.shared_heads)
        batch, tokens, width = shaped("query", floating(query), None, None, None).shape
        if key is None and value is None:
            parts = split(query, [width // sum(counts) * count for count in counts])
        elif key is None or value is None:
            raise InvalidGraph("key and value go together")
        else:
            parts = [query, *(shaped("key or value", x, batch, tokens, None) for x in (key, value))]
        return [split_heads(x, count) for x, count in zip(parts, counts, strict=True)]

    def __call__(
        self,
        query: Tensor,
        key: Tensor | None = None,
        value: Tensor | None = None,
        past_key: Tensor | None = None,
        past_value: Tensor | None = None,
        last_positions: Tensor | None = None,
        total_length: Tensor | None = None,
        cos: Tensor | None = None,
        sin: Tensor | None = None,
        positions: Tensor | None = None,
        bias: Tensor | None = None,
        sink: Tensor | None = None,
        k_scale: Tensor | None = None,
        v_scale: Tensor | None = None,
        query_norm: Tensor | None = None,
        key_norm: Tensor | None = None,
        query_lengths: Tensor | None = None,
    ) -> list[Tensor | None]:
        refuse(k_scale=k_scale, v_scale=v_scale)
        if last_positions is None or total_length is None:
            raise InvalidGraph("seqlens_k and total_sequence_length are required")
        query, key, value = self._in_heads(query, key, value)
        query = _normalized(query, query_norm, self.query_epsilon)
        key = _normalized(key, key_norm, self.key_epsilon)
        batch, _, tokens, _ = query.shape
        total = total_length.dim()
        cached: Dim = 0
        if past_key is not None:
            cached = shaped("past_key", past_key, None, None, None, None).shape[2]
        if not (tokens if query_lengths is None else 1) <= total <= cached + tokens:
            raise Fail(
                f"total_sequence_length is {dims.hint(total)}, with {dims.hint(tokens)} new tokens "
                f"and room for {dims.hint(cached)} earlier ones"
            )
        last = last_positions.cast(INT64).reshape((batch,))
        last = ir.require(last, (last >= 0) & (last < total), _LAST_IN_RANGE, total)
        # A first prompt may be padded on the right, and then has fewer tokens than positions.
        start = ir.maximum(last + 1 - tokens, 0)
        if query_lengths is not None:
            # What follows the tokens of a padded chunk lies past `last`, where nothing is set.
            counts = query_lengths.cast(INT64).reshape((batch,))
            fits = (counts >= 0) & (counts <= ir.minimum(last + 1, tokens))
            start = last + 1 - ir.require(counts, fits, _COUNT_IN_RANGE, tokens)

        if self.rotary:
            if cos is None or sin is None:
                raise InvalidGraph("do_rotary needs cos_cache and sin_cache")
            if positions is None:
                positions = start.unsqueeze(1) + ir.arange(tokens)
                if query_lengths is not None:
                    positions = ir.minimum(positions, last.unsqueeze(1))
            angles = rows_of(cos, positions), rows_of(sin, positions)
            query, key = (rotate(x, *angles, interleaved=self.interleaved) for x in (query, key))
        capacity = total if total >= cached else cached
        caches = [
            _appended(*pair, start, capacity) for pair in ((past_key, key), (past_value, value))
        ]
        key, value = (cache.slice(2, 0, total) for cache in caches)

        left = self.window - 1 if self.window > 0 else -1
        present = ir.arange(total) <= last.reshape((batch, 1, 1, 1))
        allowed = band(tokens, total, start, left=left, right=0) if self.causal else present
        result = attend(
            query, key, value, scale=self.scale, softcap=self.softcap, bias=bias, allowed=allowed
        )
        weights, output = result.weights, result.output
        if sink is not None or self.smooth:
            sink = ir.full([self.heads], 0, query.dtype) if sink is None else sink
            weights = _with_sink(result.masked, sink.reshape((self.heads, 1, 1)))
            output = weights @ repeat_heads(value, self.heads)
        return [merge_heads(output), *caches, {1: result.masked, 2: weights}.get(self.qk_output)]

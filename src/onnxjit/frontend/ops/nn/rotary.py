"""Rotary position embeddings."""

from __future__ import annotations

from onnxjit import ir
from onnxjit.base.errors import Fail
from onnxjit.frontend.ops.nn.attention import merge_heads, split_heads
from onnxjit.frontend.registry import op
from onnxjit.ir import Tensor, dims


def rotate(x: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False) -> Tensor:
    """Rotate pairs of elements of [batch, heads, tokens, head_dim].

    The angles broadcast to [batch, tokens, pairs]. Elements past `2 * pairs` stay as they are.
    """
    batch, heads, tokens, head_dim = x.shape
    if cos.rank == 0 or 2 * cos.shape[-1] > head_dim:
        raise Fail(f"the angles {cos} do not fit heads of {dims.hint(head_dim)} elements")
    pairs = cos.shape[-1]
    cos, sin = (each.broadcast((batch, tokens, pairs)).unsqueeze(1) for each in (cos, sin))
    # The two members of a pair get an axis of their own, along which a flip swaps them.
    member = -1 if interleaved else -2
    paired = (batch, heads, tokens, *((pairs, 2) if interleaved else (2, pairs)))
    head = x.slice(3, 0, 2 * pairs).reshape(paired)
    sign = ir.constant([-1, 1] if interleaved else [[-1], [1]], x.dtype)
    partner = head.slice(member, 1, 2, -1)
    rotated = head * cos.unsqueeze(member) + partner * (sin.unsqueeze(member) * sign)
    rotated = rotated.reshape((batch, heads, tokens, 2 * pairs))
    return ir.concat([rotated, x.slice(3, 2 * pairs, head_dim - 2 * pairs)], 3)


def at_positions(cache: Tensor, positions: Tensor) -> Tensor:
    """Look rows of [positions, pairs] up. A position outside the cache fails the run."""
    if cache.rank != 2:
        raise Fail(f"with position_ids, the cache must have rank 2, and it is {cache}")
    return ir.take(cache, ir.check_index(positions, cache.shape[0]), 0)


@op("RotaryEmbedding", since=23)
def rotary_embedding(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    heads = x if x.rank == 4 else split_heads(x, num_heads)
    if positions is not None:
        cos, sin = at_positions(cos, positions), at_positions(sin, positions)
    width = rotary_embedding_dim or heads.shape[3]
    if cos.rank == 0 or not dims.same(2 * cos.shape[-1], width):
        raise Fail(f"rotating {dims.hint(width)} elements takes half as many angles, not {cos}")
    pairs = width // 2
    cos = cos.broadcast((*cos.shape[:-1], pairs))
    rotated = rotate(heads, cos, sin, interleaved=bool(interleaved))
    return rotated if x.rank == 4 else merge_heads(rotated)

"""Attention as encoders use it, with padding masks that lower scores by a finite amount."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onnxjit import ir
from onnxjit.base.dtypes import INT64
from onnxjit.base.errors import Fail, InvalidGraph, Unsupported
from onnxjit.frontend.ops.contrib.common import contrib, floating, plus, refuse, shaped, split
from onnxjit.frontend.ops.contrib.dynamic import matmul_integer_to_float
from onnxjit.frontend.ops.nn.attention import (
    AttentionResult,
    attend,
    band,
    merge_heads,
    split_heads,
)
from onnxjit.ir import Dim, Tensor, dims

_MASKED = -10000.0


def _visible(mask: Tensor, batch: Dim, queries: Dim, keys: Dim) -> Tensor:
    """Any of the forms of a padding mask, as bools that broadcast to the scores."""
    if mask.rank == 1:
        limits, positions = mask.cast(INT64).reshape((mask.size, 1, 1, 1)), ir.arange(keys)
        if dims.same(mask.size, batch):
            return positions < limits
        if dims.same(mask.size, 2 * batch):
            before_end = positions < limits.slice(0, 0, batch)
            return before_end & (positions >= limits.slice(0, batch, batch))
        if dims.same(mask.size, 3 * batch + 2):
            return positions < limits.slice(0, 0, batch)
    elif mask.rank == 2:
        return (mask > 0).broadcast((batch, keys)).reshape((batch, 1, 1, keys))
    elif mask.rank == 3:
        return (mask > 0).broadcast((batch, queries, keys)).unsqueeze(1)
    elif mask.rank == 4:
        raise Unsupported(f"a mask of rank 4, such as {mask}, is not implemented")
    raise Fail(f"the mask {mask} does not fit a batch of {dims.hint(batch)}")


def _attend(
    heads: Sequence[Tensor],
    past: Sequence[Tensor],
    mask: Tensor | None,
    bias: Tensor | None,
    *,
    masked: float,
    scale: float,
    causal: int,
) -> tuple[AttentionResult, Tensor, Tensor]:
    """Attend over the past and the new tokens; also return all the keys and values."""
    query, key, value = heads
    if past:
        key, value = ir.concat([past[0], key], 2), ir.concat([past[1], value], 2)
    batch, queries, keys = query.shape[0], query.shape[2], key.shape[2]
    if mask is not None:
        penalty = ir.where(_visible(mask, batch, queries, keys), 0, ir.constant(masked, key.dtype))
        bias = penalty if bias is None else bias + penalty
    allowed = band(queries, keys, keys - queries, right=0) if causal else None
    return attend(query, key, value, scale=scale or None, bias=bias, allowed=allowed), key, value


def _self_attention(
    projected: Tensor,
    mask: Tensor | None,
    past: Tensor | None,
    bias: Tensor | None,
    *,
    sizes: Sequence[Dim] = (),
    heads: int,
    masked: float,
    scale: float,
    causal: int,
    output_count: int,
) -> list[Tensor]:
    sizes = sizes or [projected.shape[-1] // 3] * 3
    if len(sizes) != 3:
        raise InvalidGraph(f"qkv_hidden_sizes must be three sizes, and is {list(sizes)}")
    parts = [split_heads(part, heads) for part in split(projected, sizes)]
    cache = []
    if past is not None:
        past = shaped("past", past, 2, None, heads, None, None)
        cache = [past.at(0, 0), past.at(0, 1)]
    result, key, value = _attend(
        parts, cache, mask, bias, masked=masked, scale=scale, causal=causal
    )
    output = merge_heads(result.output)
    return [output, ir.stack([key, value])] if output_count > 1 else [output]


@contrib("Attention")
def attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = _MASKED,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Sequence[int] = (),
    scale: float = 0.0,
    unidirectional: int = 0,
    output_count: int = 1,
) -> list[Tensor]:
    refuse(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    return _self_attention(
        plus(floating(x) @ shaped("weights", weights, None, None), bias),
        mask,
        past,
        attention_bias,
        sizes=qkv_hidden_sizes,
        heads=num_heads,
        masked=mask_filter_value,
        scale=scale,
        causal=unidirectional,
        output_count=output_count,
    )


@contrib("QAttention")
def quantized_attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    mask: Tensor | None = None,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    past: Tensor | None = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = _MASKED,
    past_present_share_buffer: int = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
    output_count: int = 1,
) -> list[Tensor]:
    refuse(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    weights = shaped("weight", weights, None, None)
    return _self_attention(
        matmul_integer_to_float(x, weights, x_scale, weight_scale, x_zero, weight_zero, bias),
        mask,
        past,
        None,
        heads=num_heads,
        masked=mask_filter_value,
        scale=scale,
        causal=unidirectional,
        output_count=output_count,
    )


def _separate(query: Tensor, key: Tensor | None, value: Tensor | None, heads: int) -> list[Tensor]:
    """Each as [batch, heads, tokens, head_dim], from any of the ways to pack them."""

    def unpacked(name: str, x: Tensor, count: int) -> list[Tensor]:
        x = shaped(name, x, None, None, heads, count, None)
        return [x.at(3, number).move_axis(2, 1) for number in range(count)]

    if key is None:
        return unpacked("a query without a key", query, 3)
    if value is None:
        return [split_heads(query, heads), *unpacked("a key without a value", key, 2)]
    return [
        split_heads(query, heads),
        *(x if x.rank == 4 else split_heads(x, heads) for x in (key, value)),
    ]


@contrib("MultiHeadAttention")
def multi_head_attention(
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = _MASKED,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> list[Tensor]:
    parts = _separate(floating(query), key, value, num_heads)
    if bias is not None:
        biases = split(shaped("bias", bias, None), [num_heads * x.shape[3] for x in parts])
        # Keys and values that come in heads are a cache, to which the bias was added before.
        for number in range(1 if key is not None and key.rank == 4 else 3):
            parts[number] += biases[number].reshape((num_heads, 1, parts[number].shape[3]))
    past = [x for x in (past_key, past_value) if x is not None]
    if len(past) == 1:
        raise InvalidGraph("past_key and past_value go together")
    result, keys, values = _attend(
        parts,
        past,
        mask,
        attention_bias,
        masked=mask_filter_value,
        scale=scale,
        causal=unidirectional,
    )
    scores = ir.maximum(result.masked, float(np.finfo(query.dtype.numpy).min))
    return [merge_heads(result.output), keys, values, scores]

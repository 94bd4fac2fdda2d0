"""Linear quantization, and matmuls and convolutions of quantized operands."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from onnxjit.base.dtypes import FLOAT32, INT8, INT32, UINT8, DType
from onnxjit.base.errors import InvalidGraph
from onnxjit.ir import evaluator
from onnxjit.ir.dims import Dim, product
from onnxjit.ir.primitives import elementwise, leaves, linalg, views
from onnxjit.ir.tensor import Operand, Primitive, Role, Tensor, node

# A float32 holds the sum of this many products of two bytes exactly.
_MAX_EXACT_FLOAT_K = (1 << 24) // 255**2


def is_zero(x: Tensor) -> bool:
    """Whether `x` is a constant of zeros."""
    x = views.base(x)
    return x.foldable and not evaluator.evaluate([x])[0].astype("float64").any()


def saturate(x: Tensor, zero_point: Tensor) -> Tensor:
    """Round floats, add the integer `zero_point`, and clamp to its type."""
    dtype, x = zero_point.dtype, elementwise.round_even(x)
    if not is_zero(zero_point):
        x += zero_point.cast(x.dtype)
    return (elementwise.clip(x, dtype.lowest, dtype.highest) if dtype.is_narrow else x).cast(dtype)


def quantize(x: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
    return saturate(x / scale, zero_point)


def dequantize(x: Tensor, scale: Tensor, zero_point: Tensor | None = None) -> Tensor:
    """In float32. Rewrites know this form."""
    values = x.cast(FLOAT32)
    if zero_point is not None and not is_zero(zero_point):
        values -= zero_point.cast(FLOAT32)
    return values * scale.cast(FLOAT32)


def unpack(packed: Tensor, bits: int) -> Tensor:
    """Split the bytes along the last axis into values of `bits` bits, the lowest first."""
    if bits == 8:
        return packed
    shifts = leaves.constant(range(0, 8, bits), UINT8)
    values = (packed.unsqueeze(-1) >> shifts) & ((1 << bits) - 1)
    return values.reshape((*packed.shape[:-1], packed.shape[-1] * (8 // bits)))


def pack(values: Tensor, bits: int) -> Tensor:
    """The inverse of `unpack`."""
    per_byte, count = 8 // bits, values.shape[-1] * bits // 8
    first, *others = (values.slice(-1, i, count, per_byte) << (i * bits) for i in range(per_byte))
    return sum(others, first)


def repeat(x: Tensor, axis: int, times: Dim, size: Dim) -> Tensor:
    """Repeat each element along `axis`, and keep the first `size` of the results."""
    axis = x.axis(axis)
    shape = (*x.shape[:axis], size, *x.shape[axis + 1 :])
    return views.reindex(x, shape, lambda *i: (*i[:axis], i[axis] // times, *i[axis + 1 :]))


# Integer matmuls take uint8 on the left and int8 on the right, as processors do, and accumulate in
# int32. Other signs and zero points become element-wise work around them.


def _expand_integer_matmul(tensor: Tensor) -> Tensor:
    a, b = tensor.inputs
    return a.cast(INT32) @ b.cast(INT32)


def _expand_integer_convolution(tensor: Tensor) -> Tensor:
    x, weights = tensor.inputs
    return linalg.convolve_by_matmul(x.cast(INT32), weights.cast(INT32), tensor.attrs["window"])


# The shapes are those of `matmul`, and of a `convolution` whose input is already padded.
INTEGER_MATMUL = Primitive(
    "integer_matmul", Role.ANCHOR, expand=_expand_integer_matmul, in_memory=(0, 1)
)
INTEGER_CONVOLUTION = Primitive(
    "integer_convolution", Role.ANCHOR, expand=_expand_integer_convolution, in_memory=(0, 1)
)


def _as_bytes(dtype: DType, x: Tensor, zero_point: Tensor | None) -> tuple[Tensor, Tensor]:
    """Move both by 128 if their sign is not that of `dtype`, which keeps their difference."""
    zero_point = leaves.constant(0, x.dtype) if zero_point is None else zero_point
    if x.dtype not in (INT8, UINT8) or zero_point.dtype is not x.dtype:
        raise InvalidGraph(f"{x} and its zero point {zero_point} must both be int8 or uint8")
    if x.dtype is dtype:
        return x, zero_point
    x, zero_point = ((each.bitcast(UINT8) ^ 128).bitcast(dtype) for each in (x, zero_point))
    return x, zero_point


def _byte_matmul(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` in int32, for operands of two or more axes."""
    wide = a.cast(INT32) @ b.cast(INT32)
    inner = views.base(wide)
    left, right = inner.inputs
    if left.rank == 2:
        a, b = a.reshape(left.shape), b.reshape(right.shape)
    a, b = a.broadcast(left.shape), b.broadcast(right.shape)
    return node(INTEGER_MATMUL, [a, b], INT32, inner.shape).reshape(wide.shape)


def integer_matmul(a: Tensor, a_zero: Tensor | None, b: Tensor, b_zero: Tensor | None) -> Tensor:
    """`(a - a_zero) @ (b - b_zero)` in int32. A zero point does not vary along K."""
    if b.rank == 1:
        return integer_matmul(a, a_zero, b.unsqueeze(1), b_zero).at(-1, 0)
    if a.rank == 1:
        return integer_matmul(a.unsqueeze(0), a_zero, b, b_zero).at(-2, 0)
    (a, a_zero), (b, b_zero) = _as_bytes(UINT8, a, a_zero), _as_bytes(INT8, b, b_zero)
    result = _byte_matmul(a, b)
    if not is_zero(a_zero):
        result -= a_zero.cast(INT32) * (b.cast(INT32) - b_zero.cast(INT32)).sum(-2, keepdims=True)
    if not is_zero(b_zero):
        result -= b_zero.cast(INT32) * a.cast(INT32).sum(-1, keepdims=True)
    return result


def convolves_in_floats(groups: int, k: Dim) -> bool:
    """Whether float32 is exact, and the groups too small to fill the dot-product instructions."""
    return groups > 1 and k <= _MAX_EXACT_FLOAT_K


def integer_convolution(
    x: Tensor,
    x_zero: Tensor | None,
    weights: Tensor,
    weight_zero: Tensor | None,
    *,
    pads: Sequence[tuple[Dim, Dim]],
    groups: int = 1,
    **window_options: Any,
) -> Tensor:
    """`convolution` of the differences from the zero points, in int32.

    `x_zero` is a scalar, and `weight_zero` a scalar or a vector over the features.
    """
    x, x_zero = _as_bytes(UINT8, x, x_zero)
    weights, weight_zero = _as_bytes(INT8, weights, weight_zero)
    features, spatial = weights.shape[0], (1,) * (x.rank - 2)
    weight_zero = weight_zero.broadcast((features,)).reshape((features, *spatial))
    centered = weights.cast(FLOAT32) - weight_zero.unsqueeze(1).cast(FLOAT32)
    in_floats = linalg.convolution(
        x.cast(FLOAT32) - x_zero.cast(FLOAT32), centered, pads=pads, groups=groups, **window_options
    )
    if convolves_in_floats(groups, product(weights.shape[1:])):
        return in_floats.cast(INT32)

    geometry = views.base(in_floats)
    padded = views.pad(x.move_axis(1, -1), [(0, 0), *pads, (0, 0)], x_zero)

    def convolve(kernels: Tensor) -> Tensor:
        inputs = [padded, kernels.permute((*range(2, x.rank), 1, 0))]
        shape, window = (*geometry.shape[:-1], kernels.shape[0]), geometry.attrs["window"]
        return node(INTEGER_CONVOLUTION, inputs, INT32, shape, window=window).move_axis(-1, 1)

    result = convolve(weights)
    if not is_zero(x_zero):
        sums = centered.cast(INT32).sum(range(1, x.rank))
        result -= x_zero.cast(INT32) * sums.reshape(weight_zero.shape)
    if not is_zero(weight_zero):
        sums = convolve(leaves.full((groups, *weights.shape[1:]), 1, INT8))
        result -= weight_zero.cast(INT32) * repeat(sums, 1, features // groups, features)
    return result


# Weights that are quantized in blocks along K

# Activations are quantized in groups of at most this many, each with a scale of its own.
ACTIVATION_GROUP_SIZE = 32
# A group's range, zero included, is this many times its scale. For most groups that is finer than
# 255 intervals around zero, and it leaves room in a byte to add a weight of four bits.
ACTIVATION_LEVELS = 240
MIN_ACTIVATION_SCALE = 1e-32


def _quantize_groups(x: Tensor, group_size: Dim) -> Tensor:
    """The floats that remain after dynamic quantization."""
    groups = x.reshape((x.shape[0], x.shape[1] // group_size, group_size))
    below = elementwise.maximum((-groups).max(-1, keepdims=True), 0)
    above = elementwise.maximum(groups.max(-1, keepdims=True), 0)
    scale = elementwise.maximum(
        below / ACTIVATION_LEVELS + above / ACTIVATION_LEVELS, MIN_ACTIVATION_SCALE
    )
    highest = ACTIVATION_LEVELS - elementwise.round_even(below / scale)
    quantized = elementwise.minimum(elementwise.round_even(groups / scale), highest)
    return (quantized * scale).reshape(x.shape)


def _expand_block_matmul(tensor: Tensor) -> Tensor:
    a, packed, scales, zero_points = tensor.inputs
    values = unpack(packed, tensor.attrs["bits"])
    n, blocks, block = values.shape
    weights = dequantize(values, scales.unsqueeze(2), zero_points.unsqueeze(2))
    if tensor.attrs["int8"]:
        a = _quantize_groups(a, min(block, ACTIVATION_GROUP_SIZE))
    return a @ weights.reshape((n, blocks * block)).transposed


# float32 [M, K] times weights given as uint8 [N, blocks, packed values of a block], with float32
# scales and with zero points, both [N, blocks]. With `int8`, the left side is first quantized to
# eight bits.
BLOCK_MATMUL = Primitive(
    "block_matmul", Role.ANCHOR, expand=_expand_block_matmul, in_memory=(0, 1, 2, 3)
)


def block_matmul(
    a: Tensor, packed: Tensor, scales: Tensor, zero_points: Operand, *, bits: int, int8: bool
) -> Tensor:
    """Multiply [..., K] by block weights, whose last block may reach past K."""
    n, blocks, block_bytes = packed.shape
    m, k = product(a.shape[:-1]), blocks * block_bytes * (8 // bits)
    left = views.pad(a.reshape((m, a.shape[-1])), [(0, 0), (0, k - a.shape[-1])])
    zero_points = leaves.as_tensor(zero_points, UINT8).broadcast(scales.shape)
    inputs = [left, packed, scales, zero_points]
    result = node(BLOCK_MATMUL, inputs, FLOAT32, (m, n), bits=bits, int8=int8)
    return result.reshape((*a.shape[:-1], n))

"""Rules that multiply the quantized values themselves where a graph dequantizes them first."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from onnxjit import ir
from onnxjit.base.dtypes import FLOAT32, INT8, INT32, UINT8
from onnxjit.ir import Dim, Tensor, dims
from onnxjit.ir.dims import Symbol
from onnxjit.ir.evaluator import evaluate
from onnxjit.ir.indexing import fresh_index
from onnxjit.ir.primitives import casts, elementwise, linalg, quantized, views
from onnxjit.passes.rewrite.engine import Declined, Outcome, rule

# An int32 holds the sum of this many products of two bytes.
_MAX_K = (1 << 31) // 255**2
_BLOCK_SIZES = (128, 64, 32, 16)


@dataclass(frozen=True)
class _Quantized:
    """`(values - zero) * scale`, with three tensors of one shape."""

    values: Tensor
    zero: Tensor
    scale: Tensor

    def each(self, function: Callable[[Tensor], Tensor]) -> _Quantized:
        return _Quantized(function(self.values), function(self.zero), function(self.scale))

    def shared(self, *axes: int, group: Dim | None = None) -> tuple[Tensor, Tensor] | None:
        """The zero point and scale, once per `group` along `axes`, if they change no faster."""
        zero, scale = self.zero, self.scale
        for axis in axes:
            size = zero.shape[axis]
            count = 1 if group is None else size // group
            if not all(
                _is_constant_in_groups(x, axis, count, group or size) for x in (zero, scale)
            ):
                return None
            zero, scale = (x.slice(axis, 0, count, group or 1) for x in (zero, scale))
        return zero, scale


def _is_constant_in_groups(x: Tensor, axis: int, count: Dim, group: Dim) -> bool:
    within, index = Symbol("within", extent=group), list(fresh_index(x.shape))
    index[axis] = fresh_index([count], "group")[0] * group + (0 if group == 1 else within.dim)
    while x.op in (views.VIEW, views.RESHAPE, casts.CAST):
        x, index = x.inputs[0], index if x.op is casts.CAST else list(views.source_index(x, index))
    return all(within not in dims.symbols(entry) for entry in index)


def _as_quantized(x: Tensor) -> _Quantized | None:
    if x.dtype is not FLOAT32:
        return None
    if x.op is casts.CAST and (values := x.inputs[0]).dtype in (INT8, UINT8):
        return _Quantized(values, ir.full(x.shape, 0, values.dtype), ir.full(x.shape, 1, FLOAT32))
    if x.op not in (views.VIEW, views.RESHAPE, elementwise.SUBTRACT, elementwise.MULTIPLY):
        return None
    inner = _as_quantized(x.inputs[0])
    if inner is None or len(x.inputs) == 1:
        return inner and inner.each(lambda part: x.with_inputs([part]))
    if views.uniform_value(inner.scale) != 1:
        return None
    if x.op is elementwise.MULTIPLY:
        return _Quantized(inner.values, inner.zero, x.inputs[1])
    if views.uniform_value(inner.zero) != 0 or not _fits_type_of(x.inputs[1], inner.values):
        return None
    return _Quantized(inner.values, x.inputs[1].cast(inner.values.dtype), inner.scale)


def _fits_type_of(zero: Tensor, values: Tensor) -> bool:
    zero = views.base(zero)
    if zero.op is casts.CAST and zero.inputs[0].dtype is values.dtype:
        return True
    if not zero.foldable:
        return False
    exact, narrowed = evaluate([zero, zero.cast(values.dtype)])
    return np.array_equal(exact, narrowed)


def _may_overflow(k: Dim) -> Declined | None:
    return Declined("the sum could overflow int32") if k > _MAX_K else None


def _may_be_infinite(*scales: Tensor) -> Declined | None:
    """An infinite scale gives NaN on terms of both signs, and an infinity on their sum."""
    bases = [views.base(scale) for scale in scales]
    if all(x.foldable and np.isfinite(evaluate([x])[0]).all() for x in bases):
        return None
    return Declined("a scale is not a finite constant")


@rule(linalg.MATMUL)
def multiply_quantized(tensor: Tensor) -> Outcome:
    a, b = map(_as_quantized, tensor.inputs)
    if a is None or b is None or a.values.shape[-1] < 1:
        return None
    rows, columns = a.shared(-1), b.shared(-2)
    if rows is None or columns is None:
        return Declined("a scale or zero point changes along K")
    if declined := _may_overflow(a.values.shape[-1]) or _may_be_infinite(a.scale, b.scale):
        return declined
    (a_zero, a_scale), (b_zero, b_scale) = rows, columns
    accumulated = quantized.integer_matmul(a.values, a_zero, b.values, b_zero)
    return accumulated.cast(FLOAT32) * (a_scale * b_scale)


@rule(linalg.CONVOLUTION)
def convolve_quantized(tensor: Tensor) -> Outcome:
    x, weights = map(_as_quantized, tensor.inputs)
    if x is None or weights is None or x.values.size < 1 or weights.values.size < 1:
        return None
    image, features = x.shared(*range(tensor.rank)), weights.shared(*range(tensor.rank - 1))
    if image is None or features is None:
        return Declined("a scale or zero point changes within a window")
    *taps, group_channels, count = weights.values.shape
    groups = dims.pin(x.values.shape[-1] // group_channels)
    k = dims.product(taps) * group_channels
    if quantized.convolves_in_floats(groups, k):
        return Declined("the groups are too small for integer instructions")
    if declined := _may_overflow(k) or _may_be_infinite(x.scale, weights.scale):
        return declined
    (x_zero, x_scale), (weight_zero, weight_scale) = image, features
    accumulated = quantized.integer_convolution(
        x.values.move_axis(-1, 1),
        x_zero.reshape(()),
        weights.values.permute((tensor.rank - 1, tensor.rank - 2, *range(tensor.rank - 2))),
        weight_zero.reshape((count,)),
        strides=tensor.attrs["window"].strides,
        dilations=tensor.attrs["window"].dilations,
        pads=tensor.attrs["pads"],
        groups=groups,
    )
    return accumulated.move_axis(1, -1).cast(FLOAT32) * (x_scale * weight_scale)


@rule(linalg.MATMUL)
def keep_weights_packed(tensor: Tensor) -> Outcome:
    """Floats times dequantized weights, which would otherwise be held as float32."""
    a, b = tensor.inputs
    weights = _as_quantized(b) if b.foldable and b.rank == 2 and b.size != 0 else None
    if weights is None:
        return None
    k, n = b.shape
    for block in (size for size in _BLOCK_SIZES if k % size == 0):
        if shared := weights.shared(0, group=block):
            break
    else:
        return Declined("K does not fall into blocks with one scale each")
    if declined := _may_be_infinite(weights.scale):
        return declined
    [array] = evaluate([weights.values])
    lowest, highest = int(array.min()), int(array.max())
    bits = next(bits for bits in (2, 4, 8) if highest - lowest < 1 << bits)
    values = (weights.values.cast(INT32) - lowest).cast(UINT8).transposed
    packed = quantized.pack(values.reshape((n, k // block, block)), bits)
    zero, scale = (x.transposed for x in shared)
    return quantized.block_matmul(
        a, packed, scale, zero.cast(FLOAT32) - lowest, bits=bits, int8=False
    )

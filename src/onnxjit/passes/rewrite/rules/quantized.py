"""Rules that multiply the codes themselves where a graph dequantizes them first."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from onnxjit import ir
from onnxjit.base.dtypes import FLOAT32, INT8, INT32, UINT8
from onnxjit.ir import Dim, Tensor, dims
from onnxjit.ir.dims import Symbol
from onnxjit.ir.evaluator import evaluate
from onnxjit.ir.primitives import casts, elementwise, linalg, quantized, views
from onnxjit.passes.rewrite.engine import Declined, Outcome, rule
from onnxjit.passes.schedule.layout import fresh_index

# An int32 holds the sum of this many products of two bytes.
_DEEPEST = (1 << 31) // 255**2
_BLOCK_SIZES = (128, 64, 32, 16)


@dataclass(frozen=True)
class _Coded:
    """`(codes - zero) * scale`, with three tensors of one shape."""

    codes: Tensor
    zero: Tensor
    scale: Tensor

    def each(self, function: Callable[[Tensor], Tensor]) -> _Coded:
        return _Coded(function(self.codes), function(self.zero), function(self.scale))

    def shared(self, *axes: int, run: Dim | None = None) -> tuple[Tensor, Tensor] | None:
        """The zero point and scale, once for each `run` of these axes, if they change no faster."""
        zero, scale = self.zero, self.scale
        for axis in axes:
            size = zero.shape[axis]
            count = 1 if run is None else size // run
            if not all(_is_steady(x, axis, count, run or size) for x in (zero, scale)):
                return None
            zero, scale = (x.slice(axis, 0, count, run or 1) for x in (zero, scale))
        return zero, scale


def _is_steady(x: Tensor, axis: int, count: Dim, run: Dim) -> bool:
    within, index = Symbol("within", extent=run), list(fresh_index(x.shape))
    index[axis] = fresh_index([count], "run")[0] * run + (0 if run == 1 else within.dim)
    while x.op in (views.VIEW, views.RESHAPE, casts.CAST):
        x, index = x.inputs[0], index if x.op is casts.CAST else list(views.source_index(x, index))
    return all(within not in dims.symbols(entry) for entry in index)


def _coded(x: Tensor) -> _Coded | None:
    if x.dtype is not FLOAT32:
        return None
    if x.op is casts.CAST and (codes := x.inputs[0]).dtype in (INT8, UINT8):
        return _Coded(codes, ir.full(x.shape, 0, codes.dtype), ir.full(x.shape, 1, FLOAT32))
    if x.op not in (views.VIEW, views.RESHAPE, elementwise.SUBTRACT, elementwise.MULTIPLY):
        return None
    inner = _coded(x.inputs[0])
    if inner is None or len(x.inputs) == 1:
        return inner and inner.each(lambda part: x.with_inputs([part]))
    if views.uniform_value(inner.scale) != 1:
        return None
    if x.op is elementwise.MULTIPLY:
        return _Coded(inner.codes, inner.zero, x.inputs[1])
    if views.uniform_value(inner.zero) != 0 or not _holds_codes(x.inputs[1], inner.codes):
        return None
    return _Coded(inner.codes, x.inputs[1].cast(inner.codes.dtype), inner.scale)


def _holds_codes(zero: Tensor, codes: Tensor) -> bool:
    zero = views.base(zero)
    if zero.op is casts.CAST and zero.inputs[0].dtype is codes.dtype:
        return True
    if not zero.foldable:
        return False
    exact, narrowed = evaluate([zero, zero.cast(codes.dtype)])
    return np.array_equal(exact, narrowed)


def _may_overflow(depth: Dim) -> Declined | None:
    return Declined("the sum could overflow int32") if depth > _DEEPEST else None


def _may_be_infinite(*scales: Tensor) -> Declined | None:
    """An infinite scale gives NaN on terms of both signs, and an infinity on their sum."""
    bases = [views.base(scale) for scale in scales]
    if all(x.foldable and np.isfinite(evaluate([x])[0]).all() for x in bases):
        return None
    return Declined("a scale is not a finite constant")


@rule(linalg.MATMUL)
def multiply_codes(tensor: Tensor) -> Outcome:
    a, b = map(_coded, tensor.inputs)
    if a is None or b is None or a.codes.shape[-1] < 1:
        return None
    rows, columns = a.shared(-1), b.shared(-2)
    if rows is None or columns is None:
        return Declined("a scale or zero point changes along the depth")
    if declined := _may_overflow(a.codes.shape[-1]) or _may_be_infinite(a.scale, b.scale):
        return declined
    (a_zero, a_scale), (b_zero, b_scale) = rows, columns
    total = quantized.integer_matmul(a.codes, a_zero, b.codes, b_zero)
    return total.cast(FLOAT32) * (a_scale * b_scale)


@rule(linalg.CONVOLUTION)
def convolve_codes(tensor: Tensor) -> Outcome:
    x, weights = map(_coded, tensor.inputs)
    if x is None or weights is None or x.codes.size < 1 or weights.codes.size < 1:
        return None
    image, features = x.shared(*range(tensor.rank)), weights.shared(*range(tensor.rank - 1))
    if image is None or features is None:
        return Declined("a scale or zero point changes within a window")
    *taps, group_channels, count = weights.codes.shape
    groups = dims.pin(x.codes.shape[-1] // group_channels)
    depth = dims.product(taps) * group_channels
    if quantized.convolves_in_floats(groups, depth):
        return Declined("the groups are too small for integer instructions")
    if declined := _may_overflow(depth) or _may_be_infinite(x.scale, weights.scale):
        return declined
    (x_zero, x_scale), (weight_zero, weight_scale) = image, features
    total = quantized.integer_convolution(
        x.codes.move_axis(-1, 1),
        x_zero.reshape(()),
        weights.codes.permute((tensor.rank - 1, tensor.rank - 2, *range(tensor.rank - 2))),
        weight_zero.reshape((count,)),
        strides=tensor.attrs["window"].strides,
        dilations=tensor.attrs["window"].dilations,
        pads=tensor.attrs["pads"],
        groups=groups,
    )
    return total.move_axis(1, -1).cast(FLOAT32) * (x_scale * weight_scale)


@rule(linalg.MATMUL)
def keep_weights_packed(tensor: Tensor) -> Outcome:
    """Floats times dequantized weights, which would otherwise be held as float32."""
    a, b = tensor.inputs
    weights = _coded(b) if b.foldable and b.rank == 2 and b.size != 0 else None
    if weights is None:
        return None
    depth, columns = b.shape
    for block in (size for size in _BLOCK_SIZES if depth % size == 0):
        if shared := weights.shared(0, run=block):
            break
    else:
        return Declined("the depth does not fall into blocks with one scale each")
    if declined := _may_be_infinite(weights.scale):
        return declined
    values = evaluate([weights.codes])[0]
    lowest, highest = int(values.min()), int(values.max())
    bits = next(bits for bits in (2, 4, 8) if highest - lowest < 1 << bits)
    codes = (weights.codes.cast(INT32) - lowest).cast(UINT8).transposed
    packed = quantized.pack(codes.reshape((columns, depth // block, block)), bits)
    zero, scale = (x.transposed for x in shared)
    return quantized.block_matmul(
        a, packed, scale, zero.cast(FLOAT32) - lowest, bits=bits, int8=False
    )

"""Bounds on the elements of integer tensors, from how they are computed."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple
from weakref import WeakKeyDictionary

from onnxjit.base.dtypes import DType
from onnxjit.ir import evaluator
from onnxjit.ir.dims import hint
from onnxjit.ir.primitives import casts, elementwise, views
from onnxjit.ir.tensor import Primitive, Tensor, topological

# Larger constants are taken to hold anything, rather than read.
_INSPECTED_ELEMENTS = 1 << 16


class Interval(NamedTuple):
    """Both ends are included."""

    low: int
    high: int

    @staticmethod
    def of_type(dtype: DType) -> Interval:
        return Interval(int(dtype.lowest), int(dtype.highest))

    @staticmethod
    def around(*values: int) -> Interval:
        return Interval(min(values), max(values))

    def fits(self, dtype: DType) -> bool:
        return dtype.lowest <= self.low and self.high <= dtype.highest


def _union(*parts: Interval) -> Interval:
    return Interval.around(*(end for part in parts for end in part))


def _remainder(a: Interval, b: Interval) -> Interval:
    largest = max(-b.low, b.high, 1) - 1
    return Interval(max(min(a.low, 0), -largest), min(max(a.high, 0), largest))


def _and(a: Interval, b: Interval) -> Interval | None:
    masks = [each.high for each in (a, b) if each.low >= 0]
    return Interval(0, min(masks)) if masks else None


def _or_or_xor(a: Interval, b: Interval) -> Interval | None:
    if min(a.low, b.low) < 0:
        return None
    return Interval(0, (1 << max(a.high, b.high).bit_length()) - 1)


def _shifted_right(a: Interval, count: Interval) -> Interval | None:
    if count.low < 0:
        return None
    return Interval.around(*(end >> min(bits, 64) for end in a for bits in count))


# What each primitive would give if it never wrapped. None says nothing.
_TRANSFERS: dict[Primitive, Callable[..., Interval | None]] = {
    elementwise.ADD: lambda a, b: Interval(a.low + b.low, a.high + b.high),
    elementwise.SUBTRACT: lambda a, b: Interval(a.low - b.high, a.high - b.low),
    elementwise.MULTIPLY: lambda a, b: Interval.around(*(x * y for x in a for y in b)),
    elementwise.REMAINDER: _remainder,
    elementwise.MINIMUM: lambda a, b: Interval(*map(min, a, b)),
    elementwise.MAXIMUM: lambda a, b: Interval(*map(max, a, b)),
    elementwise.AND: _and,
    elementwise.OR: _or_or_xor,
    elementwise.XOR: _or_or_xor,
    elementwise.SHIFT_RIGHT: _shifted_right,
    elementwise.WHERE: lambda _, *choices: _union(*choices),
    views.CONCAT: _union,
    # A failed check passes its value on, so it promises nothing.
    **dict.fromkeys(
        (casts.CAST, elementwise.REQUIRE, views.VIEW, views.RESHAPE, views.GATHER), lambda x, *_: x
    ),
}
# An interval depends on the immutable tensor alone, so every compilation may share it.
_known: WeakKeyDictionary[Tensor, Interval] = WeakKeyDictionary()


def _is_derived(tensor: Tensor) -> bool:
    if tensor.foldable or tensor.op not in _TRANSFERS:
        return False
    return not any(x.dtype.is_float for x in tensor.inputs)


def interval_of(root: Tensor) -> Interval:
    """For a tensor of integers or bools."""
    for tensor in topological([root], lambda x: x in _known or not _is_derived(x)):
        if tensor not in _known:
            found = _derive(tensor)
            if found is None or not found.fits(tensor.dtype):
                found = Interval.of_type(tensor.dtype)
            _known[tensor] = found
    return _known[root]


def _derive(tensor: Tensor) -> Interval | None:
    if _is_derived(tensor):
        return _TRANSFERS[tensor.op](*(_known[x] for x in tensor.inputs))
    source = views.base(tensor)
    if not (source.foldable and 0 < hint(source.size) <= _INSPECTED_ELEMENTS):
        return None
    [values] = evaluator.evaluate([source])
    return Interval(int(values.min()), int(values.max()))

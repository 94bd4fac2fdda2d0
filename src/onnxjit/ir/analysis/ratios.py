"""Float arithmetic on sizes, where it is exact: exporters write `ceil(h / 2)` through float32."""

from __future__ import annotations

from dataclasses import dataclass
from fractions import Fraction
from math import isfinite
from typing import Any

from onnxjit.base.dtypes import FLOAT32, FLOAT64
from onnxjit.ir import dims
from onnxjit.ir.dims import Dim
from onnxjit.ir.primitives import casts, elementwise
from onnxjit.ir.tensor import Tensor

# Below this, float32 holds a numerator exactly, and no quotient rounds to a whole number.
_LIMIT = 1 << 23


class Inexact(Exception):
    """The result depends on how floats round."""


@dataclass(frozen=True)
class Ratio:
    """A float. Unless `denominator` is a power of two, it has been rounded once."""

    numerator: Dim
    denominator: Dim = 1

    @property
    def is_exact(self) -> bool:
        return isinstance(self.denominator, int) and self.denominator.bit_count() == 1


def _ratio(value: Any) -> Ratio:
    if isinstance(value, Ratio):
        return value
    if not isinstance(value, float):
        return _checked(value, 1)
    if not isfinite(value):
        raise Inexact
    return _checked(*Fraction(value).as_integer_ratio())


def _checked(numerator: Dim, denominator: Dim) -> Ratio:
    if not (denominator < _LIMIT and -_LIMIT < numerator < _LIMIT):
        raise Inexact
    return Ratio(numerator, denominator)


def truncated(dividend: Dim, divisor: Dim) -> Dim:
    """Divide by a positive number, and round toward zero."""
    if divisor == 1:
        return dividend
    return dims.choose(dims.indicator(dividend), dividend // divisor, -(-dividend // divisor))


def apply(tensor: Tensor, *operands: Any) -> Ratio | Dim:
    """One element of an element-wise `tensor`, from `Dim`s, `Ratio`s and floats."""
    op, (a, *others) = tensor.op, map(_ratio, operands)
    numerator, denominator = a.numerator, a.denominator
    if any(
        x.dtype.is_float and x.dtype not in (FLOAT32, FLOAT64) for x in (tensor, *tensor.inputs)
    ):
        raise Inexact
    if op is casts.CAST and tensor.dtype.is_integer:
        return truncated(numerator, denominator)
    if op in (elementwise.FLOOR, elementwise.CEIL):
        return Ratio(
            (dims.floordiv if op is elementwise.FLOOR else dims.ceildiv)(numerator, denominator)
        )
    if not all(each.is_exact for each in (a, *others)) or not tensor.dtype.is_float:
        raise Inexact
    if op is casts.CAST:
        return a
    if op not in (elementwise.ADD, elementwise.SUBTRACT, elementwise.MULTIPLY, elementwise.DIVIDE):
        raise Inexact
    [b] = others
    if op is elementwise.MULTIPLY:
        return _checked(numerator * b.numerator, denominator * b.denominator)
    if op is elementwise.DIVIDE:
        if b.numerator < 1:
            raise Inexact
        return _checked(numerator * b.denominator, denominator * b.numerator)
    other = b.numerator * denominator * (1 if op is elementwise.ADD else -1)
    return _checked(numerator * b.denominator + other, denominator * b.denominator)

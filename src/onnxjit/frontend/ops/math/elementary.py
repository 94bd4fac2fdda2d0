"""Elementary functions. Those that are not primitives use forms free of cancellation."""

from __future__ import annotations

import math

from onnxjit import ir
from onnxjit.base.dtypes import FLOAT64
from onnxjit.frontend.ops.math.arithmetic import unary
from onnxjit.ir import Tensor

# Past this, 1 is lost beside x squared in either precision, and squaring may soon overflow.
_LARGE = 2.0**28

for _name, _since, _function in [
    ("Floor", 1, ir.floor),
    ("Ceil", 1, ir.ceil),
    ("Round", 11, ir.round_even),
    ("Sqrt", 1, ir.sqrt),
    ("Exp", 1, ir.exp),
    ("Log", 1, ir.log),
    ("Expm1", 29, ir.expm1),
    ("Log1p", 29, ir.log1p),
    ("Sin", 7, ir.sin),
    ("Cos", 7, ir.cos),
    ("Atan", 7, ir.atan),
    ("Tanh", 1, ir.tanh),
]:
    unary(_name, _since)(_function)


def _odd(x: Tensor, magnitude: Tensor) -> Tensor:
    """Extend a function of |x| that takes 0 to 0, keeping the sign of a zero."""
    return ir.where(x > 0, magnitude, ir.where(x < 0, -magnitude, x))


@unary("Reciprocal")
def reciprocal(x: Tensor) -> Tensor:
    return 1 / x


@unary("Erf", 9)
def erf(x: Tensor) -> Tensor:
    return ir.erf(x) if x.dtype.is_float else ir.erf(x.cast(FLOAT64)).cast(x.dtype)


@unary("Tan", 7)
def tan(x: Tensor) -> Tensor:
    return ir.sin(x) / ir.cos(x)


@unary("Asin", 7)
def asin(x: Tensor) -> Tensor:
    return ir.atan(x / ir.sqrt((1 - x) * (1 + x)))


@unary("Acos", 7)
def acos(x: Tensor) -> Tensor:
    return 2 * ir.atan(ir.sqrt((1 - x) / (1 + x)))


@unary("Sinh", 9)
def sinh(x: Tensor) -> Tensor:
    # 2 sinh(x/2) cosh(x/2), so that nothing overflows before the result does.
    grown = ir.expm1(abs(x) * 0.5)
    shrunk = 1 / (grown + 1)
    return _odd(x, (grown * (0.5 + 0.5 * shrunk)) * (grown + 1 + shrunk))


@unary("Cosh", 9)
def cosh(x: Tensor) -> Tensor:
    root = ir.exp(abs(x) * 0.5)
    half = 0.5 * root * root
    return half + 0.25 / half


def _log_of_large(x: Tensor, excess: Tensor) -> Tensor:
    """log(1 + excess), where that sum tends to 2x."""
    is_large = x > _LARGE
    logarithm = ir.log1p(ir.where(is_large, x - 1, excess))
    return ir.where(is_large, logarithm + math.log(2), logarithm)


@unary("Asinh", 9)
def asinh(x: Tensor) -> Tensor:
    return _odd(x, _log_of_large(abs(x), abs(x) + x * x / (1 + ir.sqrt(1 + x * x))))


@unary("Acosh", 9)
def acosh(x: Tensor) -> Tensor:
    above = ir.where(x < 1, math.nan, x - 1)
    return _log_of_large(x, above + ir.sqrt(above * (x + 1)))


@unary("Atanh", 9)
def atanh(x: Tensor) -> Tensor:
    return _odd(x, 0.5 * ir.log1p(2 * abs(x) / (1 - abs(x))))

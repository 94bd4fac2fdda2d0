"""Exponentials and logarithms."""

from __future__ import annotations

import math

from onnxjit.base.dtypes import FLOAT32, FLOAT64
from onnxjit.codegen.isa import avx512
from onnxjit.codegen.llvm.values import Value
from onnxjit.codegen.math.vecmath import coefficients
from onnxjit.codegen.math.vecmath.floats import (
    clamp,
    decompose,
    exponent_bias,
    mantissa_bits,
    polynomial,
    power_of_two,
    scale,
    shifter,
)

LOG2_E = math.log2(math.e)
# log(2) as a head short enough to multiply exactly by any exponent, and a tail.
LN2 = {
    FLOAT32: (0.693145751953125, 1.4286068203094173e-06),
    FLOAT64: (0.6931471803691238, 1.9082149292705877e-10),
}


def exponent_range(x: Value) -> tuple[float, float]:
    """Outside these bounds, exp rounds to zero or to infinity."""
    return -(exponent_bias(x) + mantissa_bits(x) + 1) / LOG2_E, (exponent_bias(x) + 1.25) / LOG2_E


def _reduce(x: Value) -> tuple[Value, Value]:
    """Write x as n log(2) + r, with a whole n and the smallest r."""
    count = x.fma(LOG2_E, shifter(x)) - shifter(x)
    head, tail = LN2[x.dtype]
    return count, count.fma(-tail, count.fma(-head, x))


def _expm1_near_zero(r: Value) -> Value:
    return polynomial(r, coefficients.EXP).fma(r * r, r)


def exp(x: Value) -> Value:
    """Within 1.5 ULP."""
    count, r = _reduce(clamp(x, *exponent_range(x)))
    return scale(polynomial(r, coefficients.EXP).fma(r, 1).fma(r, 1), count)


def expm1(x: Value) -> Value:
    """Within 2 ULP."""
    count, r = _reduce(clamp(x, -40, exponent_range(x)[1]))
    # Work at half the size, since 2^n may overflow where the result does not.
    half = power_of_two(count + (shifter(x) - 1))
    return (abs(x) < 2.0**-60).select(x, half.fma(_expm1_near_zero(r), half - 0.5) * 2)


def expm1_moderate(x: Value) -> Value:
    """A cheaper `expm1` for x from -80 to 0, where an error in the reduction fades with exp(x)."""
    shifted = x.fma(LOG2_E, shifter(x))
    r = (shifted - shifter(x)).fma(-math.log(2), x)
    whole = power_of_two(shifted)
    return whole.fma(_expm1_near_zero(r), whole - 1)


def exp2(x: Value, *, may_overflow: bool = True) -> Value:
    """2^x within 3 ULP, in the fewest instructions. A subnormal result may come out as 0."""
    if avx512.fills_register(x):
        fraction = avx512.fraction(x)
        return avx512.scale(polynomial(fraction, coefficients.EXP2).fma(fraction, 1), x)
    x = x.max(-exponent_bias(x))
    if may_overflow:
        x = x.min(exponent_bias(x) + 1)
    whole = x.intrinsic("floor")
    fraction = x - whole
    power = power_of_two(whole + shifter(x))
    return polynomial(fraction, coefficients.EXP2).fma(fraction, 1) * power


def exp_not_positive(x: Value) -> Value:
    """exp(x) for x <= 0 or NaN, within 3 + 1.5 |x| ULP: about what rounding x itself costs.

    It takes 0 to exactly 1, and gives 0 instead of a subnormal, which would slow what follows.
    """
    exponent = x * LOG2_E
    result = exp2(exponent, may_overflow=False)
    if avx512.fills_register(x):
        return (exponent < 1 - exponent_bias(x)).select(0, result)
    return result


def with_special_logarithms(x: Value, logarithm: Value) -> Value:
    """Complete a logarithm that is right for positive finite x."""
    finite = (x < math.inf).select(logarithm, x)
    return (x > 0).select(finite, x.equals(0).select(x.like(-math.inf), math.nan))


def _log(x: Value, correction: Value | None = None) -> Value:
    mantissa, exponent = decompose(x, math.sqrt(0.5))
    # With s = f / (2 + f), log(1 + f) is 2 atanh(s), and 2s is f - s f.
    f = mantissa - 1
    s = f / (f + 2)
    head, tail = LN2[x.dtype]
    small = exponent * tail if correction is None else exponent.fma(tail, correction)
    small = s.fma(polynomial(s * s, coefficients.LOG).fma(s * s, -f), small)
    return with_special_logarithms(x, exponent.fma(head, f + small))


def log(x: Value) -> Value:
    """Within 1.5 ULP."""
    return _log(x)


def log1p(x: Value) -> Value:
    """Within 2 ULP."""
    rounded = x + 1
    return rounded.equals(1).select(x, _log(rounded, (x - (rounded - 1)) / rounded))

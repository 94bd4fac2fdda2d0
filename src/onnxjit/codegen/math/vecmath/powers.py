"""Raising to a power."""

from __future__ import annotations

import math

from onnxjit.base.dtypes import FLOAT32, FLOAT64
from onnxjit.codegen.llvm.values import Value
from onnxjit.codegen.math.vecmath import coefficients
from onnxjit.codegen.math.vecmath.exponentials import (
    LN2,
    LOG2_E,
    exp2,
    exponent_range,
    log,
    with_special_logarithms,
)
from onnxjit.codegen.math.vecmath.floats import (
    clamp,
    decompose,
    exact_product,
    exact_sum,
    polynomial,
    scale,
    shifter,
)

_TWO_THIRDS = (2 / 3, 2.0**-53 / 3)  # The nearest float64, and what it lacks.


def power(x: Value, y: Value) -> Value:
    """Within 1 ULP, and exact where the type holds the result. Special values are as in C.

    Integers wrap, and their negative powers round toward zero.
    """
    x, y = x.builder.alike(x, y)
    if not x.dtype.is_float:
        return _integer_power(x, y)
    if x.dtype is FLOAT32:
        exponent = log(abs(x).convert(FLOAT64)) * (y.convert(FLOAT64) * LOG2_E)
        size = exp2(exponent).convert(FLOAT32)
    else:
        size = _positive_power(abs(x), y)
    size = (y.equals(0) | x.equals(1) | (x.equals(-1) & y.equals(y))).select(1, size)
    is_whole = y.intrinsic("floor").equals(y)
    is_odd = is_whole & ((y * 0.5).intrinsic("floor") * 2).not_equals(y)
    signed = is_odd.select(size.intrinsic("copysign", x), size)
    return ((x < 0) & (x > -math.inf) & ~is_whole).select(math.nan, signed)


def _positive_power(x: Value, y: Value) -> Value:
    logarithm, logarithm_error = _precise_log(x)
    exponent, error = exact_product(with_special_logarithms(x, logarithm), y)
    inside = clamp(exponent, *exponent_range(x))
    return _precise_exp(inside, inside.equals(exponent).select(y.fma(logarithm_error, error), 0))


def _precise_log(x: Value) -> tuple[Value, Value]:
    """log(x) as a sum of two float64, good to about 65 bits."""
    mantissa, exponent = decompose(x, math.sqrt(0.5))
    # log(m) is 2s + 2s^3 / 3 + ..., with s = (m - 1) / (m + 1). Those two terms carry their errors.
    f = mantissa - 1
    divisor, divisor_error = exact_sum(f.like(2), f)
    s = f / divisor
    product, product_error = exact_product(s, divisor)
    s_error = (f - product - product_error - s * divisor_error) / divisor
    square, square_error = exact_product(s, s)
    cube, cube_error = exact_product(square, s)
    second, second_error = exact_product(cube, x.like(_TWO_THIRDS[0]))
    second_error += square_error.fma(s, cube_error) * _TWO_THIRDS[0] + cube * _TWO_THIRDS[1]
    rest = polynomial(square, coefficients.LOG_TAIL) * square * cube
    rest += 2 * s_error / (1 - square) + second_error

    head, tail = LN2[FLOAT64]
    total, first_rounding = exact_sum(exponent * head, s * 2)
    total, second_rounding = exact_sum(total, second)
    return exact_sum(total, exponent.fma(tail, first_rounding + second_rounding) + rest)


def _precise_exp(x: Value, error: Value) -> Value:
    """exp(x + error), with hardly any rounding but the last."""
    count = x.fma(LOG2_E, shifter(x)) - shifter(x)
    head, tail = LN2[FLOAT64]
    r, r_error = exact_sum(count.fma(-head, x), count.fma(-tail, error))
    total, rounding = exact_sum(r.like(1), r)
    rest = polynomial(r, coefficients.EXP).fma(r * r, r_error.fma(total, rounding))
    return scale(total + rest, count)


def _integer_power(x: Value, y: Value) -> Value:
    builder = x.builder
    is_negative = y < 0
    result = builder.variable((is_negative & abs(x).not_equals(1)).select(0, x.like(1)))
    square, remaining = builder.variable(x), builder.variable(is_negative.select(y & 1, y))
    with builder.while_true() as stop_if:
        bits, factor, product = remaining.get(), square.get(), result.get()
        stop_if(~bits.not_equals(0).any())
        result.set((bits & 1).equals(0).select(product, product * factor))
        square.set(factor * factor)
        remaining.set(bits >> 1)
    return result.get()

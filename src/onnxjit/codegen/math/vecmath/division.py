"""Exact quotients and remainders. No processor divides vectors of integers, so floats do it."""

from __future__ import annotations

import math

from onnxjit.base.dtypes import FLOAT32, FLOAT64, INT32, INT64, UINT64
from onnxjit.codegen.llvm.values import Value
from onnxjit.codegen.math.vecmath.floats import decompose, halves, mantissa_bits, with_sign


def divide(a: Value, b: Value) -> Value:
    """Integers round toward zero and wrap, and dividing one by zero gives 0."""
    return a / b if a.dtype.is_float else _divide_integers(a, b)[0]


def remainder(a: Value, b: Value) -> Value:
    """Exact, with the sign of the dividend. For integers, a divisor of zero gives 0."""
    if a.dtype.is_float:
        return _float_remainder(*a.builder.alike(a, b))
    return _divide_integers(a, b)[1]


def _divide_integers(a: Value, b: Value) -> tuple[Value, Value]:
    if b.literal is not None and b.literal > 0:
        return _divide_by_positive(a, b)
    # The lowest integer over -1 would trap, as would anything over 0.
    is_negation = b.equals(-1) & a.dtype.is_signed
    quotient, rest = _divide_safely(a, (b.equals(0) | is_negation).select(1, b))
    quotient = is_negation.splat(quotient.lanes).select(-quotient, quotient)
    return b.equals(0).splat(quotient.lanes).select(0, quotient), rest


def _divide_by_positive(a: Value, b: Value) -> tuple[Value, Value]:
    """LLVM multiplies by a constant's inverse, but for 64 bits it does so lane by lane."""
    assert b.literal is not None
    if a.dtype.bits < 64 or int(b.literal).bit_count() == 1:
        return a / b, a % b
    return _divide_safely(a, b)


def _divide_safely(a: Value, b: Value) -> tuple[Value, Value]:
    target, dtype = a.builder.target, a.dtype
    is_vector = max(a.lanes, b.lanes) > 1
    if is_vector and dtype.bits < 64:
        real, whole = (FLOAT32, INT32) if dtype.bits < 32 else (FLOAT64, dtype)
        quotient = (a.convert(real) / b.convert(real)).convert(whole).convert(dtype)
    elif is_vector and target.converts_int64_vectors:
        quotient, rest = _divide_unsigned(abs(a).bitcast(UINT64), abs(b).bitcast(UINT64))
        if dtype is UINT64:
            return quotient, rest
        a, b, quotient, rest = a.builder.alike(a, b, quotient.bitcast(INT64), rest.bitcast(INT64))
        return ((a ^ b) < 0).select(-quotient, quotient), (a < 0).select(-rest, rest)
    else:
        quotient = a / b
    return quotient, a - quotient * b


def _divide_unsigned(a: Value, b: Value) -> tuple[Value, Value]:
    """Two rounds of 49 bits. The inverse is a little low, so that no estimate is ever too high."""
    inverse = (1 - 2.0**-50) / b.convert(FLOAT64)
    first = (a.convert(FLOAT64) * inverse).convert(UINT64)
    rest = a - first * b
    second = (rest.convert(FLOAT64) * inverse).convert(UINT64)
    rest -= second * b
    is_short = rest >= b
    return first + second + is_short.convert(UINT64), is_short.select(rest - b, rest)


def _float_remainder(a: Value, b: Value) -> Value:
    """Long division, with digits so short that each product with half the divisor is exact."""
    builder, divisor = a.builder, abs(b)
    is_defined = (abs(a) < math.inf) & (divisor > 0)
    remaining = builder.variable(is_defined.select(abs(a), math.nan))
    shrunk = decompose(divisor, 1)[0] * 2.0 ** (1 - mantissa_bits(a) // 2)
    with builder.while_true() as stop_if:
        rest = remaining.get()
        stop_if(~(rest >= divisor).any())
        # The divisor times the power of two that leaves one digit of quotient.
        scaled = (rest / decompose(rest, 1)[0] * shrunk).max(divisor)
        digit = (rest / scaled).intrinsic("floor")
        head, tail = halves(scaled)
        reduced = rest - digit * head - digit * tail
        reduced = (reduced < 0).select(reduced + scaled, reduced)
        remaining.set((rest >= divisor).select(reduced, rest))
    return with_sign(remaining.get(), a)

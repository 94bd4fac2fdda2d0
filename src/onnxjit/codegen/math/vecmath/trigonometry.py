"""Sine, cosine and arctangent."""

from __future__ import annotations

import math
from functools import cache
from typing import Any

from llvmlite import ir

from onnxjit.base.dtypes import FLOAT32, FLOAT64, INT64, UINT32
from onnxjit.codegen.llvm.values import Value, llvm_type
from onnxjit.codegen.math.vecmath import coefficients
from onnxjit.codegen.math.vecmath.floats import polynomial, with_sign

_PI_BITS = 1280  # Enough bits of pi for the largest float64.
_WINDOW = 256  # The bits of 2 / pi that matter to one argument.
_HUGE = 2.0**20  # Below this, a count of quarter turns times 33 bits of pi is exact.
_SHIFTER = 1.5 * 2.0**52


@cache
def _half_pi() -> int:
    """pi / 2 times 2^_PI_BITS, by Euler's series: the sum of k! / (2k + 1)!!."""
    total, term, k = 0, 1 << (_PI_BITS + 16), 0
    while term:
        total, term, k = total + term, term * (k + 1) // (2 * k + 3), k + 1
    return total >> 16


def _half_pi_part(skipped: int, count: int) -> float:
    """`count` bits of pi / 2, after its `skipped` leading ones."""
    bits = (_half_pi() >> (_PI_BITS + 1 - skipped - count)) & ((1 << count) - 1)
    return math.ldexp(bits, 1 - skipped - count)


def sin(x: Value) -> Value:
    """Within 3 ULP, for arguments of any size."""
    return x.equals(0).select(x, _sine(*_quarter_turns(x)))


def cos(x: Value) -> Value:
    """Within 3 ULP, for arguments of any size."""
    turns, r = _quarter_turns(x)
    return _sine(turns + 1, r)


def _sine(turns: Value, r: Value) -> Value:
    square = r * r
    sine = polynomial(square, coefficients.SIN).fma(square * r, r)
    cosine = polynomial(square, coefficients.COS).fma(square, 1)
    result = (turns & 1).equals(0).select(sine, cosine)
    return (turns & 2).equals(0).select(result, -result)


def _quarter_turns(x: Value) -> tuple[Value, Value]:
    """Write x as n pi / 2 + r with the smallest r. Returns the lowest bits of n, and r."""
    builder, r = x.builder, x.convert(FLOAT64)
    shifted = r.fma(2 / math.pi, _SHIFTER)
    for part in [(0, 33), (33, 53)] if x.dtype is FLOAT32 else [(0, 33), (33, 33), (66, 60)]:
        r = (shifted - _SHIFTER).fma(-_half_pi_part(*part), r)

    turns = builder.stack(x.as_bits().dtype, x.lanes)
    rests = builder.stack(x.dtype, x.lanes)
    turns.store(shifted.as_bits().convert(turns.dtype))
    rests.store(r.convert(x.dtype))
    with builder.if_then((abs(x) >= _HUGE).any()), builder.loop(0, x.lanes) as lane:
        angle = x.lane(lane).convert(FLOAT64)
        with builder.if_then((abs(angle) >= _HUGE) & (abs(angle) < math.inf)):
            count, rest = _huge_quarter_turns(abs(angle))
            turns[lane] = (angle < 0).select(-count, count).convert(turns.dtype)
            rests[lane] = (angle < 0).select(-rest, rest).convert(x.dtype)
    return turns.load(x.lanes), rests.load(x.lanes)


def _huge_quarter_turns(x: Value) -> tuple[Value, Value]:
    """Payne and Hanek's method, for one float64.

    The bits of 2 / pi above a window add whole turns only, and those below it are negligible.
    """
    mantissa = (x.as_bits() & ((1 << 52) - 1)) | (1 << 52)
    exponent = (x.as_bits() >> 52) - 1075
    shift = _PI_BITS - (_WINDOW - 2) - exponent
    table, window = ir.IntType(_PI_BITS), ir.IntType(_WINDOW)

    def multiply(ir_builder: Any) -> Any:
        inverse = table((1 << 2 * _PI_BITS) // _half_pi())
        bits = ir_builder.trunc(
            ir_builder.lshr(inverse, ir_builder.zext(shift.llvm, table)), window
        )
        product = ir_builder.mul(bits, ir_builder.zext(mantissa.llvm, window))
        return ir_builder.bitcast(product, llvm_type(INT64, 4))

    words = x.builder.pure("quarter turns", (x, mantissa, shift), INT64, 4, multiply)
    # The top two bits count quarter turns. A float64 holds each 32 bits of the fraction exactly.
    top = words.lane(3)
    count = (top + (1 << 61)) >> 62
    fraction = ((top - (count << 62)) >> 32).convert(FLOAT64) * 2.0**-30
    for piece in range(1, 5):
        digits = words.bitcast(UINT32).lane(7 - piece)
        fraction += digits.convert(FLOAT64) * 2.0 ** (-30 - 32 * piece)
    return count, fraction * (math.pi / 2)


def atan(x: Value) -> Value:
    """Within 3 ULP."""
    is_steep = abs(x) > 1
    r = is_steep.select(1 / abs(x), abs(x))
    angle = polynomial(r * r, coefficients.ATAN).fma(r * r * r, r)
    return with_sign(is_steep.select(math.pi / 2 - angle, angle), x)

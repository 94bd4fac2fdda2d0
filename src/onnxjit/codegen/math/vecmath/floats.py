"""Building blocks: polynomials, and the parts of a float."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from onnxjit.base.dtypes import FLOAT32, INT32, DType
from onnxjit.codegen.isa import avx512
from onnxjit.codegen.llvm.values import Value

Coefficients = Mapping[DType, Sequence[float]]


def mantissa_bits(x: Value) -> int:
    return 23 if x.dtype is FLOAT32 else 52


def exponent_bias(x: Value) -> int:
    return 127 if x.dtype is FLOAT32 else 1023


def polynomial(x: Value, coefficients: Coefficients) -> Value:
    *lower, highest = coefficients[x.dtype]
    total = x.like(highest)
    for coefficient in reversed(lower):
        total = total.fma(x, coefficient)
    return total


def with_sign(magnitude: Value, sign: Value) -> Value:
    return magnitude.intrinsic("copysign", sign)


def clamp(x: Value, low: float, high: float) -> Value:
    """NaN stays."""
    return x.max(low).min(high)


def shifter(x: Value) -> float:
    """Adding this to a small number rounds it to an integer, which the sum's lowest bits hold.

    They hold it with the exponent's bias added, ready for `power_of_two`.
    """
    return 1.5 * 2.0 ** mantissa_bits(x) + exponent_bias(x)


def power_of_two(shifted: Value) -> Value:
    """2^n from n + `shifter`. It is 0 just below the normal range, and infinity just above."""
    return (shifted.as_bits() << mantissa_bits(shifted)).bitcast(shifted.dtype)


def scale(x: Value, exponent: Value) -> Value:
    """x * 2^exponent for x near 1, and a whole exponent within twice the normal range."""
    if avx512.fills_register(x):
        return avx512.scale(x, exponent)
    half = exponent.fma(0.5, shifter(x))
    return x * power_of_two(half) * power_of_two(exponent - (half - shifter(x)) + shifter(x))


def decompose(x: Value, lowest: float) -> tuple[Value, Value]:
    """Write a positive finite x as m * 2^e with m in [lowest, 2 * lowest). Returns m and e."""
    shift = mantissa_bits(x)
    is_subnormal = x < 2.0 ** (1 - exponent_bias(x))
    bits = is_subnormal.select(x * 2.0**shift, x).as_bits()
    octaves = (bits - x.like(lowest).as_bits()) >> shift
    exponent = octaves.convert(INT32).convert(x.dtype)
    mantissa = (bits - (octaves << shift)).bitcast(x.dtype)
    return mantissa, is_subnormal.select(exponent - shift, exponent)


def halves(x: Value) -> tuple[Value, Value]:
    """Split x into its leading half of the bits, and the rest."""
    leading = -1 << (mantissa_bits(x) // 2 + 1)
    head = (x.as_bits() & leading).bitcast(x.dtype)
    return head, x - head


def exact_sum(large: Value, small: Value) -> tuple[Value, Value]:
    """The rounded sum and its error. `large` is 0, or has the higher exponent."""
    total = large + small
    return total, small - (total - large)


def exact_product(a: Value, b: Value) -> tuple[Value, Value]:
    """The rounded product and its error, to about twice the precision."""
    product = a * b
    if a.builder.target.has_fma:
        return product, a.intrinsic("fma", b, -product)
    (a_head, a_tail), (b_head, b_tail) = halves(a), halves(b)
    return product, a_head * b_head - product + a_head * b_tail + a_tail * b_head + a_tail * b_tail

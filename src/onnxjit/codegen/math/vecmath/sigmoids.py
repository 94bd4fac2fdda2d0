"""S-shaped functions, which run in the epilogues of GEMMs: one path, and no gather."""

from __future__ import annotations

import math

from onnxjit.base.dtypes import FLOAT32
from onnxjit.codegen.isa import avx512
from onnxjit.codegen.llvm.values import Value
from onnxjit.codegen.math.vecmath import coefficients
from onnxjit.codegen.math.vecmath.exponentials import LOG2_E, exp2, expm1_moderate
from onnxjit.codegen.math.vecmath.floats import polynomial, with_sign
from onnxjit.codegen.math.vecmath.piecewise import piecewise


def sigmoid(x: Value) -> Value:
    """Within 4 ULP, plus 1.5 |x| for a negative x. A subnormal result may come out as 0."""
    return 1 / (exp2(x * -LOG2_E) + 1)


def tanh(x: Value) -> Value:
    """Within 3 ULP. It is exactly odd, and never beyond 1."""
    shrunk = expm1_moderate(abs(x).min(20) * -2)
    return with_sign(shrunk / (shrunk + 2), x)


def erf(x: Value) -> Value:
    """Within 5 ULP. It is exactly odd, and never beyond 1."""
    size = abs(x).min(4 if x.dtype is FLOAT32 else 6)
    return with_sign(expm1_moderate(polynomial(size, coefficients.ERF) * size), x)


def _normal_distribution(x: float) -> float:
    return math.erfc(-x / math.sqrt(2)) / 2


def gelu(x: Value) -> Value:
    """Within 3 ULP of x. Below 0 that is an absolute bound, as for the formula with 1 + erf."""
    if avx512.has_lookup(x):
        return x * piecewise(x, _normal_distribution, 23 / 64)
    # The polynomial keeps falling past its interval, so a large x needs no clamp.
    exponent = polynomial(abs(x), coefficients.NORMAL_TAIL).fma(abs(x), -1)
    tail = exp2(exponent, may_overflow=False)
    return x * (x < 0).select(tail, 1 - tail)


def gelu_tanh(x: Value) -> Value:
    """Within 2 ULP of x."""
    slope = -math.sqrt(8 / math.pi) * LOG2_E
    return x / (exp2((x * x).fma(0.044715 * slope, slope) * x) + 1)

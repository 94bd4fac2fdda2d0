"""Piecewise polynomials, for values whose coefficients `avx512.look_up` can pick."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

import numpy as np

from onnxjit.base.dtypes import FLOAT32, Array
from onnxjit.codegen.isa import avx512
from onnxjit.codegen.llvm.values import Value
from onnxjit.codegen.math.vecmath.floats import clamp

_LANES, _DEGREE = avx512.LOOKUP_LANES, 4
_FIRST, _LAST = -_LANES, _LANES - 1
# Adding this leaves the number of a piece, modulo 32, in the lowest bits.
_SHIFTER = 1.5 * 2**23


def piecewise(x: Value, function: Callable[[float], float], width: float) -> Value:
    """A `function` that is flat from 14.5 `width`s on, to either side. `width` has few bits."""
    builder, x = x.builder, clamp(x, _FIRST * width, _LAST * width)
    shifted = x.fma(1 / width, _SHIFTER)
    offset = (shifted - _SHIFTER).fma(-width, x)

    def coefficient(table: Array) -> Value:
        low, high = (builder.vector(half.tolist(), FLOAT32) for half in np.split(table, 2))
        return avx512.look_up(low, high, shifted.as_bits())

    result, *lower = map(coefficient, _fit(function, width)[::-1])
    for each in lower:
        result = result.fma(offset, each)
    return result


@cache
def _fit(function: Callable[[float], float], width: float) -> Array:
    """By power, lowest first, and then by piece. Each piece is exact at its Chebyshev nodes."""
    nodes = np.polynomial.chebyshev.chebpts1(_DEGREE + 1) * width / 2
    tables = np.zeros((_DEGREE + 1, 2 * _LANES), np.float32)
    tables[0, _FIRST], tables[0, _LAST] = function(-np.inf), function(np.inf)
    for piece in range(_FIRST + 1, _LAST):
        values = [function(piece * width + node) for node in nodes]
        tables[:, piece] = np.polynomial.polynomial.polyfit(nodes, values, _DEGREE)
    return tables

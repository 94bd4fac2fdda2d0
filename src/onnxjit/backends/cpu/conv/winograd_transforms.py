"""The three transforms of Winograd's convolution, as matrices and as code."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.polynomial import polynomial

from onnxjit.base.dtypes import Array
from onnxjit.codegen.llvm.values import Value

TAPS = 3
# Where the polynomials are evaluated, beside infinity, for each side of a tile: at 0, and then at
# pairs that differ in sign. Points near 1 lose several times less to rounding than 1 and 2.
POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}


@dataclass(frozen=True)
class Transforms:
    inputs: Array
    weights: Array
    outputs: Array

    @property
    def noise_gain(self) -> float:
        """How much a rounding error grows in the worst result, for each pixel of a tile's side."""
        variances = (self.outputs**2 * (self.weights**2).mean(axis=1)) @ self.inputs**2
        return float(variances.mean(axis=1).max())


@cache
def transforms(side: int) -> Transforms:
    """The Toom-Cook matrices for `side` results of three taps."""
    points = np.array(POINTS[side], np.float64)
    others = [np.delete(points, number) for number in range(len(points))]
    inputs = [[*polynomial.polyfromroots(roots), 0] for roots in others]
    divisors = np.array([np.prod(p - roots) for p, roots in zip(points, others, strict=True)])

    def powers(count: int) -> Array:
        return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])

    weights = powers(TAPS) / np.append(divisors, 1)[:, None]
    return Transforms(
        np.array([*inputs, polynomial.polyfromroots(points)]), weights, powers(side).T
    )


def transform_input_line(pixels: Sequence[Value]) -> list[Value]:
    """The two points of a pair share the even and the odd half of their polynomial."""
    side = len(pixels) - TAPS + 1
    matrix = transforms(side).inputs
    values = [_combine(matrix[0], pixels)]
    for factors, point in zip(matrix[1:-1:2], POINTS[side][1::2], strict=True):
        even = _combine(factors[0::2], pixels[0::2])
        odd = _combine(factors[1::2] / point, pixels[1::2])
        values += [_combine([1, sign * point], [even, odd]) for sign in (1, -1)]
    return [*values, _combine(matrix[-1], pixels)]


def transform_output_line(products: Sequence[Value]) -> list[Value]:
    """Even powers need only the sum of a pair, and odd ones only its difference."""
    pairs = list(zip(products[1:-1:2], products[2:-1:2], strict=True))
    halves = [a + b for a, b in pairs], [a - b for a, b in pairs]
    return [
        _combine([*factors[:1], *factors[1::2]], [products[0], *halves[power % 2], products[-1]])
        for power, factors in enumerate(transforms(len(products) - TAPS + 1).outputs)
    ]


def transform_tile(
    transform_line: Callable[[Sequence[Value]], list[Value]], rows: Sequence[Sequence[Value]]
) -> list[list[Value]]:
    """Transform each row, and then each column. The result is a list of columns."""
    return [transform_line(column) for column in zip(*map(transform_line, rows), strict=True)]


def _combine(factors: Sequence[float] | Array, values: Sequence[Value]) -> Value:
    terms = [(float(f), value) for f, value in zip(factors, values, strict=True) if f]
    (factor, total), *others = sorted(terms, key=lambda term: term[0] != 1)
    total = total if factor == 1 else total * factor
    for factor, value in others:
        if abs(factor) == 1:
            total = total + value if factor == 1 else total - value
        else:
            total = value.fma(factor, total)
    return total

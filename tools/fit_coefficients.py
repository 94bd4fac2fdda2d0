"""Fits the polynomials of codegen/vecmath, and prints its `coefficients` module.

python tools/fit_coefficients.py > src/onnxjit/codegen/math/vecmath/coefficients.py
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
from mpmath import mp

Function = Callable[[Any], Any]
mp.dps = 70


@dataclass(frozen=True)
class Problem:
    name: str
    formula: str
    function: Function
    weight: Function  # How much an error in the polynomial changes the final result.
    interval: tuple[float, float]
    degree: int


def problems(bits: int) -> list[Problem]:
    def by_width(single: Any, double: Any) -> Any:
        return single if bits == 32 else double

    def atanh_tail(z: Any) -> Any:
        return (2 * mp.atanh(mp.sqrt(z)) / mp.sqrt(z) - 2) / z

    third, log_range, circle = mp.mpf(1) / 3, (0, 0.02944), (0, 0.6169)
    return [
        Problem(
            "EXP", "(exp(r) - 1 - r) / r^2",
            lambda r: (mp.expm1(r) - r) / r**2, lambda r: max(abs(r), 0.01),
            (-0.3467, 0.3466), by_width(4, 10),
        ),
        Problem(
            "EXP2", "(2^f - 1) / f",
            lambda f: (2**f - 1) / f, lambda f: f / 2**f,
            (0, 1), by_width(4, 10),
        ),
        Problem(
            "LOG", "(2 atanh(s) - 2s) / s^3, in s^2",
            atanh_tail, lambda z: z,
            log_range, by_width(2, 6),
        ),
        Problem(
            "LOG_TAIL", "(2 atanh(s) - 2s - 2s^3 / 3) / s^5, in s^2",
            lambda z: (atanh_tail(z) - 2 * third) / z, lambda z: z**2,
            log_range, by_width(0, 7),
        ),
        Problem(
            "SIN", "(sin(r) - r) / r^3, in r^2",
            lambda z: (mp.sinc(mp.sqrt(z)) - 1) / z, lambda z: z,
            circle, by_width(2, 5),
        ),
        Problem(
            "COS", "(cos(r) - 1) / r^2, in r^2",
            lambda z: (mp.cos(mp.sqrt(z)) - 1) / z, lambda z: z,
            circle, by_width(3, 6),
        ),
        Problem(
            "ATAN", "(atan(r) - r) / r^3, in r^2",
            lambda z: (mp.atan(mp.sqrt(z)) / mp.sqrt(z) - 1) / z, lambda z: z,
            (0, 1), by_width(7, 19),
        ),
        Problem(
            "ERF", "log(1 - erf(a)) / a",
            lambda a: mp.log(mp.erfc(a)) / a, lambda a: a * mp.erfc(a) / mp.erf(a),
            (0, by_width(4, 6)), by_width(7, 21),
        ),
        Problem(
            "NORMAL_TAIL", "(log2(P(X > a)) + 1) / a, for a standard normal X",
            lambda a: (mp.log(mp.ncdf(-a), 2) + 1) / a,
            lambda a: a * max(mp.ncdf(-a), by_width(1e-5, 1e-15)),
            (0, by_width(7, 10)), by_width(7, 22),
        ),
    ]  # fmt: skip


def remez(points: list[Any], values: list[Any], weights: list[Any], powers: range) -> list[Any]:
    """The coefficients of `powers` with the least weighted error at the worst of the points."""
    count = len(powers) + 1
    chosen = [(2 * i + 1) * len(points) // (2 * count) for i in range(count)]
    for _ in range(30):
        rows = [
            [*(points[i] ** power for power in powers), (-1) ** turn / weights[i]]
            for turn, i in enumerate(chosen)
        ]
        *coefficients, level = mp.lu_solve(rows, [values[i] for i in chosen])
        errors = [
            (mp.polyval(coefficients[::-1], x) * x ** powers[0] - value) * weight
            for x, value, weight in zip(points, values, weights, strict=True)
        ]
        sizes = [abs(error) for error in errors]
        if max(sizes) < 1.01 * abs(level):
            break
        runs = groupby(range(len(points)), [error > 0 for error in errors].__getitem__)
        chosen = [max(run, key=sizes.__getitem__) for _, run in runs]
        while len(chosen) > count:
            chosen.pop(0 if sizes[chosen[0]] < sizes[chosen[-1]] else -1)
    return coefficients


def fit(problem: Problem, bits: int) -> list[Any]:
    low, high = problem.interval
    points = [low + (high - low) * mp.sinpi((i + 0.5) / 800) ** 2 for i in range(400)]
    values, weights = [*map(problem.function, points)], [*map(problem.weight, points)]
    rounded: list[Any] = []
    for power in range(problem.degree + 1):
        # Later coefficients make up for the rounding of earlier ones, unless x changes sign.
        if power == 0 or low >= 0:
            exact = remez(points, values, weights, range(power, problem.degree + 1))
        rounded.append(np.dtype(f"float{bits}").type(exact.pop(0)))
        values = [v - float(rounded[-1]) * x**power for v, x in zip(values, points, strict=True)]
    return rounded


def main() -> None:
    print('"""Minimax polynomials, lowest power first. Written by tools/fit_coefficients.py."""\n')
    print("from onnxjit.base.dtypes import FLOAT32, FLOAT64\n\n# fmt: off")
    for pair in zip(problems(32), problems(64), strict=True):
        print(f"\n# {pair[0].formula}\n{pair[0].name} = {{")
        for bits, problem in zip((32, 64), pair, strict=True):
            if problem.degree:
                numbers, width = [f"{c!s}," for c in fit(problem, bits)], 5 if bits == 32 else 3
                print(f"    FLOAT{bits}: (")
                for start in range(0, len(numbers), width):
                    print(" " * 7, *numbers[start : start + width])
                print("    ),")
        print("}")


if __name__ == "__main__":
    main()

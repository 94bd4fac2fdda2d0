"""Says how two values differ, judging each element on a scale of its own."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from onnxjit.base.dtypes import Array
from onnxjit.tools.plain import plain

__all__ = ["TOLERANCE", "Difference", "compare", "worst"]

TOLERANCE = 1e-4
# One rounding of a 16-bit float is already more than the usual tolerance.
_TOLERANCES = {"float16": 1e-2, "bfloat16": 5e-2}
# For `few_bits`. Right results of int8 networks are up to 0.08 of their scales apart in root mean
# square, and zeros in place of normally distributed values are 0.36.
_FEW_BITS_RMS = 0.2
# The limits for any one element, as shares of its own scale and of the largest magnitude.
_FEW_BITS_OF_SCALE, _FEW_BITS_OF_LARGEST = 2, 0.2

# Sigmoid, tanh and erf are approximated to an absolute error, which their tails do not lessen.
_MIN_SCALE = 0.05
# Normally distributed values reach about this many times their median magnitude.
_REACH = 4
# Sorted magnitudes jump this much between kinds of value, such as scores and a mask's fill.
_JUMP = 100
# That n results merely cancelled to below a jump has odds of about one in jump ** n.
_ODDS = 1e6
# The median of fewer values is too often small by chance.
_MIN_LINE = 16
# A whole line may cancel, as where a bias offsets a channel that hardly varies.
_LINE_SLACK = 16


@dataclass(frozen=True)
class Difference:
    """How far a value is from the expected one."""

    error: float  # The largest, as a share of its element's scale.
    problem: str | None = None  # None where the values agree within the tolerance.


def compare(
    got: Any,
    expected: Any,
    tolerance: float | None = None,
    noise: Any = None,
    *,
    few_bits: bool = False,
) -> Difference:
    """Integers and strings must be equal. NaN agrees with NaN, and an infinity with itself.

    A float may differ by `tolerance` times its scale: see `_scales`. `noise` has the form of
    `expected`, and says how far rounding can move each element; the default tolerance allows that.

    `few_bits` is for a model that rounds its activations, as to int8 or bfloat16. One rounding that
    goes the other way changes every later layer, so right results differ by noise. In place of
    `tolerance`, the errors of its floats must then be small on average, and none may be wild.
    """
    if isinstance(got, Mapping) and isinstance(expected, Mapping):
        if list(map(str, got)) != list(map(str, expected)):
            return Difference(np.inf, f"the keys are {list(got)}, not {list(expected)}")
        got, expected = np.array([*got.values()]), [*expected.values()]
    if isinstance(got, list) and isinstance(expected, list):
        if len(got) != len(expected):
            return Difference(np.inf, f"it has {len(got)} elements, not {len(expected)}")
        triples = zip(got, expected, noise or [None] * len(got), strict=True)
        return worst(
            compare(ours, theirs, tolerance, moves, few_bits=few_bits)
            for ours, theirs, moves in triples
        )
    if isinstance(got, np.ndarray) and expected is not None:
        return _compare_tensors(got, expected, tolerance, noise, few_bits)
    if got is None and expected is None:
        return Difference(0)
    return Difference(np.inf, f"it is a {type(got).__name__}, not a {type(expected).__name__}")


def worst(differences: Iterable[Difference]) -> Difference:
    """The largest of those that have a problem, or else of all."""
    return max(differences, key=lambda x: (bool(x.problem), x.error), default=Difference(0))


def _compare_tensors(
    got: Array, expected: Any, tolerance: float | None, noise: Array | None, few_bits: bool
) -> Difference:
    dtype, default = got.dtype, _TOLERANCES.get(got.dtype.name, TOLERANCE)
    tolerance = default if tolerance is None else tolerance
    got = plain(got)
    is_inexact = got.dtype.kind in "fc"
    try:
        expected = plain(np.asarray(expected))
        if is_inexact:
            wide = np.result_type(got.dtype, np.float64)
            got, expected = got.astype(wide), expected.astype(wide)
    except (ValueError, TypeError) as error:
        return Difference(np.inf, f"the expected value is no tensor of {got.dtype}: {error}")
    if got.shape != expected.shape:
        return Difference(np.inf, f"the shape is {list(got.shape)}, not {list(expected.shape)}")
    errors = np.where(got == expected, 0, np.inf)
    limits: float | Array = tolerance
    if is_inexact and errors.any():
        finite = np.isfinite(got) & np.isfinite(expected)
        with np.errstate(over="ignore"):
            scale = np.maximum(_scales(expected, dtype), 0 if noise is None else noise / default)
            errors[finite] = np.abs(got[finite] - expected[finite]) / np.asarray(scale)[finite]
        errors[np.isnan(got) & np.isnan(expected)] = 0
        if few_bits:
            peak = np.abs(expected[finite]).max(initial=0)
            limits = np.minimum(_FEW_BITS_OF_SCALE, _FEW_BITS_OF_LARGEST * peak / scale)
    largest, is_wrong = float(errors.max(initial=0)), errors > limits
    if not is_wrong.any():
        return Difference(largest, _too_noisy(errors) if few_bits else None)
    index = tuple(map(int, np.unravel_index(np.where(is_wrong, errors, 0).argmax(), errors.shape)))
    values = [f"{x[index]:.7g}" if is_inexact else repr(x[index].item()) for x in (got, expected)]
    return Difference(
        largest,
        f"{np.count_nonzero(is_wrong):,} of {errors.size:,} elements differ; "
        f"at {list(index)} it is {values[0]}, not {values[1]}",
    )


def _too_noisy(errors: Array) -> str | None:
    """Equal elements do not count, since a mask's fill would dilute the others' errors."""
    differing = errors[errors > 0]
    if not differing.size or (rms := np.sqrt(np.mean(differing**2))) <= _FEW_BITS_RMS:
        return None
    return f"the errors' root mean square is {rms:.2g} of the elements' scales"


def _scales(expected: Array, dtype: np.dtype[Any]) -> Array:
    """The magnitude against which each element's error counts.

    A result that cancels keeps the rounding error of its terms, whose size other results show
    better than it does. So this is the larger of its own magnitude and their usual one.
    """
    magnitudes = np.where(np.isfinite(expected), np.abs(expected), 0)
    own = np.maximum(magnitudes, _MIN_SCALE * min(1, magnitudes.max(initial=0) or 1))
    usual = _usual_of_kind(magnitudes)
    # Whole numbers that are too small to be so by rounding come from exact sums, such as counts.
    has_fractions = usual.min() * float(ml_dtypes.finfo(dtype).eps) < 1 / 8
    if has_fractions and np.array_equal(magnitudes, np.rint(magnitudes)):
        return own
    # A row or a column may have a unit of its own.
    for axis, size in enumerate(magnitudes.shape):
        if _MIN_LINE <= size < magnitudes.size:
            usual = np.minimum(usual, _LINE_SLACK * _usual_in_line(magnitudes, axis))
    return np.maximum(own, usual)


def _usual_of_kind(magnitudes: Array) -> Array:
    """For each element, the usual size of the values of its kind."""
    ordered = np.sort(magnitudes[magnitudes > 0])
    if len(ordered) < 2:
        return np.zeros_like(magnitudes)
    starts, ratios = [0], ordered[1:] / ordered[:-1]
    for start in (np.flatnonzero(ratios > _JUMP) + 1).tolist():
        if ratios[start - 1] > _ODDS ** (1 / (start - starts[-1])):
            starts.append(start)
    reaches = []
    for kind in np.split(ordered, starts[1:]):
        # Not the largest, which may be the one value that would hide the others' errors.
        ceiling = kind[max(0, len(kind) - 2)]
        reaches.append(min(ceiling, _REACH * kind[(len(kind) - 1) // 2]))
    # A zero shows no kind. It goes with the small values, but not with the few of a dead channel.
    placed = np.where(magnitudes > 0, magnitudes, ordered[len(ordered) // 10])
    return np.asarray(np.take(reaches, np.searchsorted(ordered[starts[1:]], placed, "right")))


def _usual_in_line(magnitudes: Array, axis: int) -> Array:
    """Zeros, as after a ReLU, count only where a line has nothing else."""
    filled = np.count_nonzero(magnitudes, axis, keepdims=True)
    middle = magnitudes.shape[axis] - 1 - filled // 2
    median = np.take_along_axis(np.sort(magnitudes, axis), middle, axis)
    return np.where((filled >= _MIN_LINE) | (filled == 0), _REACH * median, np.inf)

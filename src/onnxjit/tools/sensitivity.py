"""Measures how far a model's results move when its inputs change as little as rounding does.

A result whose terms cancel is no more exact than they are, and only the model can show their size.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import ml_dtypes
import numpy as np

from onnxjit.base import dtypes
from onnxjit.tools import comparison
from onnxjit.tools.plain import plain

__all__ = ["RunModel", "differences", "worst_difference"]

NamedValues = Mapping[str, Any]
RunModel = Callable[[NamedValues], NamedValues]

# The changes of a result's terms may cancel by chance, but not in every trial.
_ROUNDS, _TRIALS = 3, 4
# In units of the last place. Long sums gather many roundings, but 16-bit ones are done in 32 bits.
_NUDGE, _NARROW_NUDGE = 100, 2


def differences(
    got: NamedValues,
    expected: NamedValues,
    run: RunModel,
    feed: NamedValues,
    tolerance: float | None = None,
) -> dict[str, comparison.Difference]:
    """Compare the values that both have. Where they differ, `run` shows what rounding explains."""
    names = [name for name in got if name in expected]
    found = {name: comparison.compare(got[name], expected[name], tolerance) for name in names}
    # An infinite error is one of shape, of type or of an exact value.
    doubted = [name for name, each in found.items() if each.problem and each.error < np.inf]
    if not doubted or not any(map(_is_float, feed.values())):
        return found

    def results(inputs: NamedValues) -> list[Any]:
        outputs = run(inputs)
        return [outputs[name] for name in doubted]

    middle, noises = results(feed), [None] * len(doubted)
    random = np.random.default_rng(0)
    for _ in range(_ROUNDS):
        for _ in range(_TRIALS):
            feeds = _nudged(feed, random)
            try:
                up, down = map(results, feeds)
            except Exception:  # A float may be a size or an index. Runtimes share no error class.
                continue
            noises = _widened(noises, middle, up, down)
        for name, noise in zip(doubted, noises, strict=True):
            if found[name].problem:
                found[name] = comparison.compare(got[name], expected[name], tolerance, noise)
        if not any(found[name].problem for name in doubted):
            break
    return found


def worst_difference(
    got: list[Any],
    expected: list[Any],
    run: Callable[[NamedValues], list[Any]],
    feed: NamedValues,
    tolerance: float | None = None,
) -> comparison.Difference:
    """The worst of the `differences`, for lists of outputs."""
    if len(got) != len(expected):
        return comparison.compare(got, expected)

    def named(outputs: list[Any]) -> NamedValues:
        return {str(position): output for position, output in enumerate(outputs)}

    found = differences(named(got), named(expected), lambda x: named(run(x)), feed, tolerance)
    return comparison.worst(found.values())


def _is_float(value: Any) -> bool:
    return isinstance(value, np.ndarray) and dtypes.from_numpy(value.dtype).is_float


def _nudged(feed: NamedValues, random: np.random.Generator) -> tuple[NamedValues, NamedValues]:
    """Two feeds, in which each float has changed by the same small share in opposite senses."""
    up, down = dict(feed), dict(feed)
    for name, value in feed.items():
        if _is_float(value):
            units = _NUDGE if value.itemsize >= 4 else _NARROW_NUDGE
            share = units * float(ml_dtypes.finfo(value.dtype).eps)
            change = share * random.choice([-1, 1], value.shape)
            change *= random.uniform(0.5, 1.5, value.shape)
            with np.errstate(over="ignore"):
                for nudged, factor in (up, 1 + change), (down, 1 - change):
                    nudged[name] = np.asarray(value.astype(float) * factor).astype(value.dtype)
    return up, down


def _widened(noise: Any, middle: Any, up: Any, down: Any) -> Any:
    """Raise `noise`, which starts as None, to the movement that one pair of feeds has shown."""
    if isinstance(middle, list):
        if not len(middle) == len(up) == len(down):
            return noise
        return list(map(_widened, noise or [None] * len(middle), middle, up, down))
    arrays = [np.array([*x.values()] if isinstance(x, Mapping) else x) for x in (middle, up, down)]
    arrays = list(map(plain, arrays))
    if arrays[0].dtype.kind not in "fc" or len({each.shape for each in arrays}) > 1:
        return noise
    with np.errstate(invalid="ignore", over="ignore"):
        rise, fall = (each.astype(np.result_type(each, float)) - arrays[0] for each in arrays[1:])
        # Only a slope counts, which moves equally in both senses. A step, as at a threshold, and
        # the runtime's own errors do not, or they would excuse any result.
        slope = np.abs(rise - fall) / 2 - np.abs(rise + fall)
    return np.maximum(np.where(np.isfinite(slope), slope, 0), 0 if noise is None else noise)

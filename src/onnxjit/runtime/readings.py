"""Ways to read floats that decide sizes as fractions, since sizes are computed in integers."""

from __future__ import annotations

from collections.abc import Callable
from fractions import Fraction
from functools import lru_cache
from typing import Literal

import numpy as np

from onnxjit.base.dtypes import Array

Reading = Literal["scale", "whole"]
# A trace reads the elements of no larger tensor.
MAX_ELEMENTS = 128
_SHORT_DENOMINATOR, _LONG_DENOMINATOR = 1 << 12, 1 << 30


@lru_cache(maxsize=256)
def _scale(value: float) -> tuple[int, int]:
    """The short fraction that a float32 stands for: 0.7 takes 10 elements to 7, and not to 6."""
    exact = Fraction(value)
    short = exact.limit_denominator(_SHORT_DENOMINATOR)
    if short == exact or np.float32(float(short)) == np.float32(value):
        return short.as_integer_ratio()
    long = exact.limit_denominator(_LONG_DENOMINATOR)
    if long == 0:  # A tiny scale must keep its sign.
        return (1 if value > 0 else -1), _LONG_DENOMINATOR
    return long.as_integer_ratio()


# Each gives a numerator and a denominator, of a finite value.
READINGS: dict[Reading, Callable[[float], tuple[int, int]]] = {
    "scale": _scale,
    "whole": lambda value: (int(value), 1),
}


def as_fractions(floats: object, reading: Reading) -> Array | None:
    """A numerator and a denominator for each element of a small array, or None if it has none."""
    if not isinstance(floats, np.ndarray) or floats.dtype.hasobject or floats.size > MAX_ELEMENTS:
        return None
    try:
        return np.array([*map(READINGS[reading], floats.ravel().tolist())], np.int64)
    except (OverflowError, ValueError):
        return None

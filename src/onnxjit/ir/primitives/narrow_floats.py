"""The bit layouts of floats narrower than float32."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

import numpy as np

from onnxjit.base.dtypes import DType


@dataclass(frozen=True)
class Format:
    """A sign bit, an exponent and a mantissa. A "code" is a bit pattern."""

    mantissa_bits: int
    lowest_exponent: int  # Of a normal number.
    largest: float
    largest_code: int
    overflow_code: int  # Infinity, or else NaN, or else the largest number.
    nan_code: int  # What NaN becomes, which is a zero where the format has no NaN.
    has_negative_zero: bool  # If not, that code is the only NaN.


@cache
def format_of(dtype: DType) -> Format:
    """Ask ml_dtypes, so that we cannot disagree with the arrays that callers see."""
    import ml_dtypes  # Slow to import, and most models never need it.

    info = ml_dtypes.finfo(dtype.numpy)
    probes = np.array([info.max, np.inf, np.nan, -0.0], np.float32).astype(dtype.numpy)
    largest, overflow, nan, zero = probes.view(f"u{dtype.itemsize}").tolist()
    return Format(info.nmant, info.minexp, float(info.max), largest, overflow, nan, zero != 0)

"""Results in the types that other libraries know."""

from __future__ import annotations

import numpy as np

from onnxjit.base.dtypes import Array

__all__ = ["plain"]


def plain(array: Array) -> Array:
    """The same values, in a type that NumPy saves without pickles or extensions."""
    if array.dtype == object:
        return array.astype(str)
    if array.dtype.isbuiltin == 2:  # One of ml_dtypes' narrow types.
        return array.astype(np.float32 if "float" in array.dtype.name else np.int8)
    return array

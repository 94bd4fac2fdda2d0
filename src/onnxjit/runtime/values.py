"""The form in which values pass between Python and generated code."""

from __future__ import annotations

from typing import Any

import numpy as np

from onnxjit.base import dtypes
from onnxjit.base.errors import InvalidArgument

# The descriptors that generated code knows, by address. They live as long as the table of types.
_NATIVE_DESCRIPTORS: set[int] = set()


def in_native_form(value: Any) -> Any:
    """Make an array one that generated code accepts: exact class and type, row-major, aligned."""
    if type(value) is np.ndarray:
        flags = value.flags
        if id(value.dtype) in _NATIVE_DESCRIPTORS and flags.c_contiguous and flags.aligned:
            return value
    elif not isinstance(value, np.ndarray | np.generic):
        return value
    dtype = dtypes.from_numpy(value.dtype).numpy
    _NATIVE_DESCRIPTORS.add(id(dtype))
    array = np.require(value, dtype, ["C", "A", "E"])
    return array if array.dtype is dtype else array.view(dtype)


def single(value: Any, role: str) -> Any:
    """The one element of a tensor that stands for a number or a condition."""
    if not isinstance(value, np.ndarray) or value.size != 1:
        found = f"the shape {list(value.shape)}" if hasattr(value, "shape") else "no tensor"
        raise InvalidArgument(f"{role} must be a single value, and has {found}")
    return value.item()


class Ready(tuple[Any, ...]):
    """Results of a host operator that are in native form, and that the caller may have uncopied."""


class Map(dict[Any, Any]):
    """A map that was fed. Python's numbers do not tell the type of its values, so `dtype` does."""

    dtype: dtypes.DType

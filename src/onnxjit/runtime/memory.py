"""Memory for generated code."""

from __future__ import annotations

import numpy as np

from onnxjit.base.dtypes import Array
from onnxjit.runtime.abi import ALIGNMENT

_HUGE_PAGE = 2 << 20


def allocate(size: int) -> Array:
    """Uninitialised bytes that start on a cache line, or on a huge page if they fill some."""
    # NumPy asks the system for huge pages from 4 MiB on.
    alignment = _HUGE_PAGE if size >= _HUGE_PAGE else ALIGNMENT
    block = np.empty(size + alignment, np.uint8)
    start = -address(block) % alignment
    return block[start : start + size]


def as_bytes(array: Array) -> Array:
    """A view, unless the array has gaps."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def address(array: Array) -> int:
    return array.__array_interface__["data"][0]

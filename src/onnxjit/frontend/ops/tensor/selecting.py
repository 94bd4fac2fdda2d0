"""Operators whose results have a size that depends on the data, so that they run in NumPy."""

from __future__ import annotations

import numpy as np

from onnxjit.base import dtypes
from onnxjit.base.dtypes import Array
from onnxjit.base.errors import InvalidArgument, InvalidGraph
from onnxjit.frontend.registry import host_op

# For so few elements, the number of calls to NumPy counts for more than the work in each.
_FEW = 128


def axis_of(x: Array, axis: int) -> int:
    if not -x.ndim <= axis < x.ndim:
        raise InvalidGraph(f"axis {axis} is outside [{-x.ndim}, {x.ndim - 1}] for {list(x.shape)}")
    return axis % x.ndim


@host_op("NonZero", since=9, fresh=True)
def non_zero(x: Array) -> Array:
    if x.size <= _FEW and x.ndim and x.dtype.kind in "bif":
        return np.array(x.nonzero(), np.int64)
    # NumPy is far quicker at finding true than other values, and along one axis than several.
    offsets = np.flatnonzero(x if x.dtype == bool else x != ("" if x.dtype == object else 0))
    result = np.empty((x.ndim, offsets.size), np.int64)
    for axis in reversed(range(1, x.ndim)):
        outer = offsets // max(x.shape[axis], 1)
        np.subtract(offsets, outer * x.shape[axis], out=result[axis])
        offsets = outer
    result[:1] = offsets
    return result


@host_op("Compress", since=9, fresh=True)
def compress(x: Array, condition: Array, *, axis: int | None = None) -> Array:
    if condition.dtype != bool or condition.ndim != 1:
        raise InvalidArgument(
            f"the condition must be a list of bools, not {condition.dtype}{list(condition.shape)}"
        )
    x, axis = (x.reshape(-1), 0) if axis is None else (x, axis_of(x, axis))
    return x.take(condition[: x.shape[axis]].nonzero()[0], axis)


@host_op("Unique", since=11, fresh=True)
def unique(
    x: Array, *, axis: int | None = None, sorted: int = 1, output_count: int
) -> tuple[Array, ...]:
    x, axis = (x.reshape(-1), 0) if axis is None else (x, axis_of(x, axis))
    if x.ndim == 1 and (x.dtype.hasobject or (x.size <= _FEW and x.dtype.kind == "i")):
        return _unique_by_hashing(x, sorted, output_count)
    _, first, inverse, counts = np.unique(_sort_keys(np.moveaxis(x, axis, 0)), True, True, True)
    if not sorted:
        order = np.argsort(first)
        first, counts, inverse = first[order], counts[order], np.argsort(order)[inverse]
    return (x.take(first, axis), first, inverse, counts)[:output_count]


def _unique_by_hashing(x: Array, in_order: int, output_count: int) -> tuple[Array, ...]:
    items = x.tolist()
    distinct = sorted(set(items)) if in_order else [*dict.fromkeys(items)]
    values = np.array(distinct, x.dtype)
    if output_count == 1:
        return (values,)
    ranks = {item: rank for rank, item in enumerate(distinct)}
    inverse, first, counts = [ranks[item] for item in items], [0] * len(ranks), [0] * len(ranks)
    for position in reversed(range(len(items))):
        first[inverse[position]] = position
        counts[inverse[position]] += 1
    return values, *[np.array(each, np.int64) for each in (first, inverse, counts)]


def _sort_keys(x: Array) -> Array:
    """One key for each slice along the first axis, ordered as the slices are."""
    if dtypes.from_numpy(x.dtype).is_narrow:
        x = x.astype(np.float32)
    if x.ndim == 1:
        return x
    if not x.size:
        return np.zeros(len(x), np.int64)
    ranks = np.unique(x, return_inverse=True)[1].reshape(len(x), -1)
    # Big-endian ranks compare as bytes in the same order as they do as numbers.
    return np.ascontiguousarray(ranks, ">u8").view(f"V{8 * ranks.shape[1]}").reshape(-1)

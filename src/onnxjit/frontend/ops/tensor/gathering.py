"""Operators that read elements at positions that another tensor gives."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

import numpy as np

from onnxjit import ir
from onnxjit.base.dtypes import INT64, Array
from onnxjit.base.errors import InvalidArgument, InvalidGraph
from onnxjit.frontend.ops.tensor.selecting import axis_of
from onnxjit.frontend.registry import host_op, op
from onnxjit.ir import Dim, Tensor, dims
from onnxjit.ir.dims import same
from onnxjit.ir.primitives import elementwise, leaves, views
from onnxjit.ir.tensor import Primitive

_INDEX_ARITHMETIC: dict[Primitive, Callable[[Dim, Dim], Dim]] = {
    elementwise.ADD: operator.add,
    elementwise.SUBTRACT: operator.sub,
    elementwise.MULTIPLY: operator.mul,
}
_MAX_ARITHMETIC_DEPTH = 4


@op("Gather", widen=False)
def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = x.axis(axis)
    position = _as_strided_position(indices, x.shape[axis])
    if position is None:
        return ir.take(x, checked_positions(x, indices, axis), axis)
    end = axis + indices.rank
    return ir.reindex(
        x,
        (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]),
        lambda *index: (*index[:axis], leaves.at_index(position, index[axis:end]), *index[end:]),
    )


@host_op("Gather", fresh=True)
def gather_strings(x: Array, indices: Array, *, axis: int = 0) -> Array:
    """Labels are looked up by new indices on every call, so no earlier trace would serve."""
    if not (isinstance(x, np.ndarray) and isinstance(indices, np.ndarray)):
        raise InvalidGraph("the operator takes only tensors, not sequences, maps or optionals")
    if indices.dtype.kind != "i":
        raise InvalidGraph(f"the indices must be integers, not {indices.dtype}")
    axis = axis_of(x, axis)
    try:
        taken = x.take(indices.ravel(), axis)
    except IndexError:
        size = x.shape[axis]
        outside = indices[(indices < -size) | (indices >= size)]
        raise elementwise.INDEX_IN_RANGE.failure(outside[0], size) from None
    return taken.reshape(x.shape[:axis] + indices.shape + x.shape[axis + 1 :])


def checked_positions(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """`ir.check_index` for an axis of `x`. No index at all fits an empty one."""
    if not views.can_supply(x.shape[axis], indices.size):
        raise InvalidArgument(f"every index is outside the empty axis {axis} of {x}")
    return ir.check_index(indices, x.shape[axis])


def _as_strided_position(indices: Tensor, size: Dim) -> Dim | None:
    """An expression for evenly spaced indices that are in range, which a view can read."""
    position = _as_expression(indices, _MAX_ARITHMETIC_DEPTH)
    if position is None:
        return None
    low = high = leaves.at_index(position, (0,) * indices.rank)
    for symbol, count in zip(leaves.AXES, indices.shape, strict=False):
        step = dims.coefficient(position, symbol)
        if not isinstance(step, int):
            return None
        low, high = low + min(step, 0) * (count - 1), high + max(step, 0) * (count - 1)
    if low >= 0:
        return position if high < size else None
    return position + size if high < 0 and low >= -size else None


def _as_expression(indices: Tensor, depth: int) -> Dim | None:
    """The elements as one expression over `AXES`, if that is evident."""
    if indices.op is leaves.INDEX:
        value: Dim = indices.attrs["value"]
        return value
    if indices.foldable and indices.rank <= 1 and indices.size != 0:
        values = indices.array().ravel().astype(np.int64)
        steps = np.unique(np.diff(values)) if values.size > 1 else [0]
        spaced = int(values[0]) + int(steps[0]) * leaves.AXES[0].dim
        return spaced if len(steps) == 1 else None
    if (uniform := views.uniform_value(indices)) is not None:
        return int(uniform)
    if depth and (piece := _within_one_piece(indices)) is not None:
        return _as_expression(piece, depth - 1)
    if depth and indices.dtype is INT64 and indices.op in _INDEX_ARITHMETIC:
        left, right = (_as_expression(x, depth - 1) for x in indices.inputs)
        if left is not None and right is not None:
            return _INDEX_ARITHMETIC[indices.op](left, right)
    return None


def _within_one_piece(x: Tensor) -> Tensor | None:
    """For a view at one position along a concatenation's axis, the same view of the piece there."""
    if x.op is not views.VIEW or x.inputs[0].op is not views.CONCAT:
        return None
    [joined], source = x.inputs, list(x.attrs["source"])
    axis = joined.attrs["axis"]
    for piece in joined.inputs:
        size = piece.shape[axis]
        if not (isinstance(source[axis], int) and isinstance(size, int)):
            break
        if source[axis] < size:
            return views.view(piece, x.shape, source)
        source[axis] -= size
    return None


def element_positions(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """Check indices that replace the position along `axis`, and keep it along every other."""
    others = (a for a in range(x.rank) if a != axis)
    if indices.rank != x.rank or any(indices.shape[a] > x.shape[a] for a in others):
        raise InvalidArgument(f"the indices {indices} do not fit {x} outside axis {axis}")
    return checked_positions(x, indices, axis)


@op("GatherElements", since=11, widen=False)
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = x.axis(axis)
    return take_along(x, element_positions(x, indices, axis), axis)


def take_along(x: Tensor, positions: Tensor, axis: int) -> Tensor:
    return ir.reindex(x, positions.shape, lambda *i: (*i[:axis], positions, *i[axis + 1 :]))


def tuple_positions(x: Tensor, indices: Tensor, first_axis: int, rank: int) -> list[Tensor]:
    """Check the index tuples on the last axis of `indices`, which address `x` from `first_axis`.

    Returns the positions along each of those axes, with axes of size 1 appended up to `rank`.
    """
    shape = (*indices.shape[:-1], *(1,) * (rank - indices.rank + 1))
    return [
        checked_positions(x, indices.at(-1, number), first_axis + number).reshape(shape)
        for number in range(dims.pin(indices.shape[-1]))
    ]


@op("GatherND", since=11, widen=False)
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    fits = 0 <= batch_dims < min(x.rank, indices.rank) and indices.shape[-1] <= x.rank - batch_dims
    if not (fits and all(map(same, x.shape[:batch_dims], indices.shape))):
        raise InvalidArgument(f"the indices {indices} do not fit {x} with batch_dims={batch_dims}")
    shape = (*indices.shape[:-1], *x.shape[batch_dims + dims.pin(indices.shape[-1]) :])
    # PyTorch spells `mask[arange(rows), arange(columns)]` so. As a view, it keeps its rows apart.
    sizes = x.shape[batch_dims:][: dims.pin(indices.shape[-1])]
    strided = [_as_strided_position(indices.at(-1, n), size) for n, size in enumerate(sizes)]
    positions: Sequence[Dim | Tensor] = [each for each in strided if each is not None]
    if len(positions) < len(sizes):
        positions = tuple_positions(x, indices, batch_dims, len(shape))
    return ir.reindex(x, shape, lambda *i: (*i[:batch_dims], *positions, *i[indices.rank - 1 :]))


_LENGTH_IN_RANGE = ir.Check(InvalidArgument, "the sequence length {value} is outside [0, {limit}]")


@op("ReverseSequence", since=10, widen=False)
def reverse_sequence(
    x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0
) -> Tensor:
    if {batch_axis, time_axis} != {0, 1}:
        raise InvalidArgument(f"the axes must be 0 and 1, not {batch_axis} and {time_axis}")
    if x.rank < 2 or lengths.rank != 1 or not same(lengths.shape[0], x.shape[batch_axis]):
        raise InvalidArgument(f"the lengths {lengths} do not fit axis {batch_axis} of {x}")
    steps = x.shape[time_axis]
    lengths = ir.require(lengths, (lengths >= 0) & (lengths <= steps), _LENGTH_IN_RANGE, steps)
    lengths = ir.reindex(lengths, x.shape, lambda *index: [index[batch_axis]])
    time = ir.from_index(x.shape, lambda *index: index[time_axis])
    return take_along(x, ir.where(time < lengths, lengths - 1 - time, time), time_axis)

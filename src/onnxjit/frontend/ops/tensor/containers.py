"""Sequences and optional values."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from onnxjit import ir
from onnxjit.base import dtypes
from onnxjit.base.dtypes import Array
from onnxjit.base.errors import Fail, InvalidArgument, InvalidGraph
from onnxjit.base.signature import ValueType
from onnxjit.frontend.registry import host_op, op
from onnxjit.ir import Tensor
from onnxjit.runtime.values import single


class _Prefix(Sequence[Array]):
    """The start of a list that longer sequences may share, so that appending copies nothing."""

    def __init__(self, shared: list[Array], length: int) -> None:
        self.shared, self.length = shared, length

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: Any) -> Any:
        return self.shared[range(self.length)[index]]

    def __iter__(self) -> Iterator[Array]:
        return itertools.islice(self.shared, self.length)


def _resolve_position(position: Array | None, length: int, last: int) -> int:
    """Resolve a position, which may be at most `last` and is `last` by default."""
    index = last if position is None else single(position, "the position")
    if not -length <= index <= last or last < 0:
        raise InvalidArgument(f"position {index} is outside a sequence of {length} tensors")
    return index + length if index < 0 else index


def check_alike(tensors: Sequence[Array]) -> None:
    if len(found := {x.dtype for x in tensors}) > 1:
        types = sorted(str(dtypes.from_numpy(dtype)) for dtype in found)
        raise InvalidGraph(f"a sequence cannot hold both {' and '.join(types)}")


def _axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise InvalidArgument(f"axis {axis} is outside [{-rank}, {rank - 1}]")
    return axis % rank


@host_op("SequenceEmpty", since=11)
def sequence_empty(*, dtype: int = 1) -> list[Array]:
    return []


@host_op("SequenceConstruct", since=11)
def sequence_construct(first: Array, *others: Array) -> list[Array]:
    check_alike([first, *others])
    return [first, *others]


@host_op("SequenceLength", since=11, fresh=True)
def sequence_length(sequence: Sequence[Array]) -> Array:
    return np.array(len(sequence), np.int64)


@host_op("SequenceAt", since=11)
def sequence_at(sequence: Sequence[Array], position: Array) -> Array:
    return sequence[_resolve_position(position, len(sequence), len(sequence) - 1)]


@host_op("SequenceInsert", since=11)
def sequence_insert(
    sequence: Sequence[Array], tensor: Array, position: Array | None = None
) -> Sequence[Array]:
    length = len(sequence)
    index = _resolve_position(position, length, length)
    if length and sequence[0].dtype != tensor.dtype:
        check_alike([sequence[0], tensor])
    if type(sequence) is _Prefix and index == len(sequence.shared):
        shared = sequence.shared
    else:
        shared = list(sequence)
    shared.insert(index, tensor)
    return _Prefix(shared, length + 1)


@host_op("SequenceErase", since=11)
def sequence_erase(sequence: Sequence[Array], position: Array | None = None) -> list[Array]:
    kept = list(sequence)
    del kept[_resolve_position(position, len(kept), len(kept) - 1)]
    return kept


@host_op("SplitToSequence", since=11)
def split_to_sequence(
    x: Array, split: Array | None = None, *, axis: int = 0, keepdims: int = 1
) -> list[Array]:
    axis = _axis(axis, x.ndim)
    length = x.shape[axis]
    if split is None and (keepdims or x.ndim > 1):
        parts = np.moveaxis(x, axis, 0) if axis else x
        return list(parts[(slice(None),) * (axis + 1) + (None,)] if keepdims else parts)
    if split is None or split.ndim == 0:
        size = 1 if split is None else split.item()
        if size < 1:
            raise InvalidArgument(f"cannot split into parts of {size}")
        edges = [*range(0, length, size), length]
    else:
        sizes = split.tolist()
        if split.ndim > 1 or min(sizes, default=0) < 0 or sum(sizes) != length:
            raise InvalidArgument(f"cannot split an axis of {length} into {sizes}")
        edges = [0, *itertools.accumulate(sizes)]
    before = (slice(None),) * axis
    pieces = [x[(*before, slice(*pair))] for pair in itertools.pairwise(edges)]
    return [piece.reshape(()) for piece in pieces] if split is None else pieces


@host_op("ConcatFromSequence", since=11, fresh=True)
def concat_from_sequence(sequence: Sequence[Array], *, axis: int, new_axis: int = 0) -> Array:
    parts = list(sequence)
    if not parts:
        raise InvalidArgument("cannot concatenate an empty sequence")
    axis = _axis(axis, parts[0].ndim + bool(new_axis))
    try:
        return np.stack(parts, axis) if new_axis else np.concatenate(parts, axis)
    except ValueError:
        shapes = [list(shape) for shape in dict.fromkeys(part.shape for part in parts)]
        raise Fail(f"cannot join the shapes {shapes[:8]} on axis {axis}") from None


# An optional value is its element, or None. Compiled code can unwrap a tensor.


@host_op("Optional", since=15)
def optional(value: Any = None, *, type: ValueType | None = None) -> Any:
    return value


@op("OptionalHasElement", since=15, widen=False)
def has_tensor(value: Tensor | None = None) -> Tensor:
    return ir.constant(value is not None)


@host_op("OptionalHasElement", since=15)
def has_element(value: Any = None) -> Array:
    return np.array(value is not None)


@op("OptionalGetElement", since=15, widen=False)
@host_op("OptionalGetElement", since=15)
def get_element(value: Any) -> Any:
    if value is None:
        raise InvalidArgument("the optional value is empty")
    return value

"""Primitives that move elements without changing them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import accumulate, takewhile
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from onnxjit.base.dtypes import INT64, Array
from onnxjit.base.errors import Fail, InvalidGraph
from onnxjit.ir import dims
from onnxjit.ir.dims import Dim, Shape, hint, product, same
from onnxjit.ir.primitives import leaves
from onnxjit.ir.tensor import Operand, Primitive, Role, Tensor, node

Index = tuple[Dim, ...]


def hints(shape: Sequence[Dim]) -> tuple[int, ...]:
    return tuple(map(hint, shape))


def _at(x: Array, index: Sequence[int | Array]) -> Array:
    """The ellipsis keeps a single element an array."""
    return x[(*index, ...)]


def _evaluate_view(tensor: Tensor, x: Array) -> Array:
    source, shape = tensor.attrs["source"], hints(tensor.shape)
    if 0 in shape:
        return np.empty(shape, x.dtype)
    offset = sum(entry * stride for entry, stride in zip(source, x.strides, strict=True))
    strides = [dims.coefficient(offset, axis) for axis in leaves.AXES[: len(shape)]]
    if x.dtype.hasobject or None in strides:
        return _at(x, [leaves.index_grid(entry, shape) for entry in source])
    first = _at(x, hints(source)).view(f"V{x.itemsize}")
    byte_strides = [hint(stride) for stride in strides if stride is not None]
    return as_strided(first, shape, byte_strides, writeable=False).view(x.dtype)


def _evaluate_gather(tensor: Tensor, x: Array, *positions: Array) -> Array:
    if 0 in hints(tensor.shape):
        return np.empty(hints(tensor.shape), x.dtype)
    given = iter(positions)
    index = [
        np.clip(next(given), 0, size - 1)
        if entry is None
        else leaves.index_grid(entry, tensor.shape)
        for entry, size in zip(tensor.attrs["source"], x.shape, strict=True)
    ]
    return _at(x, index)


def _evaluate_pad(tensor: Tensor, x: Array, fill: Array) -> Array:
    result = np.array(fill, order="C")
    starts = hints(tensor.attrs["before"])
    result[tuple(slice(a, a + n) for a, n in zip(starts, x.shape, strict=True))] = x
    return result


VIEW = Primitive(
    "view",
    Role.VIEW,
    _evaluate_view,
    is_plain_view=True,
    folds_at_any_size=True,
    rebuild=lambda tensor, inputs, shape: view(inputs[0], shape, tensor.attrs["source"]),
)
RESHAPE = Primitive(
    "reshape",
    Role.VIEW,
    lambda tensor, x: x.reshape(hints(tensor.shape)),
    is_plain_view=True,
    rebuild=lambda _, inputs, shape: reshape(inputs[0], shape),
)
PAD = Primitive("pad", Role.VIEW, _evaluate_pad)
GATHER = Primitive("gather", Role.VIEW, _evaluate_gather)
CONCAT = Primitive("concat", Role.STORED, lambda t, *xs: np.concatenate(xs, t.attrs["axis"]))
STORE = Primitive("store", Role.STORED, lambda _, x: x)

# Between one buffer and the next, since each reshape multiplies the length of an index expression.
MAX_RESHAPES = 5


def base(x: Tensor) -> Tensor:
    """The tensor that `x` is a plain view or reshape of."""
    while x.op.is_plain_view:
        x = x.inputs[0]
    return x


def uniform_value(x: Tensor) -> Any:
    """The NumPy scalar that fills `x`, if `x` is evidently one constant. Otherwise None."""
    x = base(x)
    return x.attrs["data"].array.flat[0] if x.op is leaves.CONSTANT and x.size == 1 else None


def store(x: Tensor) -> Tensor:
    """Hold `x` in a row-major buffer, however cheap it would be to compute in place."""
    return x if x.op is STORE else node(STORE, [x], x.dtype, x.shape)


def view(x: Tensor, shape: Sequence[Dim], source: Sequence[Dim]) -> Tensor:
    """Read `x` at `source`, one expression over `AXES` per axis of `x`, always within bounds."""
    shape, generic = tuple(shape), leaves.axis_indices(shape)
    source = tuple(
        0 if size == 1 else leaves.at_index(entry, generic)
        for entry, size in zip(source, x.shape, strict=True)
    )
    if x.op is VIEW:
        return view(x.inputs[0], shape, [leaves.at_index(e, source) for e in x.attrs["source"]])
    if x.op is CONCAT and isinstance(position := source[axis := x.attrs["axis"]], int):
        # One size out of a shape is then a constant, even if the others are not.
        for part in takewhile(lambda part: isinstance(part.shape[axis], int), x.inputs):
            if position < part.shape[axis]:
                return view(part, shape, (*source[:axis], position, *source[axis + 1 :]))
            position -= hint(part.shape[axis])
    if x.op is leaves.INDEX:
        return leaves.from_index(shape, lambda *_: leaves.at_index(x.attrs["value"], source))
    if shape == x.shape and source == generic:
        return x
    return node(VIEW, [x], x.dtype, shape, source=source)


def reindex(
    x: Tensor, shape: Sequence[Dim], function: Callable[..., Sequence[Dim | Tensor]]
) -> Tensor:
    """The tensor of `shape` whose element at an index is `x[function(*index)]`.

    An entry that is a `Dim` must stay within its axis. One that is an integer tensor broadcasts to
    `shape`; a value outside the axis reads some element of it, so pass it through `check_index`
    where that is an error.
    """
    entries = function(*leaves.axis_indices(shape))
    positions = [e.cast(INT64).broadcast(shape) for e in entries if isinstance(e, Tensor)]
    if not positions:
        return view(x, shape, [entry for entry in entries if not isinstance(entry, Tensor)])
    for axis, entry in enumerate(entries):
        if isinstance(entry, Tensor) and not can_supply(x.shape[axis], product(shape)):
            raise Fail(f"cannot take elements from the empty axis {axis} of {x}")
    source = tuple(None if isinstance(entry, Tensor) else entry for entry in entries)
    return node(GATHER, [x, *positions], x.dtype, shape, source=source)


def can_supply(size: Dim, count: Dim) -> bool:
    """Whether `count` elements can be chosen, with repeats, from an axis of `size`."""
    return dims.any_not_negative(size - 1, -count)


def take(x: Tensor, positions: Tensor, axis: int) -> Tensor:
    """NumPy's `take`: the axes of the integer tensor `positions` replace `axis`.

    A position outside the axis reads some element of it. Pass it through `check_index` where that
    is an error, or where negative positions count from the end.
    """
    axis = x.axis(axis)
    end = axis + positions.rank
    shape = (*x.shape[:axis], *positions.shape, *x.shape[axis + 1 :])
    broadcast_positions = reindex(positions, shape, lambda *index: index[axis:end])
    return reindex(x, shape, lambda *index: (*index[:axis], broadcast_positions, *index[end:]))


def permute(x: Tensor, order: Sequence[int]) -> Tensor:
    if sorted(order) != list(range(x.rank)):
        raise InvalidGraph(f"{list(order)} is not an order of the axes of {x}")
    shape = [x.shape[axis] for axis in order]
    return reindex(x, shape, lambda *index: [index[order.index(a)] for a in range(x.rank)])


def slice_axis(x: Tensor, axis: int, start: Dim, size: Dim, step: Dim = 1) -> Tensor:
    """Take `size` elements from `start` on. Raises if they are not all there."""
    axis = x.axis(axis)
    ends = (start, start + (size - 1) * step)
    evident = step == 1 and dims.bounds(start)[0] >= 0
    if not (evident and dims.known_at_most(start + size, x.shape[axis])):
        margin = reduce(dims.minimum, [*ends, *(x.shape[axis] - 1 - end for end in ends)])
        if size < 0 or not dims.any_not_negative(-size, margin):
            raise Fail(
                f"cannot take {hint(size)} elements from {hint(start)} on axis {axis} of {x}"
            )
    shape = (*x.shape[:axis], size, *x.shape[axis + 1 :])
    return reindex(x, shape, lambda *i: (*i[:axis], start + i[axis] * step, *i[axis + 1 :]))


def broadcast_shapes(*shapes: Sequence[Dim]) -> Shape:
    """The shape that all of `shapes` broadcast to, by NumPy's rule. Raises `Fail` if there is none.

    A symbolic size is taken to be 1 only where nothing else would fit.
    """
    result: list[Dim] = []
    for axis in range(-max(map(len, shapes)), 0):
        sizes = [shape[axis] for shape in shapes if len(shape) >= -axis and shape[axis] != 1]
        size = max(sizes, key=lambda dim: (hint(dim) != 1, isinstance(dim, int)), default=1)
        # Where a symbol has been 1 in some calls only, the result must serve both cases.
        either = len(set(sizes)) > 1 and [x for x in sizes if _may_be_either(x, size, axis)]
        if either and not isinstance(size, int):
            # The largest size, or 0 if any is.
            size = reduce(dims.maximum, sizes) * reduce(dims.minimum, [*sizes, 1])
        # Each size is guarded here, since not every shape belongs to a tensor that is stretched.
        stretched = [hint(x) == 1 != hint(size) for x in sizes]
        if not all(
            _fits(x, size) if either else same(x, 1 if is_stretched else size)
            for x, is_stretched in zip(sizes, stretched, strict=True)
        ):
            listed = " and ".join(str(list(hints(shape))) for shape in shapes)
            raise Fail(f"the shapes {listed} do not broadcast")
        result.append(size)
    return tuple(result)


def _may_be_either(size: Dim, target: Dim, axis: int) -> bool:
    """Whether `size` has been stretched in some calls and not in others."""
    stretched = None if hint(target) == 1 else hint(size) == 1
    return not dims.specializes(
        size, stretched, dims.Reach.INSTRUCTION, f"stretches {size} at {axis}"
    )


def _fits(size: Dim, target: Dim) -> bool:
    """Whether `size` is 1 or `target`, under one guard that accepts both."""
    return same(dims.minimum(*(dims.maximum(x, -x) for x in (size - 1, size - target))), 0)


def broadcast(x: Tensor, shape: Sequence[Dim]) -> Tensor:
    shape = tuple(shape)
    if shape == x.shape:
        return x
    index, source = leaves.axis_indices(shape), []
    for axis, size in enumerate(x.shape, len(shape) - x.rank):
        target = shape[axis] if axis >= 0 else None
        if target is None:
            fits = False
        elif size != target and _may_be_either(size, target, axis - len(shape)):
            fits = _fits(size, target)
            source.append(dims.minimum(index[axis], dims.maximum(size - 1, 0)))
        else:
            stretched = size == 1 or hint(size) != hint(target)
            fits = same(size, 1 if stretched else target)
            source.append(0 if stretched else index[axis])
        if not fits:
            raise Fail(f"cannot broadcast {x} to {list(hints(shape))}")
    return view(x, shape, source)


def reshape(x: Tensor, shape: Sequence[Dim]) -> Tensor:
    """Regroup the elements in row-major order. Every size is explicit: there is no -1."""
    shape = tuple(shape)
    if any(hint(size) < 0 for size in shape) or not same(x.size, product(shape)):
        raise Fail(f"cannot reshape {x} to {list(hints(shape))}")
    if x.op is RESHAPE:
        x = x.inputs[0]
    if [size for size in shape if size != 1] == [size for size in x.shape if size != 1]:
        return view(x, shape, regroup(leaves.axis_indices(shape), shape, x.shape))
    if base(x).size == 1 and x.size != 0:
        return view(base(x), shape, (0,) * base(x).rank)
    return node(RESHAPE, [store(x) if _count_reshapes(x) >= MAX_RESHAPES else x], x.dtype, shape)


def _count_reshapes(x: Tensor) -> int:
    count = 0
    while x.op.is_plain_view:
        count, x = count + (x.op is RESHAPE), x.inputs[0]
    return count


def flatten_index(index: Sequence[Dim], shape: Sequence[Dim]) -> Dim:
    offset: Dim = 0
    for position, size in zip(index, shape, strict=True):
        offset = offset * size + position
    return offset


def split_index(offset: Dim, shape: Sequence[Dim]) -> Index:
    """The inverse of `flatten_index`, for an offset within the shape."""
    index: list[Dim] = []
    outer: Dim = 0
    for axis, size in enumerate(shape):
        inner = outer if size == 1 else offset // product(shape[axis + 1 :])
        index.append(inner - outer * size)
        outer = inner
    return tuple(index)


def regroup(index: Sequence[Dim], shape: Shape, other: Shape) -> Index:
    """Translate an index of `shape` to `other`, keeping apart the axes that a reshape does."""
    # Where leading axes of both shapes have the same product, the rest is translated on its own.
    cuts: dict[Dim, int] = {}
    if 0 not in shape:
        running = accumulate(other, lambda total, size: total * size)
        cuts = {total: axis + 1 for axis, total in enumerate(running)}
    result: list[Dim] = []
    start = 0
    for end in range(1, len(shape) + 1):
        stop = len(other) if end == len(shape) else cuts.get(product(shape[:end]), 0)
        if stop > len(result):
            offset = flatten_index(index[start:end], shape[start:end])
            result += split_index(offset, other[len(result) : stop])
            start = end
    return (*result, *(0,) * (len(other) - len(result)))


def source_index(x: Tensor, index: Sequence[Dim]) -> Index:
    """Where a view, reshape or pad reads its first input. For a pad that may be out of bounds."""
    if x.op is RESHAPE:
        return regroup(index, x.shape, x.inputs[0].shape)
    if x.op is PAD:
        return tuple(i - before for i, before in zip(index, x.attrs["before"], strict=True))
    return tuple(leaves.at_index(entry, index) for entry in x.attrs["source"])


def is_rearrangement(x: Tensor) -> bool:
    """Whether `x` is a reshape or a view that holds each element of its input once."""
    if x.op is not VIEW:
        return x.op is RESHAPE
    read = [pair for pair in zip(x.attrs["source"], x.inputs[0].shape, strict=True) if pair[1] != 1]
    own = [pair for pair in zip(leaves.axis_indices(x.shape), x.shape, strict=True) if pair[1] != 1]
    return len(read) == len(own) and set(read) == set(own)


def target_index(x: Tensor, index: Sequence[Dim]) -> Index:
    """The inverse of `source_index`, for a rearrangement."""
    if x.op is RESHAPE:
        return regroup(index, x.inputs[0].shape, x.shape)
    position = dict(zip(x.attrs["source"], index, strict=True))
    return tuple(0 if axis == 0 else position[axis] for axis in leaves.axis_indices(x.shape))


def pad(x: Tensor, widths: Sequence[tuple[Dim, Dim]], fill: Operand = 0) -> Tensor:
    """Add `(before, after)` elements of the scalar `fill` on each axis.

    A negative `int` removes elements instead. A symbolic width must never be negative.
    """
    if all(width == (0, 0) for width in widths):
        return x
    if any(hint(count) < 0 for width in widths for count in width):
        kept = []
        for axis, width in enumerate(widths):
            start, end = (-count if count < 0 else 0 for count in width)
            x = x.slice(axis, start, x.shape[axis] - start - end)
            kept.append((width[0] + start, width[1] + end))
        return pad(x, kept, fill)
    shape = [a + size + b for size, (a, b) in zip(x.shape, widths, strict=True)]
    filler = leaves.as_tensor(fill, x.dtype).reshape(()).broadcast(shape)
    padded = (size for size, width in zip(x.shape, widths, strict=True) if width != (0, 0))
    if any(dims.indicator(-size) == 1 for size in padded):
        return filler
    return node(PAD, [x, filler], x.dtype, shape, before=tuple(a for a, _ in widths))


def windows(
    x: Tensor,
    first_axis: int,
    kernel: Sequence[Dim],
    strides: Sequence[int],
    dilations: Sequence[int],
) -> Tensor:
    """Slide a window of the shape `kernel` over the axes from `first_axis` on, without padding.

    Those axes are replaced by the windows' positions, followed by the positions within a window.
    Raises `Fail` if not even one window fits.
    """
    rank, end = len(kernel), first_axis + len(kernel)
    counts: list[Dim] = []
    for size, taps, stride, dilation in zip(
        x.shape[first_axis:end], kernel, strides, dilations, strict=True
    ):
        span = (taps - 1) * dilation + 1
        if size < span:
            raise Fail(f"a window of {hint(span)} does not fit in a padded axis of {hint(size)}")
        counts.append((size - span) // stride + 1)

    def source(*index: Dim) -> Index:
        starts, offsets = index[first_axis:end], index[end : end + rank]
        moved = (starts[a] * strides[a] + offsets[a] * dilations[a] for a in range(rank))
        return (*index[:first_axis], *moved, *index[end + rank :])

    return reindex(x, (*x.shape[:first_axis], *counts, *kernel, *x.shape[end:]), source)


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    """Join tensors along `axis`. Raises `Fail` if their types or their other sizes differ."""
    first = parts[0]
    axis = first.axis(axis)
    for part in parts:
        agree = part.rank == first.rank and part.dtype is first.dtype
        others = (a for a in range(first.rank) if a != axis)
        if not (agree and all(same(part.shape[a], first.shape[a]) for a in others)):
            raise Fail(f"cannot concatenate {first} and {part} on axis {axis}")

    def with_length(length: Dim) -> Shape:
        return (*first.shape[:axis], length, *first.shape[axis + 1 :])

    kept = [x.broadcast(with_length(x.shape[axis])) for x in parts if x.shape[axis] != 0]
    if len(kept) <= 1:
        return kept[0] if kept else first
    shape = with_length(sum(part.shape[axis] for part in kept))
    return node(CONCAT, kept, first.dtype, shape, axis=axis)


def stack(parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    """Join one or more tensors of one shape and type along a new `axis`."""
    return concat([part.unsqueeze(axis) for part in parts], axis)


def from_dims(values: Sequence[Dim]) -> Tensor:
    """An int64 vector of sizes, such as a shape. `Tensor.dims` is the inverse."""
    if dims.is_static(values):
        return leaves.constant(values, INT64)
    return stack([leaves.as_tensor(value, INT64) for value in values])


def repeated_axes(x: Tensor) -> set[int]:
    """The axes, of a size other than 1, along which `x` evidently does not change."""
    if x.op is not VIEW and x.op is not leaves.INDEX:
        return set()
    entries = x.attrs["source"] if x.op is VIEW else [x.attrs["value"]]
    read = {symbol for entry in entries for symbol in dims.symbols(entry)}
    return {
        a for a, size in enumerate(x.shape) if size not in (0, 1) and leaves.AXES[a] not in read
    }


def first_along(x: Tensor, axes: set[int]) -> Tensor:
    """Undo a broadcast: keep one element of each of these `repeated_axes`."""
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    return reindex(x, shape, lambda *index: index)

"""Operators that write elements at positions that another tensor gives."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from onnxjit import ir
from onnxjit.base import dtypes
from onnxjit.base.dtypes import BOOL, FLOAT32, FLOAT64, INT64, UINT64, Kind
from onnxjit.base.errors import InvalidArgument, InvalidGraph
from onnxjit.frontend.ops.tensor.gathering import element_positions, tuple_positions
from onnxjit.frontend.ops.tensor.generators import read_sizes, zero_of
from onnxjit.frontend.ops.tensor.slicing import pad_or_crop
from onnxjit.frontend.registry import op
from onnxjit.ir import Dim, Tensor, dims
from onnxjit.ir.dims import product, same
from onnxjit.ir.primitives.views import hints

TargetIndex = Callable[..., Sequence[Dim | Tensor]]

# Each reduction's way to combine elements, and the version that introduced it.
_REDUCTIONS = {
    "add": ("add", 16),
    "mul": ("multiply", 16),
    "max": ("maximum", 18),
    "min": ("minimum", 18),
    "mean": ("add", 29),
}


def _same_shape(shape: Sequence[Dim], other: Sequence[Dim]) -> bool:
    return len(shape) == len(other) and all(map(same, shape, other))


@op("Scatter", since=9, widen=False)
@op("ScatterElements", since=11, widen=False)
def scatter_elements(
    x: Tensor,
    indices: Tensor,
    updates: Tensor,
    *,
    axis: int = 0,
    reduction: str = "none",
    version: int,
) -> Tensor:
    if not _same_shape(indices.shape, updates.shape):
        raise InvalidArgument(f"the indices {indices} and the updates {updates} differ in shape")
    axis = x.axis(axis)
    positions = element_positions(x, indices, axis)
    return _scatter(
        x, updates, lambda *i: (*i[:axis], positions, *i[axis + 1 :]), reduction, version
    )


@op("ScatterND", since=11, widen=False)
def scatter_nd(
    x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none", version: int
) -> Tensor:
    if indices.rank < 1 or indices.shape[-1] > x.rank:
        raise InvalidArgument(f"the indices {indices} do not fit {x}")
    expected = (*indices.shape[:-1], *x.shape[dims.pin(indices.shape[-1]) :])
    if not _same_shape(updates.shape, expected):
        raise InvalidArgument(f"the updates {updates} must have the shape {list(hints(expected))}")
    positions = tuple_positions(x, indices, 0, updates.rank)
    return _scatter(x, updates, lambda *i: (*positions, *i[indices.rank - 1 :]), reduction, version)


def _scatter(
    x: Tensor, updates: Tensor, target: TargetIndex, reduction: str, version: int
) -> Tensor:
    if reduction == "none":
        return ir.scatter(x, updates, target)
    known = [name for name, (_, since) in _REDUCTIONS.items() if since <= version]
    if reduction not in known:
        raise InvalidGraph(f'the reduction must be none, {", ".join(known)}, not "{reduction}"')
    if x.dtype is not updates.dtype:
        raise InvalidGraph(f"{x} and the updates {updates} must have the same element type")
    if reduction == "mean":
        return _scatter_mean(x, updates, target)
    working = FLOAT32 if x.dtype.is_narrow else x.dtype
    combine, _ = _REDUCTIONS[reduction]
    return ir.scatter(x.cast(working), updates.cast(working), target, combine).cast(x.dtype)


def _scatter_mean(x: Tensor, updates: Tensor, target: TargetIndex) -> Tensor:
    if x.dtype is BOOL or x.dtype.kind in (Kind.STRING, Kind.COMPLEX):
        raise InvalidGraph(f'the reduction "mean" does not take {x.dtype}')

    def total(part: Callable[[Tensor], Tensor]) -> Tensor:
        return ir.scatter(part(x), part(updates), target, "add")

    counts = total(lambda each: ir.full(each.shape, 1, INT64))
    if x.dtype.is_float:
        # Scaling by a power of two keeps a sum of doubles from overflowing where its mean does not.
        sums = total(lambda each: each.cast(FLOAT64))
        scaled = total(lambda each: each.cast(FLOAT64) * 2.0**-64) if x.dtype is FLOAT64 else None
        mean = sums / counts.cast(FLOAT64)
        if scaled is not None:
            rescued = scaled / counts.cast(FLOAT64) * 2.0**64
            mean = ir.where(abs(mean) < float("inf"), mean, rescued)
        return ir.where(counts > 1, mean.cast(x.dtype), x)
    # Offset to unsigned, so that division rounds down, and add in halves, which cannot overflow.
    wide, offset = dtypes.integer(64, signed=x.dtype.is_signed), x.dtype.is_signed << 63
    high = total(lambda each: (each.cast(wide).cast(UINT64) ^ offset) >> 32)
    low = total(lambda each: each.cast(wide).cast(UINT64) & 0xFFFF_FFFF)
    divisor = counts.cast(UINT64)
    mean = ((high / divisor) << 32) + ((ir.remainder(high, divisor) << 32) + low) / divisor
    return (mean ^ offset).cast(x.dtype)


_WRITE_FITS = ir.Check(InvalidArgument, "the write index {value} is outside [0, {limit}]")


@op("TensorScatter", since=24, widen=False)
def tensor_scatter(
    cache: Tensor,
    update: Tensor,
    write_indices: Tensor | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Tensor:
    if mode not in ("linear", "circular"):
        raise InvalidGraph(f'the mode must be "linear" or "circular", not "{mode}"')
    axis = cache.axis(axis)
    if axis == 0:
        raise InvalidGraph("the axis must not be 0, which is the batch")
    others = [x.shape[:axis] + x.shape[axis + 1 :] for x in (cache, update)]
    if update.rank != cache.rank or not _same_shape(*others):
        raise InvalidArgument(f"the update {update} does not fit {cache} outside axis {axis}")
    capacity, length = cache.shape[axis], update.shape[axis]
    if length > capacity:
        raise InvalidArgument(f"the update {update} is longer than {cache} on axis {axis}")
    if write_indices is None:
        return ir.scatter(cache, update, lambda *index: index)
    if not _same_shape(write_indices.shape, update.shape[:1]):
        raise InvalidArgument(f"{update} needs one write index per sample, not {write_indices}")
    if mode == "linear":
        fits = (write_indices >= 0) & (write_indices <= capacity - length)
        starts = ir.require(write_indices, fits, _WRITE_FITS, capacity - length)
    else:
        starts = ir.remainder(write_indices, capacity) + capacity
    starts = ir.reindex(starts, update.shape, lambda *index: index[:1])
    positions = starts + ir.from_index(update.shape, lambda *index: index[axis])
    if mode == "circular":
        positions = ir.remainder(positions, capacity)
    return ir.scatter(cache, update, lambda *i: (*i[:axis], positions, *i[axis + 1 :]))


@op("OneHot", since=9, widen=False)
def one_hot(
    indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1, version: int
) -> Tensor:
    classes, axis = depth.dim(), indices.axis(axis, extra=1)
    if classes < 0:
        raise InvalidArgument(f"the depth must not be negative, and is {dims.hint(classes)}")
    if not _same_shape(values.shape, (2,)):
        raise InvalidArgument(f"the values must be [off, on], not {values}")
    chosen = indices.cast(INT64).unsqueeze(axis)
    if version >= 11 and indices.dtype.kind is not Kind.UNSIGNED:
        chosen = ir.where(chosen < 0, chosen + classes, chosen)
    shape = (*indices.shape[:axis], classes, *indices.shape[axis:])
    hot = ir.equal(chosen, ir.from_index(shape, lambda *index: index[axis]))
    return ir.where(hot, values.at(0, 1), values.at(0, 0))


@op("Col2Im", since=18)
def columns_to_image(
    x: Tensor,
    image_shape: Tensor,
    block_shape: Tensor,
    *,
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    image, block = read_sizes(image_shape), read_sizes(block_shape)
    rank = len(image)
    dilations, strides = dilations or [1] * rank, strides or [1] * rank
    pads = pads or [0] * 2 * rank
    if not len(block) == len(dilations) == len(strides) == len(pads) / 2 == rank:
        raise InvalidArgument(f"block_shape, dilations, pads and strides must cover {rank} axes")
    if any(each < 1 for each in (*block, *dilations, *strides)) or min(pads, default=0) < 0:
        raise InvalidArgument("blocks, dilations and strides must be positive, pads not negative")
    if x.rank != 3 or x.shape[1] % product(block):
        raise InvalidArgument(f"{x} is not [batch, channels * {list(hints(block))}, blocks]")
    planes = (x.shape[0], x.shape[1] // product(block))
    padded = [size + pads[axis] + pads[rank + axis] for axis, size in enumerate(image)]
    blank = zero_of(x.dtype).broadcast((*planes, *padded))
    counts = ir.windows(blank, 2, block, strides, dilations).shape[2 : 2 + rank]
    if not same(product(counts), x.shape[2]):
        raise InvalidArgument(f"the image holds {list(hints(counts))} blocks, unlike {x}")

    def target(*index: Dim) -> Sequence[Dim]:
        taps, starts = index[2 : 2 + rank], index[2 + rank :]
        return (
            *index[:2],
            *(starts[a] * strides[a] + taps[a] * dilations[a] for a in range(rank)),
        )

    summed = ir.scatter(blank, x.reshape((*planes, *block, *counts)), target, "add")
    margins = [(0, 0), (0, 0), *((-pads[axis], -pads[rank + axis]) for axis in range(rank))]
    return pad_or_crop(summed, margins, "constant", zero_of(x.dtype))

"""Operators that cut, join and pad along axes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate

from onnxjit import ir
from onnxjit.base.errors import Fail, InvalidArgument, InvalidGraph
from onnxjit.frontend.ops.tensor.generators import count_steps, read_sizes, zero_of
from onnxjit.frontend.registry import op
from onnxjit.ir import Dim, Tensor, dims
from onnxjit.ir.analysis.ratios import truncated
from onnxjit.ir.dims import hint, same
from onnxjit.ir.primitives.views import can_supply, hints
from onnxjit.runtime.abi import MAX_SIZE

Widths = Sequence[tuple[Dim, Dim]]


def distinct_axes(x: Tensor, axes: Sequence[int]) -> list[int]:
    """Resolve axes, keeping their order."""
    if len(x.axes(axes)) != len(axes):
        raise InvalidArgument(f"{list(axes)} names an axis of {x} twice")
    return [x.axis(axis) for axis in axes]


@op("Concat", widen=False)
def concat(first: Tensor, *rest: Tensor | None, axis: int = 1) -> Tensor:
    parts = [x for x in (first, *rest) if x is not None]
    # Exporters start a cache from an empty tensor whose other sizes fit nothing.
    filled = [x for x in parts if x.rank != first.rank or x.shape[x.axis(axis)] != 0]
    return ir.concat(filled or parts, axis)


@op("Split", since=13, widen=False)
def split(
    x: Tensor,
    sizes: Tensor | None = None,
    *,
    axis: int = 0,
    num_outputs: int | None = None,
    output_count: int,
) -> list[Tensor]:
    if num_outputs is None:
        return split_by_attribute(x, sizes, axis=axis, output_count=output_count)
    if sizes is not None or num_outputs != output_count:
        raise InvalidGraph(f"num_outputs must be {output_count}, and excludes the input split")
    length = x.shape[x.axis(axis)]
    chunk = dims.ceildiv(length, output_count)
    edges = [_clamp(chunk * number, 0, length) for number in range(output_count)] + [length]
    return split_into(x, [edges[n + 1] - edges[n] for n in range(output_count)], axis)


@op("Split", widen=False)
def split_by_attribute(
    x: Tensor,
    sizes: Tensor | None = None,
    *,
    axis: int = 0,
    split: Sequence[int] = (),
    output_count: int,
) -> list[Tensor]:
    lengths: Sequence[Dim] = split if sizes is None else read_sizes(sizes)
    lengths = lengths or [x.shape[x.axis(axis)] // output_count] * output_count
    if len(lengths) != output_count:
        raise Fail(f"{output_count} outputs do not fit the sizes {list(hints(lengths))}")
    return split_into(x, lengths, axis)


def split_into(x: Tensor, lengths: Sequence[Dim], axis: int) -> list[Tensor]:
    *starts, total = accumulate(lengths, initial=0)
    if any(length < 0 for length in lengths) or not same(total, x.shape[x.axis(axis)]):
        raise Fail(f"cannot split axis {axis} of {x} into the sizes {list(hints(lengths))}")
    return [x.slice(axis, start, length) for start, length in zip(starts, lengths, strict=True)]


@op("Slice", since=10, widen=False)
def slice_(
    x: Tensor,
    starts: Tensor,
    ends: Tensor,
    axes: Tensor | None = None,
    steps: Tensor | None = None,
) -> Tensor:
    chosen, strides = None if axes is None else axes.ints(), None if steps is None else steps.dims()
    return _slice(x, starts.dims(), ends.dims(), chosen, strides)


@op("Slice", widen=False)
def slice_by_attribute(
    x: Tensor, *, starts: Sequence[int], ends: Sequence[int], axes: Sequence[int] | None = None
) -> Tensor:
    return _slice(x, starts, ends, axes, None)


def _slice(
    x: Tensor,
    starts: Sequence[Dim],
    ends: Sequence[Dim],
    axes: Sequence[int] | None,
    steps: Sequence[Dim] | None,
) -> Tensor:
    axes = range(len(starts)) if axes is None else axes
    steps = [1] * len(starts) if steps is None else steps
    lengths = [len(each) for each in (starts, ends, axes, steps)]
    if len(set(lengths)) > 1:
        raise InvalidArgument(f"starts, ends, axes and steps have the unequal lengths {lengths}")
    for axis, start, end, step in zip(distinct_axes(x, axes), starts, ends, steps, strict=True):
        size = x.shape[axis]
        backward = 1 - dims.indicator(step)
        start = _position(start, size, 0, size - backward)
        end = _position(end, size, -backward, size - backward)
        x = x.slice(axis, start, count_steps(start, end, step), step)
    return x


def _position(position: Dim, size: Dim, low: Dim, high: Dim) -> Dim:
    """Count a negative position from the end of an axis, and clamp it."""
    if isinstance(position, int) and abs(position) > MAX_SIZE:
        return high if position > 0 else _clamp(low, low, high)
    return _clamp(dims.choose(dims.indicator(position), position, position + size), low, high)


def _clamp(value: Dim, low: Dim, high: Dim) -> Dim:
    return dims.pick_minimum(dims.pick_maximum(value, low), high)


@op("Pad", since=11, widen=False)
def pad(
    x: Tensor,
    pads: Tensor,
    constant_value: Tensor | None = None,
    axes: Tensor | None = None,
    *,
    mode: str = "constant",
) -> Tensor:
    padded = range(x.rank) if axes is None else distinct_axes(x, axes.ints())
    fill = zero_of(x.dtype) if constant_value is None else constant_value
    if fill.dtype is not x.dtype or not same(fill.size, 1):
        raise InvalidArgument(f"the constant must be one {x.dtype}, not {fill}")
    return pad_or_crop(x, _widths(x, pads.dims(), padded), mode, fill)


@op("Pad", since=2, widen=False)
def pad_by_attribute(
    x: Tensor, *, pads: Sequence[int], mode: str = "constant", value: float = 0.0
) -> Tensor:
    return pad_or_crop(x, _widths(x, pads, range(x.rank)), mode, ir.constant(value, x.dtype))


@op("Pad", widen=False)
def pad_by_paddings(
    x: Tensor, *, paddings: Sequence[int], mode: str = "constant", value: float = 0.0
) -> Tensor:
    return pad_by_attribute(x, pads=paddings, mode=mode, value=value)


def _widths(x: Tensor, pads: Sequence[Dim], axes: Sequence[int]) -> Widths:
    if len(pads) != 2 * len(axes):
        raise InvalidArgument(f"{len(axes)} axes need {2 * len(axes)} pads, not {len(pads)}")
    given = {axis: (pads[n], pads[n + len(axes)]) for n, axis in enumerate(axes)}
    return [given.get(axis, (0, 0)) for axis in range(x.rank)]


def _edge(position: Dim, size: Dim, reach: Dim) -> Dim:
    return dims.minimum(dims.maximum(position, 0), size - 1)


def _wrap(position: Dim, size: Dim, reach: Dim) -> Dim:
    return position % size


def _reflect(position: Dim, size: Dim, reach: Dim) -> Dim:
    period = 2 * (size - 1)
    if dims.indicator(size - 1 - reach) == 1:
        position = dims.maximum(position, -position)
    else:
        position %= dims.maximum(period, 1)
    return dims.minimum(position, period - position)


# (position, size of the axis, how far outside it positions reach) -> the position to read
_BORDERS: dict[str, Callable[[Dim, Dim, Dim], Dim]] = {
    "edge": _edge,
    "reflect": _reflect,
    "wrap": _wrap,
}


def pad_or_crop(x: Tensor, widths: Widths, mode: str, fill: Tensor) -> Tensor:
    """Add (before, after) elements on each axis, or remove them where a width is negative."""
    added = [(dims.pick_maximum(a, 0), dims.pick_maximum(b, 0)) for a, b in widths]
    removed = [(c - a, d - b) for (a, b), (c, d) in zip(widths, added, strict=True)]
    if mode == "constant":
        return _crop(ir.pad(x, added, fill), removed)
    if mode not in _BORDERS:
        raise InvalidGraph(f'the mode must be constant, {", ".join(_BORDERS)}, not "{mode}"')
    x = _crop(x, removed)
    for axis, width in enumerate(added):
        if width != (0, 0):
            x = _extend(x, axis, width, mode)
    return x


def _extend(x: Tensor, axis: int, width: tuple[Dim, Dim], mode: str) -> Tensor:
    (before, after), size = width, x.shape[axis]
    if not can_supply(size, before + after):
        raise InvalidArgument(f'the mode "{mode}" cannot pad the empty axis {axis} of {x}')
    if dims.indicator(-size) == 1:
        return x

    def span(start: Dim, length: Dim) -> Tensor:
        def source(*index: Dim) -> Sequence[Dim]:
            position = _BORDERS[mode](start + index[axis], size, dims.maximum(before, after))
            return (*index[:axis], position, *index[axis + 1 :])

        return ir.reindex(x, (*x.shape[:axis], length, *x.shape[axis + 1 :]), source)

    if axis < x.rank - 1:
        return span(-before, before + size + after)
    # Vectors run along the last axis, and a non-linear index would make each of them a gather.
    return ir.concat([span(-before, before), x, span(size, after)], axis)


def _crop(x: Tensor, widths: Widths) -> Tensor:
    for axis, (before, after) in enumerate(widths):
        if before + after > x.shape[axis]:
            count = hint(before + after)
            raise InvalidArgument(f"cannot remove {count} elements from axis {axis} of {x}")
        x = x.slice(axis, before, x.shape[axis] - before - after)
    return x


@op("CenterCropPad", since=18, widen=False)
def center_crop_pad(x: Tensor, shape: Tensor, *, axes: Sequence[int] | None = None) -> Tensor:
    sizes, chosen = read_sizes(shape), range(x.rank) if axes is None else distinct_axes(x, axes)
    if len(sizes) != len(chosen):
        raise InvalidArgument(f"{len(chosen)} axes need as many sizes, not {len(sizes)}")
    widths: list[tuple[Dim, Dim]] = [(0, 0)] * x.rank
    for axis, size in zip(chosen, sizes, strict=True):
        growth = size - x.shape[axis]
        before = truncated(growth, 2)
        widths[axis] = (before, growth - before)
    return pad_or_crop(x, widths, "constant", zero_of(x.dtype))

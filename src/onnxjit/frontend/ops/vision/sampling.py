"""Operators that read an image at coordinates which arrive as data."""

from __future__ import annotations

from collections.abc import Sequence

from onnxjit import ir
from onnxjit.base.dtypes import INT64
from onnxjit.base.errors import Fail, InvalidArgument
from onnxjit.frontend.ops.nn.convolution import kernel_of, with_bias
from onnxjit.frontend.ops.nn.normalization import wide
from onnxjit.frontend.ops.nn.window_geometry import WindowGeometry, fitted
from onnxjit.frontend.ops.tensor.generators import zero_of
from onnxjit.frontend.ops.vision.interpolation import (
    LINEAR,
    Tap,
    blending_type,
    choose,
    corners,
    cubic,
    taps_around,
    total,
    weighted,
)
from onnxjit.frontend.registry import op
from onnxjit.ir import Dim, Tensor, dims
from onnxjit.ir.primitives import views

_FILTERS = {"nearest": None, "linear": LINEAR, "cubic": cubic(-0.75)}


def _reflected(x: Tensor, size: Dim, align_corners: int) -> Tensor:
    """Fold coordinates into the image, whose edges are at its outer centres or its outer sides."""
    low, span = (0.0, size - 1) if align_corners else (-0.5, size)
    period = ir.as_tensor(dims.maximum(2 * span, 1), x.dtype)
    turned = abs(x - low)
    turned = turned - ir.floor(turned / period) * period
    return ir.minimum(turned, period - turned) + low


@op("GridSample", since=20, widen=False)
def grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Tensor:
    kind = _FILTERS[choose("mode", mode, _FILTERS)]
    choose("padding_mode", padding_mode, ("zeros", "border", "reflection"))
    if x.rank < 3 or grid.rank != x.rank:
        raise Fail(f"cannot sample {x} at the grid {grid}")
    batch, channels, *sizes = x.shape
    grid = wide(fitted("grid", grid, (batch, *grid.shape[1:-1], len(sizes))))
    count = dims.product(grid.shape[1:-1])
    points = grid.reshape((batch, 1, count, len(sizes)))

    def padded(coordinate: Tensor, size: Dim) -> Tensor:
        if padding_mode == "reflection":
            coordinate = _reflected(coordinate, size, align_corners)
        return coordinate if padding_mode == "zeros" else ir.clip(coordinate, 0, size - 1)

    def taps(axis: int, size: Dim) -> list[Tap]:
        share = points.at(-1, len(sizes) - 1 - axis) + 1
        coordinate = share / 2 * (size - 1) if align_corners else (share * size - 1) / 2
        if kind is None:
            position = ir.round_even(padded(coordinate, size)).cast(INT64)
            return [Tap(position, ir.full((), 1, grid.dtype))]
        if kind is LINEAR:
            return taps_around(padded(coordinate, size), kind)
        return [
            Tap(padded(position.cast(grid.dtype), size).cast(INT64), weight)
            for position, weight in taps_around(coordinate, kind)
        ]

    values = x if kind is None else x.cast(blending_type(x.dtype))
    values = values.reshape((batch, channels, dims.product(sizes)))

    def read(offsets: Tensor) -> Tensor:
        return ir.reindex(values, (batch, channels, count), lambda n, c, _: (n, c, offsets))

    near = corners([taps(axis, size) for axis, size in enumerate(sizes)], sizes)
    if kind is None:
        y = ir.where(near[0].position < 0, zero_of(x.dtype), read(near[0].position))
    else:
        y = total(weighted((Tap(p, w.cast(values.dtype)) for p, w in near), read))
    return y.cast(x.dtype).reshape((batch, channels, *grid.shape[1:-1]))


@op("GridSample", since=16, widen=False)
def grid_sample_image(
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: int = 0,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
) -> Tensor:
    mode = choose("mode", mode, ("nearest", "bilinear", "bicubic")).removeprefix("bi")
    return grid_sample(x, grid, align_corners=align_corners, mode=mode, padding_mode=padding_mode)


@op("AffineGrid", since=20)
def affine_grid(theta: Tensor, size: Tensor, *, align_corners: int = 0) -> Tensor:
    shape = size.dims()
    if len(shape) not in (4, 5) or any(each < 0 for each in shape):
        raise InvalidArgument(f"size must be 4 or 5 sizes, not {[dims.hint(s) for s in shape]}")
    batch, _, *sizes = shape
    rank = len(sizes)
    theta = fitted("theta", theta, (batch, rank, rank + 1))
    theta = theta.reshape((batch, *(1,) * rank, rank, rank + 1))

    def centres(axis: int) -> Tensor:
        count = sizes[axis]
        span = dims.maximum(count - 1, 1) if align_corners else count
        steps = ir.from_index([count], lambda i: 2 * i - span + (0 if align_corners else 1))
        return (steps.cast(theta.dtype) / span).reshape((count, *(1,) * (rank - axis)))

    terms = (theta.at(-1, rank - 1 - axis) * centres(axis) for axis in reversed(range(rank)))
    return total(terms) + theta.at(-1, rank)


@op("DeformConv", since=19)
def deform_conv(
    x: Tensor,
    weights: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    offset_group: int = 1,
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    kernel = kernel_of(weights, kernel_shape)
    window = WindowGeometry.over(x, kernel, dilations=dilations, pads=pads, strides=strides)
    batch, channels, *sizes = x.shape
    if offset_group < 1 or not dims.same(channels % offset_group, 0):
        raise Fail(f"cannot split the channels of {x} into {offset_group} offset groups")
    rank, taps, share = len(sizes), dims.product(kernel), channels // offset_group
    positions = window.windows(x, 0).shape[2 : 2 + rank]
    # Channels come last, so that one sample is contiguous.
    points = (batch, *positions, offset_group, taps, 1)

    def by_point(name: str, values: Tensor, count: int) -> Tensor:
        values = fitted(name, values, (batch, offset_group * taps * count, *positions))
        return values.move_axis(1, -1).reshape((*points[:-1], count))

    def coordinate(axis: int) -> Tensor:
        def regular(*index: Dim) -> Dim:
            within = views.split_index(index[-2], kernel)[axis] * window.dilations[axis]
            return index[1 + axis] * window.strides[axis] + within - window.pads[axis][0]

        shift = by_point("offset", offsets, rank).slice(-1, axis, 1)
        return ir.from_index(points, regular).cast(x.dtype) + shift

    near = corners([taps_around(coordinate(axis), LINEAR) for axis in range(rank)], sizes)
    if mask is not None:
        near = [Tap(tap.position, tap.weight * by_point("mask", mask, 1)) for tap in near]
    pixels = views.store(x.move_axis(1, -1)).reshape((batch, dims.product(sizes), channels))

    def read(offset: Tensor) -> Tensor:
        shape = (*points[:-1], share)
        return ir.reindex(pixels, shape, lambda *i: (i[0], offset, i[-3] * share + i[-1]))

    # With the samples laid out as a further axis, what remains is an ordinary convolution.
    samples = total(weighted(near, read)).move_axis(-2, -3)
    samples = samples.reshape((batch, dims.product(positions), taps, channels)).move_axis(-1, 1)
    y = ir.convolution(
        samples,
        weights.reshape((*weights.shape[:2], 1, taps)),
        strides=(1, 1),
        dilations=(1, 1),
        pads=((0, 0), (0, 0)),
        groups=group,
    )
    return with_bias(y.reshape((batch, weights.shape[0], *positions)), bias)

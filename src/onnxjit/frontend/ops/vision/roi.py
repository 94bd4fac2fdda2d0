"""Pools over regions of interest.

A region's size is data, so each region is one iteration of a loop, and another loop visits its
samples. Both work on [bin rows, bin columns, channels].
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce

from onnxjit import ir
from onnxjit.base.dtypes import INT64
from onnxjit.base.errors import Fail, InvalidArgument, InvalidGraph
from onnxjit.frontend.ops.nn.window_geometry import fitted
from onnxjit.frontend.ops.vision.interpolation import (
    LINEAR,
    Tap,
    choose,
    corners,
    is_inside,
    taps_around,
    weighted,
)
from onnxjit.frontend.registry import op
from onnxjit.ir import Tensor
from onnxjit.ir.primitives import views

# Reads the region's image at row-major offsets.
PixelReader = Callable[[Tensor], Tensor]

_MAX_SAMPLES = 1 << 12
_IMAGE_IN_BATCH = ir.Check(InvalidArgument, "the image {value} is outside a batch of {limit}")
_FEW_SAMPLES = ir.Check(InvalidArgument, "a bin is {value} samples wide, and the limit is {limit}")


def _pool_regions(
    x: Tensor,
    images: Tensor,
    bins: Sequence[int],
    pool: Callable[[Tensor, PixelReader], Tensor],
) -> Tensor:
    """Call `pool(number of the region, reader)` for each region, and stack the results."""
    batch, channels, height, width = x.shape
    if images.shape[0] < 1:
        return ir.full((0, channels, *bins), 0, x.dtype)
    images = images.cast(INT64)
    images = ir.require(images, is_inside(images, batch), _IMAGE_IN_BATCH, batch)
    pixels = views.store(x.move_axis(1, -1)).reshape((batch, height * width, channels))

    def body(number: Tensor, _: Sequence[Tensor]) -> ir.Iteration:
        image = ir.take(images, number, 0)

        def read(offsets: Tensor) -> Tensor:
            shape = (*offsets.shape[:-1], channels)
            return ir.reindex(pixels, shape, lambda *index: (image, offsets, index[-1]))

        return ir.Iteration([], [pool(number, read).move_axis(-1, 0)])

    return ir.loop(images.shape[0], [], body).stacked[0]


def _fold_samples(
    counts: Sequence[Tensor], start: Tensor, step: Callable[[Tensor, Sequence[Tensor]], Tensor]
) -> Tensor:
    """Call `step(result so far, (row, column))` for each point of a grid of `counts`."""
    rows, columns = counts

    def body(number: Tensor, state: Sequence[Tensor]) -> ir.Iteration:
        point = number / columns, ir.remainder(number, columns)
        return ir.Iteration([number + 1 < rows * columns, step(state[1], point)])

    return ir.loop(1 << 62, [rows * columns > 0, start], body, while_state=0).state[1]


def _bin_numbers(bins: Sequence[int], axis: int) -> Tensor:
    return ir.arange(bins[axis]).reshape((bins[axis], *(1,) * (2 - axis)))


def _check(x: Tensor, rois: Tensor, columns: int, bins: Sequence[int]) -> Tensor:
    if len(bins) != 2 or min(bins) < 1:
        raise InvalidGraph(f"the output must have a positive height and width, not {list(bins)}")
    if x.rank != 4 or rois.rank != 2:
        raise Fail(f"the images {x} must have rank 4, and the regions {rois} rank 2")
    return fitted("rois", rois, (rois.shape[0], columns))


@op("RoiAlign", since=10)
def roi_align(
    x: Tensor,
    rois: Tensor,
    images: Tensor,
    *,
    coordinate_transformation_mode: str = "",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    version: int = 16,
) -> Tensor:
    modes = ("half_pixel", "output_half_pixel")
    given = coordinate_transformation_mode or modes[version < 16]
    centred = choose("coordinate_transformation_mode", given, modes) == "half_pixel"
    averages = choose("mode", mode.lower(), ("avg", "max")) == "avg"
    if sampling_ratio < 0:
        raise InvalidGraph(f"sampling_ratio must not be negative, and it is {sampling_ratio}")
    bins, sizes = (output_height, output_width), x.shape[2:]
    rois = _check(x, rois, 4, bins) * spatial_scale - (0.5 if centred else 0.0)
    # From here on rows come first, as in the image.
    starts, ends = rois.slice(1, 1, 2, -1), rois.slice(1, 3, 2, -1)
    extents = ends - starts if centred else ir.maximum(ends - starts, 1)
    steps = extents / ir.constant(bins, x.dtype)
    counts = ir.full(steps.shape, sampling_ratio, INT64)
    if not sampling_ratio:
        counts = ir.ceil(steps).cast(INT64)
        counts = ir.require(counts, counts <= _MAX_SAMPLES, _FEW_SAMPLES, _MAX_SAMPLES)
        counts = ir.where(is_inside(counts, _MAX_SAMPLES + 1), counts, 0)

    def pool(number: Tensor, read: PixelReader) -> Tensor:
        start, step, count = (
            [ir.take(each.at(1, axis), number, 0) for axis in range(2)]
            for each in (starts, steps, counts)
        )

        def taps(axis: int, sample: Tensor) -> list[Tap]:
            within = (sample.cast(x.dtype) + 0.5) * step[axis] / count[axis].cast(x.dtype)
            coordinate = start[axis] + _bin_numbers(bins, axis).cast(x.dtype) * step[axis] + within
            near = (coordinate >= -1) & (coordinate <= sizes[axis])
            return [
                Tap(ir.where(near, ir.minimum(position, sizes[axis] - 1), -1), weight)
                for position, weight in taps_around(ir.clip(coordinate, 0, sizes[axis] - 1), LINEAR)
            ]

        def add(result: Tensor, point: Sequence[Tensor]) -> Tensor:
            terms = weighted(corners([taps(0, point[0]), taps(1, point[1])], sizes), read)
            return reduce(Tensor.__add__ if averages else ir.maximum, terms, result)

        nothing = ir.full((*bins, x.shape[1]), 0 if averages else -math.inf, x.dtype)
        result, samples = _fold_samples(count, nothing, add), count[0] * count[1]
        return ir.where(samples > 0, result / samples.cast(x.dtype) if averages else result, 0)

    return _pool_regions(x, fitted("batch_indices", images, rois.shape[:1]), bins, pool)


@op("MaxRoiPool")
def max_roi_pool(
    x: Tensor, rois: Tensor, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0
) -> Tensor:
    rois, sizes = _check(x, rois, 5, pooled_shape), x.shape[2:]
    scaled = ir.clip(rois * spatial_scale, -(2.0**30), 2.0**30)
    rounded = ir.where(scaled < 0, ir.ceil(scaled - 0.5), ir.floor(scaled + 0.5)).cast(INT64)

    def pool(number: Tensor, read: PixelReader) -> Tensor:
        box = ir.take(rounded, number, 0)

        def bounds(axis: int) -> tuple[Tensor, Tensor]:
            start, count = box.at(0, 2 - axis), pooled_shape[axis]
            extent = ir.maximum(box.at(0, 4 - axis) - start + 1, 1)
            low = _bin_numbers(pooled_shape, axis) * extent
            first, end = start + low / count, start + (low + extent + count - 1) / count
            return ir.clip(first, 0, sizes[axis]), ir.clip(end, 0, sizes[axis])

        (top, bottom), (left, right) = bounds(0), bounds(1)

        def larger(result: Tensor, point: Sequence[Tensor]) -> Tensor:
            # A bin smaller than the largest reads its last element again.
            row = ir.minimum(top + point[0], bottom - 1)
            return ir.maximum(result, read(row * sizes[1] + ir.minimum(left + point[1], right - 1)))

        nothing = ir.full((*pooled_shape, x.shape[1]), -math.inf, x.dtype)
        result = _fold_samples([(bottom - top).max(), (right - left).max()], nothing, larger)
        return ir.where((top < bottom) & (left < right), result, 0)

    return _pool_regions(x, rois.at(1, 0), pooled_shape, pool)

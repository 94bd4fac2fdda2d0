"""Pools: reductions over sliding windows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Unpack

from onnxjit import ir
from onnxjit.base.dtypes import INT64
from onnxjit.base.errors import InvalidArgument, InvalidGraph
from onnxjit.frontend.ops.nn.window_geometry import (
    WindowAttributes,
    WindowGeometry,
    fitted,
    spatial_axes,
)
from onnxjit.frontend.ops.vision.interpolation import is_inside
from onnxjit.frontend.registry import op
from onnxjit.ir import Dim, Tensor, dims
from onnxjit.ir.primitives import views

_OFFSET_IN_OUTPUT = ir.Check(InvalidArgument, "the index {value} is outside an output of {limit}")


@op("MaxPool")
def max_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    ceil_mode: int = 0,
    storage_order: int = 0,
    output_count: int = 1,
    **attributes: Unpack[WindowAttributes],
) -> list[Tensor]:
    window = WindowGeometry.over(x, kernel_shape, ceil_mode=ceil_mode, **attributes)
    largest = window.fold(x, "maximum")
    if output_count == 1:
        return [largest]
    offsets = _offsets_of(largest, x, window)
    return [largest, _column_major(offsets, x) if storage_order else offsets]


def _offsets_of(largest: Tensor, x: Tensor, window: WindowGeometry) -> Tensor:
    """Where in `x` each window first has its largest element."""
    values = window.windows(x, x.dtype.lowest)
    offsets = ir.from_index(x.shape, lambda *index: views.flatten_index(index, x.shape))
    found = ir.equal(values, largest.reshape((*largest.shape, *(1,) * len(window.kernel))))
    candidates = window.windows(offsets, INT64.highest)
    return ir.where(found | ir.is_nan(values), candidates, INT64.highest).min(window.window_axes)


def _column_major(offsets: Tensor, x: Tensor) -> Tensor:
    """Renumber the elements of each channel so that the first spatial axis runs fastest."""
    within: Tensor | int = 0
    for size in reversed(x.shape[2:]):
        within = within * size + ir.remainder(offsets, size)
        offsets = offsets / size
    return offsets * dims.product(x.shape[2:]) + within


@op("AveragePool")
def average_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    **attributes: Unpack[WindowAttributes],
) -> Tensor:
    window = WindowGeometry.over(x, kernel_shape, ceil_mode=ceil_mode, **attributes)
    total = window.fold(x, "add")

    # Exporters leave the overhang of `ceil_mode` out of the count, as PyTorch does. It has no
    # dilated pools, and for those the standard's examples count every tap.
    if count_include_pad and max(window.dilations) > 1:
        return total / dims.product(window.kernel)

    def taps_inside(axis: int, position: Dim) -> Dim:
        (before, after), taps = window.pads[axis], window.kernel[axis]
        low, high = before, before + x.shape[2 + axis]
        if count_include_pad:
            low, high = 0, high + after
        start, gap = position * window.strides[axis], window.dilations[axis]
        first = 0 if low == 0 else dims.maximum(dims.ceildiv(low - start, gap), 0)
        if window.overhang[axis] == 0 and (count_include_pad or after == 0):
            return taps - first
        return dims.minimum(dims.ceildiv(high - start, gap), taps) - first

    counts = ir.from_index(
        total.shape[2:], lambda *index: dims.product(map(taps_inside, range(len(index)), index))
    )
    count = counts.attrs["value"]
    return total / (count if isinstance(count, int) else counts.cast(x.dtype))


def lp_norm(x: Tensor, axes: Sequence[int], p: float, *, keepdims: bool = False) -> Tensor:
    if p <= 0:
        raise InvalidGraph(f"p must be positive, not {p}")
    if p == 1:
        return abs(x).sum(axes, keepdims=keepdims)
    if p == 2:
        return ir.sqrt((x * x).sum(axes, keepdims=keepdims))
    return ir.power(ir.power(abs(x), p).sum(axes, keepdims=keepdims), 1 / p)


@op("LpPool")
def lp_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    ceil_mode: int = 0,
    p: float = 2,
    **attributes: Unpack[WindowAttributes],
) -> Tensor:
    window = WindowGeometry.over(x, kernel_shape, ceil_mode=ceil_mode, **attributes)
    return lp_norm(window.windows(x, 0), window.window_axes, p)


@op("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return x.mean(spatial_axes(x), keepdims=True)


@op("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return x.max(spatial_axes(x), keepdims=True)


@op("GlobalLpPool")
def global_lp_pool(x: Tensor, *, p: float = 2) -> Tensor:
    return lp_norm(x, spatial_axes(x), p, keepdims=True)


@op("MaxUnpool", since=9, widen=False)
def max_unpool(
    x: Tensor,
    offsets: Tensor,
    output_shape: Tensor | None = None,
    *,
    kernel_shape: Sequence[int],
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    window = WindowGeometry.over(x, kernel_shape, pads=pads, strides=strides)
    axes = zip(x.shape[2:], window.strides, window.kernel, window.pads, strict=True)
    shape = [*x.shape[:2], *((size - 1) * step + taps - sum(pad) for size, step, taps, pad in axes)]
    if output_shape is not None:
        shape = output_shape.dims()
    if len(shape) != x.rank or any(size < 0 for size in shape):
        raise InvalidArgument(f"cannot unpool {x} to {list(views.hints(shape))}")
    size, offsets = dims.product(shape), fitted("the indices", offsets, x.shape)
    offsets = ir.require(offsets, is_inside(offsets, size), _OFFSET_IN_OUTPUT, size)
    return ir.scatter(ir.full([size], 0, x.dtype), x, lambda *_: [offsets]).reshape(shape)

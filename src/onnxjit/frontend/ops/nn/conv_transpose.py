"""ConvTranspose, without multiplying the zeros that a stride puts between the inputs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Unpack

from onnxjit import ir
from onnxjit.base.errors import Fail, InvalidGraph
from onnxjit.frontend.ops.nn.convolution import kernel_of, with_bias
from onnxjit.frontend.ops.nn.window_geometry import (
    WindowAttributes,
    WindowGeometry,
    per_axis,
    split_padding,
)
from onnxjit.frontend.registry import op
from onnxjit.ir import Dim, Tensor, dims

_MIN_FEATURES = 8


@dataclass(frozen=True)
class _Axis:
    """The input `i` and the tap `k` add to the output `i * stride + k * dilation - skipped`."""

    inputs: Dim
    taps: Dim
    stride: int
    dilation: int
    skipped: Dim
    outputs: Dim


@op("ConvTranspose")
def conv_transpose(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    *,
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    **attributes: Unpack[WindowAttributes],
) -> Tensor:
    kernel = kernel_of(weights, kernel_shape)
    window = WindowGeometry.over(x, kernel, **attributes)
    rank, channels, auto_pad = len(kernel), x.shape[1], attributes.get("auto_pad", "NOTSET")
    if group < 1 or not (dims.same(weights.shape[0], channels) and dims.same(channels % group, 0)):
        raise Fail(f"the weights {weights} in {group} groups do not fit the channels of {x}")
    if output_shape and len(output_shape) not in (rank, rank + 2):
        raise InvalidGraph(f"output_shape must have {rank} sizes, not {list(output_shape)}")
    extra = per_axis("output_padding", output_padding, rank, default=0)
    axes = []
    for axis, (size, taps) in enumerate(zip(x.shape[2:], kernel, strict=True)):
        stride, dilation = window.strides[axis], window.dilations[axis]
        reach = (size - 1) * stride + (taps - 1) * dilation + 1 + extra[axis]
        skipped, outputs = window.pads[axis][0], reach - sum(window.pads[axis])
        if output_shape or auto_pad.startswith("SAME"):
            outputs = output_shape[axis - rank] if output_shape else size * stride
            skipped = split_padding(dims.maximum(reach - outputs, 0), auto_pad)[0]
        if size < 1 or outputs < 1:
            raise Fail(f"axis {axis + 2} of {x} leaves {dims.hint(outputs)} outputs")
        axes.append(_Axis(size, taps, stride, dilation, skipped, outputs))
    weights = weights.reshape((group, channels // group, *weights.shape[1:]))
    even = all(a.stride == 1 or (a.dilation == 1 and a.taps % a.stride == 0) for a in axes)
    planar = dims.hint(group * weights.shape[2]) < _MIN_FEATURES and max(window.strides) > 1
    if even and not planar:
        return with_bias(_by_phases(x, weights, axes), bias)
    return with_bias(_by_overlapping(x, weights, axes, planar=planar), bias)


def _by_phases(x: Tensor, weights: Tensor, axes: Sequence[_Axis]) -> Tensor:
    """One convolution, with separate features for each phase within a stride."""
    groups, channels, features = weights.shape[:3]
    rank, phases = len(axes), [a.stride for a in axes]
    kernel = [a.taps // a.stride for a in axes]

    def flipped(*index: Dim) -> list[Dim]:
        taps = zip(index[1 : rank + 1], index[rank + 3 :], kernel, phases, strict=True)
        sources = [(count - 1 - tap) * stride + phase for phase, tap, count, stride in taps]
        return [index[0], index[rank + 2], index[rank + 1], *sources]

    filters = ir.reindex(weights, (groups, *phases, features, channels, *kernel), flipped)
    filters = filters.reshape((groups * dims.product(phases) * features, channels, *kernel))
    pads, starts = [], []
    for a, taps in zip(axes, kernel, strict=True):
        span = (taps - 1) * a.dilation
        dropped = dims.minimum(a.skipped // a.stride, span)
        needed = dims.ceildiv(a.skipped + a.outputs, a.stride)
        pads.append((span - dropped, dims.maximum(needed - a.inputs, 0)))
        starts.append(a.skipped - dropped * a.stride)
    dilations = [a.dilation for a in axes]
    y = ir.convolution(
        x, filters, strides=[1] * rank, dilations=dilations, pads=pads, groups=dims.pin(groups)
    )
    batch, _, *positions = y.shape
    y = y.move_axis(1, -1).reshape((batch, *positions, groups, *phases, features))
    woven = [axis for a in range(rank) for axis in (1 + a, rank + 2 + a)]
    sizes = [count * stride for count, stride in zip(positions, phases, strict=True)]
    y = y.permute((0, *woven, rank + 1, y.rank - 1)).reshape((batch, *sizes, groups * features))
    for axis, (a, start) in enumerate(zip(axes, starts, strict=True), 1):
        y = y.slice(axis, start, a.outputs)
    return y.move_axis(-1, 1)


def _by_overlapping(x: Tensor, weights: Tensor, axes: Sequence[_Axis], *, planar: bool) -> Tensor:
    """Multiply each input by all taps, then let each output add up the products that land on it.

    With `planar`, vectors run along the lines of the image, and not along the features.
    """
    groups, channels, features, *kernel = weights.shape
    rank, (batch, _, *sizes) = len(axes), x.shape
    pixels = x.reshape((batch, groups, channels, dims.product(sizes)))
    filters = weights.move_axis(2, -1).reshape((groups, channels, dims.product(kernel) * features))
    products = (filters.transposed @ pixels).transposed if planar else pixels.transposed @ filters
    products = products.reshape((batch, groups, *sizes, *kernel, features))
    outputs = [dims.round_up(a.outputs, a.stride) if planar else a.outputs for a in axes]
    candidates = []
    for axis, (a, size) in enumerate(zip(axes, outputs, strict=True), 2):
        candidates.append(count := dims.ceildiv((a.taps - 1) * a.dilation + 1, a.stride))
        products = _dilated(products, axis + rank, a.dilation)
        beyond = dims.maximum(dims.ceildiv(a.skipped + size, a.stride) - a.inputs, 0)
        unused = dims.maximum(count * a.stride - a.taps * a.dilation, 0)
        products = _padded(_padded(products, axis, count - 1, beyond), axis + rank, 0, unused)

    def source(*index: Dim) -> list[Dim]:
        """The output's `number`-th product is that of the `number`-th input back from it."""
        positions, taps = [], []
        for axis, a in enumerate(axes):
            output, number = index[1 + axis] + a.skipped, index[1 + rank + axis]
            positions.append(output // a.stride + candidates[axis] - 1 - number)
            taps.append(output % a.stride + number * a.stride)
        return [index[0], index[-2], *positions, *taps, index[-1]]

    landing = ir.reindex(products, (batch, *outputs, *candidates, groups, features), source)
    y = landing.sum(range(rank + 1, 2 * rank + 1)).reshape((batch, *outputs, groups * features))
    for axis, a in enumerate(axes, 1):
        y = y.slice(axis, 0, a.outputs)
    return y.move_axis(-1, 1)


def _padded(x: Tensor, axis: int, before: Dim, after: Dim) -> Tensor:
    return ir.pad(x, [(before, after) if each == axis else (0, 0) for each in range(x.rank)])


def _dilated(x: Tensor, axis: int, dilation: int) -> Tensor:
    """Follow each element of an axis with `dilation - 1` zeros."""
    spaced = _padded(x.unsqueeze(axis + 1), axis + 1, 0, dilation - 1)
    return spaced.reshape((*x.shape[:axis], x.shape[axis] * dilation, *x.shape[axis + 1 :]))

"""Convolutions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Unpack

from onnxjit import ir
from onnxjit.base.errors import Fail
from onnxjit.frontend.ops.nn.window_geometry import WindowAttributes, WindowGeometry, per_channel
from onnxjit.frontend.registry import op
from onnxjit.ir import Shape, Tensor, dims


def kernel_of(weights: Tensor, kernel_shape: Sequence[int]) -> Shape:
    kernel = weights.shape[2:]
    agree = len(kernel_shape) == len(kernel) and all(map(dims.same, kernel_shape, kernel))
    if kernel_shape and not agree:
        raise Fail(f"kernel_shape {list(kernel_shape)} does not fit the weights {weights}")
    return kernel


def with_bias(y: Tensor, bias: Tensor | None) -> Tensor:
    return y if bias is None else y + per_channel(bias, y)


@op("Conv")
def conv(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    *,
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    **attributes: Unpack[WindowAttributes],
) -> Tensor:
    kernel = kernel_of(weights, kernel_shape)
    window = WindowGeometry.over(x, kernel, **attributes)
    y = ir.convolution(
        x,
        weights,
        strides=window.strides,
        dilations=window.dilations,
        pads=window.pads,
        groups=group,
    )
    return with_bias(y, bias)

"""Linear quantization, and matmuls and convolutions of quantized tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Unpack

from onnxjit import ir
from onnxjit.base import dtypes
from onnxjit.base.dtypes import FLOAT32, FLOAT64, INT32, UINT8
from onnxjit.base.errors import Fail, InvalidGraph
from onnxjit.frontend.ops.nn.convolution import kernel_of, with_bias
from onnxjit.frontend.ops.nn.window_geometry import WindowAttributes, WindowGeometry
from onnxjit.frontend.registry import op
from onnxjit.ir import Tensor, dims
from onnxjit.ir.primitives import casts, quantized


def _is_single(parameter: Tensor) -> bool:
    return parameter.rank <= 1 and dims.same(parameter.size, 1)


def per_tensor(parameter: Tensor) -> Tensor:
    if not _is_single(parameter):
        raise Fail(f"the scale or zero point {parameter} must be one value")
    return parameter.reshape(())


def per_slice(parameter: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """Lay out a scale or zero point, which is per tensor, axis or block, to broadcast to `x`."""
    if block_size < 0:
        raise InvalidGraph(f"block_size must not be negative, and is {block_size}")
    if _is_single(parameter):
        return parameter.reshape(())
    axis = x.axis(0 if x.rank == 1 else axis)
    length, after = x.shape[axis], x.shape[axis + 1 :]
    blocks = (*x.shape[:axis], dims.ceildiv(length, block_size), *after)
    expected = blocks if block_size else (length,)
    if parameter.rank != len(expected) or not all(map(dims.same, parameter.shape, expected)):
        raise Fail(
            f"a scale or zero point along axis {axis} of {x} must have the shape "
            f"{[dims.hint(size) for size in expected]}, and is {parameter}"
        )
    if block_size:
        return quantized.repeat(parameter, axis, block_size, length)
    return parameter.reshape((length, *(1,) * len(after)))


def _narrowed(x: Tensor, zero_point: Tensor, *, saturate: bool = True) -> Tensor:
    """Values that are already divided by their scale, in the type of `zero_point`."""
    if zero_point.dtype.is_integer:
        return quantized.saturate(x, zero_point)
    if not quantized.is_zero(zero_point):
        x += zero_point.cast(x.dtype)
    return casts.cast(x, zero_point.dtype, saturate=saturate)


@op("QuantizeLinear", since=10, widen=False)
def quantize_linear(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    if zero_point is None:
        zero_point = ir.constant(0, dtypes.from_number(output_dtype or UINT8.number))
    if output_dtype not in (0, zero_point.dtype.number):
        wanted = dtypes.from_number(output_dtype)
        raise InvalidGraph(f"output_dtype is {wanted}, and the zero point is {zero_point}")
    if zero_point.dtype.bits > (16 if zero_point.dtype.is_integer else 8):
        raise InvalidGraph(f"cannot quantize to {zero_point.dtype}")
    divided = dtypes.from_number(precision) if precision else scale.dtype
    if not (divided.is_float and divided.bits >= 16):
        divided = FLOAT32 if divided.is_float else FLOAT64
    wide = FLOAT32 if divided.is_narrow else divided
    scale = per_slice(scale.cast(divided).cast(wide), x, axis, block_size)
    ratio = (x.cast(divided).cast(wide) / scale).cast(divided).cast(wide)
    return _narrowed(ratio, per_slice(zero_point, x, axis, block_size), saturate=bool(saturate))


@op("DequantizeLinear", since=10, widen=False)
def dequantize_linear(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    dtype = dtypes.from_number(output_dtype) if output_dtype else scale.dtype
    if not dtype.is_float or dtype.bits not in (16, 32):
        raise InvalidGraph(f"cannot dequantize to {dtype}")
    if zero_point is not None:
        if zero_point.dtype is not x.dtype:
            raise InvalidGraph(f"{x} and its zero point {zero_point} must have one element type")
        zero_point = per_slice(zero_point, x, axis, block_size)
    scale = per_slice(scale.cast(FLOAT32), x, axis, block_size)
    return quantized.dequantize(x, scale, zero_point).cast(dtype)


def _extremes(x: Tensor) -> tuple[Tensor, Tensor]:
    """How far `x` goes below zero and above it, from one pass over its rows."""
    # The bits of positive floats order as integers do, which compare faster. So take the integer
    # maximum of -x and of x, as two rows. A NaN is the largest in one of them.
    signs = ir.constant([[INT32.lowest], [0]], INT32)
    twice = (x.unsqueeze(-2) if x.rank else x).broadcast((*x.shape[:-1], 2, *(x.shape[-1:] or [1])))
    by_row = (twice.bitcast(INT32) ^ signs).max(-1)
    reach = ir.maximum(by_row.max(range(by_row.rank - 1)), 0).bitcast(FLOAT32)
    return reach.at(0, 0), reach.at(0, 1)


@op("DynamicQuantizeLinear", since=11)
def dynamic_quantize_linear(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    below, above = _extremes(x)
    scale = ir.where(ir.equal(below + above, 0), 1, (below + above) / 255)
    zero_point = quantized.quantize(below, scale, ir.constant(0, UINT8))
    return quantized.quantize(x, scale, zero_point), scale, zero_point


def _per_line(parameter: Tensor, x: Tensor, k_axis: int) -> Tensor:
    if _is_single(parameter):
        return parameter.reshape(())
    if x.rank < 2:
        raise Fail(f"the scale or zero point {parameter} of the vector {x} must be one value")
    shape = list(x.shape)
    shape[k_axis] = 1
    laid_out = parameter.unsqueeze(k_axis) if parameter.rank == 1 else parameter
    laid_out.broadcast(shape)  # Only to check that it fits.
    return laid_out


def per_row(parameter: Tensor, a: Tensor) -> Tensor:
    """Lay out a scale or zero point of the left operand of a matmul."""
    return _per_line(parameter, a, -1)


def per_column(parameter: Tensor, b: Tensor) -> Tensor:
    return _per_line(parameter, b, -2)


@op("MatMulInteger", since=10)
def matmul_integer(
    a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    a_zero = None if a_zero is None else per_row(a_zero, a)
    b_zero = None if b_zero is None else per_column(b_zero, b)
    return quantized.integer_matmul(a, a_zero, b, b_zero)


def matmul_scale(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor) -> Tensor:
    """What one unit of the integer product `a @ b` stands for."""
    scale = per_row(a_scale, a) * per_column(b_scale, b)
    if scale.rank and 1 in (a.rank, b.rank):
        return scale.at(-1 if b.rank == 1 else -2, 0)
    return scale


@op("QLinearMatMul", since=10)
def qlinear_matmul(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
) -> Tensor:
    if a.dtype.is_float or b.dtype.is_float:
        left = a.cast(FLOAT32) - per_row(a_zero, a).cast(FLOAT32)
        accumulators = left @ (b.cast(FLOAT32) - per_column(b_zero, b).cast(FLOAT32))
    else:
        accumulators = matmul_integer(a, b, a_zero, b_zero).cast(FLOAT32)
    factor = matmul_scale(a, a_scale, b, b_scale) / per_tensor(y_scale)
    return _narrowed(accumulators * factor, per_tensor(y_zero))


@op("ConvInteger", since=10)
def conv_integer(
    x: Tensor,
    weights: Tensor,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    *,
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    **attributes: Unpack[WindowAttributes],
) -> Tensor:
    kernel = kernel_of(weights, kernel_shape)
    window = WindowGeometry.over(x, kernel, **attributes)
    return quantized.integer_convolution(
        x,
        None if x_zero is None else per_tensor(x_zero),
        weights,
        weight_zero,
        strides=window.strides,
        dilations=window.dilations,
        pads=window.pads,
        groups=group,
    )


@op("QLinearConv", since=10)
@op("QLinearConv", domain="com.microsoft")
def qlinear_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    weights: Tensor,
    weight_scale: Tensor,
    weight_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
    bias: Tensor | None = None,
    *,
    channels_last: int = 0,
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    **attributes: Unpack[WindowAttributes],
) -> Tensor:
    accumulators = conv_integer(
        x.move_axis(-1, 1) if channels_last else x,
        weights,
        x_zero,
        weight_zero,
        group=group,
        kernel_shape=kernel_shape,
        **attributes,
    )
    factor = per_tensor(x_scale) * per_slice(weight_scale, accumulators, 1) / per_tensor(y_scale)
    y = quantized.saturate(with_bias(accumulators, bias).cast(FLOAT32) * factor, per_tensor(y_zero))
    return y.move_axis(1, -1) if channels_last else y

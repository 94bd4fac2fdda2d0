"""Operators from quantized tensors to quantized tensors, as static quantization makes them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

from onnxjit import ir
from onnxjit.base.dtypes import FLOAT32
from onnxjit.base.errors import InvalidGraph
from onnxjit.frontend.ops.contrib.common import contrib, shaped
from onnxjit.frontend.ops.math import matmul
from onnxjit.frontend.ops.nn import activations, pooling
from onnxjit.frontend.ops.nn.softmax import axes_from
from onnxjit.frontend.ops.quantization import linear
from onnxjit.frontend.ops.quantization.linear import per_tensor
from onnxjit.ir import Tensor
from onnxjit.ir.primitives import quantized


@contrib("QuantizeLinear", widen=False)
def quantize_linear(
    x: Tensor, scale: Tensor, zero_point: Tensor | None = None, *, axis: int = 1
) -> Tensor:
    return linear.quantize_linear(x, scale, zero_point, axis=axis, precision=FLOAT32.number)


@contrib("DequantizeLinear", widen=False)
def dequantize_linear(
    x: Tensor, scale: Tensor, zero_point: Tensor | None = None, *, axis: int = 1
) -> Tensor:
    return linear.dequantize_linear(x, scale, zero_point, axis=axis)


def _dequantized(x: Tensor | None, scale: Tensor | None, zero: Tensor | None) -> Tensor:
    if x is None or scale is None or not x.dtype.is_integer:
        raise InvalidGraph("each operand must be integers, followed by their scale")
    return quantized.dequantize(x, per_tensor(scale), None if zero is None else per_tensor(zero))


def _quantized(y: Tensor, scale: Tensor | None, zero: Tensor | None, like: Tensor) -> Tensor:
    zero = ir.constant(0, like.dtype) if zero is None else per_tensor(zero)
    if scale is None or not zero.dtype.is_integer:
        raise InvalidGraph("the result needs a scale, and a zero point that is an integer")
    return quantized.quantize(y, per_tensor(scale), zero)


def _through(
    function: Callable[[Tensor], Tensor], x: Tensor, parameters: Sequence[Tensor | None]
) -> Tensor:
    """Apply `function` between the scale and zero point of `x` and those of the result."""
    if len(parameters) > 4:
        raise InvalidGraph(f"the operator takes at most 5 inputs, and has {len(parameters) + 1}")
    x_scale, x_zero, y_scale, y_zero = (*parameters, None, None, None, None)[:4]
    return _quantized(function(_dequantized(x, x_scale, x_zero)), y_scale, y_zero, x)


def _binary(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    def apply(
        a: Tensor,
        a_scale: Tensor,
        a_zero: Tensor | None = None,
        b: Tensor | None = None,
        b_scale: Tensor | None = None,
        b_zero: Tensor | None = None,
        y_scale: Tensor | None = None,
        y_zero: Tensor | None = None,
    ) -> Tensor:
        y = function(_dequantized(a, a_scale, a_zero), _dequantized(b, b_scale, b_zero))
        return _quantized(y, y_scale, y_zero, a)

    return apply


contrib("QLinearAdd")(_binary(operator.add))
contrib("QLinearMul")(_binary(operator.mul))


@contrib("QLinearSigmoid")
def sigmoid(x: Tensor, *parameters: Tensor | None) -> Tensor:
    return _through(ir.sigmoid, x, parameters)


@contrib("QLinearLeakyRelu")
def leaky_relu(x: Tensor, *parameters: Tensor | None, alpha: float = 0.01) -> Tensor:
    return _through(lambda real: activations.leaky_relu(real, alpha=alpha), x, parameters)


@contrib("QLinearSoftmax")
def softmax(x: Tensor, *parameters: Tensor | None, opset: int, axis: int = -1) -> Tensor:
    axes = axes_from(x, axis) if opset < 13 else axis
    return _through(lambda real: ir.softmax(real, axes), x, parameters)


def _pooled(
    pool: Callable[[Tensor], Tensor], x: Tensor, parameters: Sequence[Tensor | None], last: int
) -> Tensor:
    y = _through(pool, x.move_axis(-1, 1) if last else x, parameters)
    return y.move_axis(1, -1) if last else y


@contrib("QLinearGlobalAveragePool")
def global_average_pool(x: Tensor, *parameters: Tensor | None, channels_last: int = 0) -> Tensor:
    return _pooled(pooling.global_average_pool, x, parameters, channels_last)


@contrib("QLinearAveragePool")
def average_pool(
    x: Tensor,
    *parameters: Tensor | None,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    channels_last: int = 0,
    count_include_pad: int = 0,
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    def pool(real: Tensor) -> Tensor:
        return pooling.average_pool(
            real,
            kernel_shape=kernel_shape,
            auto_pad=auto_pad,
            ceil_mode=ceil_mode,
            count_include_pad=count_include_pad,
            pads=pads,
            strides=strides,
        )

    return _pooled(pool, x, parameters, channels_last)


@contrib("QLinearConcat")
def concat(y_scale: Tensor, y_zero: Tensor, *operands: Tensor | None, axis: int) -> Tensor:
    if not operands or len(operands) % 3:
        raise InvalidGraph("each operand must come with its scale and its zero point")
    reals = (_dequantized(*operands[start : start + 3]) for start in range(0, len(operands), 3))
    return ir.concat([_quantized(real, y_scale, y_zero, y_zero) for real in reals], axis)


@contrib("QLinearWhere")
def where(
    condition: Tensor,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
) -> Tensor:
    chosen = ir.where(condition, _dequantized(a, a_scale, a_zero), _dequantized(b, b_scale, b_zero))
    return _quantized(chosen, y_scale, y_zero, a)


@contrib("QGemm")
def gemm(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    c: Tensor | None = None,
    y_scale: Tensor | None = None,
    y_zero: Tensor | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    a, b = shaped("A", a, None, None), shaped("B", b, None, None)
    a, b = a.transposed if transA else a, b.transposed if transB else b
    accumulators = linear.matmul_integer(a, b, a_zero, b_zero)
    if c is not None:
        accumulators += c.broadcast(accumulators.shape)
    factor = matmul.scaled(linear.matmul_scale(a, a_scale, b, b_scale), alpha)
    if y_scale is None:
        return accumulators.cast(FLOAT32) * factor
    y_zero = ir.constant(0, a.dtype) if y_zero is None else per_tensor(y_zero)
    return quantized.saturate(accumulators.cast(FLOAT32) * (factor / per_tensor(y_scale)), y_zero)

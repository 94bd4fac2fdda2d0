"""Matmuls and convolutions with a scale or an activation attached, and forms of GELU."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Unpack

from onnxjit import ir
from onnxjit.base.errors import Fail, InvalidGraph, Unsupported
from onnxjit.frontend.ops.contrib.common import contrib, floating, plus, shaped
from onnxjit.frontend.ops.math import matmul
from onnxjit.frontend.ops.nn import activations, convolution
from onnxjit.frontend.ops.nn.window_geometry import WindowAttributes
from onnxjit.ir import Tensor

# Each function, and the keywords that take the parameters in order.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], tuple[str, ...]]] = {
    "": (lambda x: x, ()),
    "Clip": (lambda x, low, high: ir.clip(x, low, high), ("low", "high")),
    "Elu": (activations.elu, ("alpha",)),
    "HardSigmoid": (activations.hard_sigmoid, ("alpha", "beta")),
    "HardSwish": (activations.hard_swish, ()),
    "LeakyRelu": (activations.leaky_relu, ("alpha",)),
    "Relu": (activations.relu, ()),
    "Selu": (activations.selu, ("alpha", "gamma")),
    "Sigmoid": (ir.sigmoid, ()),
    "Softplus": (activations.softplus, ()),
    "Softsign": (activations.softsign, ()),
    "Tanh": (ir.tanh, ()),
    "ThresholdedRelu": (activations.thresholded_relu, ("alpha",)),
}


def _activation(name: str) -> tuple[Callable[..., Tensor], tuple[str, ...]]:
    if name not in _ACTIVATIONS:
        raise Unsupported(f'the activation "{name}" is not implemented')
    return _ACTIVATIONS[name]


@contrib("Gelu")
@contrib("BiasGelu")
def gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return ir.gelu(plus(floating(x), bias))


@contrib("FastGelu")
def fast_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return ir.gelu_tanh(plus(floating(x), bias))


@contrib("QuickGelu")
def quick_gelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return activations.swish(floating(x), alpha=alpha)


def _oriented(x: Tensor, transpose: int, rows_first: int) -> Tensor:
    if rows_first:
        if x.rank < 3:
            raise Fail(f"{x} has no batch axes to transpose")
        x = x.move_axis(0, -2)
    return x.transposed if transpose and x.rank > 1 else x


@contrib("FusedMatMul")
@contrib("TransposeMatMul")
def fused_matmul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    product = _oriented(floating(a), transA, transBatchA) @ _oriented(b, transB, transBatchB)
    return matmul.scaled(product, alpha)


@contrib("FusedGemm")
def fused_gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    function, keywords = _activation(activation)
    given = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    if not given.keys() >= set(keywords):
        raise Unsupported(f'the activation "{activation}" is not implemented')
    y = matmul.gemm(floating(a), b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    return function(y, **{name: given[name] for name in keywords if given[name] is not None})


@contrib("FusedConv")
def fused_conv(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    **attributes: Unpack[WindowAttributes],
) -> Tensor:
    function, keywords = _activation(activation)
    if len(activation_params) < len(keywords):
        raise InvalidGraph(f"{activation} takes {len(keywords)} activation_params")
    y = convolution.conv(
        floating(x), weights, bias, group=group, kernel_shape=kernel_shape, **attributes
    )
    if residual is not None:
        y += shaped("Z", residual, *y.shape)
    return function(y, **dict(zip(keywords, activation_params, strict=False)))

"""Activation functions."""

from __future__ import annotations

from onnxjit import ir
from onnxjit.base.dtypes import FLOAT64
from onnxjit.base.errors import Fail, InvalidGraph
from onnxjit.frontend.ops.math.arithmetic import line_up, unary
from onnxjit.frontend.registry import op
from onnxjit.ir import Tensor, dims

unary("Sigmoid")(ir.sigmoid)


@unary("Relu")
def relu(x: Tensor) -> Tensor:
    return ir.maximum(x, 0)


@op("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01, consumed_inputs: object = None) -> Tensor:
    return ir.where(x < 0, x * alpha, x)


@op("PRelu")
def parametric_relu_by_channel(
    x: Tensor, slope: Tensor, *, consumed_inputs: object = None
) -> Tensor:
    """A vector of slopes has one for each channel."""
    by_channel = slope.rank == 1 and x.rank > 1 and dims.same(slope.shape[0], x.shape[1])
    return parametric_relu(x, line_up(slope, x, 1) if by_channel else slope)


@op("PRelu", since=7)
def parametric_relu(x: Tensor, slope: Tensor) -> Tensor:
    return ir.where(x < 0, x * slope.broadcast(x.shape), x)


@op("ThresholdedRelu", since=10)
def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return ir.where(x > alpha, x, 0)


@op("Elu")
def elu(x: Tensor, *, alpha: float = 1.0, consumed_inputs: object = None) -> Tensor:
    return ir.where(x < 0, ir.expm1(x) * alpha, x)


@op("Selu")
def selu_with_short_constants(
    x: Tensor, *, alpha: float = 1.6732, gamma: float = 1.0507, consumed_inputs: object = None
) -> Tensor:
    return selu(x, alpha=alpha, gamma=gamma)


@op("Selu", since=6)
def selu(
    x: Tensor, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323
) -> Tensor:
    return elu(x, alpha=alpha) * gamma


@op("Celu", since=12)
def celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return ir.where(x < 0, ir.expm1(x / alpha) * alpha, x)


@op("HardSigmoid")
def hard_sigmoid(
    x: Tensor, *, alpha: float = 0.2, beta: float = 0.5, consumed_inputs: object = None
) -> Tensor:
    return ir.clip(x * alpha + beta, 0, 1)


@unary("HardSwish", 14)
def hard_swish(x: Tensor) -> Tensor:
    return x * hard_sigmoid(x, alpha=1 / 6)


@unary("Softsign")
def softsign(x: Tensor) -> Tensor:
    return x / (abs(x) + 1)


@unary("Softplus")
def softplus(x: Tensor) -> Tensor:
    return relu(x) + ir.log1p(ir.exp(-abs(x)))


@unary("Mish", 18)
def mish(x: Tensor) -> Tensor:
    # tanh(log(1 + e)) is n / (n + 2) with n = e (e + 2), and rounds to 1 from x = 20 on.
    grown = ir.exp(ir.minimum(x, 20))
    numerator = grown * (grown + 2)
    return x * (numerator / (numerator + 2))


@op("Shrink", since=9)
def shrink(x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    real = x if x.dtype.is_float else x.cast(FLOAT64)
    result = ir.where(real < -lambd, real + bias, ir.where(real > lambd, real - bias, 0))
    return result.cast(x.dtype)


@op("Gelu", since=20)
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    if approximate not in ("none", "tanh"):
        raise InvalidGraph(f'approximate must be "none" or "tanh", not "{approximate}"')
    return ir.gelu(x) if approximate == "none" else ir.gelu_tanh(x)


@op("Swish", since=24)
def swish(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return x * ir.sigmoid(x if alpha == 1 else x * alpha)


def _gated(gate: Tensor, value: Tensor) -> Tensor:
    if gate.rank != value.rank or not all(map(dims.same, gate.shape, value.shape)):
        raise Fail(f"the gate {gate} and the value {value} must have the same shape")
    return gate * value


@op("SwiGLU", since=28)
def swish_gated(gate: Tensor, value: Tensor, *, alpha: float = 1.0) -> Tensor:
    return _gated(swish(gate, alpha=alpha), value)


@op("GeGLU", since=29)
def gelu_gated(gate: Tensor, value: Tensor, *, approximate: str = "none") -> Tensor:
    return _gated(gelu(gate, approximate=approximate), value)

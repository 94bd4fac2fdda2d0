"""The optimizers of the domain ai.onnx.preview.training."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from onnxjit import ir
from onnxjit.base.dtypes import FLOAT64
from onnxjit.base.errors import InvalidGraph
from onnxjit.frontend.registry import op
from onnxjit.ir import Tensor

training = partial(op, domain="ai.onnx.preview.training")


def _update_each(
    inputs: Sequence[Tensor], kinds: int, update: Callable[..., Sequence[Tensor]]
) -> list[Tensor]:
    """Inputs and outputs are listed by kind: all the weights, then all the gradients, and so on."""
    count, extra = divmod(len(inputs), kinds)
    if extra or not count:
        raise InvalidGraph(f"expected {kinds} inputs for each tensor, and got {len(inputs)} in all")
    results = [update(*inputs[number::count]) for number in range(count)]
    return [result for kind in zip(*results, strict=True) for result in kind]


def _scalar(x: Tensor) -> Tensor:
    return x.reshape(()).cast(FLOAT64)


@training("Adagrad")
def adagrad(
    rate: Tensor,
    step: Tensor,
    *inputs: Tensor,
    decay_factor: float = 0.0,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
) -> list[Tensor]:
    rate = _scalar(rate) / (1 + _scalar(step) * decay_factor)

    def update(x: Tensor, gradient: Tensor, squares: Tensor) -> Sequence[Tensor]:
        gradient += norm_coefficient * x
        squares += gradient * gradient
        return x - rate.cast(x.dtype) * gradient / (ir.sqrt(squares) + epsilon), squares

    return _update_each(inputs, 3, update)


@training("Adam")
def adam(
    rate: Tensor,
    step: Tensor,
    *inputs: Tensor,
    alpha: float = 0.9,
    beta: float = 0.999,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
    norm_coefficient_post: float = 0.0,
) -> list[Tensor]:
    step = _scalar(step)
    correction = ir.sqrt(1 - ir.power(beta, step)) / (1 - ir.power(alpha, step))
    rate = _scalar(rate) * ir.where(step > 0, correction, 1)

    def update(x: Tensor, gradient: Tensor, mean: Tensor, squares: Tensor) -> Sequence[Tensor]:
        gradient += norm_coefficient * x
        mean = alpha * mean + (1 - alpha) * gradient
        squares = beta * squares + (1 - beta) * gradient * gradient
        x -= rate.cast(x.dtype) * mean / (ir.sqrt(squares) + epsilon)
        return (1 - norm_coefficient_post) * x, mean, squares

    return _update_each(inputs, 4, update)


@training("Momentum")
def momentum(
    rate: Tensor,
    step: Tensor,
    *inputs: Tensor,
    alpha: float,
    beta: float,
    mode: str,
    norm_coefficient: float,
) -> list[Tensor]:
    if mode not in ("standard", "nesterov"):
        raise InvalidGraph(f'mode must be "standard" or "nesterov", not "{mode}"')

    def update(x: Tensor, gradient: Tensor, velocity: Tensor) -> Sequence[Tensor]:
        gradient += norm_coefficient * x
        velocity = alpha * velocity + ir.where(_scalar(step) > 0, beta * gradient, gradient)
        direction = velocity if mode == "standard" else gradient + alpha * velocity
        return x - _scalar(rate).cast(x.dtype) * direction, velocity

    return _update_each(inputs, 3, update)

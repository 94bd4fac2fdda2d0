"""Softmax and its logarithm."""

from __future__ import annotations

from onnxjit import ir
from onnxjit.frontend.registry import op
from onnxjit.ir import Tensor
from onnxjit.ir.primitives import reductions


def axes_from(x: Tensor, axis: int) -> tuple[int, ...]:
    return tuple(range(x.axis(axis), x.rank))


@op("Softmax", since=13)
def softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    return ir.softmax(x, axis)


@op("Softmax")
def softmax_flattened(x: Tensor, *, axis: int = 1) -> Tensor:
    """Normalize `axis` and all later axes together."""
    return ir.softmax(x, axes_from(x, axis))


@op("LogSoftmax", since=13)
def log_softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    return reductions.log_softmax(x, axis)


@op("LogSoftmax")
def log_softmax_flattened(x: Tensor, *, axis: int = 1) -> Tensor:
    return reductions.log_softmax(x, axes_from(x, axis))

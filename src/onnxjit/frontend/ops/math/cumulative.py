"""Operators that give a running total along an axis."""

from __future__ import annotations

from onnxjit import ir
from onnxjit.frontend.registry import op
from onnxjit.ir import Tensor
from onnxjit.ir.primitives import reductions


@op("CumSum", since=11)
def cumulative_sum(x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    return _accumulate("add", x, axis.item(), exclusive=exclusive, reverse=reverse)


@op("CumProd", since=26)
def cumulative_product(x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    return _accumulate("multiply", x, axis.item(), exclusive=exclusive, reverse=reverse)


@op("LogCumSumExp", since=29)
def cumulative_log_sum_exp(x: Tensor, *, axis: int = 0) -> Tensor:
    return ir.scan("logaddexp", x, axis)


def _accumulate(combine: str, x: Tensor, axis: int, *, exclusive: int, reverse: int) -> Tensor:
    axis = x.axis(axis)
    length = x.shape[axis]

    def oriented(values: Tensor) -> Tensor:
        return values.slice(axis, length - 1, length, -1) if reverse else values

    x = oriented(x)
    if exclusive:
        widths = [(int(each == axis), 0) for each in range(x.rank)]
        x = ir.pad(x, widths, reductions.identity(combine, x.dtype)).slice(axis, 0, length)
    return oriented(ir.scan(combine, x, axis))

"""The Reduce operators."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Protocol

from onnxjit import ir
from onnxjit.base import dtypes
from onnxjit.base.dtypes import FLOAT64
from onnxjit.frontend.registry import op
from onnxjit.ir import Tensor


class Reduction(Protocol):
    def __call__(self, x: Tensor, axes: Sequence[int], /, *, keepdims: bool) -> Tensor: ...


def _reduction(name: str) -> Callable[[Reduction], Reduction]:
    """Define every version of an operator. Its axes were an attribute before they were an input."""

    def define(function: Reduction) -> Reduction:
        @op(name)
        def reduce(
            x: Tensor,
            given: Tensor | None = None,
            *,
            axes: Sequence[int] = (),
            keepdims: int = 1,
            noop_with_empty_axes: int = 0,
        ) -> Tensor:
            chosen = axes if given is None else given.ints()
            if not chosen and not noop_with_empty_axes:
                chosen = range(x.rank)
            return function(x, chosen, keepdims=bool(keepdims))

        return function

    return define


def _as_float(x: Tensor) -> Tensor:
    return x if x.dtype.is_float else x.cast(FLOAT64)


_reduction("ReduceSum")(Tensor.sum)
_reduction("ReduceProd")(Tensor.prod)
_reduction("ReduceMax")(Tensor.max)
_reduction("ReduceMin")(Tensor.min)


@_reduction("ReduceMean")
def mean(x: Tensor, axes: Sequence[int], *, keepdims: bool) -> Tensor:
    # The mean of 32-bit integers fits their type even where their sum does not.
    wide = x if x.dtype.is_float else x.cast(dtypes.integer(64, signed=x.dtype.is_signed))
    return wide.mean(axes, keepdims=keepdims).cast(x.dtype)


@_reduction("ReduceSumSquare")
def sum_of_squares(x: Tensor, axes: Sequence[int], *, keepdims: bool) -> Tensor:
    return (x * x).sum(axes, keepdims=keepdims)


@_reduction("ReduceL1")
def l1_norm(x: Tensor, axes: Sequence[int], *, keepdims: bool) -> Tensor:
    return abs(x).sum(axes, keepdims=keepdims)


@_reduction("ReduceL2")
def l2_norm(x: Tensor, axes: Sequence[int], *, keepdims: bool) -> Tensor:
    return ir.sqrt(sum_of_squares(_as_float(x), axes, keepdims=keepdims)).cast(x.dtype)


@_reduction("ReduceLogSum")
def log_sum(x: Tensor, axes: Sequence[int], *, keepdims: bool) -> Tensor:
    return ir.log(_as_float(x).sum(axes, keepdims=keepdims)).cast(x.dtype)


@_reduction("ReduceLogSumExp")
def log_sum_exp(x: Tensor, axes: Sequence[int], *, keepdims: bool) -> Tensor:
    values = _as_float(x)
    # Subtracting the maximum keeps exp from overflowing, but an infinite one would leave NaN.
    largest = values.max(axes, keepdims=True)
    shift = ir.where(abs(largest) < math.inf, largest, 0)
    total = ir.exp(values - shift).sum(axes, keepdims=keepdims)
    return (ir.log(total) + shift.reshape(total.shape)).cast(x.dtype)

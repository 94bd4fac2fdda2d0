"""Operators that compare the elements along an axis."""

from __future__ import annotations

from onnxjit import ir
from onnxjit.base.dtypes import FLOAT32
from onnxjit.frontend.ops.tensor.gathering import take_along
from onnxjit.frontend.ops.tensor.reshaping import flatten
from onnxjit.frontend.registry import op
from onnxjit.ir import Dim, Tensor


@op("ArgMax")
def arg_max(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
    return ir.arg_reduce(x, axis, last=bool(select_last_index), keepdims=bool(keepdims))


@op("ArgMin")
def arg_min(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
    last = bool(select_last_index)
    return ir.arg_reduce(x, axis, largest=False, last=last, keepdims=bool(keepdims))


@op("Hardmax", since=13)
def hardmax(x: Tensor, *, axis: int = -1) -> Tensor:
    if x.shape[x.axis(axis)] < 1:
        return x
    positions = ir.from_index(x.shape, lambda *index: index[axis])
    return ir.equal(positions, ir.arg_reduce(x, axis, keepdims=True)).cast(x.dtype)


@op("Hardmax")
def hardmax_flattened(x: Tensor, *, axis: int = 1) -> Tensor:
    """Choose one element among `axis` and all later axes together."""
    return hardmax(flatten(x, axis=axis)).reshape(x.shape)


@op("TopK", since=10, widen=False)
def top_k(
    x: Tensor, k: Tensor, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Tensor, Tensor]:
    """Without `sorted` any order is allowed, so the result is sorted either way."""
    return _top_k(x, k.dim(), axis, largest=bool(largest))


@op("TopK", widen=False)
def top_k_by_attribute(x: Tensor, *, k: int, axis: int = -1) -> tuple[Tensor, Tensor]:
    return _top_k(x, k, axis, largest=True)


def _top_k(x: Tensor, count: Dim, axis: int, *, largest: bool) -> tuple[Tensor, Tensor]:
    keys = x.cast(FLOAT32) if x.dtype.is_narrow else x
    positions = ir.top_k(keys, count, axis, largest=largest)
    return take_along(x, positions, x.axis(axis)), positions

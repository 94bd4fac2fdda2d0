"""MatMul and Gemm."""

from __future__ import annotations

from onnxjit.base.dtypes import FLOAT64
from onnxjit.base.errors import Fail
from onnxjit.frontend.registry import op
from onnxjit.ir import Tensor


@op("MatMul")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    return a @ b


def scaled(x: Tensor, factor: float) -> Tensor:
    """Multiply by an attribute. A fraction turns integers into float64."""
    if factor == 1:
        return x
    if x.dtype.is_float:
        return x * factor
    if float(factor).is_integer() and x.dtype.lowest <= factor <= x.dtype.highest:
        return x * int(factor)
    return x.cast(FLOAT64) * factor


@op("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    broadcast: int = 1,
    version: int = 29,
) -> Tensor:
    if b.rank != 2 or (a.rank != 2 and version < 29):
        raise Fail(f"the factors must be matrices, and they are {a} and {b}")
    left = a.transposed if transA and a.rank > 1 else a
    result = scaled(left @ (b.transposed if transB else b), alpha)
    if c is not None and beta != 0:
        if not broadcast and c.rank != 2:
            raise Fail(f"without broadcast, {c} must have the shape of the product {result}")
        offset = scaled(c, beta).broadcast(result.shape)
        if offset.dtype is not result.dtype and c.dtype is a.dtype:
            result, offset = result.cast(FLOAT64), offset.cast(FLOAT64)
        result = result + offset
    return result.cast(a.dtype)

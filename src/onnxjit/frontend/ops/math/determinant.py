"""The determinant, by Gaussian elimination."""

from __future__ import annotations

from collections.abc import Sequence

from onnxjit import ir
from onnxjit.base.dtypes import FLOAT64
from onnxjit.base.errors import InvalidArgument
from onnxjit.frontend.registry import op
from onnxjit.ir import Tensor
from onnxjit.ir.dims import product, same


@op("Det", since=11)
def determinant(x: Tensor) -> Tensor:
    if x.rank < 2 or not same(*x.shape[-2:]):
        raise InvalidArgument(f"expected square matrices, and got {x}")
    size, count = x.shape[-1], product(x.shape[:-2])
    if size < 1:
        return ir.full(x.shape[:-2], 1, x.dtype)
    # In float32 the product of the pivots could overflow on the way to a result that fits.
    start = [x.reshape((count, size, size)), ir.full([count], 1, FLOAT64)]
    _, result = ir.loop(size, start, _eliminate).state
    return result.cast(x.dtype).reshape(x.shape[:-2])


def _eliminate(step: Tensor, state: Sequence[Tensor]) -> ir.Iteration:
    """Clear the column `step` with its largest remaining element, and move that row aside."""
    matrices, running = state
    count, size, _ = matrices.shape
    rows = ir.arange(size)
    column = ir.take(matrices, step, 2)
    best = ir.arg_reduce(ir.where(rows >= step, abs(column), -1), 1, keepdims=True)
    pivot_row = ir.reindex(matrices, (count, size), lambda matrix, j: (matrix, best, j))
    pivot = ir.take(pivot_row, step, 1)

    # The row `step` takes the place of the pivot's row. Rows up to `step` are never read again.
    is_best = ir.equal(rows, best).unsqueeze(2)
    swapped = ir.where(is_best, ir.take(matrices, step, 1).unsqueeze(1), matrices)
    divisor = ir.where(ir.equal(pivot, 0), 1, pivot).unsqueeze(1)
    factors = (ir.take(swapped, step, 2) / divisor).unsqueeze(2)
    signed = ir.where(ir.equal(best.at(1, 0), step), pivot, -pivot)
    following = swapped - factors * pivot_row.unsqueeze(1)
    return ir.Iteration([following, running * signed.cast(FLOAT64)])

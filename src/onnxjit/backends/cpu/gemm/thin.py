"""Products that would leave a tile nearly empty, or pack a matrix to use it once, are sums."""

from __future__ import annotations

from onnxjit.backends.cpu.gemm.rules import GEMM
from onnxjit.backends.cpu.template import LoweringContext
from onnxjit.ir import Tensor, dims
from onnxjit.ir.primitives import views
from onnxjit.passes.rewrite.engine import Outcome, rule
from onnxjit.passes.schedule.layout import fresh_index, strides, typical


@rule(GEMM)
def sum_thin_product(tensor: Tensor, machine: LoweringContext) -> Outcome:
    left, right = tensor.inputs
    *batch, _, columns = right.shape
    depth = left.shape[-tensor.attrs["depth_rank"] :]
    rows = tensor.shape[len(batch) : -1]
    is_used_once = dims.product(rows) == 1 and not right.foldable
    if not (is_used_once or _is_narrow(left, right, machine)):
        return None
    right = views.store(right.transposed) if right.foldable else right.transposed
    right = right.reshape((*batch, *(1,) * len(rows), columns, *depth))
    left = left.unsqueeze(len(batch) + len(rows))
    return (left * right).sum(range(-len(depth), 0))


def _is_narrow(left: Tensor, right: Tensor, machine: LoweringContext) -> bool:
    """Whether vectors are fuller along the depth than along the columns."""
    lanes, (depth, columns) = machine.target.lanes(left.dtype), right.shape[-2:]
    if not isinstance(columns, int) or columns > lanes // 4 or not right.foldable:
        return False
    index = fresh_index(left.shape)
    is_dense = strides(machine.layouts.offset(left, index), index[-1:]) == [1]
    return is_dense and typical(left.shape[-1]) >= lanes and typical(depth) >= 2 * lanes * columns

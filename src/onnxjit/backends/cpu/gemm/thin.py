"""A GEMM that would leave a tile nearly empty, or pack a matrix to use it once, is a reduction."""

from __future__ import annotations

from onnxjit.backends.cpu.gemm.rules import GEMM
from onnxjit.backends.cpu.template import LoweringContext
from onnxjit.ir import Tensor, dims
from onnxjit.ir.indexing import fresh_index, strides
from onnxjit.ir.primitives import views
from onnxjit.passes.analysis.size_estimates import typical
from onnxjit.passes.rewrite.engine import Outcome, rule


@rule(GEMM)
def reduce_thin_gemm(tensor: Tensor, context: LoweringContext) -> Outcome:
    left, right = tensor.inputs
    *batch, _, n = right.shape
    k_shape = left.shape[-tensor.attrs["k_rank"] :]
    m_shape = tensor.shape[len(batch) : -1]
    is_used_once = dims.product(m_shape) == 1 and not right.foldable
    if not (is_used_once or _has_few_columns(left, right, context)):
        return None
    right = views.store(right.transposed) if right.foldable else right.transposed
    right = right.reshape((*batch, *(1,) * len(m_shape), n, *k_shape))
    left = left.unsqueeze(len(batch) + len(m_shape))
    return (left * right).sum(range(-len(k_shape), 0))


def _has_few_columns(left: Tensor, right: Tensor, context: LoweringContext) -> bool:
    """Whether vectors are fuller along K than along N."""
    lanes = context.target.lanes(left.dtype)
    k, n = right.shape[-2:]
    if not isinstance(n, int) or n > lanes // 4 or not right.foldable:
        return False
    index = fresh_index(left.shape)
    is_dense = strides(context.layouts.offset(left, index), index[-1:]) == [1]
    return is_dense and typical(left.shape[-1]) >= lanes and typical(k) >= 2 * lanes * n

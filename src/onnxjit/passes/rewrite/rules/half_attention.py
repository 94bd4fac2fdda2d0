"""Keeps the scores and weights of attention in float32 when the model's type has 16 bits."""

from __future__ import annotations

from onnxjit.base.dtypes import BFLOAT16, FLOAT16, FLOAT32
from onnxjit.ir import Tensor
from onnxjit.ir.primitives import casts, elementwise, linalg, reductions, views
from onnxjit.passes.rewrite.engine import Outcome, rule

_MAX_NODES = 16


@rule(linalg.MATMUL)
def skip_rounding_within_attention(tensor: Tensor) -> Outcome:
    """Without the casts between its steps, attention is more exact and can be one kernel."""
    weights, value = tensor.inputs
    if weights.op is not casts.CAST or weights.dtype is not FLOAT32:
        return None
    exact = _unrounded(weights, _MAX_NODES, past_softmax=False)
    return None if exact is None else tensor.with_inputs([exact, value])


def _unrounded(x: Tensor, nodes_left: int, *, past_softmax: bool) -> Tensor | None:
    """`x` in float32, if element-wise steps lead from it to a softmax and on to a matmul."""
    if nodes_left == 0 or x.foldable or x.dtype not in (FLOAT32, FLOAT16, BFLOAT16):
        return None
    if views.base(x).op is linalg.MATMUL:
        return x if past_softmax else None
    if x.op is casts.CAST:
        return _unrounded(x.inputs[0], nodes_left - 1, past_softmax=past_softmax)
    is_softmax = x.op is reductions.SOFTMAX
    is_step = past_softmax and elementwise.BY_NAME.get(x.op.name) is x.op
    if not (is_softmax or is_step or x.op is elementwise.WHERE):
        return None
    for operand in dict.fromkeys(x.inputs):
        exact = _unrounded(operand, nodes_left - 1, past_softmax=past_softmax or is_softmax)
        if exact is not None:
            inputs = [exact if each is operand else each for each in x.inputs]
            if x.op is elementwise.WHERE:
                return elementwise.where(inputs[0], *(each.cast(FLOAT32) for each in inputs[1:]))
            return x.with_inputs(inputs)
    return None

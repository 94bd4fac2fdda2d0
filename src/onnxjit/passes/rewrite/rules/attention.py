"""Recognises attention: two matmuls with element-wise steps and a softmax between them."""

from __future__ import annotations

from itertools import pairwise

from onnxjit.base.dtypes import FLOAT32
from onnxjit.ir import Tensor
from onnxjit.ir.primitives import elementwise, linalg, reductions, views
from onnxjit.ir.primitives.linalg import ScoreStep
from onnxjit.ir.tensor import node
from onnxjit.passes.rewrite.engine import Declined, Outcome, rule

_MAX_STEPS = 8


@rule(linalg.MATMUL)
def recognize_attention(tensor: Tensor) -> Outcome:
    weights, value = tensor.inputs
    # Matmuls with one matrix on the right have lost their leading axes of size 1.
    if views.base(weights).shape[-2:] == weights.shape[-2:]:
        weights = _without_reshape(weights)
    drop_nan = _drops_nan(weights)
    if drop_nan:
        weights = weights.inputs[2]
    if weights.op is not reductions.SOFTMAX:
        return None
    if weights.attrs["axes"] != (weights.rank - 1,) or tensor.dtype is not FLOAT32:
        return Declined("the softmax is not over the keys, in float32")
    chain = _find_scores(weights.inputs[0], _MAX_STEPS)
    if chain is None:
        return Declined("the softmax does not follow a matmul through element-wise steps")
    shape = tensor.inputs[0].shape
    query, key = chain[0].inputs
    query = query.reshape((*shape[:-1], query.shape[-1]))
    key = key.reshape((*shape[:-2], *key.shape[-2:])).transposed
    inputs, steps = [query, key, value], []
    for previous, step in pairwise(chain):
        numbers: list[int | None] = []
        for operand in step.inputs:
            is_scores = _without_reshape(operand) is previous
            numbers.append(None if is_scores else len(inputs))
            inputs += [] if is_scores else [operand.reshape(shape)]
        steps.append(ScoreStep(step.op, tuple(numbers)))
    attrs = {"steps": tuple(steps), "drop_nan": drop_nan}
    return node(linalg.ATTENTION, inputs, tensor.dtype, tensor.shape, **attrs)


def _without_reshape(x: Tensor) -> Tensor:
    base = views.base(x)
    is_reshape = (
        base.shape[-2:] == x.shape[-2:] and base.size == x.size and base.reshape(x.shape) is x
    )
    return base if is_reshape else x


def _drops_nan(x: Tensor) -> bool:
    if x.op is not elementwise.WHERE:
        return False
    condition, replacement, kept = x.inputs
    return bool(views.uniform_value(replacement) == 0) and condition is elementwise.is_nan(kept)


def _find_scores(x: Tensor, steps_left: int) -> list[Tensor] | None:
    """The nodes from a matmul up to `x`."""
    if x.op is linalg.MATMUL and not x.foldable:
        return [x]
    # Some models keep batch and heads on one axis for a few steps.
    if _without_reshape(x) is not x:
        return _find_scores(_without_reshape(x), steps_left)
    if steps_left and elementwise.BY_NAME.get(x.op.name) is x.op:
        for operand in dict.fromkeys(x.inputs):
            if operand.dtype is x.dtype and (chain := _find_scores(operand, steps_left - 1)):
                return [*chain, x]
    return None

"""Logarithms of sums of exponentials."""

from __future__ import annotations

from onnxjit.base.dtypes import BFLOAT16, FLOAT16
from onnxjit.ir import Tensor
from onnxjit.ir.primitives import casts, elementwise, reductions, views
from onnxjit.passes.rewrite.engine import Outcome, rule


def _unrounded(x: Tensor) -> Tensor:
    """Look past the rounding between two operators on 16-bit floats."""
    if x.op is casts.CAST and (half := x.inputs[0]).dtype in (FLOAT16, BFLOAT16):
        return half.inputs[0] if half.op is casts.CAST else x
    return x


@rule(elementwise.LOG)
def keep_small_terms_of_log_sum_exp(tensor: Tensor) -> Outcome:
    """log(sum(exp(x))), where the largest term is usually 1 and would swallow the others."""
    argument = _unrounded(tensor.inputs[0])
    total = views.base(argument)
    if total.op is not reductions.REDUCE or total.attrs["combine"] != "add":
        return None
    weights, axes = _unrounded(total.inputs[0]), total.attrs["axes"]
    if weights.op is not elementwise.EXP:
        return None
    for keepdims in (True, False):
        if argument is total.inputs[0].sum(axes, keepdims=keepdims):
            return reductions.log_sum_exp(weights.inputs[0], axes, keepdims=keepdims)
    return None


@rule(elementwise.SUBTRACT)
def recognize_log_softmax(tensor: Tensor) -> Outcome:
    shifted = tensor.inputs[0]
    if shifted.op is not elementwise.SUBTRACT:
        return None
    x, top = shifted.inputs[0], views.base(shifted.inputs[1])
    if top.op is not reductions.REDUCE or top.inputs[0] is not x or not x.dtype.is_float:
        return None
    candidate = reductions.log_softmax(x, top.attrs["axes"])
    assert candidate.op.expand is not None
    return candidate if candidate.op.expand(candidate) is tensor else None

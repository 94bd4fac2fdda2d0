"""Recognises normalisation and softmax.

Equal structure means the same object, so each rule guesses the operands from a loose look, builds
the pattern from them, and compares.
"""

from __future__ import annotations

from onnxjit import ir
from onnxjit.ir import Tensor
from onnxjit.ir.primitives import elementwise, reductions, views
from onnxjit.ir.primitives.views import uniform_value
from onnxjit.passes.rewrite.engine import Declined, Outcome, rule


def _below(tensor: Tensor, *ops: object) -> Tensor | None:
    """Follow `ops` down from `tensor`, through views, taking the operand that is not a constant."""
    for number, op in enumerate(ops):
        if number:
            tensor = next((x for x in tensor.inputs if not x.foldable), tensor)
        tensor = views.base(tensor)
        if tensor.op is not op:
            return None
    return tensor


@rule(elementwise.DIVIDE, elementwise.MULTIPLY)
def recognize_normalization(tensor: Tensor) -> Outcome:
    """x / sqrt(mean(x * x) + epsilon), where x may have had its mean taken off."""
    if not tensor.dtype.is_float:
        return None
    divides = tensor.op is elementwise.DIVIDE
    to_sum, operand_orders = [elementwise.SQRT, elementwise.ADD], [tensor.inputs]
    if not divides:  # Then the scale is a reciprocal, on either side.
        to_sum.insert(0, elementwise.DIVIDE)
        operand_orders.append(tensor.inputs[::-1])
    for x, scale in operand_orders:
        shifted = _below(scale, *to_sum)
        total = _below(scale, *to_sum, elementwise.DIVIDE, reductions.REDUCE)
        if shifted is None or total is None or total.inputs[0] is not x * x:
            continue
        axes = total.attrs["axes"]
        variance = (x * x).mean(axes, keepdims=True)
        epsilon = next((v for v in map(uniform_value, shifted.inputs) if v is not None), None)
        if epsilon is None:
            return Declined("epsilon is not one constant")
        roots = [ir.sqrt(variance + epsilon), ir.sqrt(ir.as_tensor(epsilon, x.dtype) + variance)]
        if not any(scale is (root if divides else 1 / root).broadcast(x.shape) for root in roots):
            return Declined("the statistics do not line up with the axes that they came from")
        if x.op is elementwise.SUBTRACT:
            raw = x.inputs[0]
            if x is raw - raw.mean(axes, keepdims=True):
                return ir.normalize(raw, axes, float(epsilon))
        return ir.normalize(x, axes, float(epsilon), center=False)
    return None


@rule(elementwise.DIVIDE)
def recognize_softmax(tensor: Tensor) -> Outcome:
    weights, divisor = tensor.inputs
    total = _below(divisor, reductions.REDUCE)
    if weights.op is not elementwise.EXP or total is None or total.inputs[0] is not weights:
        return None
    [shifted] = weights.inputs
    if shifted.op is elementwise.SUBTRACT:
        candidate = ir.softmax(shifted.inputs[0], total.attrs["axes"])
        assert candidate.op.expand is not None
        if candidate.op.expand(candidate) is tensor:
            return candidate
    return Declined("the maximum is not taken off, so overflow would give another result")

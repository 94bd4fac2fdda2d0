"""Rules that remove work without changing any result."""

from __future__ import annotations

from onnxjit.ir import Tensor
from onnxjit.ir.evaluator import evaluate
from onnxjit.ir.primitives import casts, elementwise, leaves, linalg, views
from onnxjit.ir.primitives.views import uniform_value
from onnxjit.ir.tensor import node
from onnxjit.passes.rewrite.engine import Declined, Outcome, rule

# Larger constants keep their structure for the rules that pack weights.
_INSPECTED_ELEMENTS = 4096


@rule(None)
def fold_uniform_constant(tensor: Tensor) -> Outcome:
    """A constant with one value throughout becomes a literal, which other rules can match."""
    if not tensor.foldable or uniform_value(tensor) is not None:
        return None
    source = views.base(tensor)
    if not 1 <= source.size <= _INSPECTED_ELEMENTS:
        return None
    [array] = evaluate([source])
    data = array.tobytes()
    if data != data[: array.itemsize] * array.size:
        return None
    return leaves.constant(array.reshape(-1)[:1].reshape(())).broadcast(tensor.shape)


@rule(elementwise.MULTIPLY, elementwise.DIVIDE)
def drop_unit_factor(tensor: Tensor) -> Outcome:
    left, right = tensor.inputs
    if uniform_value(right) == 1:
        return left
    return right if tensor.op is elementwise.MULTIPLY and uniform_value(left) == 1 else None


@rule(elementwise.WHERE)
def select_by_constant(tensor: Tensor) -> Outcome:
    condition, chosen, otherwise = tensor.inputs
    known = uniform_value(condition)
    return None if known is None else chosen if known else otherwise


@rule(casts.CAST, *elementwise.BY_NAME.values())
def compute_before_broadcast(tensor: Tensor) -> Outcome:
    """Compute once along the axes on which every operand only repeats."""
    repeated = set(range(tensor.rank))
    for x in tensor.inputs:
        repeated &= views.repeated_axes(x)
    if not repeated:
        return None
    operands = [views.first_along(x, repeated) for x in tensor.inputs]
    return tensor.with_inputs(operands, operands[0].shape)


@rule(linalg.CONVOLUTION)
def pad_in_convolution(tensor: Tensor) -> Outcome:
    """Models from TensorFlow pad in a node of their own, which would cost a copy."""
    x, weights = tensor.inputs
    padded = x.move_axis(-1, 1)
    if padded.op is not views.PAD or uniform_value(padded.inputs[1]) != 0:
        return None
    inner, before = padded.inputs[0], padded.attrs["before"]
    if inner.shape[:2] != padded.shape[:2]:
        return Declined("the batch or the channels are padded")
    axes = zip(before[2:], inner.shape[2:], padded.shape[2:], tensor.attrs["pads"], strict=True)
    pads = tuple((a + first, b + whole - size - first) for first, size, whole, (a, b) in axes)
    inputs, attrs = [inner.move_axis(1, -1), weights], {**tensor.attrs, "pads": pads}
    return node(tensor.op, inputs, tensor.dtype, tensor.shape, **attrs)

"""States which graphs are legal. A failure is a fault of ours, never of the model."""

from __future__ import annotations

from collections.abc import Sequence

from onnxjit.ir.dims import Expression, hint
from onnxjit.ir.origins import Origins
from onnxjit.ir.primitives import elementwise, linalg, views
from onnxjit.ir.printer import format_node
from onnxjit.ir.tensor import Role, Tensor, topological


def verify(roots: Sequence[Tensor], origins: Origins) -> None:
    for tensor in topological(roots):
        problem = _find_problem(tensor)
        if problem:
            text = format_node(tensor, [f"{x.dtype}{list(x.shape)}" for x in tensor.inputs])
            raise AssertionError(f"{problem}: {text}, from {origins.origin(tensor)}")


def _find_problem(tensor: Tensor) -> str | None:
    inputs = tensor.inputs
    if not all(type(size) in (int, Expression) and hint(size) >= 0 for size in tensor.shape):
        return "a size is not a Dim that is at least 0"
    if tensor.op.role is Role.SCALAR and any(x.shape != tensor.shape for x in inputs):
        return "an element-wise operand is not broadcast to the result"
    if tensor.op.role is Role.VIEW:
        if inputs[0].dtype is not tensor.dtype:
            return "a view changes the element type"
        if any(x.shape != tensor.shape for x in inputs[1:]):
            return "positions or a filler are not broadcast to the result"
    if tensor.op is views.RESHAPE and hint(tensor.size) != hint(inputs[0].size):
        return "a reshape changes the number of elements"
    if tensor.op in elementwise.BY_NAME.values() and len({x.dtype for x in inputs[-2:]}) > 1:
        return "operands differ in type"
    if tensor.op is linalg.MATMUL and inputs[0].shape[:-2] != inputs[1].shape[:-2]:
        return "the batch axes differ"
    return None

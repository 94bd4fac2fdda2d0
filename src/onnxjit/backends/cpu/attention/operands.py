"""Lays out the operands of attention for its kernel."""

from __future__ import annotations

from onnxjit import ir
from onnxjit.backends.cpu.gemm import packed_dot
from onnxjit.backends.cpu.gemm.rules import addressable
from onnxjit.backends.cpu.template import LoweringContext
from onnxjit.base.dtypes import BFLOAT16
from onnxjit.ir import Tensor, dims
from onnxjit.ir.primitives import linalg, views
from onnxjit.ir.tensor import Primitive, Role, node, topological
from onnxjit.passes.rewrite.engine import Declined, Outcome, rule

# With `rounded`, queries and keys are words of two bfloat16 along the depth, and values along the
# keys.
TILED_ATTENTION = Primitive("attention", Role.ANCHOR, in_memory=(1, 2))


@rule(linalg.ATTENTION)
def tile_attention(tensor: Tensor, machine: LoweringContext) -> Outcome:
    query, key, value, *operands = tensor.inputs
    depth, value_depth, keys = query.shape[-1], value.shape[-1], key.shape[-2]
    if not (isinstance(depth, int) and isinstance(value_depth, int) and depth and value_depth):
        return Declined("the size of a head is not fixed")
    lanes = machine.target.lanes(tensor.dtype)
    value = ir.pad(value, [*[(0, 0)] * (value.rank - 1), (0, -value_depth % lanes)])
    # A cache of earlier keys would be rounded again for every token.
    rounded = machine.uses_bfloat16 and dims.known_at_most(keys, query.shape[-2])
    if rounded:
        query, value = (
            packed_dot.joined(query, -1, BFLOAT16),
            packed_dot.joined(value, -2, BFLOAT16),
        )
        key = packed_dot.left_words(key, 1, BFLOAT16, machine)
    inputs = [query, addressable(key, 1, machine), addressable(value, 2, machine, dense=True)]
    inputs += map(_queries_innermost, operands)
    return node(
        TILED_ATTENTION, inputs, tensor.dtype, tensor.shape, rounded=rounded, **tensor.attrs
    )


def _queries_innermost(operand: Tensor) -> Tensor:
    """Transpose a mask or bias in memory. Layers that share it share the copy."""
    repeated = views.repeated_axes(operand)
    below = topological([operand], lambda x: x.op.role not in (Role.SCALAR, Role.VIEW))
    in_memory = [x for x in below if x.op.role not in (Role.SCALAR, Role.VIEW) and x.size != 1]
    if operand.rank - 2 in repeated or 1 in operand.shape[-2:] or not in_memory:
        return operand
    compact = views.first_along(operand, repeated)
    return views.store(compact.transposed).transposed.broadcast(operand.shape)

"""Lays out the operands of attention for its kernel."""

from __future__ import annotations

from onnxjit import ir
from onnxjit.backends.cpu.gemm.packed_dot import PackedDot
from onnxjit.backends.cpu.gemm.packing import addressable
from onnxjit.backends.cpu.template import LoweringContext
from onnxjit.base.dtypes import BFLOAT16
from onnxjit.ir import Tensor, dims
from onnxjit.ir.primitives import linalg, views
from onnxjit.ir.tensor import Primitive, Role, node, topological
from onnxjit.passes.rewrite.engine import Declined, Outcome, rule

# With `bfloat16`, operands are words that hold two values: neighbours within a head for queries and
# keys, and those of neighbouring keys for the values.
TILED_ATTENTION = Primitive("attention", Role.ANCHOR, in_memory=(1, 2))


@rule(linalg.ATTENTION)
def tile_attention(tensor: Tensor, context: LoweringContext) -> Outcome:
    query, key, value, *operands = tensor.inputs
    head_dim, value_dim, keys = query.shape[-1], value.shape[-1], key.shape[-2]
    if not (isinstance(head_dim, int) and isinstance(value_dim, int) and head_dim and value_dim):
        return Declined("the size of a head is not fixed")
    lanes = context.target.lanes(tensor.dtype)
    value = ir.pad(value, [*[(0, 0)] * (value.rank - 1), (0, -value_dim % lanes)])
    # A cache of earlier keys would be rounded again for every token.
    in_bfloat16 = context.uses_bfloat16 and dims.known_at_most(keys, query.shape[-2])
    if in_bfloat16:
        kernel_type = PackedDot.of(BFLOAT16)
        query, value = kernel_type.join(query, -1), kernel_type.join(value, -2)
        key = kernel_type.left_words(key, 1, context)
    inputs = [query, addressable(key, 1, context), addressable(value, 2, context, dense=True)]
    inputs += map(_queries_innermost, operands)
    return node(
        TILED_ATTENTION, inputs, tensor.dtype, tensor.shape, bfloat16=in_bfloat16, **tensor.attrs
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

"""Recognises GELU, normalisation and softmax in graphs that round to 16 bits after every node."""

from __future__ import annotations

from onnxjit.base.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from onnxjit.ir import Tensor
from onnxjit.ir.primitives import casts, elementwise, narrow_floats, reductions
from onnxjit.ir.tensor import Role, topological
from onnxjit.passes.rewrite.engine import Outcome, rebuild, rule
from onnxjit.passes.rewrite.rules.activations import recognize_gelu
from onnxjit.passes.rewrite.rules.norms import recognize_normalization, recognize_softmax

# No pattern has more nodes than this, with its views and casts, on its shortest way to an operand.
_MAX_DISTANCE = 24


@rule(casts.CAST)
def recognize_between_roundings(tensor: Tensor) -> Outcome:
    """The pattern's operand and result keep their rounding. Its inner nodes lose theirs."""
    [wide] = tensor.inputs
    if tensor.dtype not in (FLOAT16, BFLOAT16) or wide.dtype is not FLOAT32:
        return None
    if wide.op not in (elementwise.MULTIPLY, elementwise.DIVIDE):
        return None
    exact = _without_rounding(wide, tensor.dtype)
    found = recognize_gelu(exact[wide], bits=narrow_floats.format_of(tensor.dtype).mantissa_bits)
    if found is None:
        found = recognize_normalization(exact[wide])
    if found is None and wide.op is elementwise.DIVIDE:
        found = recognize_softmax(exact[wide])
    if not isinstance(found, Tensor):
        return found
    # Of the tensors that differ only in their rounding, the last is the one that the pattern read.
    original = {new: old for old, new in exact.items()}
    return found.with_inputs([original[found.inputs[0]]]).cast(tensor.dtype)


def _without_rounding(root: Tensor, half: DType) -> dict[Tensor, Tensor]:
    """Each tensor near `root`, inputs first, as it would be if no node rounded to `half`."""
    near, level = set[Tensor](), {root}
    for _ in range(_MAX_DISTANCE):
        level = {x for x in level - near if _may_take_part(x)}
        near |= level
        level = {operand for x in level for operand in x.inputs}
    exact: dict[Tensor, Tensor] = {}
    for x in topological([root], lambda each: each not in near):
        if x not in near:
            exact[x] = x
        elif _is_round_trip(x, half) and x.inputs[0] in near:
            exact[x] = exact[x.inputs[0].inputs[0]]
        else:
            exact[x] = rebuild(x, [exact[operand] for operand in x.inputs])
    return exact


def _may_take_part(x: Tensor) -> bool:
    return not x.foldable and (x.op.role in (Role.SCALAR, Role.VIEW) or x.op is reductions.REDUCE)


def _is_round_trip(x: Tensor, half: DType) -> bool:
    if x.op is not casts.CAST or x.inputs[0].op is not casts.CAST:
        return False
    return x.inputs[0].dtype is half and x.inputs[0].inputs[0].dtype is x.dtype

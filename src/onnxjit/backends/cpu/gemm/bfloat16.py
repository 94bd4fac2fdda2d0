"""Products of operands rounded to bfloat16, for sessions that ask for it. Sums are float32."""

from __future__ import annotations

from onnxjit.backends.cpu.gemm.packed_dot import multiply_words
from onnxjit.backends.cpu.gemm.rules import GEMM
from onnxjit.backends.cpu.template import LoweringContext
from onnxjit.base.dtypes import BFLOAT16, FLOAT32
from onnxjit.ir import Tensor
from onnxjit.passes.rewrite.engine import Declined, Outcome, rule


@rule(GEMM)
def multiply_in_bfloat16(tensor: Tensor, machine: LoweringContext) -> Outcome:
    left, right = tensor.inputs
    if not machine.uses_bfloat16 or tensor.dtype is not FLOAT32:
        return None
    if not right.foldable or tensor.attrs["depth_rank"] != 1:
        return Declined("the right side is not a matrix of weights")
    return multiply_words(left, right, BFLOAT16, FLOAT32, machine)

"""Products of operands rounded to bfloat16, for sessions that ask for it. Sums are float32."""

from __future__ import annotations

from onnxjit.cpu.kernel import Machine
from onnxjit.cpu.products.rules import CONTRACTION
from onnxjit.cpu.products.words import multiply_words
from onnxjit.ir import Tensor
from onnxjit.passes.rewrite import Declined, Outcome, rule
from onnxjit.runtime.dtypes import BFLOAT16, FLOAT32


@rule(CONTRACTION)
def multiply_in_bfloat16(tensor: Tensor, machine: Machine) -> Outcome:
    left, right = tensor.inputs
    if not machine.uses_bfloat16 or tensor.dtype is not FLOAT32:
        return None
    if not right.foldable or tensor.attrs["depth_rank"] != 1:
        return Declined("the right side is not a matrix of weights")
    return multiply_words(left, right, BFLOAT16, FLOAT32, machine)

"""Products of bytes, through the dot-product instructions."""

from __future__ import annotations

from onnxjit import ir
from onnxjit.backends.cpu.gemm.packed_dot import convolve_words, multiply_words
from onnxjit.backends.cpu.template import LoweringContext
from onnxjit.base.dtypes import INT16, INT32, UINT8, DType
from onnxjit.codegen.isa import dot
from onnxjit.ir import Tensor
from onnxjit.ir.primitives import quantized
from onnxjit.passes.rewrite.engine import Outcome, rule


def _part(machine: LoweringContext) -> DType:
    """Without an instruction for bytes, it is faster to widen them once than at every step."""
    return UINT8 if dot.has_byte_dot(machine.target) else INT16


@rule(quantized.INTEGER_MATMUL)
def multiply_bytes(tensor: Tensor, machine: LoweringContext) -> Outcome:
    left, right = tensor.inputs
    if left.shape[-1] == 0 or tensor.size == 0:
        return ir.full(tensor.shape, 0, INT32)
    return multiply_words(left, right, _part(machine), INT32, machine)


@rule(quantized.INTEGER_CONVOLUTION)
def convolve_bytes(tensor: Tensor, machine: LoweringContext) -> Outcome:
    x, weights = tensor.inputs
    if tensor.size == 0 or weights.size == 0:
        return ir.full(tensor.shape, 0, INT32)
    return convolve_words(tensor, x, _part(machine), machine)

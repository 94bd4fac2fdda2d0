"""GEMMs and convolutions of bytes, through the dot-product instructions."""

from __future__ import annotations

from onnxjit import ir
from onnxjit.backends.cpu.gemm import packed_dot
from onnxjit.backends.cpu.gemm.packed_dot import PackedDot
from onnxjit.backends.cpu.gemm.rules import packed_gemm
from onnxjit.backends.cpu.template import LoweringContext
from onnxjit.base.dtypes import INT16, INT32, UINT8
from onnxjit.codegen.isa import dot
from onnxjit.ir import Tensor
from onnxjit.ir.primitives import quantized
from onnxjit.passes.rewrite.engine import Outcome, rule


def _kernel_type(context: LoweringContext) -> PackedDot:
    """Without an instruction for bytes, it is faster to widen them once than at every step."""
    return PackedDot.of(UINT8 if dot.has_byte_dot(context.target) else INT16)


@rule(quantized.INTEGER_MATMUL)
def multiply_bytes(tensor: Tensor, context: LoweringContext) -> Outcome:
    left, right = tensor.inputs
    if left.shape[-1] == 0 or tensor.size == 0:
        return ir.full(tensor.shape, 0, INT32)
    return packed_gemm(left, right, context, kernel_type=_kernel_type(context))


@rule(quantized.INTEGER_CONVOLUTION)
def convolve_bytes(tensor: Tensor, context: LoweringContext) -> Outcome:
    x, weights = tensor.inputs
    if tensor.size == 0 or weights.size == 0:
        return ir.full(tensor.shape, 0, INT32)
    return packed_dot.convolve(tensor, x, _kernel_type(context), context)

"""GEMMs of operands rounded to bfloat16, for sessions that ask. Accumulators stay float32."""

from __future__ import annotations

from onnxjit.backends.cpu.gemm.packed_dot import PackedDot
from onnxjit.backends.cpu.gemm.rules import GEMM, packed_gemm
from onnxjit.backends.cpu.template import LoweringContext
from onnxjit.base.dtypes import BFLOAT16, FLOAT32
from onnxjit.ir import Tensor
from onnxjit.passes.rewrite.engine import Declined, Outcome, rule


@rule(GEMM)
def multiply_in_bfloat16(tensor: Tensor, context: LoweringContext) -> Outcome:
    left, right = tensor.inputs
    if not context.uses_bfloat16 or tensor.dtype is not FLOAT32:
        return None
    if not right.foldable or tensor.attrs["k_rank"] != 1:
        return Declined("the right side is not a matrix of weights")
    return packed_gemm(left, right, context, kernel_type=PackedDot.of(BFLOAT16))

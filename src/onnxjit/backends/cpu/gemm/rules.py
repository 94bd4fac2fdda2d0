"""The primitives of a GEMM before and after packing, and the rules that serve every GEMM."""

from __future__ import annotations

from dataclasses import replace

from onnxjit import ir
from onnxjit.backends.cpu.gemm.conditioning import MAX_SEQUENTIAL_TERMS
from onnxjit.backends.cpu.gemm.kernel_type import MicroKernelType
from onnxjit.backends.cpu.gemm.packing import addressable
from onnxjit.backends.cpu.template import LoweringContext
from onnxjit.ir import Tensor
from onnxjit.ir.dims import Dim
from onnxjit.ir.primitives import linalg
from onnxjit.ir.tensor import Primitive, Role, node
from onnxjit.passes.rewrite.engine import Outcome, rule

# [*batch, *M, *K] times [*batch, K, N] gives [*batch, *M, N]. The left side's K has `k_rank` axes.
# A rule chooses a micro-kernel type for it, and makes a PACKED_GEMM of it.
GEMM = Primitive("unpacked_gemm", Role.ANCHOR)
# The same, with the operands as `MicroKernelType.pack` gives them.
PACKED_GEMM = Primitive("gemm", Role.ANCHOR, in_memory=(0, 1))


def gemm(left: Tensor, right: Tensor, k_rank: int = 1) -> Tensor:
    shape = (*left.shape[:-k_rank], right.shape[-1])
    if right.shape[-2] == 0 or 0 in shape:
        return ir.full(shape, 0, left.dtype)
    return node(GEMM, [left, right], left.dtype, shape, k_rank=k_rank)


@rule(linalg.MATMUL)
def matmul_as_gemm(tensor: Tensor, context: LoweringContext) -> Outcome:
    return gemm(tensor.inputs[0], tensor.inputs[1])


@rule(GEMM)
def multiply_plainly(tensor: Tensor, context: LoweringContext) -> Outcome:
    left, right = tensor.inputs
    return packed_gemm(left, right, context, k_rank=tensor.attrs["k_rank"])


def packed_gemm(
    left: Tensor,
    right: Tensor,
    context: LoweringContext,
    *,
    k_rank: int = 1,
    kernel_type: MicroKernelType | None = None,
    max_sequential_terms: int = MAX_SEQUENTIAL_TERMS,
) -> Tensor:
    """Multiply [*batch, *M, *K] by [*batch, K, N], which `kernel_type` packs."""
    kernel_type = kernel_type or MicroKernelType(left.dtype, left.dtype, left.dtype)
    left, panels = kernel_type.pack(left, right, k_rank, context)
    n = right.shape[-1]
    return multiply_panels(left, panels, n, k_rank, kernel_type, context, max_sequential_terms)


def multiply_panels(
    left: Tensor,
    panels: Tensor,
    n: Dim,
    k_rank: int,
    kernel_type: MicroKernelType,
    context: LoweringContext,
    max_sequential_terms: int = MAX_SEQUENTIAL_TERMS,
) -> Tensor:
    """Like `packed_gemm`, for operands that are packed already."""
    left = addressable(left, k_rank, context)
    return node(
        PACKED_GEMM,
        [left, panels],
        kernel_type.accumulator,
        (*left.shape[:-k_rank], n),
        k_rank=k_rank,
        # Packing may have changed the operands' types.
        kernel_type=replace(kernel_type, left=left.dtype, right=panels.dtype),
        max_sequential_terms=max_sequential_terms,
        threads=context.settings.threads,
    )

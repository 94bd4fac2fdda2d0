"""The GPU's templates, the rules that bring a graph into their form, and what they cannot do."""

from __future__ import annotations

from onnxjit.backends.cuda.kernels import conv, elementwise, gemm, reductions, scatters
from onnxjit.backends.cuda.kernels.template import TEMPLATES, LoweringContext
from onnxjit.ir import Tensor, dims
from onnxjit.ir.origins import parts_of
from onnxjit.ir.primitives import linalg
from onnxjit.ir.primitives.sorting import TOP_K
from onnxjit.ir.tensor import Role, topological
from onnxjit.passes.pipeline import expanded
from onnxjit.passes.rewrite.engine import Outcome, RuleSet, rule

# Importing a module registers its templates.
TEMPLATE_MODULES = (conv, elementwise, gemm, reductions, scatters)
_IN_LIBRARIES = (linalg.MATMUL, linalg.CONVOLUTION)


@rule(None)
def expand_without_template(tensor: Tensor, context: LoweringContext) -> Outcome:
    return expanded(tensor, TEMPLATES)


CUDA_RULES = RuleSet(
    conv.convolve_with_cudnn,
    gemm.multiply_with_cublas,
    reductions.reduce_in_parts,
    reductions.expand_long_reductions,
    scatters.scatter_all_at_once,
    expand_without_template,
)


def unsupported_reason(tensor: Tensor) -> str | None:
    """Why the GPU cannot compute this node from its inputs."""
    if tensor.foldable or tensor.op.role is not Role.ANCHOR or tensor.op in _IN_LIBRARIES:
        return None
    if tensor.op is TOP_K:
        count = tensor.shape[tensor.attrs["axis"]]
        length = tensor.inputs[0].shape[tensor.attrs["axis"]]
        if not any(dims.known_at_most(size, reductions.MAX_CHOSEN) for size in (count, length)):
            return f"it may choose more than {reductions.MAX_CHOSEN} elements"
    if tensor.op in TEMPLATES:
        return None
    if tensor.op.expand is None:
        return f"it has no GPU kernel for {tensor.op}"
    given = parts_of(tensor.inputs)
    parts = topological([tensor.op.expand(tensor)], given.__contains__)
    reasons = (unsupported_reason(part) for part in parts if part not in given)
    return next(filter(None, reasons), None)

"""The CPU's templates, and the rules that bring a graph into their form, in order of priority."""

from __future__ import annotations

from onnxjit.backends.cpu.attention import kernel as attention_kernel
from onnxjit.backends.cpu.attention import operands
from onnxjit.backends.cpu.conv import (
    depthwise,
    direct,
    planes,
    regrouping,
    winograd,
    winograd_kernels,
)
from onnxjit.backends.cpu.elementwise import kernel as elementwise_kernel
from onnxjit.backends.cpu.elementwise import scatters
from onnxjit.backends.cpu.gemm import bfloat16, integers, paired, rules, thin
from onnxjit.backends.cpu.gemm import kernel as gemm_kernel
from onnxjit.backends.cpu.gemm.quantized import activations
from onnxjit.backends.cpu.gemm.quantized import kernel as quantized_kernel
from onnxjit.backends.cpu.gemm.quantized import rules as quantized_rules
from onnxjit.backends.cpu.reduce import kernel as reduce_kernel
from onnxjit.backends.cpu.reduce import partial, scans, strided_norms
from onnxjit.backends.cpu.sort import nms, top_k
from onnxjit.backends.cpu.template import TEMPLATES, LoweringContext
from onnxjit.backends.cpu.trees import traversal
from onnxjit.ir import Tensor
from onnxjit.passes.pipeline import expanded
from onnxjit.passes.rewrite.engine import Outcome, RuleSet, rule

# Importing a module registers its templates.
TEMPLATE_MODULES = (
    activations,
    attention_kernel,
    depthwise,
    elementwise_kernel,
    gemm_kernel,
    nms,
    paired,
    partial,
    quantized_kernel,
    reduce_kernel,
    scans,
    scatters,
    top_k,
    traversal,
    winograd_kernels,
)


@rule(None)
def expand_without_template(tensor: Tensor, context: LoweringContext) -> Outcome:
    """What no rule has lowered and no template takes is computed from simpler primitives."""
    return expanded(tensor, TEMPLATES)


CPU_RULES = RuleSet(
    # Convolutions, from the most special method to the one that always applies.
    regrouping.regroup_for_winograd,
    winograd.convolve_by_winograd,
    planes.convolve_each_channel,
    depthwise.convolve_depthwise,
    direct.convolve_directly,
    # Float GEMMs, likewise.
    rules.matmul_as_gemm,
    thin.reduce_thin_gemm,
    paired.multiply_in_pairs,
    bfloat16.multiply_in_bfloat16,
    rules.multiply_plainly,
    # Each of these is the only rule for its primitive.
    integers.multiply_bytes,
    integers.convolve_bytes,
    quantized_rules.pack_quantized_weights,
    operands.tile_attention,
    elementwise_kernel.pad_short_axes_together,
    partial.reduce_in_parts,
    strided_norms.normalize_in_passes,
    traversal.lay_out_trees,
    expand_without_template,
)

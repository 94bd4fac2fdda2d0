"""The rules that bring a graph into the form that the templates take, in order of priority."""

from __future__ import annotations

from onnxjit.backends.cpu.attention import operands
from onnxjit.backends.cpu.conv import depthwise, direct, planes, regrouping, winograd
from onnxjit.backends.cpu.elementwise import kernel
from onnxjit.backends.cpu.gemm import bfloat16, integers, paired, rules, thin
from onnxjit.backends.cpu.gemm.quantized.driver import pack_blocks
from onnxjit.backends.cpu.reduce import partial, strided_norms
from onnxjit.backends.cpu.template import TEMPLATES, LoweringContext
from onnxjit.backends.cpu.trees import traversal
from onnxjit.ir import Tensor
from onnxjit.passes.pipeline import expanded
from onnxjit.passes.rewrite.engine import Outcome, RuleSet, rule


@rule(None)
def expand_without_template(tensor: Tensor, machine: LoweringContext) -> Outcome:
    """What no rule has lowered and no template takes is computed from simpler primitives."""
    return expanded(tensor, TEMPLATES)


CPU_RULES = RuleSet(
    # Convolutions, from the most special method to the one that always applies.
    regrouping.regroup_for_winograd,
    winograd.convolve_by_winograd,
    planes.convolve_each_channel,
    depthwise.convolve_depthwise,
    direct.convolve_directly,
    # Float matrix products, likewise.
    rules.contract_matmul,
    thin.sum_thin_product,
    paired.multiply_in_pairs,
    bfloat16.multiply_in_bfloat16,
    rules.multiply_plainly,
    # Each of these is the only rule for its primitive.
    integers.multiply_bytes,
    integers.convolve_bytes,
    pack_blocks,
    operands.tile_attention,
    kernel.pad_short_runs_together,
    partial.reduce_in_parts,
    strided_norms.normalize_in_passes,
    traversal.lay_out_trees,
    expand_without_template,
)

"""Normalisation over time or space, of a tensor whose channels are neighbours in memory."""

from __future__ import annotations

from onnxjit import ir
from onnxjit.backends.cpu.template import LoweringContext
from onnxjit.ir import Tensor, dims
from onnxjit.ir.primitives import reductions
from onnxjit.passes.analysis.size_estimates import typical
from onnxjit.passes.rewrite.engine import Outcome, rule


@rule(reductions.NORMALIZE)
def normalize_in_passes(tensor: Tensor, context: LoweringContext) -> Outcome:
    """One kernel would read cache lines that lie far apart, three times over.

    In separate kernels, the statistics read several adjacent lines at once, and the last pass runs
    in memory order.
    """
    [x], axes = tensor.inputs, tensor.attrs["axes"]
    tuning = context.target.tuning.reductions
    inner = [axis for axis in context.layouts.order(x) if x.shape[axis] != 1][-1:]
    if (
        not inner
        or inner[0] in axes
        or typical(x.shape[inner[0]]) < tuning.min_strided_norm_channels
    ):
        return None
    length = dims.product(x.shape[axis] for axis in axes)
    if dims.known_at_most(length, tuning.max_fused_norm_length):
        return None
    centered = opposite = x
    if tensor.attrs["center"]:
        # Two different nodes, each with one reader, so that neither is stored.
        mean = x.mean(axes, keepdims=True)
        centered, opposite = x - mean, mean - x
    variance = (opposite * opposite).mean(axes, keepdims=True)
    return centered * (1 / ir.sqrt(variance + tensor.attrs["epsilon"]))

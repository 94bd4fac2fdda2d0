"""Normalisation over time or space, of a tensor whose channels are neighbours in memory."""

from __future__ import annotations

from onnxjit import ir
from onnxjit.backends.cpu.template import LoweringContext
from onnxjit.ir import Tensor, dims
from onnxjit.ir.primitives import reductions
from onnxjit.passes.rewrite.engine import Outcome, rule
from onnxjit.passes.schedule.layout import typical

_MIN_CHANNELS, _SHORTEST_ROW = 64, 1024


@rule(reductions.NORMALIZE)
def normalize_in_passes(tensor: Tensor, machine: LoweringContext) -> Outcome:
    """One kernel would take a cache line from each of many far places, three times over.

    Apart, the statistics take several lines at once, and the last pass goes in memory's order.
    """
    [x], axes = tensor.inputs, tensor.attrs["axes"]
    inner = [axis for axis in machine.layouts.order(x) if x.shape[axis] != 1][-1:]
    if not inner or inner[0] in axes or typical(x.shape[inner[0]]) < _MIN_CHANNELS:
        return None
    if dims.known_at_most(dims.product(x.shape[axis] for axis in axes), _SHORTEST_ROW):
        return None
    centered = opposite = x
    if tensor.attrs["center"]:
        # Two different nodes, each with one reader, so that neither is stored.
        mean = x.mean(axes, keepdims=True)
        centered, opposite = x - mean, mean - x
    variance = (opposite * opposite).mean(axes, keepdims=True)
    return centered * (1 / ir.sqrt(variance + tensor.attrs["epsilon"]))

"""Depthwise convolutions that do not fill a vector with channels, or have several filters each."""

from __future__ import annotations

from onnxjit import ir
from onnxjit.backends.cpu.template import LoweringContext
from onnxjit.ir import Tensor, dims
from onnxjit.ir.primitives import linalg, views
from onnxjit.ir.tensor import node
from onnxjit.passes.rewrite.engine import Outcome, rule


@rule(linalg.CONVOLUTION)
def convolve_each_channel(tensor: Tensor, context: LoweringContext) -> Outcome:
    x, weights = tensor.inputs
    *kernel, group_channels, features = weights.shape
    if group_channels != 1 or not dims.is_static(weights.shape) or 0 in (weights.size, x.shape[-1]):
        return None
    lanes, filters = context.target.lanes(x.dtype), features // x.shape[-1]
    if not isinstance(filters, int) or filters >= lanes // 2:
        return None
    if features >= lanes // 2:
        if filters == 1:
            return None
        # With a copy of its channel for each filter, it is an ordinary depthwise convolution.
        repeated = _repeat(x, filters, x.rank - 1)
        return node(tensor.op, [repeated, weights], x.dtype, tensor.shape, **tensor.attrs)
    # Each channel becomes a plane, so that vectors run along its lines.
    planes = views.store(linalg.pad_spatial(x, tensor.attrs["pads"]).move_axis(-1, 1))
    window, rank = tensor.attrs["window"], len(kernel)
    patches = ir.windows(_repeat(planes, filters, 1), 2, kernel, window.strides, window.dilations)
    taps = weights.move_axis(-1, 0).reshape((features, *(1,) * rank, *kernel))
    return (patches * taps).sum(range(-rank, 0)).move_axis(1, -1)


def _repeat(x: Tensor, count: int, axis: int) -> Tensor:
    shape = (*x.shape[:axis], x.shape[axis] * count, *x.shape[axis + 1 :])
    return ir.reindex(x, shape, lambda *i: (*i[:axis], i[axis] // count, *i[axis + 1 :]))

"""The convolution that serves where no special one does."""

from __future__ import annotations

from onnxjit import ir
from onnxjit.backends.cpu.gemm.packed_dot import convolve_words
from onnxjit.backends.cpu.gemm.rules import gemm
from onnxjit.backends.cpu.template import LoweringContext
from onnxjit.base.dtypes import BFLOAT16, FLOAT32
from onnxjit.ir import Tensor, dims
from onnxjit.ir.primitives import linalg, views
from onnxjit.passes.rewrite.engine import Outcome, rule
from onnxjit.passes.schedule.layout import fresh_index, strides, typical


@rule(linalg.CONVOLUTION)
def convolve_directly(tensor: Tensor, machine: LoweringContext) -> Outcome:
    """A product whose left side is a view of the windows, so that none of them is copied."""
    x, weights = tensor.inputs
    *kernel, group_channels, features = weights.shape
    if tensor.size == 0 or weights.size == 0:
        return ir.full(tensor.shape, 0, tensor.dtype)
    groups, rank = x.shape[-1] // group_channels, len(kernel)
    padded = linalg.pad_spatial(x, tensor.attrs["pads"])
    if machine.uses_bfloat16 and tensor.dtype is FLOAT32 and weights.foldable:
        return convolve_words(tensor, padded, BFLOAT16, machine)
    index = fresh_index(padded.shape)
    steps = strides(machine.layouts.offset(padded, index), index)
    # With many channels far apart, each step of the depth would touch another cache line.
    channels_first = steps is not None and steps[-1] != 1 and typical(group_channels) <= 4
    if not channels_first and (steps is None or steps[-1] != 1):
        padded = views.store(padded)
    windows = linalg.patches(padded, kernel, tensor.attrs["window"])
    shape = (groups, *windows.shape[:-1], group_channels)
    left = ir.reindex(windows, shape, lambda g, *i: (*i[:-1], g * group_channels + i[-1]))
    if channels_first:
        left, weights = left.move_axis(-1, -1 - rank), weights.move_axis(-2, 0)
    depth = dims.product(kernel) * group_channels
    right = weights.reshape((depth, groups, features // groups)).move_axis(1, 0)
    result = gemm(left, right, depth_rank=rank + 1)
    return result.move_axis(0, -2).reshape(tensor.shape)

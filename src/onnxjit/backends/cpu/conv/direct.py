"""The convolution that serves where no special one does."""

from __future__ import annotations

from onnxjit import ir
from onnxjit.backends.cpu.gemm import packed_dot
from onnxjit.backends.cpu.gemm.rules import gemm
from onnxjit.backends.cpu.template import LoweringContext
from onnxjit.base.dtypes import BFLOAT16, FLOAT32
from onnxjit.ir import Tensor, dims
from onnxjit.ir.indexing import fresh_index, strides
from onnxjit.ir.primitives import linalg, views
from onnxjit.passes.analysis.size_estimates import typical
from onnxjit.passes.rewrite.engine import Outcome, rule


@rule(linalg.CONVOLUTION)
def convolve_directly(tensor: Tensor, context: LoweringContext) -> Outcome:
    """A GEMM whose left side is a view of the windows, so that none of them is copied."""
    x, weights = tensor.inputs
    *kernel, group_channels, features = weights.shape
    if tensor.size == 0 or weights.size == 0:
        return ir.full(tensor.shape, 0, tensor.dtype)
    groups, rank = x.shape[-1] // group_channels, len(kernel)
    padded = linalg.pad_spatial(x, tensor.attrs["pads"])
    if context.uses_bfloat16 and tensor.dtype is FLOAT32 and weights.foldable:
        return packed_dot.convolve(tensor, padded, packed_dot.PackedDot.of(BFLOAT16), context)
    index = fresh_index(padded.shape)
    found = strides(context.layouts.offset(padded, index), index)
    channels_last = found is not None and found[-1] == 1
    # With many channels far apart, each step along K would touch another cache line.
    channels_first = found is not None and not channels_last and typical(group_channels) <= 4
    if not (channels_first or channels_last):
        padded = views.store(padded)
    windows = linalg.patches(padded, kernel, tensor.attrs["window"])
    shape = (groups, *windows.shape[:-1], group_channels)
    left = ir.reindex(windows, shape, lambda g, *i: (*i[:-1], g * group_channels + i[-1]))
    if channels_first:
        left, weights = left.move_axis(-1, -1 - rank), weights.move_axis(-2, 0)
    k = dims.product(kernel) * group_channels
    right = weights.reshape((k, groups, features // groups)).move_axis(1, 0)
    result = gemm(left, right, k_rank=rank + 1)
    return result.move_axis(0, -2).reshape(tensor.shape)

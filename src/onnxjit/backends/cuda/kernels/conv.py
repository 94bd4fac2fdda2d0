"""Hands convolutions of floats to cuDNN. Depthwise ones fuse better as reductions."""

from __future__ import annotations

from onnxjit import ir
from onnxjit.backends.cuda.kernels.template import (
    KernelWriter,
    LibraryCall,
    LoweringContext,
    template,
)
from onnxjit.backends.cuda.libraries.cudnn import Convolution
from onnxjit.codegen.loops.expressions import Access
from onnxjit.ir import dims
from onnxjit.ir.indexing import fresh_index
from onnxjit.ir.primitives import linalg, views
from onnxjit.ir.tensor import Primitive, Role, Tensor, node
from onnxjit.passes.rewrite.engine import Outcome, rule
from onnxjit.passes.schedule.layout import Layouts
from onnxjit.passes.schedule.schedule import is_immediate

# Its operands are dense, with their channels on the second axis unless `channels_last`.
CUDNN_CONVOLUTION = Primitive("convolution", Role.ANCHOR, in_memory=(0, 1), takes_epilogue=False)


@rule(linalg.CONVOLUTION)
def convolve_with_cudnn(tensor: Tensor, context: LoweringContext) -> Outcome:
    x, weights = tensor.inputs
    window, pads = tensor.attrs["window"], tensor.attrs["pads"]
    if tensor.size == 0 or weights.size == 0:
        return ir.full(tensor.shape, 0, tensor.dtype)
    is_depthwise = weights.shape[-2] == 1 and x.shape[-1] != 1
    if is_depthwise or not tensor.dtype.is_float or len(pads) > 3:
        return _as_reduction(tensor)
    if any(before != after for before, after in pads):
        x, pads = linalg.pad_spatial(x, pads), ((0, 0),) * len(pads)
    shape, strides, dilations = tensor.shape, window.strides, window.dilations
    if len(pads) == 1:
        x, weights, shape = x.unsqueeze(1), weights.unsqueeze(0), (shape[0], 1, *shape[1:])
        pads, strides, dilations = ((0, 0), *pads), (1, *strides), (1, *dilations)
    channels_last = context.options.prefer_nhwc and len(pads) == 2
    weights = weights.move_axis(-1, 0)
    if not channels_last:
        x, weights = x.move_axis(-1, 1), weights.move_axis(-1, 1)
        shape = (shape[0], shape[-1], *shape[1:-1])
    result = node(
        CUDNN_CONVOLUTION,
        [_dense(each, context.layouts) for each in (x, weights)],
        tensor.dtype,
        shape,
        channels_last=channels_last,
        pads=tuple(before for before, _ in pads),
        strides=strides,
        dilations=dilations,
    )
    return (result if channels_last else result.move_axis(1, -1)).reshape(tensor.shape)


def _dense(x: Tensor, layouts: Layouts) -> Tensor:
    index = fresh_index(x.shape)
    is_dense = layouts.offset(x, index) == views.flatten_index(index, x.shape)
    return x if is_dense and not is_immediate(views.base(x)) else views.store(x)


def _as_reduction(tensor: Tensor) -> Tensor:
    x, weights = tensor.inputs
    *kernel, channels, features = weights.shape
    padded = linalg.pad_spatial(x, tensor.attrs["pads"])
    windows = linalg.patches(padded, kernel, tensor.attrs["window"])
    in_group = features // (x.shape[-1] // channels)
    per_feature = ir.reindex(
        windows,
        (*windows.shape[:-1], channels, features),
        lambda *i: (*i[:-2], i[-1] // in_group * channels + i[-2]),
    )
    return (per_feature * weights).sum(range(len(kernel) + 1, per_feature.rank - 1))


@template(CUDNN_CONVOLUTION)
def write_convolution(writer: KernelWriter) -> None:
    anchor, attrs = writer.anchor, writer.anchor.attrs
    shapes = [x.shape for x in (*anchor.inputs, anchor)]
    if attrs["channels_last"]:
        shapes = [(shape[0], shape[-1], *shape[1:-1]) for shape in shapes]
    operands: list[tuple[int, dims.Dim]] = []
    for x in anchor.inputs:
        access = writer.read(x, [0] * x.rank)
        assert isinstance(access, Access)
        operands.append((access.buffer, 0))
    x_shape, weight_shape, result_shape = shapes
    problem = Convolution(anchor.dtype, x_shape, weight_shape, result_shape, **attrs)
    writer.launches.append(LibraryCall(problem, tuple(operands)))

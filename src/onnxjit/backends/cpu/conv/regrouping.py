"""Turns dilated and 3-D convolutions into the 3x3 ones that Winograd's method takes."""

from __future__ import annotations

from onnxjit import ir
from onnxjit.backends.cpu.conv import winograd
from onnxjit.backends.cpu.conv.winograd_transforms import TAPS
from onnxjit.backends.cpu.template import LoweringContext
from onnxjit.base.dtypes import FLOAT32
from onnxjit.ir import Tensor, dims
from onnxjit.ir.dims import Dim
from onnxjit.ir.primitives import linalg, views
from onnxjit.ir.tensor import node
from onnxjit.passes.rewrite.engine import Declined, Outcome, rule


@rule(linalg.CONVOLUTION)
def regroup_for_winograd(tensor: Tensor, context: LoweringContext) -> Outcome:
    x, weights = tensor.inputs
    window = tensor.attrs["window"]
    if weights.shape[-4:-1] != (TAPS, TAPS, x.shape[-1]) or tensor.size == 0:
        return None
    if not (context.settings.optimize and tensor.dtype is FLOAT32 and weights.foldable):
        return None
    is_dilated = max(window.dilations[-2:]) > 1
    if window.strides[-2:] != (1, 1) or (x.rank, is_dilated) not in ((4, True), (5, False)):
        return None
    plain, result = _by_subimages(tensor) if is_dilated else _by_slices(tensor)
    padding = dims.hint(plain.size) / max(1, dims.hint(tensor.size))
    tuning = context.target.tuning.gemm
    if winograd.saving(plain, tuning) < tuning.min_regrouping_saving * padding:
        return Declined("the direct method is as fast")
    return result


def _plain(x: Tensor, weights: Tensor, size: tuple[Dim, ...], pads: object) -> Tensor:
    shape, window = (x.shape[0], *size, weights.shape[-1]), linalg.Window((1, 1), (1, 1))
    return node(linalg.CONVOLUTION, [x, weights], x.dtype, shape, window=window, pads=pads)


def _by_subimages(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Pixels that lie a whole number of dilations apart form an image of their own.

    Gives the plain convolution, and the result that is made of it.
    """
    x, weights = tensor.inputs
    batch, *size, _ = tensor.shape
    down, across = tensor.attrs["window"].dilations
    height, width = map(dims.ceildiv, size, (down, across))
    extra = (height * down - size[0], width * across - size[1])
    pads = [(a, b + more) for (a, b), more in zip(tensor.attrs["pads"], extra, strict=True)]
    shape = (batch, down, across, height + 2, width + 2, x.shape[-1])
    subimages = ir.reindex(
        linalg.pad_spatial(x, pads),
        shape,
        lambda n, i, j, row, column, c: (n, row * down + i, column * across + j, c),
    )
    images = subimages.reshape((batch * down * across, *shape[3:]))
    plain = _plain(images, weights, (height, width), ((0, 0), (0, 0)))
    interleaved = plain.reshape((batch, down, across, *plain.shape[1:])).permute((0, 3, 1, 4, 2, 5))
    whole = interleaved.reshape((batch, height * down, width * across, plain.shape[-1]))
    return plain, ir.reindex(whole, tensor.shape, lambda *index: index)


def _by_slices(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Each slice of the result is an image, with the channels of all slices that it reads."""
    x, weights = tensor.inputs
    window, pads = tensor.attrs["window"], tensor.attrs["pads"]
    padded = linalg.pad_spatial(x, [pads[0], (0, 0), (0, 0)])
    slices = ir.windows(padded, 1, weights.shape[:1], window.strides[:1], window.dilations[:1])
    channels = weights.shape[0] * x.shape[-1]
    stacked = views.store(slices.move_axis(2, -2))
    images = stacked.reshape((dims.product(tensor.shape[:2]), *x.shape[2:4], channels))
    filters = weights.move_axis(0, 2).reshape((*weights.shape[1:3], channels, weights.shape[-1]))
    plain = _plain(images, filters, tensor.shape[2:4], pads[1:])
    return plain, plain.reshape(tensor.shape)

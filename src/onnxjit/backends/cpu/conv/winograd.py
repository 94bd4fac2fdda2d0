"""3x3 convolutions by Winograd's minimal filtering (Lavin and Gray, 2016).

Tiles of the image are transformed, multiplied with transformed weights in one GEMM for each
*point* of a transformed tile, and transformed back. A 4x4 tile of results has 36 points, and so
needs 36 multiplications in place of 144.

The transforms spread each pixel's rounding error over its tile, so a tile that fails the test of
`winograd_guard` is computed directly.
"""

from __future__ import annotations

import numpy as np

from onnxjit import ir
from onnxjit.backends.cpu.conv.winograd_guard import MAX_SEQUENTIAL_CHANNELS, guard_table
from onnxjit.backends.cpu.conv.winograd_transforms import POINTS, TAPS, transforms
from onnxjit.backends.cpu.gemm import conditioning
from onnxjit.backends.cpu.gemm.kernel_type import MicroKernelType
from onnxjit.backends.cpu.gemm.packing import addressable, pack_panels
from onnxjit.backends.cpu.gemm.rules import gemm, packed_gemm
from onnxjit.backends.cpu.gemm.weight_facts import weight_fact
from onnxjit.backends.cpu.template import LoweringContext
from onnxjit.base.dtypes import FLOAT32
from onnxjit.codegen.isa.gemm_tuning import GemmTuning
from onnxjit.ir import Tensor, dims
from onnxjit.ir.evaluator import evaluate
from onnxjit.ir.primitives import linalg, views
from onnxjit.ir.tensor import Primitive, Role, node
from onnxjit.passes.analysis.size_estimates import likely_size, typical
from onnxjit.passes.rewrite.engine import Declined, Outcome, rule

PLAIN = MicroKernelType(FLOAT32, FLOAT32, FLOAT32)

# Tiles that fail the guard need the plain weights, packed as [panels, taps * channels, width].

# The image and the guard's table give [batch, tile rows, tile columns, length]: whole vectors of
# channels for each point, and then a vector that is 1 if the tile passed the guard.
WINOGRAD_INPUT = Primitive("winograd_input", Role.ANCHOR, in_memory=(0, 1), takes_epilogue=False)
# The image, the products as [batch, tile rows, tile columns, points, features], whether each tile
# passed, and the plain weights give the convolution.
WINOGRAD_OUTPUT = Primitive("winograd_output", Role.ANCHOR, in_memory=(0, 1, 2, 3))
# Both transforms and the GEMMs, for a block of tiles at a time. The image, the guard's table, the
# transformed weights as [panels, points, channels, width] and the plain ones give the convolution.
WINOGRAD_BLOCKWISE = Primitive("winograd", Role.ANCHOR, in_memory=(0, 1, 2, 3))


def _cost(tensor: Tensor, side: int, tuning: GemmTuning) -> float:
    """In multiply-adds. A side of 1 is the direct method."""
    height, width, features = (likely_size([size]) for size in tensor.shape[1:])
    channels, images = typical(tensor.inputs[0].shape[-1]), min(2, typical(tensor.shape[0]))
    rows = images * -(-height // side) * -(-width // side)
    multiplied = max(rows, tuning.rows_per_weight_load) * channels * features
    moved = rows * (channels + features) * tuning.winograd_transform_channels * (side > 1)
    return (side + 2) ** 2 * (multiplied + moved)


def saving(tensor: Tensor, tuning: GemmTuning) -> float:
    """How many times less work the best tile is than the direct method."""
    return _cost(tensor, 1, tuning) / min(_cost(tensor, side, tuning) for side in POINTS)


@rule(linalg.CONVOLUTION)
def convolve_by_winograd(tensor: Tensor, context: LoweringContext) -> Outcome:
    x, weights = tensor.inputs
    window, tuning = tensor.attrs["window"], context.target.tuning.gemm
    if weights.shape[:-1] != (TAPS, TAPS, x.shape[-1]) or window != linalg.Window((1, 1), (1, 1)):
        return None
    if not (context.settings.optimize and tensor.dtype is FLOAT32 and weights.foldable):
        return None
    is_large = likely_size(tensor.shape[1:3]) >= tuning.min_blockwise_pixels
    is_blockwise = is_large and dims.hint(weights.size) <= tuning.max_blockwise_weights
    # The larger tile would magnify the rounding of bfloat16 too much, so blocks stay in float32.
    sides = (1, 2) if context.uses_bfloat16 and not is_blockwise else (1, *POINTS)
    side = min(sides, key=lambda side: _cost(tensor, side, tuning))
    if side == 1 or tensor.size == 0:
        return Declined("the direct method is faster")
    measured = weight_fact(_measure, weights, context)
    table = measured if isinstance(measured, Declined) else guard_table(measured, side)
    if isinstance(table, Declined):
        return table
    return _convolve(tensor, ir.constant(table), side, is_blockwise, context)


def _measure(weights: Tensor) -> conditioning.Conditioning | Declined:
    return conditioning.measure(evaluate([weights.reshape((TAPS**2, *weights.shape[2:]))])[0])


def _convolve(
    tensor: Tensor, table: Tensor, side: int, is_blockwise: bool, context: LoweringContext
) -> Tensor:
    x, weights = addressable(tensor.inputs[0], 1, context, dense=True), tensor.inputs[1]
    batch, height, width, features = tensor.shape
    channels, points = x.shape[-1], (side + 2) ** 2
    tiles = (batch, dims.ceildiv(height, side), dims.ceildiv(width, side))
    before = tuple(first for first, _ in tensor.attrs["pads"])
    attrs = {"side": side, "before": before, "size": (height, width)}
    matrix = transforms(side).weights
    by_tap = weights.reshape((TAPS**2, channels * features))
    filters = ir.constant(np.kron(matrix, matrix), FLOAT32) @ by_tap
    filters = filters.reshape((points, channels, features))
    lanes = context.target.lanes(FLOAT32)
    panel_width = PLAIN.panel_width(features, context.target)
    plain = pack_panels(weights.reshape((TAPS**2 * channels, features)), panel_width)
    if is_blockwise:
        inputs = [x, table, views.store(pack_panels(filters, panel_width).move_axis(1, 0)), plain]
        threads = context.settings.threads
        return node(WINOGRAD_BLOCKWISE, inputs, FLOAT32, tensor.shape, threads=threads, **attrs)
    row = dims.round_up(channels, lanes)
    transformed = node(WINOGRAD_INPUT, [x, table], FLOAT32, (*tiles, points * row + lanes), **attrs)
    left = transformed.slice(-1, 0, points * row).reshape((dims.product(tiles), points, row))
    left = left.slice(-1, 0, channels).move_axis(1, 0)
    if context.uses_bfloat16:
        products = gemm(left, filters)
    else:
        products = packed_gemm(left, filters, context, max_sequential_terms=MAX_SEQUENTIAL_CHANNELS)
    products = views.store(products.move_axis(0, 1)).reshape((*tiles, points, features))
    inputs = [x, products, transformed.at(-1, points * row), plain]
    return node(WINOGRAD_OUTPUT, inputs, FLOAT32, tensor.shape, **attrs)

"""3x3 convolutions by Winograd's minimal filtering (Lavin and Gray, 2016).

Tiles of the image are transformed, multiplied with transformed weights in one product for each
place of a tile, and transformed back. A 4x4 tile of results then needs 36 products, and not 144.
The transforms spread each pixel's rounding error over its tile, so a tile that fails the test of
`winograd_guard` is computed directly.
"""

from __future__ import annotations

import numpy as np

from onnxjit import ir
from onnxjit.backends.cpu.conv.winograd_guard import MAX_SEQUENTIAL_CHANNELS, guard_table
from onnxjit.backends.cpu.conv.winograd_transforms import POINTS, TAPS, transforms
from onnxjit.backends.cpu.gemm import conditioning
from onnxjit.backends.cpu.gemm.micro_kernel import MicroKernelType
from onnxjit.backends.cpu.gemm.rules import addressable, gemm, pack, packed_gemm
from onnxjit.backends.cpu.gemm.weight_facts import remembered
from onnxjit.backends.cpu.template import LoweringContext
from onnxjit.base.dtypes import FLOAT32
from onnxjit.ir import Tensor, dims
from onnxjit.ir.evaluator import evaluate
from onnxjit.ir.primitives import linalg, views
from onnxjit.ir.tensor import Primitive, Role, node
from onnxjit.passes.rewrite.engine import Declined, Outcome, rule
from onnxjit.passes.schedule.layout import likely_size, typical

PLAIN = MicroKernelType(FLOAT32, FLOAT32, FLOAT32)
# The transforms cost as much as this many channels of the product.
_TRANSFORM_CHANNELS = 24
# Streaming a weight from memory costs as much as multiplying this many rows by it.
_ROWS_PER_FETCH = 20
# The transformed tiles of a larger image overflow the cache. But each block reads all the weights.
_MIN_BLOCKWISE_PIXELS, _MAX_BLOCKWISE_WEIGHTS = 700, 9 * 256 * 256

# The plain weights are packed as [panels, taps * channels, width].

# The image and the guard's table give [batch, tile rows, tile columns, length]: whole vectors of
# channels for each place, and then a vector of the guard's verdict.
WINOGRAD_INPUT = Primitive("winograd_input", Role.ANCHOR, in_memory=(0, 1), takes_epilogue=False)
# The image, the products as [batch, tile rows, tile columns, places, features], the verdicts and
# the plain weights give the convolution.
WINOGRAD_OUTPUT = Primitive("winograd_output", Role.ANCHOR, in_memory=(0, 1, 2, 3))
# All three steps for a block of tiles at a time. The image, the guard's table, the transformed
# weights as [panels, places, channels, width] and the plain weights give the convolution.
WINOGRAD_BLOCKWISE = Primitive("winograd", Role.ANCHOR, in_memory=(0, 1, 2, 3))


def _cost(tensor: Tensor, side: int) -> float:
    """In multiply-adds. A side of 1 is the direct method."""
    height, width, features = (likely_size([size]) for size in tensor.shape[1:])
    channels, images = typical(tensor.inputs[0].shape[-1]), min(2, typical(tensor.shape[0]))
    rows = images * -(-height // side) * -(-width // side)
    multiplied = max(rows, _ROWS_PER_FETCH) * channels * features
    moved = rows * (channels + features) * _TRANSFORM_CHANNELS * (side > 1)
    return (side + 2) ** 2 * (multiplied + moved)


def saving(tensor: Tensor) -> float:
    """How many times less work the best tile is than the direct method."""
    return _cost(tensor, 1) / min(_cost(tensor, side) for side in POINTS)


@rule(linalg.CONVOLUTION)
def convolve_by_winograd(tensor: Tensor, machine: LoweringContext) -> Outcome:
    (x, weights), window = tensor.inputs, tensor.attrs["window"]
    if weights.shape[:-1] != (TAPS, TAPS, x.shape[-1]) or window != linalg.Window((1, 1), (1, 1)):
        return None
    if not (machine.settings.optimize and tensor.dtype is FLOAT32 and weights.foldable):
        return None
    is_large = likely_size(tensor.shape[1:3]) >= _MIN_BLOCKWISE_PIXELS
    is_blockwise = is_large and dims.hint(weights.size) <= _MAX_BLOCKWISE_WEIGHTS
    # The larger tile would magnify the rounding of bfloat16 too much, so blocks stay in float32.
    sides = (1, 2) if machine.uses_bfloat16 and not is_blockwise else (1, *POINTS)
    side = min(sides, key=lambda side: _cost(tensor, side))
    if side == 1 or tensor.size == 0:
        return Declined("the direct method is faster")
    measured = _measure(weights)
    table = measured if isinstance(measured, Declined) else guard_table(measured, side)
    if isinstance(table, Declined):
        return table
    return _convolve(tensor, ir.constant(table), side, is_blockwise, machine)


@remembered
def _measure(weights: Tensor) -> conditioning.Conditioning | Declined:
    return conditioning.measure(evaluate([weights.reshape((TAPS**2, *weights.shape[2:]))])[0])


def _convolve(
    tensor: Tensor, table: Tensor, side: int, is_blockwise: bool, machine: LoweringContext
) -> Tensor:
    x, weights = addressable(tensor.inputs[0], 1, machine, dense=True), tensor.inputs[1]
    (batch, height, width, features), channels = tensor.shape, x.shape[-1]
    tiles, places = (batch, dims.ceildiv(height, side), dims.ceildiv(width, side)), (side + 2) ** 2
    before = tuple(first for first, _ in tensor.attrs["pads"])
    attrs = {"side": side, "before": before, "size": (height, width)}
    matrix = transforms(side).weights
    filters = ir.constant(np.kron(matrix, matrix), FLOAT32) @ weights.reshape(
        (TAPS**2, channels * features)
    )
    filters = filters.reshape((places, channels, features))
    lanes = machine.target.lanes(FLOAT32)
    panel_width = lanes * PLAIN.best_vectors(dims.hint(features), machine.target)
    plain = pack(weights.reshape((TAPS**2 * channels, features)), panel_width)
    if is_blockwise:
        inputs = [x, table, views.store(pack(filters, panel_width).move_axis(1, 0)), plain]
        threads = machine.settings.threads
        return node(WINOGRAD_BLOCKWISE, inputs, FLOAT32, tensor.shape, threads=threads, **attrs)
    row = dims.round_up(channels, lanes)
    spread = node(WINOGRAD_INPUT, [x, table], FLOAT32, (*tiles, places * row + lanes), **attrs)
    left = spread.slice(-1, 0, places * row).reshape((dims.product(tiles), places, row))
    left = left.slice(-1, 0, channels).move_axis(1, 0)
    if machine.uses_bfloat16:
        products = gemm(left, filters)
    else:
        products = packed_gemm(left, filters, machine, max_sequential_terms=MAX_SEQUENTIAL_CHANNELS)
    products = views.store(products.move_axis(0, 1)).reshape((*tiles, places, features))
    inputs = [x, products, spread.at(-1, places * row), plain]
    return node(WINOGRAD_OUTPUT, inputs, FLOAT32, tensor.shape, **attrs)

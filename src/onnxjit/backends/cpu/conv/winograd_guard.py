"""Decides, for each tile, whether Winograd's method is accurate enough.

The method's error grows with the norm of all the pixels of a tile, while a result is judged by the
terms of its own window. Every window holds a whole 2x2 block of the tile's inner pixels. So a tile
passes if each such block has many terms, which together weigh enough against that norm. Holes,
outliers, sparse data and values that are not finite all fail.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from operator import add, and_

import numpy as np

from onnxjit.backends.cpu.conv.winograd_transforms import transforms
from onnxjit.backends.cpu.gemm.conditioning import MIN_TERMS, ROUNDING, TOLERANCE, Conditioning
from onnxjit.base.dtypes import FLOAT32, Array
from onnxjit.codegen.llvm.builder import Builder
from onnxjit.codegen.llvm.shuffles import fold_lanes
from onnxjit.codegen.llvm.values import Pointer, Value
from onnxjit.codegen.loops.emitter import VectorChunk
from onnxjit.passes.rewrite.engine import Declined

BLOCK = 2
# The products are summed in short K blocks, since the transforms magnify each addition's rounding.
MAX_SEQUENTIAL_CHANNELS = 128
# The worst error of millions of results, over the usual one. tests/cpu/test_accuracy.py checks it.
_TAIL_FACTOR = 6
# The transforms magnify the four central pixels most, and an outlier there may meet a large filter.
# The largest square of such a term joins the tile's squares this many times.
_PEAK_FACTOR = 5
# The transforms round as much as a sum of this many channels does.
_TRANSFORM_TERMS = 16
# Below this, the squares of a block's pixels may have underflowed.
_MIN_SQUARES = 2.0**-80
# The terms of a block after a ReLU count for about this share of as many equal ones.
_USUAL_DENSITY = 0.25


def guard_table(weights: Conditioning, side: int) -> Array | Declined:
    """What `TileGuard` reads: the channels' scales, their factors for the peak, and two limits."""
    channels = len(weights.channel_scales)
    terms = min(channels, MAX_SEQUENTIAL_CHANNELS) + _TRANSFORM_TERMS
    error = _TAIL_FACTOR * ROUNDING * transforms(side).noise_gain * math.sqrt(terms / 2)
    # The least sum of a block's magnitudes, over the norm of the tile.
    share = error / TOLERANCE / weights.strength if weights.strength else math.inf
    # How much of that sum may fall on weak weights, over the norm of the block.
    weak_share = math.sqrt(weights.weak_count)
    usual_weight = math.sqrt(_USUAL_DENSITY * BLOCK**2 * channels) - weak_share
    if usual_weight < max(math.sqrt(MIN_TERMS), share * (side + 2) / BLOCK):
        return Declined("the weights are too uneven for most tiles to be accurate")
    peaks = _PEAK_FACTOR * weights.channel_peaks * np.square(weights.channel_scales)
    return np.concatenate([weights.channel_scales, peaks, [share, weak_share]], dtype=np.float32)


class TileGuard:
    """Accumulates a tile's magnitudes and squares, a vector of channels at a time."""

    def __init__(self, builder: Builder, side: int, channels: int, table: Pointer) -> None:
        self._channels, self._table = channels, table
        zero = builder.constant(0, FLOAT32, builder.target.lanes(FLOAT32))
        starts = range(0, side, BLOCK)
        self._corners = [(row, column) for row in starts for column in starts]
        self._magnitudes = [builder.variable(zero) for _ in self._corners]
        self._squares = [builder.variable(zero) for _ in self._corners]
        self._tile_squares, self._peak = builder.variable(zero), builder.variable(zero)

    def add(self, pixels: Sequence[Sequence[Value]], chunk: VectorChunk) -> None:
        """A pixel is squared before it is scaled, so one that could overflow a product fails."""
        scales, peaks = (
            (self._table + (start + chunk.start)).load(chunk.lanes, chunk.mask)
            for start in (0, self._channels)
        )
        first_column, last_column = ([row[end] for row in pixels[1:-1]] for end in (0, -1))
        border = [pixels[0], pixels[-1], first_column, last_column]
        whole = reduce(add, map(_sum_squares, border))
        blocks = zip(self._corners, self._magnitudes, self._squares, strict=True)
        for (above, left), magnitudes, squares in blocks:
            block = [x for row in pixels[above + 1 :][:BLOCK] for x in row[left + 1 :][:BLOCK]]
            magnitudes.set(reduce(add, map(abs, block)).fma(scales, magnitudes.get()))
            squares.set(_sum_squares(block).fma(scales * scales, squares.get()))
            whole += _sum_squares(block)
        self._tile_squares.set(whole.fma(scales * scales, self._tile_squares.get()))
        middle = slice(len(pixels) // 2 - 1, len(pixels) // 2 + 1)
        top = reduce(Value.max, (abs(x) for row in pixels[middle] for x in row[middle]))
        self._peak.set(self._peak.get().max(top * top * peaks))

    def passes(self, rows: Value, columns: Value) -> Value:
        """`rows` and `columns` count the results that lie inside the image."""
        share, weak_share = (self._table[2 * self._channels + n] for n in range(2))
        magnitudes, squares = (
            [fold_lanes(accumulator.get(), add) for accumulator in accumulators]
            for accumulators in (self._magnitudes, self._squares)
        )
        peak = fold_lanes(self._peak.get(), Value.max)
        tile_norm = (fold_lanes(self._tile_squares.get(), add) + peak).intrinsic("sqrt")
        tests = []
        for (top, left), magnitude, square in zip(self._corners, magnitudes, squares, strict=True):
            norm = square.intrinsic("sqrt")
            weight = magnitude - weak_share * norm
            holds = (weight >= share * tile_norm) & (weight >= norm * math.sqrt(MIN_TERMS))
            # A block outside the image has no results to spoil.
            tests.append((holds & (square > _MIN_SQUARES)) | (rows <= top) | (columns <= left))
        return reduce(and_, tests, tile_norm < math.inf)


def _sum_squares(values: Sequence[Value]) -> Value:
    return reduce(lambda total, x: x.fma(x, total), values[1:], values[0] * values[0])

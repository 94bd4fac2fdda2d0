"""Decides, for each tile, whether Winograd's method is accurate enough.

The method's error grows with the norm of all the pixels of a tile, while a result is judged by the
terms of its own window. Every window holds a whole 2x2 block of the tile's inner pixels. So a tile
passes if each such block has many terms, which together weigh enough against that norm. Holes,
outliers, sparse data and values that are not finite all fail.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add, and_

from onnxjit.codegen.builder import Builder
from onnxjit.codegen.shuffles import fold_lanes
from onnxjit.codegen.values import Value
from onnxjit.cpu.convolutions.winograd_transforms import transforms
from onnxjit.cpu.products.conditioning import MIN_TERMS, ROUNDING, TOLERANCE, Conditioning
from onnxjit.cpu.products.depth import MAX_SEQUENTIAL_TERMS
from onnxjit.runtime.dtypes import FLOAT32

BLOCK = 2
# The worst error of millions of results, over the usual one. tests/cpu/test_accuracy.py checks it.
_TAIL_FACTOR = 7
# The transforms round as much as a sum of this many channels does.
_TRANSFORM_TERMS = 16
# Below this, the squares of a block's pixels may have underflowed.
_MIN_SQUARES = 2.0**-80
# The terms of a block after a ReLU count for about this share of as many equal ones.
_USUAL_DENSITY = 0.25


@dataclass(frozen=True)
class Limits:
    # The least sum of a block's magnitudes, over the norm of the tile.
    share: float
    # How much of that sum may fall on weak weights, over the norm of the block.
    weak_share: float

    @staticmethod
    def of(weights: Conditioning, side: int) -> Limits:
        terms = min(len(weights.channel_scales), MAX_SEQUENTIAL_TERMS) + _TRANSFORM_TERMS
        error = _TAIL_FACTOR * ROUNDING * transforms(side).noise_gain * math.sqrt(terms / 2)
        share = error / TOLERANCE / weights.strength if weights.strength else math.inf
        return Limits(share, math.sqrt(weights.weak_count))

    def pass_usual_tiles(self, channels: int, side: int) -> bool:
        weight = math.sqrt(_USUAL_DENSITY * BLOCK**2 * channels) - self.weak_share
        return weight >= max(math.sqrt(MIN_TERMS), self.share * (side + 2) / BLOCK)


class TileGuard:
    """Gathers a tile's sums while its channels are read, a vector at a time."""

    def __init__(self, code: Builder, side: int) -> None:
        zero = code.constant(0, FLOAT32, code.target.lanes(FLOAT32))
        starts = range(0, side, BLOCK)
        self._corners = [(row, column) for row in starts for column in starts]
        self._magnitudes = [code.variable(zero) for _ in self._corners]
        self._squares = [code.variable(zero) for _ in self._corners]
        self._border_squares = code.variable(zero)

    def add(self, pixels: Sequence[Sequence[Value]], channel_scales: Value) -> None:
        """A pixel is squared before it is scaled, so one that could overflow a product fails."""
        squared_scales = channel_scales * channel_scales
        blocks = zip(self._corners, self._magnitudes, self._squares, strict=True)
        for (top, left), magnitudes, squares in blocks:
            block = [x for row in pixels[top + 1 :][:BLOCK] for x in row[left + 1 :][:BLOCK]]
            magnitudes.set(reduce(add, map(abs, block)).fma(channel_scales, magnitudes.get()))
            squares.set(_sum_squares(block).fma(squared_scales, squares.get()))
        sides = [pixels[0], pixels[-1], *([row[end] for row in pixels[1:-1]] for end in (0, -1))]
        border = reduce(add, map(_sum_squares, sides))
        self._border_squares.set(border.fma(squared_scales, self._border_squares.get()))

    def passes(self, share: Value, weak_share: Value, rows: Value, columns: Value) -> Value:
        """`rows` and `columns` count the results that lie inside the image."""
        magnitudes, squares = (
            [fold_lanes(total.get(), add) for total in totals]
            for totals in (self._magnitudes, self._squares)
        )
        tile_norm = sum(squares, fold_lanes(self._border_squares.get(), add)).intrinsic("sqrt")
        tests = []
        for (top, left), magnitude, square in zip(self._corners, magnitudes, squares, strict=True):
            norm = square.intrinsic("sqrt")
            weight = magnitude - weak_share * norm
            holds = (weight >= share * tile_norm) & (weight >= norm * math.sqrt(MIN_TERMS))
            tests.append((holds & (square > _MIN_SQUARES)) | (rows <= top) | (columns <= left))
        return reduce(and_, tests, tile_norm < math.inf)


def _sum_squares(values: Sequence[Value]) -> Value:
    return reduce(lambda total, x: x.fma(x, total), values[1:], values[0] * values[0])

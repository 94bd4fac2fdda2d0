"""Multiplies a block of rows by one panel of weights, piece by piece and tile by tile."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import pairwise

from onnxjit.backends.cpu.gemm.k_blocks import KBlock, KBlocks
from onnxjit.backends.cpu.gemm.micro_kernel import KLoop, MicroKernelType, Tiles, multiply
from onnxjit.backends.cpu.template import KernelWriter, Phase
from onnxjit.base.dtypes import FLOAT32, UINT8
from onnxjit.codegen.llvm.values import Pointer
from onnxjit.ir import dims
from onnxjit.ir.dims import Dim

CACHE_LINE = 64
# A piece of a panel stays in the first-level cache while a block of rows passes over it, and the
# next piece is prefetched meanwhile. Processors drop prefetches while loads are missing that cache.
_PIECE_BYTES = 24 << 10

# Emits code for a tile, given its sums, its first row and its height.
Hook = Callable[[Pointer, Dim, Dim], None]


def _is_between(number: Dim, low: int, high: int) -> Dim:
    """1 or 0."""
    inside = dims.minimum(number - low, high - number) + 1
    return dims.maximum(0, dims.minimum(1, inside)) if low <= high else 0


class PanelGemm:
    def __init__(
        self,
        writer: KernelWriter,
        phase: Phase,
        arithmetic: MicroKernelType,
        width: int,
        levels: Sequence[KLoop],
        block_heights: Collection[int],
        max_sequential_terms: int,
    ) -> None:
        self.writer, self.phase, self.arithmetic, self.width = writer, phase, arithmetic, width
        self.lanes = writer.target.lanes(arithmetic.total)
        self.tile_rows = arithmetic.most_rows(width // self.lanes, writer.target)
        self.step_bytes = width * arithmetic.right.itemsize * arithmetic.span
        widened_bytes = arithmetic.total.itemsize if arithmetic.right.is_narrow else 0
        rows = _PIECE_BYTES // (width * (arithmetic.right.itemsize + widened_bytes))
        limit = max_sequential_terms if arithmetic.total is FLOAT32 else sys.maxsize
        self.pieces = KBlocks(levels, arithmetic.span, rows, limit)
        self.most_tiles = max(block_heights)
        cuts = [Tiles(count, self.tile_rows) for count in block_heights]
        self.choices = {(n, dims.hint(self._fetches(cut))) for cut in cuts for n in cut.heights}
        # Several tiles share one widening of 16-bit weights.
        self.widened = None
        if arithmetic.right.is_narrow and any(fetches for _, fetches in self.choices):
            self.widened = phase.memory(arithmetic.total, self.pieces.most_rows * width)

    def _fetches(self, tiles: Tiles) -> Dim:
        """Prefetches in a step. Fewer tiles need more to cover a piece; one alone just streams."""
        lines = -(-self.step_bytes // CACHE_LINE)
        fetches: Dim = 0
        # Each count is a micro-kernel of its own, so there are only a few.
        counts = sorted({1, -(-lines // 4), -(-lines // 2)})
        for fewer, count in pairwise([0, *counts]):
            most_tiles = (lines - 1) // fewer if fewer else self.most_tiles
            fetches += (count - fewer) * _is_between(tiles.count, 2, most_tiles)
        return fetches

    def emit(
        self,
        lefts: Pointer,
        rows: Dim,
        panel: Pointer,
        sums: Pointer,
        *,
        shift: Dim = 0,
        hooks: tuple[Hook, Hook] | None = None,
    ) -> None:
        """`lefts` lists the addresses of `rows` rows, which move on by `shift` elements.

        `hooks` run before a tile's last piece and after it. They must use the sums, which then
        need not last.
        """
        phase, pieces, tiles = self.phase, self.pieces, Tiles(rows, self.tile_rows)
        fetches = phase.materialize(self._fetches(tiles))
        # The tiles share the fetching of the next piece, which follows this one in memory.
        stride = dims.minimum(CACHE_LINE, dims.ceildiv(self.step_bytes, tiles.count * fetches))
        stride = phase.materialize(stride)
        with phase.repeat(pieces.count) as number:
            piece = pieces.locate(phase, number)
            right, is_last = panel + piece.first_row * self.width, phase.index(number + 1)
            self._widen(right, piece, fetches)
            with tiles.each(phase) as (tile, top, height):
                own = sums if hooks and pieces.count == 1 else sums + top * self.width

                def run(hook: int) -> None:
                    if hooks:
                        only = pieces.count == 1
                        with nullcontext() if only else phase.if_then(is_last.equals(pieces.count)):
                            hooks[hook](own, top, height)

                steps = piece.rows // self.arithmetic.span
                ahead = right.cast(UINT8) + steps * (self.step_bytes + tile * fetches * stride)
                run(0)
                call = partial(
                    multiply,
                    self.writer,
                    lefts=lefts + top,
                    shift=shift + piece.shift,
                    rows=height,
                    fetches=fetches,
                    levels=piece.levels,
                    vectors=self.width // self.lanes,
                    tile=(own, self.width),
                    resume=number,
                    ahead=(ahead, stride),
                )
                self._multiply(call, right, fetches)
                run(1)

    def _widen(self, right: Pointer, piece: KBlock, fetches: Dim) -> None:
        phase, lanes, vectors = self.phase, self.lanes, self.width // self.lanes
        if self.widened is not None:
            with phase.if_then(phase.index(fetches) > 0), phase.repeat(piece.rows) as row:
                for offset in (row * self.width + vector * lanes for vector in range(vectors)):
                    (self.widened + offset).store(self.arithmetic.load_right(right + offset, lanes))

    def _multiply(self, call: Callable[..., None], right: Pointer, fetches: Dim) -> None:
        if self.widened is None:
            call(self.arithmetic, right=(right, self.width), choices=self.choices)
            return
        is_shared, wide = self.phase.index(fetches) > 0, self.arithmetic.total
        if alone := {choice for choice in self.choices if not choice[1]}:
            with self.phase.if_then(~is_shared):
                call(self.arithmetic, right=(right, self.width), choices=alone)
        with self.phase.if_then(is_shared):
            arithmetic = replace(self.arithmetic, right=wide)
            call(arithmetic, right=(self.widened, self.width), choices=self.choices - alone)


def cut_rows(rows: Dim, blocks: Dim, unit: int, most: int) -> tuple[Dim, Dim, Collection[int]]:
    """Blocks of nearly equal height, which keep threads level: how many, how high in whole `unit`s,
    and every height that may occur."""
    height = dims.round_up(dims.ceildiv(rows, blocks), unit)
    if not (isinstance(height, int) and isinstance(rows, int)):
        return blocks, height, range(1, most + 1)
    count = -(-rows // height)
    return count, height, {min(height, rows), rows - (count - 1) * height}

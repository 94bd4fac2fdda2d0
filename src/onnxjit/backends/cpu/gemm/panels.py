"""Multiplies a block of rows by one panel, K block by K block and tile by tile.

A K block of the panel stays in the first-level cache while the tiles pass over it. Meanwhile they
prefetch the next one, which a processor would refuse to do if their own loads missed that cache.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Protocol

from onnxjit.backends.cpu.gemm.blocking import Tiles
from onnxjit.backends.cpu.gemm.k_blocks import KBlock, KBlocks, KLoop, count_panel_rows
from onnxjit.backends.cpu.gemm.kernel_type import MicroKernelType
from onnxjit.backends.cpu.gemm.micro_kernel import call_micro_kernel
from onnxjit.backends.cpu.template import KernelWriter, Phase
from onnxjit.base.dtypes import FLOAT32, UINT8
from onnxjit.codegen.llvm.values import Pointer, Value
from onnxjit.ir import dims
from onnxjit.ir.dims import Dim
from onnxjit.passes.analysis.size_estimates import typical


class Epilogue(Protocol):
    """Takes each tile as soon as it is finished. `top` is the tile's first row in its block."""

    def prefetch_operands(self, top: Dim, rows: Dim) -> None: ...

    def write(self, results: Pointer, top: Dim, rows: Dim) -> None: ...


def _is_between(number: Dim, low: int, high: int) -> Dim:
    """1 or 0."""
    inside = dims.minimum(number - low, high - number) + 1
    return dims.maximum(0, dims.minimum(1, inside)) if low <= high else 0


class PanelGemm:
    def __init__(
        self,
        writer: KernelWriter,
        phase: Phase,
        kernel_type: MicroKernelType,
        width: int,
        k_loops: Sequence[KLoop],
        block_heights: Collection[int],
        max_sequential_terms: int,
    ) -> None:
        self.writer, self.phase, self.kernel_type, self.width = writer, phase, kernel_type, width
        self.lanes = writer.target.lanes(kernel_type.accumulator)
        self.vectors = width // self.lanes
        self.line_bytes = writer.target.tuning.cache_line_bytes
        self.step_bytes = width * kernel_type.right.itemsize * kernel_type.k_unroll
        panel_rows = self._k_block_rows(k_loops)
        if kernel_type.accumulator is FLOAT32:
            panel_rows = min(panel_rows, max_sequential_terms)
        self.k_blocks = KBlocks(k_loops, kernel_type.k_unroll, panel_rows)
        self.max_tiles = max(block_heights)
        # Each height of a tile, with its count of prefetches, is a micro-kernel of its own.
        self.variants = {
            (height, dims.hint(self._prefetches(tiles)))
            for tiles in map(self._tiles, block_heights)
            for height in tiles.heights
        }
        # Several tiles share one widening of 16-bit weights.
        self.widened = None
        if kernel_type.right.is_narrow and any(prefetches for _, prefetches in self.variants):
            size = self.k_blocks.max_panel_rows * width
            self.widened = phase.memory(kernel_type.accumulator, size)

    def _k_block_rows(self, k_loops: Sequence[KLoop]) -> int:
        """How many rows of a panel fit the cache, beside the rows of the left side."""
        kind, tuning = self.kernel_type, self.writer.target.tuning
        block_bytes = min(tuning.gemm.max_k_block_bytes, tuning.l1_bytes * 3 // 4)
        widened_bytes = kind.accumulator.itemsize if kind.right.is_narrow else 0
        fitting = block_bytes // (self.width * (kind.right.itemsize + widened_bytes))
        whole = typical(count_panel_rows(k_loops, kind.k_unroll))
        return whole if whole <= fitting * tuning.gemm.max_uncut_k_blocks else fitting

    def _tiles(self, rows: Dim) -> Tiles:
        kind = self.kernel_type
        return Tiles(rows, kind.max_rows(self.vectors, self.writer.target), kind.row_multiple)

    def _prefetches(self, tiles: Tiles) -> Dim:
        """In each step. Fewer tiles need more to cover a K block; a lone tile just streams it."""
        lines = -(-self.step_bytes // self.line_bytes)
        # Each count is a micro-kernel of its own, so there are only a few.
        counts = sorted({1, -(-lines // 4), -(-lines // 2)})
        prefetches: Dim = 0
        for lower, count in pairwise([0, *counts]):
            # With up to so many tiles, the lower count does not cover a step's lines.
            max_tiles = (lines - 1) // lower if lower else self.max_tiles
            prefetches += (count - lower) * _is_between(tiles.count, 2, max_tiles)
        return prefetches

    def emit(
        self,
        row_addresses: Pointer,
        rows: Dim,
        panel: Pointer,
        results: Pointer,
        *,
        left_offset: Dim = 0,
        epilogue: Epilogue | None = None,
    ) -> None:
        """Multiply `rows` rows, each of which starts `left_offset` elements after its address.

        `results` has room for all of them. With an `epilogue`, it is only scratch memory.
        """
        phase, k_blocks, tiles = self.phase, self.k_blocks, self._tiles(rows)
        prefetches = phase.materialize(self._prefetches(tiles))
        # The tiles share the prefetching of the next K block, which follows this one in memory.
        stride = dims.ceildiv(self.step_bytes, tiles.count * prefetches)
        stride = phase.materialize(dims.minimum(self.line_bytes, stride))
        with phase.repeat(k_blocks.count) as number:
            k_block = k_blocks.locate(phase, number)
            right = panel + k_block.first_panel_row * self.width
            blocks_done = phase.index(number + 1)
            self._widen(right, k_block, prefetches)
            with tiles.each(phase) as (tile, top, height):
                # Tiles that are written out at once can all use the same memory.
                is_transient = epilogue is not None and k_blocks.count == 1
                tile_results = results if is_transient else results + top * self.width
                steps = k_block.panel_rows // self.kernel_type.k_unroll
                ahead = right.cast(UINT8) + steps * (self.step_bytes + tile * prefetches * stride)
                if epilogue is not None:
                    self._in_last_block(blocks_done, epilogue.prefetch_operands, top, height)
                call = partial(
                    call_micro_kernel,
                    self.writer,
                    row_addresses=row_addresses + top,
                    left_offset=left_offset + k_block.left_offset,
                    rows=height,
                    prefetches=prefetches,
                    k_loops=k_block.loops,
                    vectors=self.vectors,
                    results=(tile_results, self.width),
                    accumulate=number,
                    prefetch=(ahead, stride),
                )
                self._multiply(call, right, prefetches)
                if epilogue is not None:
                    self._in_last_block(blocks_done, epilogue.write, tile_results, top, height)

    def _in_last_block(
        self, blocks_done: Value, emit: Callable[..., None], *arguments: Pointer | Dim
    ) -> None:
        count = self.k_blocks.count
        with nullcontext() if count == 1 else self.phase.if_then(blocks_done.equals(count)):
            emit(*arguments)

    def _widen(self, right: Pointer, k_block: KBlock, prefetches: Dim) -> None:
        if self.widened is None:
            return
        phase, lanes = self.phase, self.lanes
        with phase.if_then(phase.index(prefetches) > 0), phase.repeat(k_block.panel_rows) as row:
            for vector in range(self.vectors):
                offset = row * self.width + vector * lanes
                (self.widened + offset).store(self.kernel_type.load_right(right + offset, lanes))

    def _multiply(self, call: Callable[..., None], right: Pointer, prefetches: Dim) -> None:
        """Call the micro-kernel on the panel, or on its widened copy if there are several tiles."""
        kind = self.kernel_type
        if self.widened is None:
            call(kind, right=(right, self.width), variants=self.variants)
            return
        has_several_tiles = self.phase.index(prefetches) > 0
        lone = {(height, lines) for height, lines in self.variants if not lines}
        if lone:
            with self.phase.if_then(~has_several_tiles):
                call(kind, right=(right, self.width), variants=lone)
        with self.phase.if_then(has_several_tiles):
            wide = replace(kind, right=kind.accumulator)
            call(wide, right=(self.widened, self.width), variants=self.variants - lone)

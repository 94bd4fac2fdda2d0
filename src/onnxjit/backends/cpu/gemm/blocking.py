"""Cuts the rows of a GEMM into blocks, one for each task, and a block into tiles."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from onnxjit.codegen.llvm.builder import Builder
from onnxjit.ir import dims
from onnxjit.ir.dims import Dim


def block_length(total: Dim, size: Dim, start: Dim) -> Dim:
    """The length of the block at `start`, when `total` is cut into blocks of `size`."""
    if isinstance(size, int) and total % size == 0:
        return size
    return dims.minimum(size, total - start)


@dataclass(frozen=True)
class RowBlocks:
    """Blocks of nearly equal height, which give the threads equal work."""

    count: Dim
    height: Dim  # Of all but the last.
    heights: Collection[int]  # Every height that may occur.


def cut_rows(rows: Dim, blocks: Dim, multiple: int, max_height: int) -> RowBlocks:
    """At most `blocks` blocks, each of which starts at a multiple of `multiple`."""
    height = dims.round_up(dims.ceildiv(rows, blocks), multiple)
    if not (isinstance(height, int) and isinstance(rows, int)):
        return RowBlocks(blocks, height, range(1, max_height + 1))
    count = -(-rows // height)
    return RowBlocks(count, height, {min(height, rows), rows - (count - 1) * height})


@dataclass(frozen=True)
class Tiles:
    """Cuts `rows` into tiles of nearly equal height, since a low tile is slow.

    Each tile starts at a multiple of `multiple`, which must divide `max_height`.
    """

    rows: Dim
    max_height: int
    multiple: int = 1

    @property
    def count(self) -> Dim:
        return dims.ceildiv(self.rows, self.max_height)

    @property
    def _units(self) -> Dim:
        return dims.ceildiv(self.rows, self.multiple)

    @property
    def heights(self) -> Collection[int]:
        """Every height that may occur."""
        if not isinstance(self.rows, int):
            return range(1, self.max_height + 1)
        count = max(1, dims.hint(self.count))
        low, taller_tiles = divmod(dims.hint(self._units), count)
        heights = [(low + (number < taller_tiles)) * self.multiple for number in range(count)]
        heights[-1] -= -self.rows % self.multiple
        return set(heights)

    @contextmanager
    def each(self, builder: Builder) -> Iterator[tuple[Dim, Dim, Dim]]:
        """Loop over the number, the first row and the height of each tile."""
        count = builder.materialize(self.count)
        low = builder.materialize(self._units // count)
        # So many tiles at the start are one unit taller than the rest.
        taller_tiles = builder.materialize(self._units - low * count)
        with builder.repeat(count) as number:
            taller_before = dims.minimum(number, taller_tiles)
            units = low + dims.minimum(number + 1, taller_tiles) - taller_before
            top = builder.materialize((number * low + taller_before) * self.multiple)
            height = units * self.multiple
            if self.rows % self.multiple != 0:
                height = dims.minimum(height, self.rows - top)
            yield number, top, builder.materialize(height)

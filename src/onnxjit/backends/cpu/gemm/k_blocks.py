"""The loops over K, and their cutting into blocks that fit a cache."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from onnxjit.backends.cpu.gemm.blocking import block_length
from onnxjit.codegen.llvm.builder import Builder
from onnxjit.ir import dims
from onnxjit.ir.dims import Dim
from onnxjit.ir.indexing import strides
from onnxjit.ir.primitives import views
from onnxjit.passes.analysis.size_estimates import typical


@dataclass(frozen=True)
class KLoop:
    """One loop over K, of which a convolution has several. `stride` is the left side's."""

    count: Dim
    stride: Dim


def k_loops_of(offset: Dim, index: Sequence[Dim], shape: Sequence[Dim]) -> list[KLoop]:
    """Loops over the axes of `index`, with neighbours merged where one stride serves both."""
    found = strides(offset, index)
    assert found is not None
    loops: list[KLoop] = []
    for count, stride in zip(shape, found, strict=True):
        if count == 1:
            continue
        if loops and loops[-1].stride == count * stride:
            loops[-1] = KLoop(count * loops[-1].count, stride)
        else:
            loops.append(KLoop(count, stride))
    return loops or [KLoop(1, 1)]


def count_panel_rows(loops: Sequence[KLoop], k_unroll: int) -> Dim:
    return dims.product(loop.count for loop in loops) * k_unroll


@dataclass(frozen=True)
class KBlock:
    loops: list[KLoop]
    left_offset: Dim  # Where it starts in a row of the left side.
    first_panel_row: Dim
    panel_rows: Dim


class KBlocks:
    """Cuts one loop. A block has the whole of each loop inside it, and one turn of each outside."""

    def __init__(self, loops: Sequence[KLoop], k_unroll: int, max_panel_rows: int) -> None:
        *self._outer, self._cut = loops
        self._inner: list[KLoop] = []
        # The rows of a panel that one turn of the cut loop reads.
        self._turn_rows: Dim = k_unroll
        while self._outer and typical(self._turn_rows * self._cut.count) <= max_panel_rows:
            self._inner.insert(0, self._cut)
            self._turn_rows *= self._cut.count
            self._cut = self._outer.pop()
        max_turns = max(1, max_panel_rows // max(1, typical(self._turn_rows)))
        self.max_panel_rows = max_turns * self._turn_rows
        # Blocks are of nearly equal length.
        self._turns = dims.ceildiv(self._cut.count, dims.ceildiv(self._cut.count, max_turns))
        self._counts = [loop.count for loop in self._outer]
        self._counts.append(dims.ceildiv(self._cut.count, self._turns))
        # An empty K still has a block, which clears the results.
        self.count = dims.maximum(1, dims.product(self._counts))

    def locate(self, builder: Builder, number: Dim) -> KBlock:
        *outer, within_cut = builder.split(number, self._counts)
        start = within_cut * builder.materialize(self._turns)
        is_not_empty = dims.minimum(1, dims.product(self._counts))
        turns = block_length(self._cut.count, self._turns, start) * is_not_empty
        turns = builder.materialize(dims.maximum(0, turns))
        outer_offset = sum(
            turn * loop.stride for turn, loop in zip(outer, self._outer, strict=True)
        )
        turns_before = views.flatten_index((*outer, start), (*self._counts[:-1], self._cut.count))
        return KBlock(
            loops=[KLoop(turns, self._cut.stride), *self._inner],
            left_offset=outer_offset + start * self._cut.stride,
            first_panel_row=turns_before * self._turn_rows,
            panel_rows=turns * self._turn_rows,
        )

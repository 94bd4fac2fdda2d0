"""The loops over the depth of a product, and their cutting into pieces that fit a cache."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from onnxjit.backends.cpu.gemm.micro_kernel import KLoop
from onnxjit.backends.cpu.gemm.rules import part
from onnxjit.codegen.llvm.builder import Builder
from onnxjit.ir import dims
from onnxjit.ir.dims import Dim
from onnxjit.ir.primitives import views
from onnxjit.passes.schedule.layout import strides, typical

# Cutting a depth that only just overflows costs more than it saves.
_TOLERATED_EXCESS = 1.6


def k_loops_of(offset: Dim, index: Sequence[Dim], shape: Sequence[Dim]) -> list[KLoop]:
    """Loops over the axes of `index`, with neighbours merged where one stride serves both."""
    found = strides(offset, index)
    assert found is not None
    levels: list[KLoop] = []
    for count, stride in zip(shape, found, strict=True):
        if count != 1:
            merges = levels and levels[-1].stride == count * stride
            levels.append(KLoop(count * levels.pop().count if merges else count, stride))
    return levels or [KLoop(1, 1)]


@dataclass(frozen=True)
class KBlock:
    levels: list[KLoop]
    shift: Dim  # Where it starts in a row of the left side.
    first_row: Dim  # And in a panel.
    rows: Dim


class KBlocks:
    """Cuts one level. A piece has all of the levels inside it, and one count of those outside."""

    def __init__(self, levels: Sequence[KLoop], span: int, most_rows: int, limit: int) -> None:
        """A piece has about `most_rows` rows of a panel, and never more than `limit`."""
        *self._outer, self._cut = levels
        whole = typical(dims.product(level.count for level in levels)) * span
        most_rows = whole if whole <= most_rows * _TOLERATED_EXCESS else most_rows
        most_rows = min(most_rows, limit)
        self._inner: list[KLoop] = []
        self._unit: Dim = span  # Rows of a panel for each count of the level that is cut.
        while self._outer and typical(self._unit * self._cut.count) <= most_rows:
            self._inner.insert(0, self._cut)
            self._unit *= self._cut.count
            self._cut = self._outer.pop()
        longest = max(1, most_rows // max(1, typical(self._unit)))
        self._length = dims.ceildiv(self._cut.count, dims.ceildiv(self._cut.count, longest))
        self.most_rows = longest * self._unit
        self._counts = [level.count for level in self._outer]
        self._counts.append(dims.ceildiv(self._cut.count, self._length))
        # An empty depth still has a piece, which clears the sums.
        self.count = dims.maximum(1, dims.product(self._counts))

    def locate(self, code: Builder, number: Dim) -> KBlock:
        *outer, cut = code.split(number, self._counts)
        start, pieces = cut * code.materialize(self._length), dims.product(self._counts)
        length = part(self._cut.count, self._length, start) * dims.minimum(1, pieces)
        length = code.materialize(dims.maximum(0, length))
        shift = sum(place * level.stride for place, level in zip(outer, self._outer, strict=True))
        before = views.flatten_index((*outer, start), (*self._counts[:-1], self._cut.count))
        levels = [KLoop(length, self._cut.stride), *self._inner]
        return KBlock(
            levels, shift + start * self._cut.stride, before * self._unit, length * self._unit
        )

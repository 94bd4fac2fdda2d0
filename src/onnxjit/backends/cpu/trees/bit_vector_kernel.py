"""Takes vectors of rows through all tests of small trees, as `sweep_tables` lays them out."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from onnxjit.backends.cpu.template import Phase
from onnxjit.backends.cpu.trees.bit_vector_tables import TREES, VECTORS, BitVectorTables, Field
from onnxjit.base.dtypes import INT32, INT64
from onnxjit.codegen.llvm.builder import Variable
from onnxjit.codegen.llvm.values import Pointer, Value
from onnxjit.ir.dims import Dim


class BitVectorKernel:
    def __init__(
        self, phase: Phase, sweep: BitVectorTables, tables: Sequence[Pointer], used: int
    ) -> None:
        """The trees test `used` of the columns."""
        self.phase, self.sweep, self.used = phase, sweep, used
        self.columns, self.limit_starts, self.limits, *others = tables
        self.test_starts, self.tests, self.vote_starts, self.votes = others
        self.lanes = sweep.rows // VECTORS
        self.ranks = phase.memory(sweep.lane, used * sweep.rows)
        self.leaves = phase.stack(sweep.lane, TREES * sweep.rows)

    def rank(self, keys: Pointer, stride: Dim, count: Dim) -> None:
        """Turn `count` rows of keys into columns of ranks. Lanes past them hold anything."""
        phase, rows = self.phase, self.sweep.rows
        gathered = phase.stack(keys.dtype, rows)
        with phase.loop(0, self.used) as slot:
            column, ranks = keys + self.columns[slot], self.ranks + slot * rows
            with phase.repeat(count) as row:
                gathered[row] = column[row * stride]
            lanes = phase.target.lanes(INT32)
            vectors = [(gathered + start).load(lanes) for start in range(0, rows, lanes)]
            for number, vector in enumerate(self._ranks(vectors, slot)):
                (ranks + number * lanes).store(vector)

    def _ranks(self, keys: list[Value], slot: Value) -> list[Value]:
        """From the lowest value of their type on, since signed comparisons are the cheaper."""
        phase, lane = self.phase, self.sweep.lane
        ranks = [Variable(phase.constant(lane.lowest, INT32, vector.lanes)) for vector in keys]
        first, stop = _span(self.limit_starts + slot)
        with phase.loop(first, stop) as number:
            following = (number - first + (lane.lowest + 1)).convert(INT32)
            for vector, rank in zip(keys, ranks, strict=True):
                rank.set((vector > self.limits[number]).select(following, rank.get()))
        return [rank.get().convert(lane) for rank in ranks]

    def each_row(self, trees: int, count: Dim) -> Iterator[tuple[Dim, list[Value]]]:
        """Loop over groups of trees and then over the rows, giving a row and its votes."""
        phase, whole = self.phase, trees // TREES
        for start, stop, members in ((0, whole, TREES), (whole, whole + 1, trees % TREES)):
            if start == stop or not members:
                continue
            with phase.loop(start, stop) as group:
                self._find_leaves(group, members)
                votes = [self.votes + self.vote_starts[group * TREES + n] for n in range(members)]
                with phase.repeat(count) as row:
                    leaves = (self.leaves[n * self.sweep.rows + row] for n in range(members))
                    numbers = (leaf.as_bits(signed=False).convert(INT64) for leaf in leaves)
                    yield (
                        row,
                        [each[n].convert(INT64) for each, n in zip(votes, numbers, strict=True)],
                    )

    def _find_leaves(self, group: Value, members: int) -> None:
        phase, lanes, lane = self.phase, self.lanes, self.sweep.lane
        held = [Variable(phase.constant(0, lane, lanes)) for _ in range(members * VECTORS)]
        with phase.loop(*_span(self.test_starts + group)) as number:
            for place, leaf in enumerate(held):
                member, vector = divmod(place, VECTORS)
                test = self.tests + number * (TREES * len(Field)) + member * len(Field)
                limit, left, right = (
                    test[int(field)].splat(phase.target.lanes(INT32)).bitcast(lane)
                    for field in (Field.LIMIT, Field.LEFT, Field.RIGHT)
                )
                ranks = (self.ranks + test[int(Field.KEYS)] + vector * lanes).load(lanes)
                leaf.set((leaf.get().equals(left) & (ranks > limit)).select(right, leaf.get()))
        for place, leaf in enumerate(held):
            (self.leaves + place * lanes).store(leaf.get())


def _span(starts: Pointer) -> tuple[Value, Value]:
    return starts[0].convert(INT64), starts[1].convert(INT64)

"""Takes vectors of samples through all tests of small trees, as `bit_vector_tables` describes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from onnxjit.backends.cpu.template import Phase
from onnxjit.backends.cpu.trees.bit_vector_tables import TREES, VECTORS, BitVectorLayout, Field
from onnxjit.base.dtypes import INT32, INT64
from onnxjit.codegen.llvm.builder import Variable
from onnxjit.codegen.llvm.values import Pointer, Value
from onnxjit.ir.dims import Dim


class BitVectorKernel:
    def __init__(
        self, phase: Phase, layout: BitVectorLayout, tables: Sequence[Pointer], used: int
    ) -> None:
        """The trees test `used` of the columns."""
        self.phase, self.layout, self.used = phase, layout, used
        self.columns, self.limit_starts, self.limits, *others = tables
        self.test_starts, self.tests, self.vote_starts, self.votes = others
        self.lanes = layout.samples // VECTORS
        self.ranks = phase.memory(layout.lane_type, used * layout.samples)
        self.leaves = phase.stack(layout.lane_type, TREES * layout.samples)

    def rank(self, keys: Pointer, stride: Dim, count: Dim) -> None:
        """Turn `count` samples' keys into columns of ranks. Lanes past them hold anything."""
        phase, samples = self.phase, self.layout.samples
        gathered = phase.stack(keys.dtype, samples)
        with phase.loop(0, self.used) as used_column:
            column, ranks = keys + self.columns[used_column], self.ranks + used_column * samples
            with phase.repeat(count) as sample:
                gathered[sample] = column[sample * stride]
            lanes = phase.target.lanes(INT32)
            vectors = [(gathered + start).load(lanes) for start in range(0, samples, lanes)]
            for number, vector in enumerate(self._ranks(vectors, used_column)):
                (ranks + number * lanes).store(vector)

    def _ranks(self, keys: list[Value], used_column: Value) -> list[Value]:
        """Ranks start at the lowest value of their type, since signed comparisons are cheaper."""
        phase, lane_type = self.phase, self.layout.lane_type
        ranks = [Variable(phase.constant(lane_type.lowest, INT32, vector.lanes)) for vector in keys]
        first, stop = _span(self.limit_starts + used_column)
        with phase.loop(first, stop) as number:
            following = (number - first + (lane_type.lowest + 1)).convert(INT32)
            for vector, rank in zip(keys, ranks, strict=True):
                rank.set((vector > self.limits[number]).select(following, rank.get()))
        return [rank.get().convert(lane_type) for rank in ranks]

    def each_sample(self, trees: int, count: Dim) -> Iterator[tuple[Dim, list[Value]]]:
        """Loop over groups of trees and then over the samples, giving a sample and its votes."""
        phase, whole = self.phase, trees // TREES
        for start, stop, members in ((0, whole, TREES), (whole, whole + 1, trees % TREES)):
            if start == stop or not members:
                continue
            with phase.loop(start, stop) as group:
                self._find_leaves(group, members)
                votes = [self.votes + self.vote_starts[group * TREES + n] for n in range(members)]
                with phase.repeat(count) as sample:
                    leaves = (self.leaves[n * self.layout.samples + sample] for n in range(members))
                    numbers = (leaf.as_bits(signed=False).convert(INT64) for leaf in leaves)
                    pairs = zip(votes, numbers, strict=True)
                    yield sample, [table[number].convert(INT64) for table, number in pairs]

    def _find_leaves(self, group: Value, members: int) -> None:
        phase, lanes, lane_type = self.phase, self.lanes, self.layout.lane_type
        reachable = [
            Variable(phase.constant(0, lane_type, lanes)) for _ in range(members * VECTORS)
        ]
        with phase.loop(*_span(self.test_starts + group)) as number:
            for index, leaf in enumerate(reachable):
                member, vector = divmod(index, VECTORS)
                test = self.tests + number * (TREES * len(Field)) + member * len(Field)
                limit, left, right = (
                    test[int(field)].splat(phase.target.lanes(INT32)).bitcast(lane_type)
                    for field in (Field.LIMIT, Field.LEFT, Field.RIGHT)
                )
                ranks = (self.ranks + test[int(Field.KEYS)] + vector * lanes).load(lanes)
                leaf.set((leaf.get().equals(left) & (ranks > limit)).select(right, leaf.get()))
        for index, leaf in enumerate(reachable):
            (self.leaves + index * lanes).store(leaf.get())


def _span(starts: Pointer) -> tuple[Value, Value]:
    return starts[0].convert(INT64), starts[1].convert(INT64)

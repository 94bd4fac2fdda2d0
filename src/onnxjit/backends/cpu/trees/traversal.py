"""Walks decision trees. Several walks are interleaved, so that each hides the others' loads.

They are scalar on purpose: a vector gather takes longer than as many plain loads. Where trees
are small and rows are many, sweeping vectors of rows through all tests is faster still.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

from onnxjit import ir
from onnxjit.backends.cpu.template import KernelWriter, LoweringContext, Phase, template
from onnxjit.backends.cpu.trees import bit_vector_tables
from onnxjit.backends.cpu.trees.bit_vector_kernel import BitVectorKernel
from onnxjit.base.dtypes import INT64
from onnxjit.codegen.llvm.builder import Variable
from onnxjit.codegen.llvm.values import Pointer, Value
from onnxjit.codegen.loops.emitter import ExprEmitter, vector_chunks
from onnxjit.ir import Tensor, dims
from onnxjit.ir.dims import Dim, Symbol
from onnxjit.ir.evaluator import evaluate
from onnxjit.ir.primitives import reductions, trees, views
from onnxjit.ir.tensor import node
from onnxjit.passes.rewrite.engine import rule

# Walks at once. Each keeps its place in a register.
_WALKS = 10
# A task's rows go through one tree after another, so that a tree is fetched once for all of them.
_MAX_GROUPS, _MIN_TASKS = 24, 16
# Deeper trees are seldom balanced, and it pays to look whether all walks have ended. It pays
# sooner for walks in several trees, which would all go as deep as the deepest.
_DEEPEST_BLIND, _DEEPEST_BLIND_ACROSS_TREES = 18, 12
_STEPS_BETWEEN_LOOKS = 4

# The inputs of a `FOREST`, and the tables of its `sweep` if that is not None.
TREES = replace(trees.FOREST, evaluate=None, in_memory=tuple(range(12)))


def _walk_cycles(trees: int, deepest: int) -> int:
    return trees * (2 * min(deepest, _DEEPEST_BLIND) + 3)


@rule(trees.FOREST)
def lay_out_trees(tensor: Tensor, machine: LoweringContext) -> Tensor:
    keys, *tables = tensor.inputs
    records, depths = evaluate(tables[:2])
    votes, attrs, sweep = dims.hint(tables[-1].shape[0]), tensor.attrs, None
    if not isinstance(keys.shape[0], int) or keys.shape[0] >= _WALKS:
        roots, cycles = range(votes, votes + len(depths)), sum(_walk_cycles(1, n) for n in depths)
        if found := bit_vector_tables.lay_out(
            records, attrs["column_bits"], roots, attrs["deepest"], int(cycles), machine.target
        ):
            sweep, tables = found[0], [*tables, *map(ir.constant, found[1])]
    # Even a table of equal entries is read from memory.
    tables = [x if views.uniform_value(x) is None else views.store(x) for x in tables]
    inputs = [views.store(keys), *tables]
    return node(TREES, inputs, tensor.dtype, tensor.shape, **attrs, sweep=sweep)


@template(TREES)
class _Forest:
    """Walks are shared out over rows. Rows that do not fill a group take several trees at once."""

    def __init__(self, writer: KernelWriter) -> None:
        self.writer, anchor = writer, writer.anchor
        keys, _, depths, _, weights, *_ = anchor.inputs
        self.rows, self.columns = keys.shape
        self.trees, (self.votes, self.width) = dims.hint(depths.size), views.hints(weights.shape)
        self.targets, self.attrs = dims.hint(anchor.shape[1]), anchor.attrs
        self.sweep: bit_vector_tables.BitVectorTables | None = self.attrs["sweep"]
        self.stride = max(self.targets, self.width)
        self.lanes = writer.target.lanes(anchor.dtype)
        with writer.phase() as self.phase:
            self.keys, self.records, self.depths, self.starts, self.weights, *self.tables = (
                ExprEmitter(self.phase).pointer(writer.read(x, [0] * x.rank)) for x in anchor.inputs
            )
            self._emit_tasks(self.phase)

    def _share_out(self) -> tuple[Dim, Dim]:
        """The rows of a task, and the work of all."""
        walk = _walk_cycles(self.trees, self.attrs["deepest"])
        counting = self.rows * (self.trees * (self.width // self.lanes) + self.targets)
        if self.sweep:
            swept = (self.rows + self.sweep.rows) * self.sweep.cycles
            return self.sweep.rows, dims.minimum(self.rows * walk, swept) + counting
        groups = dims.minimum(dims.maximum(self.rows // (_WALKS * _MIN_TASKS), 1), _MAX_GROUPS)
        return groups * _WALKS, self.rows * walk + counting

    def _emit_tasks(self, phase: Phase) -> None:
        dtype, (block, work) = self.writer.anchor.dtype, self._share_out()
        totals = phase.memory(dtype, block * self.stride + self.lanes)
        start = reductions.identity(self.attrs["combine"], dtype)
        with phase.tasks(dims.ceildiv(self.rows, block), work) as task:
            first = phase.materialize(task * block)
            count = phase.materialize(dims.minimum(block, self.rows - first))
            with phase.loop(0, count * self.stride, self.lanes) as place:
                (totals + place).store(phase.constant(start, dtype, self.lanes))
            keys, walked = self.keys + first * self.columns, count
            if self.sweep:
                is_worth = phase.index(count) >= self.sweep.fewest_rows
                with phase.if_then(is_worth):
                    self._sweep_rows(self.sweep, keys, totals, count)
                walked = phase.as_dim(is_worth.select(0, count))
            if (grouped := walked // _WALKS * _WALKS) != 0:
                with phase.if_then(phase.index(grouped) > 0):
                    self._across_rows(keys, totals, grouped)
            with phase.loop(grouped, walked) as row:
                self._across_trees(keys + row * self.columns, totals + row * self.stride)
            self._write(totals, first, count)

    def _sweep_rows(
        self, sweep: bit_vector_tables.BitVectorTables, keys: Pointer, totals: Pointer, count: Dim
    ) -> None:
        used = dims.hint(self.writer.anchor.inputs[-len(self.tables)].size)
        sweeper = BitVectorKernel(self.phase, sweep, self.tables, used)
        sweeper.rank(keys, self.columns, count)
        for row, votes in sweeper.each_row(self.trees, count):
            self._count(votes, totals + row * self.stride)

    def _across_rows(self, keys: Pointer, totals: Pointer, count: Dim) -> None:
        with self.phase.loop(0, self.trees) as tree, self.phase.loop(0, count, _WALKS) as row:
            keys, totals = keys + row * self.columns, totals + row * self.stride
            rows = [keys + number * self.columns for number in range(_WALKS)]
            votes = self._walk([tree] * _WALKS, rows)
            for number, vote in enumerate(votes):
                self._count([vote], totals + number * self.stride)

    def _across_trees(self, keys: Pointer, totals: Pointer) -> None:
        whole = self.trees - self.trees % _WALKS
        for start, stop, walks in ((0, whole, _WALKS), (whole, self.trees, self.trees - whole)):
            if start < stop:
                with self.phase.loop(start, stop, walks) as tree:
                    self._count(
                        self._walk([tree + n for n in range(walks)], [keys] * walks), totals
                    )

    def _walk(self, trees: Sequence[Value], rows: Sequence[Pointer]) -> list[Value]:
        """Take each row down its tree, and return the votes."""
        phase, one_tree = self.phase, trees[0] is trees[-1]
        places = [phase.variable(tree + self.votes) for tree in trees]
        if self.attrs["deepest"] > (_DEEPEST_BLIND if one_tree else _DEEPEST_BLIND_ACROSS_TREES):
            with phase.while_true() as stop_if:
                for _ in range(_STEPS_BETWEEN_LOOKS):
                    self._step(places, rows)
                stop_if(reduce(Value.max, (place.get() for place in places)) < self.votes)
            return [place.get() for place in places]
        depth = reduce(Value.max, (self.depths[tree] for tree in dict.fromkeys(trees)))
        with phase.loop(0, depth.convert(INT64)):
            self._step(places, rows)
        return [self._record(place.get())[2] for place in places]

    def _step(self, places: Sequence[Variable], rows: Sequence[Pointer]) -> None:
        for place, row in zip(places, rows, strict=True):
            limit, column, child = self._record(place.get())
            place.set(child + (row[column] > limit).convert(INT64))

    def _record(self, place: Value) -> tuple[Value, Value, Value]:
        record, bits = self.records + place * 2, self.attrs["column_bits"]
        link = record[1].convert(INT64)
        return record.load(), link & (1 << bits) - 1, link >> bits

    def _count(self, votes: Sequence[Value], totals: Pointer) -> None:
        """In the order of the trees, so that no result depends on the way that its row took."""
        if self.width >= self.targets:
            self._combine(votes, totals)
            return
        for vote in votes:
            self._combine([vote], totals + self.starts[vote])

    def _combine(self, votes: Sequence[Value], totals: Pointer) -> None:
        lanes = min(self.width, self.lanes)
        combine = Value.__add__ if self.attrs["combine"] == "add" else Value.max
        with self.phase.repeat(self.width // lanes) as number:
            total, weights = totals + number * lanes, self.weights + number * lanes
            each = ((weights + vote * self.width).load(lanes) for vote in votes)
            total.store(reduce(combine, each, total.load(lanes)))

    def _write(self, totals: Pointer, first: Dim, count: Dim) -> None:
        phase = self.phase
        row, target = Symbol("row", extent=self.rows), Symbol("target", extent=self.targets)
        result = self.writer.result((row.dim, target.dim))
        if self.targets == 1:
            for step in vector_chunks(phase, count, self.lanes):
                at = ExprEmitter(phase, {target: 0}).along(row, step, first)
                at.write(result, (totals + step.start).load(step.lanes))
            return
        with phase.repeat(count) as number:
            for step in vector_chunks(phase, self.targets, self.lanes):
                at = ExprEmitter(phase, {row: first + number}).along(target, step)
                at.write(result, (totals + (number * self.stride + step.start)).load(step.lanes))

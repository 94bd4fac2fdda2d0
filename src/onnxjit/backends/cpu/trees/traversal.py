"""Traverses decision trees. Several traversals are interleaved, so each hides the others' loads.

They are scalar on purpose: a vector gather takes longer than as many plain loads. Where trees
are small and samples are many, bit-vector evaluation is faster still.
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
from onnxjit.codegen.isa.tuning import TreeTuning
from onnxjit.codegen.llvm.builder import Variable
from onnxjit.codegen.llvm.values import Pointer, Value
from onnxjit.codegen.loops.emitter import ExprEmitter, vector_chunks
from onnxjit.ir import Tensor, dims
from onnxjit.ir.dims import Dim, Symbol
from onnxjit.ir.evaluator import evaluate
from onnxjit.ir.primitives import reductions, trees, views
from onnxjit.ir.tensor import node
from onnxjit.passes.rewrite.engine import rule

# The inputs of a `FOREST`, and then the bit-vector tables if its `bit_vectors` is not None.
TREES = replace(trees.FOREST, evaluate=None, in_memory=tuple(range(12)))


def _traversal_cycles(trees: int, max_depth: int, tuning: TreeTuning) -> int:
    return trees * (2 * min(max_depth, tuning.max_fixed_depth) + 3)


@rule(trees.FOREST)
def lay_out_trees(tensor: Tensor, context: LoweringContext) -> Tensor:
    keys, *tables = tensor.inputs
    records, depths = evaluate(tables[:2])
    votes, attrs, bit_vectors = dims.hint(tables[-1].shape[0]), tensor.attrs, None
    tuning = context.target.tuning.trees
    if not isinstance(keys.shape[0], int) or keys.shape[0] >= tuning.traversals:
        roots = range(votes, votes + len(depths))
        cycles = sum(_traversal_cycles(1, depth, tuning) for depth in depths)
        if found := bit_vector_tables.lay_out(
            records, attrs["column_bits"], roots, attrs["deepest"], int(cycles), context.target
        ):
            bit_vectors, tables = found[0], [*tables, *map(ir.constant, found[1])]
    # Even a table of equal entries is read from memory.
    tables = [x if views.uniform_value(x) is None else views.store(x) for x in tables]
    inputs = [views.store(keys), *tables]
    return node(TREES, inputs, tensor.dtype, tensor.shape, **attrs, bit_vectors=bit_vectors)


@template(TREES)
def write_trees(writer: KernelWriter) -> None:
    _Forest(writer).emit()


class _Forest:
    """A task takes its samples through one tree after another, so that a tree is read once.

    Samples that do not fill a set of interleaved traversals take several trees at once instead.
    """

    def __init__(self, writer: KernelWriter) -> None:
        self.writer, anchor = writer, writer.anchor
        keys, _, depths, _, weights, *_ = anchor.inputs
        self.samples, self.columns = keys.shape
        self.trees, (self.votes, self.width) = dims.hint(depths.size), views.hints(weights.shape)
        self.targets, self.attrs = dims.hint(anchor.shape[1]), anchor.attrs
        self.bit_vectors: bit_vector_tables.BitVectorLayout | None = self.attrs["bit_vectors"]
        self.stride = max(self.targets, self.width)
        self.lanes = writer.target.lanes(anchor.dtype)
        self.tuning = writer.target.tuning.trees
        self.traversals = self.tuning.traversals

    def emit(self) -> None:
        with self.writer.phase() as self.phase:
            firsts = (self.writer.read(x, [0] * x.rank) for x in self.writer.anchor.inputs)
            pointers = [ExprEmitter(self.phase).pointer(first) for first in firsts]
            self.keys, self.records, self.depths, self.starts, self.weights, *self.tables = pointers
            self._emit_tasks(self.phase)

    def _share_out(self) -> tuple[Dim, Dim]:
        """The samples of a task, and the work of all."""
        per_sample = _traversal_cycles(self.trees, self.attrs["deepest"], self.tuning)
        traversing = self.samples * per_sample
        counting = self.samples * (self.trees * (self.width // self.lanes) + self.targets)
        if self.bit_vectors:
            by_bit_vectors = (self.samples + self.bit_vectors.samples) * self.bit_vectors.cycles
            return self.bit_vectors.samples, dims.minimum(traversing, by_bit_vectors) + counting
        sets = dims.maximum(self.samples // (self.traversals * self.tuning.min_tasks), 1)
        sets = dims.minimum(sets, self.tuning.max_sets_per_task)
        return sets * self.traversals, traversing + counting

    def _emit_tasks(self, phase: Phase) -> None:
        dtype, (block, work) = self.writer.anchor.dtype, self._share_out()
        accumulators = phase.memory(dtype, block * self.stride + self.lanes)
        start = reductions.identity(self.attrs["combine"], dtype)
        with phase.tasks(dims.ceildiv(self.samples, block), work) as task:
            first = phase.materialize(task * block)
            count = phase.materialize(dims.minimum(block, self.samples - first))
            with phase.loop(0, count * self.stride, self.lanes) as offset:
                (accumulators + offset).store(phase.constant(start, dtype, self.lanes))
            keys, traversed = self.keys + first * self.columns, count
            if self.bit_vectors:
                has_enough = phase.index(count) >= self.bit_vectors.min_samples
                with phase.if_then(has_enough):
                    self._evaluate_bit_vectors(self.bit_vectors, keys, accumulators, count)
                traversed = phase.as_dim(has_enough.select(0, count))
            if (in_sets := traversed // self.traversals * self.traversals) != 0:
                with phase.if_then(phase.index(in_sets) > 0):
                    self._across_samples(keys, accumulators, in_sets)
            with phase.loop(in_sets, traversed) as sample:
                own_keys = keys + sample * self.columns
                self._across_trees(own_keys, accumulators + sample * self.stride)
            self._write(accumulators, first, count)

    def _evaluate_bit_vectors(
        self,
        bit_vectors: bit_vector_tables.BitVectorLayout,
        keys: Pointer,
        accumulators: Pointer,
        count: Dim,
    ) -> None:
        used = dims.hint(self.writer.anchor.inputs[-len(self.tables)].size)
        kernel = BitVectorKernel(self.phase, bit_vectors, self.tables, used)
        kernel.rank(keys, self.columns, count)
        for sample, votes in kernel.each_sample(self.trees, count):
            self._add_votes(votes, accumulators + sample * self.stride)

    def _across_samples(self, keys: Pointer, accumulators: Pointer, count: Dim) -> None:
        phase = self.phase
        with phase.loop(0, self.trees) as tree, phase.loop(0, count, self.traversals) as sample:
            keys, accumulators = keys + sample * self.columns, accumulators + sample * self.stride
            samples = [keys + number * self.columns for number in range(self.traversals)]
            votes = self._traverse([tree] * self.traversals, samples)
            for number, vote in enumerate(votes):
                self._add_votes([vote], accumulators + number * self.stride)

    def _across_trees(self, keys: Pointer, accumulators: Pointer) -> None:
        whole = self.trees - self.trees % self.traversals
        spans = (0, whole, self.traversals), (whole, self.trees, self.trees - whole)
        for start, stop, traversals in spans:
            if start < stop:
                with self.phase.loop(start, stop, traversals) as tree:
                    trees = [tree + number for number in range(traversals)]
                    self._add_votes(self._traverse(trees, [keys] * traversals), accumulators)

    def _traverse(self, trees: Sequence[Value], samples: Sequence[Pointer]) -> list[Value]:
        """Take each sample down its tree, and return the votes."""
        phase, one_tree = self.phase, trees[0] is trees[-1]
        cursors = [phase.variable(tree + self.votes) for tree in trees]
        tuning = self.tuning
        max_fixed = tuning.max_fixed_depth if one_tree else tuning.max_fixed_depth_across_trees
        if self.attrs["deepest"] > max_fixed:
            with phase.while_true() as stop_if:
                for _ in range(tuning.levels_between_exit_tests):
                    self._descend(cursors, samples)
                stop_if(reduce(Value.max, (cursor.get() for cursor in cursors)) < self.votes)
            return [cursor.get() for cursor in cursors]
        depth = reduce(Value.max, (self.depths[tree] for tree in dict.fromkeys(trees)))
        with phase.loop(0, depth.convert(INT64)):
            self._descend(cursors, samples)
        return [self._record(cursor.get())[2] for cursor in cursors]

    def _descend(self, cursors: Sequence[Variable], samples: Sequence[Pointer]) -> None:
        for cursor, sample in zip(cursors, samples, strict=True):
            limit, column, child = self._record(cursor.get())
            cursor.set(child + (sample[column] > limit).convert(INT64))

    def _record(self, cursor: Value) -> tuple[Value, Value, Value]:
        """A node's limit, the column that it tests, and its first child."""
        record, bits = self.records + cursor * 2, self.attrs["column_bits"]
        link = record[1].convert(INT64)
        return record.load(), link & ((1 << bits) - 1), link >> bits

    def _add_votes(self, votes: Sequence[Value], accumulators: Pointer) -> None:
        """In the order of the trees, so that every method gives a sample the same result."""
        if self.width >= self.targets:
            self._combine(votes, accumulators)
            return
        for vote in votes:
            self._combine([vote], accumulators + self.starts[vote])

    def _combine(self, votes: Sequence[Value], accumulators: Pointer) -> None:
        lanes = min(self.width, self.lanes)
        combine = Value.__add__ if self.attrs["combine"] == "add" else Value.max
        with self.phase.repeat(self.width // lanes) as number:
            accumulator, weights = accumulators + number * lanes, self.weights + number * lanes
            each = ((weights + vote * self.width).load(lanes) for vote in votes)
            accumulator.store(reduce(combine, each, accumulator.load(lanes)))

    def _write(self, accumulators: Pointer, first: Dim, count: Dim) -> None:
        phase = self.phase
        sample = Symbol("row", extent=self.samples)
        target = Symbol("target", extent=self.targets)
        result = self.writer.result((sample.dim, target.dim))
        if self.targets == 1:
            for chunk in vector_chunks(phase, count, self.lanes):
                at = ExprEmitter(phase, {target: 0}).along(sample, chunk, first)
                at.write(result, (accumulators + chunk.start).load(chunk.lanes))
            return
        with phase.repeat(count) as number:
            for chunk in vector_chunks(phase, self.targets, self.lanes):
                at = ExprEmitter(phase, {sample: first + number}).along(target, chunk)
                pointer = accumulators + (number * self.stride + chunk.start)
                at.write(result, pointer.load(chunk.lanes))

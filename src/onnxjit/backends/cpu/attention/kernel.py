"""Attention for a block of queries at a time, so that the scores never leave the cache.

Scores are held transposed, with a lane for each query. Keys and values are then read in place, and
the softmax needs no work across lanes. A lone query, as in decoding, has a lane for each key.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager

from onnxjit.backends.cpu.attention.operands import TILED_ATTENTION
from onnxjit.backends.cpu.gemm.micro_kernel import (
    MAX_ROWS,
    KLoop,
    MicroKernelType,
    Tiles,
    addresses,
    multiply,
)
from onnxjit.backends.cpu.gemm.packed_dot import PackedDot
from onnxjit.backends.cpu.template import KernelWriter, Phase, template
from onnxjit.base.dtypes import BFLOAT16, BOOL, INT32, INT64, UINT32, DType
from onnxjit.codegen.llvm.shuffles import fold_lanes, sum_each, transpose
from onnxjit.codegen.llvm.values import Pointer, Value
from onnxjit.codegen.loops import expressions
from onnxjit.codegen.loops.emitter import ExprEmitter, VectorChunk, first_lanes, vector_chunks
from onnxjit.codegen.math import vecmath
from onnxjit.ir import dims
from onnxjit.ir.dims import Dim, Symbol
from onnxjit.passes.schedule.layout import fresh_index

# The scores and values of so many keys stay in the first-level cache.
_KEY_BLOCK = 72
# Up to this many queries are faster one by one.
_FEW_QUERIES = 3


@template(TILED_ATTENTION)
class _Attention:
    def __init__(self, writer: KernelWriter) -> None:
        self.writer, anchor = writer, writer.anchor
        self.inputs, self.dtype = anchor.inputs, anchor.dtype
        self.is_rounded, self.drops_nan = anchor.attrs["rounded"], anchor.attrs["drop_nan"]
        self.group = 2 if self.is_rounded else 1  # Places of the depth in one step.
        *self.batch_shape, self.queries, self.value_depth = anchor.shape
        self.keys, self.depth = self.inputs[1].shape[-2:]
        self.lanes = writer.target.lanes(self.dtype)
        self.scoring = self._arithmetic(self.inputs[1].dtype)
        self.mixing = self._arithmetic(self.inputs[2].dtype)
        self.vectors = self.scoring.best_vectors(1 << 10, writer.target)
        if isinstance(self.queries, int):
            self.vectors = min(self.vectors, -(-self.queries // self.lanes))
        self.width, self.row_length = self.vectors * self.lanes, dims.hint(self.inputs[2].shape[-1])
        self.batch = fresh_index(self.batch_shape, "b")
        self.query, self.key = Symbol("query", extent=self.queries), Symbol("key", extent=self.keys)
        self.place = Symbol("place", extent=self.depth)
        self.query_element = writer.read(
            self.inputs[0], (*self.batch, self.query.dim, self.place.dim)
        )
        self.key_element = writer.read(self.inputs[1], (*self.batch, self.key.dim, self.place.dim))
        self.key_stride = self._stride(self.key_element, self.place)
        self.score = self._score_term()
        with writer.phase() as self.phase:
            self._emit_tasks(self.phase)

    def _arithmetic(self, left: DType) -> MicroKernelType:
        if self.is_rounded:
            return PackedDot(left, INT32, self.dtype, BFLOAT16)
        return MicroKernelType(left, left, left)

    def _stride(self, element: expressions.Expr, axis: Symbol) -> Dim:
        assert isinstance(element, expressions.Access)
        stride = dims.coefficient(element.offset, axis)
        return 0 if stride is None else stride  # Only an axis of one element can lack a stride.

    def _score_term(self) -> expressions.Expr:
        index = (*self.batch, self.query.dim, self.key.dim)
        score: expressions.Expr = expressions.Given(self.dtype)
        for step in self.writer.anchor.attrs["steps"]:
            operands = [
                score if n is None else self.writer.read(self.inputs[n], index)
                for n in step.operands
            ]
            score = expressions.Operation(self.dtype, step.op, operands)
        return score

    def _emit_tasks(self, phase: Phase) -> None:
        packed_size = dims.round_up(self.depth, self.lanes) * self.width
        self.packed = phase.memory(self.inputs[0].dtype, packed_size)
        self.scores = phase.memory(self.dtype, (self.keys + 8) * self.width)
        self.weights = phase.memory(self.mixing.left, _KEY_BLOCK * self.width)
        self.tops, self.totals = (phase.memory(self.dtype, self.width) for _ in range(2))
        self.sums = phase.memory(self.dtype, self.width * self.row_length)
        pairs = dims.product(self.batch_shape) * self.queries * self.keys
        phase.operations = 2 * pairs * (self.depth * self.group + self.value_depth)
        counts = (*self.batch_shape, dims.ceildiv(self.queries, self.width))
        vectors = dims.product(self.batch_shape) * dims.ceildiv(self.queries, self.lanes)
        work = vectors * (self.keys * (self.depth + self.value_depth + 32) // 2 + 200)
        with phase.tasks(dims.product(counts), work) as task:
            *batch, block = phase.split(task, counts)
            at, first = ExprEmitter.of(phase, self.batch, batch), block * self.width
            count = phase.materialize(
                dims.minimum(self.width, self.queries - first), self.width + 1
            )
            # Vectors along the depth need keys that are dense there.
            few = _FEW_QUERIES if self.key_stride == 1 and not self.is_rounded else 0
            last = self.queries % self.width or self.width if isinstance(self.queries, int) else 1
            if last <= few:
                with phase.if_then(phase.index(count) <= few), phase.repeat(count) as row:
                    self._attend_alone(self._at_query(at, first + row), row)
            if not dims.known_at_most(self.queries, few):
                with phase.if_then(phase.index(count) > (few if last <= few else 0)):
                    self._attend_together(at, first, count)
            self._write_results(at, first, count)

    def _at_query(self, at: ExprEmitter, query: Dim) -> ExprEmitter:
        return at.at({self.query: self.phase.materialize(query, self.queries)})

    def _at_key(self, at: ExprEmitter, key: Dim) -> ExprEmitter:
        """Keys past the end repeat the last one."""
        return at.at(
            {self.key: self.phase.materialize(dims.minimum(key, self.keys - 1), self.keys)}
        )

    def _write_results(self, at: ExprEmitter, first: Dim, count: Dim) -> None:
        phase, column = self.phase, Symbol("column", extent=self.value_depth)
        result = self.writer.result((*self.batch, self.query.dim, column.dim))
        with phase.repeat(count) as row:
            # A total is 0 only if nothing has any weight, and then so is the result.
            in_row, scale = self._at_query(at, first + row), 1 / self.totals[row].max(1)
            for step in vector_chunks(phase, self.value_depth, self.lanes):
                total = (self.sums + (row * self.row_length + step.start)).load(self.lanes)
                in_row.along(column, step).write(result, total * scale)

    def _mix(
        self,
        at: ExprEmitter,
        lefts: Pointer,
        depth: KLoop,
        start: Dim,
        top: Dim,
        rows: Dim,
        tiles: Tiles,
    ) -> None:
        """Add the values from the key `start` on, by the weights of `rows` queries from `top`."""
        phase, value, vectors = self.phase, self.inputs[2], self._value_vectors
        line, width = Symbol("line", extent=value.shape[-2]), vectors * self.lanes
        element = self.writer.read(value, (*self.batch, line.dim, 0))
        origin = at.at({line: start // self.group}).pointer(element)
        with phase.repeat(self.row_length // width) as panel:
            multiply(
                self.writer,
                self.mixing,
                lefts=lefts,
                shift=top,
                rows=rows,
                choices=[(height, 0) for height in tiles.heights],
                levels=[depth],
                right=(origin + panel * width, self._stride(element, line)),
                vectors=vectors,
                tile=(self.sums + (top * self.row_length + panel * width), self.row_length),
                resume=start,
            )

    @property
    def _value_vectors(self) -> int:
        most, needed = max(2, self.writer.target.registers // 8), self.row_length // self.lanes
        return max(n for n in range(1, most + 1) if needed % n == 0)

    # A lane for each key

    def _attend_alone(self, at: ExprEmitter, row: Dim) -> None:
        phase, lanes = self.phase, self.lanes
        for step in vector_chunks(phase, self.depth, lanes):
            element = at.along(self.place, step).value(self.query_element).splat(lanes)
            kept = element if step.mask is None else step.mask.select(element, 0)
            (self.packed + step.start).store(kept)
        top = phase.variable(phase.constant(-math.inf, self.dtype, lanes))
        with phase.repeat(dims.ceildiv(self.keys, lanes)) as number:
            start = number * lanes
            step = VectorChunk(start, lanes, exists := first_lanes(phase, self.keys - start, lanes))
            score = at.along(self.key, step).value(self.score, self._multiply_keys(at, start))
            (self.scores + start).store(score := exists.select(score, -math.inf))
            top.set(top.get().max(score))
        highest = fold_lanes(top.get(), Value.max)
        total = phase.variable(phase.constant(0, self.dtype, lanes))
        with phase.repeat(dims.ceildiv(self.keys, lanes)) as number:
            place = self.scores + number * lanes
            place.store(weight := vecmath.exp_not_positive(place.load(lanes) - highest))
            total.set(total.get() + weight)
        self.totals[row] = whole = fold_lanes(total.get(), Value.__add__)
        if self.drops_nan:
            with phase.if_then(whole.not_equals(whole)), phase.repeat(self.keys) as key:
                self.scores[key] = self.totals[row] = 0
        lefts = addresses([self.scores + -row])
        self._mix(at, lefts, KLoop(self.keys, 1), 0, row, 1, Tiles(1, 1))

    def _multiply_keys(self, at: ExprEmitter, start: Dim) -> Value:
        phase, lanes = self.phase, self.lanes
        square = phase.stack(self.dtype, lanes * lanes)
        with phase.repeat(lanes) as number:
            at_key = self._at_key(at, start + number)
            total = phase.variable(phase.constant(0, self.dtype, lanes))
            for step in vector_chunks(phase, self.depth, lanes):
                element = at_key.along(self.place, step).value(self.key_element)
                total.set(element.fma((self.packed + step.start).load(lanes), total.get()))
            (square + number * lanes).store(total.get())
        return sum_each([(square + number * lanes).load(lanes) for number in range(lanes)])

    # A lane for each query

    def _attend_together(self, at: ExprEmitter, first: Dim, count: Dim) -> None:
        phase, lanes = self.phase, self.lanes
        used = phase.materialize(dims.ceildiv(count, lanes), self.vectors + 1)
        with phase.repeat(used) as vector:
            self._pack_queries(at, first, vector * lanes)
            (self.tops + vector * lanes).store(phase.constant(-math.inf, self.dtype, lanes))
        with self._key_blocks() as (start, length):
            self._multiply_block(at, used, start, length)
            with phase.repeat(used) as vector:
                lane = vector * lanes
                step = VectorChunk(lane, lanes, first_lanes(phase, count - lane, lanes))
                self._finish_scores(at.along(self.query, step, first), lane, start, length)
        if not self.drops_nan:
            self._mix_blocks(at, count, used)
            return
        with phase.while_true() as stop_if:
            self._mix_blocks(at, count, used)
            stop_if(~self._silence_lost_queries(used))

    @contextmanager
    def _key_blocks(self) -> Iterator[tuple[Dim, Dim]]:
        """Even no keys make a block, which clears the sums."""
        with self.phase.repeat(dims.maximum(1, dims.ceildiv(self.keys, _KEY_BLOCK))) as block:
            start = block * _KEY_BLOCK
            yield start, self.phase.materialize(dims.minimum(_KEY_BLOCK, self.keys - start))

    def _pack_queries(self, at: ExprEmitter, first: Dim, start: Dim) -> None:
        phase, lanes = self.phase, self.lanes
        square = phase.stack(self.packed.dtype, lanes * lanes)
        for step in vector_chunks(phase, self.depth, lanes):
            with phase.repeat(lanes) as row:
                in_row = self._at_query(at, dims.minimum(first + start + row, self.queries - 1))
                value = in_row.along(self.place, step).value(self.query_element)
                (square + row * lanes).store(value.splat(lanes))
            rows = [(square + row * lanes).load(lanes) for row in range(lanes)]
            for number, column in enumerate(transpose(rows)):
                (self.packed + ((step.start + number) * self.width + start)).store(column)

    def _multiply_block(self, at: ExprEmitter, used: Dim, start: Dim, length: Dim) -> None:
        phase, lefts = self.phase, self.phase.stack(INT64, _KEY_BLOCK + MAX_ROWS)
        with phase.repeat(length + MAX_ROWS) as key:
            in_key = self._at_key(at, start + key).at({self.place: 0})
            lefts[key] = in_key.pointer(self.key_element).address()
        for vectors in [used] if isinstance(used, int) else range(1, self.vectors + 1):
            rows = self.scoring.most_rows(vectors, phase.target)
            with (
                phase.if_then(phase.index(used).equals(vectors)),
                phase.repeat(dims.ceildiv(length, rows)) as tile,
            ):
                multiply(
                    self.writer,
                    self.scoring,
                    lefts=lefts + tile * rows,
                    rows=rows,
                    levels=[KLoop(self.depth, self.key_stride)],
                    right=(self.packed, self.width),
                    vectors=vectors,
                    tile=(self.scores + (start + tile * rows) * self.width, self.width),
                )

    def _finish_scores(self, at: ExprEmitter, lane: Dim, start: Dim, length: Dim) -> None:
        """Apply the element-wise steps to a vector of queries, and keep the highest scores."""
        phase, lanes = self.phase, self.lanes
        top = phase.variable((self.tops + lane).load(lanes))
        with phase.repeat(length) as number:
            key = phase.materialize(start + number, self.keys)
            place = self.scores + (key * self.width + lane)
            score = at.at({self.key: key}).value(self.score, place.load(lanes))
            if not isinstance(self.score, expressions.Given):
                place.store(score)
            top.set(top.get().max(score))
        (self.tops + lane).store(top.get())

    def _mix_blocks(self, at: ExprEmitter, count: Dim, used: Dim) -> None:
        phase, lanes = self.phase, self.lanes
        tiles = Tiles(count, self.mixing.most_rows(self._value_vectors, phase.target))
        lefts = addresses([self.weights + row for row in range(tiles.most)])
        with phase.repeat(used) as vector:
            (self.totals + vector * lanes).store(phase.constant(0, self.dtype, lanes))
        with self._key_blocks() as (start, length):
            with phase.repeat(used) as vector:
                self._weigh(vector * lanes, start, length)
            depth = KLoop(dims.ceildiv(length, self.group), self.width)
            with tiles.each(phase) as (_, top, rows):
                self._mix(at, lefts, depth, start, top, rows, tiles)

    def _weigh(self, lane: Dim, start: Dim, length: Dim) -> None:
        phase, lanes = self.phase, self.lanes
        total = phase.variable((self.totals + lane).load(lanes))
        highest = (self.tops + lane).load(lanes)

        def weight(key: Dim) -> Value:
            score = (self.scores + ((start + key) * self.width + lane)).load(lanes)
            return vecmath.exp_not_positive(score - highest)

        if self.is_rounded:
            # An odd key pairs with one that has no weight.
            silent = phase.constant(-math.inf, self.dtype, lanes)
            with phase.if_then(phase.index(length % 2).equals(1)):
                (self.scores + (self.keys * self.width + lane)).store(silent)
        with phase.repeat(dims.ceildiv(length, self.group)) as number:
            first = word = weight(number * self.group)
            if self.is_rounded:
                word = _round_pair(first, second := weight(number * 2 + 1))
                first += second
            total.set(total.get() + first)
            (self.weights + (number * self.width + lane)).store(word)
        (self.totals + lane).store(total.get())

    def _silence_lost_queries(self, used: Dim) -> Value:
        """Give no weight to any key of a query whose total is NaN. Says whether there was one."""
        phase, lanes = self.phase, self.lanes
        found = phase.variable(0, BOOL)
        with phase.repeat(used) as vector:
            total, top = (self.totals + vector * lanes).load(lanes), self.tops + vector * lanes
            with phase.if_then((lost := total.not_equals(total)).any()):
                found.set(1)
                top.store(lost.select(0, top.load(lanes)))
                with phase.repeat(self.keys) as key:
                    place = self.scores + (key * self.width + vector * lanes)
                    place.store(lost.select(-math.inf, place.load(lanes)))
        return found.get()


def _round_pair(first: Value, second: Value) -> Value:
    """Two weights as a word of bfloat16. A NaN may be lost here, but the total keeps it."""
    low, high = (weight.bitcast(UINT32) + 0x8000 for weight in (first, second))
    return (low >> 16 | high & 0xFFFF0000).bitcast(INT32)

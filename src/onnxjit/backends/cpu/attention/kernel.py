"""Attention for a block of queries at a time, so that the scores never leave the cache.

Scores are held transposed, with a lane for each query. Keys and values are then read in place, and
the softmax needs no work across lanes. A lone query, as in decoding, has a lane for each key.

There are two GEMMs. *Scoring* multiplies keys by queries. *Mixing* multiplies the weights, which
are the exponentials of the scores, by the values. Its results are divided by the sums of the
weights as they are written.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager

from onnxjit.backends.cpu.attention.operands import TILED_ATTENTION
from onnxjit.backends.cpu.gemm.blocking import Tiles
from onnxjit.backends.cpu.gemm.k_blocks import KLoop
from onnxjit.backends.cpu.gemm.kernel_type import MicroKernelType
from onnxjit.backends.cpu.gemm.micro_kernel import address_table, call_micro_kernel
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
from onnxjit.ir.indexing import fresh_index


@template(TILED_ATTENTION)
def write_attention(writer: KernelWriter) -> None:
    with writer.phase() as phase:
        _Attention(writer, phase).emit()


class _Attention:
    """A task is a block of `width` queries of one head."""

    def __init__(self, writer: KernelWriter, phase: Phase) -> None:
        self.writer, self.phase, anchor = writer, phase, writer.anchor
        self.tuning = writer.target.tuning.gemm
        self.key_block = self.tuning.attention_key_block
        self.inputs, self.dtype = anchor.inputs, anchor.dtype
        self.in_bfloat16, self.drops_nan = anchor.attrs["bfloat16"], anchor.attrs["drop_nan"]
        *self.batch_shape, self.queries, self.value_dim = anchor.shape
        self.keys, self.head_dim = self.inputs[1].shape[-2:]
        self.lanes = writer.target.lanes(self.dtype)
        self.scoring = self._kernel_type(self.inputs[1].dtype)
        self.mixing = self._kernel_type(self.inputs[2].dtype)
        self.k_per_element = self.scoring.k_per_element
        self.vectors = self.scoring.best_vectors(1 << 10, writer.target)
        if isinstance(self.queries, int):
            self.vectors = min(self.vectors, -(-self.queries // self.lanes))
        self.width = self.vectors * self.lanes
        self.row_length = dims.hint(self.inputs[2].shape[-1])  # `value_dim`, in whole vectors.
        self.batch = fresh_index(self.batch_shape, "b")
        self.query, self.key = Symbol("query", extent=self.queries), Symbol("key", extent=self.keys)
        self.k = Symbol("k", extent=self.head_dim)
        self.query_element = writer.read(self.inputs[0], (*self.batch, self.query.dim, self.k.dim))
        self.key_element = writer.read(self.inputs[1], (*self.batch, self.key.dim, self.k.dim))
        self.key_stride = self._stride(self.key_element, self.k)
        self.score = self._score_expression()
        self._allocate()

    def _allocate(self) -> None:
        phase, width = self.phase, self.width
        packed_size = dims.round_up(self.head_dim, self.lanes) * width
        self.packed_queries = phase.memory(self.inputs[0].dtype, packed_size)
        # The last tile of keys is computed whole, even where it passes the end.
        self.scores = phase.memory(self.dtype, (self.keys + self.tuning.max_tile_rows) * width)
        self.weights = phase.memory(self.mixing.left, self.key_block * width)
        self.max_scores = phase.memory(self.dtype, width)
        self.weight_sums = phase.memory(self.dtype, width)
        self.results = phase.memory(self.dtype, width * self.row_length)

    def _kernel_type(self, left: DType) -> MicroKernelType:
        if self.in_bfloat16:
            return PackedDot(left, INT32, self.dtype, BFLOAT16)
        return MicroKernelType(left, left, left)

    def _stride(self, element: expressions.Expr, axis: Symbol) -> Dim:
        assert isinstance(element, expressions.Access)
        stride = dims.coefficient(element.offset, axis)
        return 0 if stride is None else stride  # Only an axis of one element can lack a stride.

    def _score_expression(self) -> expressions.Expr:
        """A finished score, with its scale, bias or mask, given the product of query and key."""
        index = (*self.batch, self.query.dim, self.key.dim)
        score: expressions.Expr = expressions.Given(self.dtype)
        for operation in self.writer.anchor.attrs["steps"]:
            # An operand is the number of an input, or None for the score so far.
            operands = [
                score if n is None else self.writer.read(self.inputs[n], index)
                for n in operation.operands
            ]
            score = expressions.Operation(self.dtype, operation.op, operands)
        return score

    def emit(self) -> None:
        phase = self.phase
        pairs = dims.product(self.batch_shape) * self.queries * self.keys
        phase.operations = 2 * pairs * (self.head_dim * self.k_per_element + self.value_dim)
        counts = (*self.batch_shape, dims.ceildiv(self.queries, self.width))
        vectors = dims.product(self.batch_shape) * dims.ceildiv(self.queries, self.lanes)
        work = vectors * (self.keys * (self.head_dim + self.value_dim + 32) // 2 + 200)
        with phase.tasks(dims.product(counts), work) as task:
            *batch, block = phase.split(task, counts)
            emitter, first = ExprEmitter.of(phase, self.batch, batch), block * self.width
            count = dims.minimum(self.width, self.queries - first)
            count = phase.materialize(count, self.width + 1)
            few = self._max_single_queries()
            if few:
                with phase.if_then(phase.index(count) <= few), phase.repeat(count) as row:
                    self._attend_alone(self._at_query(emitter, first + row), row)
            if not dims.known_at_most(self.queries, few):
                with phase.if_then(phase.index(count) > few):
                    self._attend_together(emitter, first, count)
            self._write_results(emitter, first, count)

    def _max_single_queries(self) -> int:
        """A block with up to so many queries takes them one by one. 0 if no block does."""
        # Vectors along a head need keys that are dense there.
        if self.key_stride != 1 or self.in_bfloat16:
            return 0
        limit = self.tuning.max_single_queries
        if not isinstance(self.queries, int):
            return limit
        last_block = self.queries % self.width or self.width
        return limit if last_block <= limit else 0

    def _at_query(self, emitter: ExprEmitter, query: Dim) -> ExprEmitter:
        return emitter.at({self.query: self.phase.materialize(query, self.queries)})

    def _at_key(self, emitter: ExprEmitter, key: Dim) -> ExprEmitter:
        """Keys past the end repeat the last one."""
        clamped = self.phase.materialize(dims.minimum(key, self.keys - 1), self.keys)
        return emitter.at({self.key: clamped})

    def _write_results(self, emitter: ExprEmitter, first: Dim, count: Dim) -> None:
        phase, column = self.phase, Symbol("column", extent=self.value_dim)
        result = self.writer.result((*self.batch, self.query.dim, column.dim))
        with phase.repeat(count) as row:
            at_query = self._at_query(emitter, first + row)
            # The highest score weighs 1, so a lower sum is 0, and then so is the result.
            scale = 1 / self.weight_sums[row].max(1)
            for chunk in vector_chunks(phase, self.value_dim, self.lanes):
                mixed = (self.results + (row * self.row_length + chunk.start)).load(self.lanes)
                at_query.along(column, chunk).write(result, mixed * scale)

    def _mix(
        self,
        emitter: ExprEmitter,
        row_addresses: Pointer,
        k_loop: KLoop,
        start: Dim,
        top: Dim,
        rows: Dim,
        tiles: Tiles,
    ) -> None:
        """Add the values from the key `start` on, by the weights of `rows` queries from `top`."""
        phase, value, vectors = self.phase, self.inputs[2], self._value_vectors
        value_row, width = Symbol("value_row", extent=value.shape[-2]), vectors * self.lanes
        element = self.writer.read(value, (*self.batch, value_row.dim, 0))
        origin = emitter.at({value_row: start // self.k_per_element}).pointer(element)
        with phase.repeat(self.row_length // width) as panel:
            call_micro_kernel(
                self.writer,
                self.mixing,
                row_addresses=row_addresses,
                left_offset=top,
                rows=rows,
                variants=[(height, 0) for height in tiles.heights],
                k_loops=[k_loop],
                right=(origin + panel * width, self._stride(element, value_row)),
                vectors=vectors,
                results=(self.results + (top * self.row_length + panel * width), self.row_length),
                accumulate=start,
            )

    @property
    def _value_vectors(self) -> int:
        """The width of a tile in mixing, which divides a row of the values."""
        widest, needed = max(2, self.writer.target.registers // 8), self.row_length // self.lanes
        return max(n for n in range(1, widest + 1) if needed % n == 0)

    # A lane for each key

    def _attend_alone(self, emitter: ExprEmitter, row: Dim) -> None:
        phase, lanes = self.phase, self.lanes
        for chunk in vector_chunks(phase, self.head_dim, lanes):
            element = emitter.along(self.k, chunk).value(self.query_element).splat(lanes)
            kept = element if chunk.mask is None else chunk.mask.select(element, 0)
            (self.packed_queries + chunk.start).store(kept)
        running_max = phase.variable(phase.constant(-math.inf, self.dtype, lanes))
        with phase.repeat(dims.ceildiv(self.keys, lanes)) as number:
            start = number * lanes
            exists = first_lanes(phase, self.keys - start, lanes)
            chunk = VectorChunk(start, lanes, exists)
            at_keys = emitter.along(self.key, chunk)
            score = at_keys.value(self.score, self._multiply_keys(emitter, start))
            pointer = self.scores + start
            score = exists.select(score, -math.inf)
            pointer.store(score)
            running_max.set(running_max.get().max(score))
        highest = fold_lanes(running_max.get(), Value.max)
        accumulator = phase.variable(phase.constant(0, self.dtype, lanes))
        with phase.repeat(dims.ceildiv(self.keys, lanes)) as number:
            pointer = self.scores + number * lanes
            weight = vecmath.exp_not_positive(pointer.load(lanes) - highest)
            pointer.store(weight)
            accumulator.set(accumulator.get() + weight)
        weight_sum = fold_lanes(accumulator.get(), Value.__add__)
        self.weight_sums[row] = weight_sum
        if self.drops_nan:
            with phase.if_then(weight_sum.not_equals(weight_sum)), phase.repeat(self.keys) as key:
                self.scores[key] = self.weight_sums[row] = 0
        # `_mix` adds the query's number to the address, as the transposed weights need.
        row_addresses = address_table([self.scores + -row])
        self._mix(emitter, row_addresses, KLoop(self.keys, 1), 0, row, 1, Tiles(1, 1))

    def _multiply_keys(self, emitter: ExprEmitter, start: Dim) -> Value:
        """The products of the query with a vector's worth of keys from `start` on."""
        phase, lanes = self.phase, self.lanes
        square = phase.stack(self.dtype, lanes * lanes)
        with phase.repeat(lanes) as number:
            at_key = self._at_key(emitter, start + number)
            accumulator = phase.variable(phase.constant(0, self.dtype, lanes))
            for chunk in vector_chunks(phase, self.head_dim, lanes):
                element = at_key.along(self.k, chunk).value(self.key_element)
                query = (self.packed_queries + chunk.start).load(lanes)
                accumulator.set(element.fma(query, accumulator.get()))
            (square + number * lanes).store(accumulator.get())
        return sum_each([(square + number * lanes).load(lanes) for number in range(lanes)])

    # A lane for each query

    def _attend_together(self, emitter: ExprEmitter, first: Dim, count: Dim) -> None:
        phase, lanes = self.phase, self.lanes
        used_vectors = phase.materialize(dims.ceildiv(count, lanes), self.vectors + 1)
        with phase.repeat(used_vectors) as vector:
            self._pack_queries(emitter, first, vector * lanes)
            (self.max_scores + vector * lanes).store(phase.constant(-math.inf, self.dtype, lanes))
        with self._key_blocks() as (start, length):
            self._score_block(emitter, used_vectors, start, length)
            with phase.repeat(used_vectors) as vector:
                lane = vector * lanes
                chunk = VectorChunk(lane, lanes, first_lanes(phase, count - lane, lanes))
                self._finish_scores(emitter.along(self.query, chunk, first), lane, start, length)
        if not self.drops_nan:
            self._mix_blocks(emitter, count, used_vectors)
            return
        with phase.while_true() as stop_if:
            self._mix_blocks(emitter, count, used_vectors)
            stop_if(~self._drop_nan_queries(used_vectors))

    @contextmanager
    def _key_blocks(self) -> Iterator[tuple[Dim, Dim]]:
        """Even no keys make a block, which clears the results."""
        with self.phase.repeat(dims.maximum(1, dims.ceildiv(self.keys, self.key_block))) as block:
            start = block * self.key_block
            yield start, self.phase.materialize(dims.minimum(self.key_block, self.keys - start))

    def _pack_queries(self, emitter: ExprEmitter, first: Dim, start: Dim) -> None:
        """Transpose a vector's worth of queries into the panel, from its column `start` on."""
        phase, lanes = self.phase, self.lanes
        square = phase.stack(self.packed_queries.dtype, lanes * lanes)
        for chunk in vector_chunks(phase, self.head_dim, lanes):
            with phase.repeat(lanes) as row:
                clamped = dims.minimum(first + start + row, self.queries - 1)
                at_query = self._at_query(emitter, clamped)
                value = at_query.along(self.k, chunk).value(self.query_element)
                (square + row * lanes).store(value.splat(lanes))
            rows = [(square + row * lanes).load(lanes) for row in range(lanes)]
            for number, column in enumerate(transpose(rows)):
                (self.packed_queries + ((chunk.start + number) * self.width + start)).store(column)

    def _score_block(
        self, emitter: ExprEmitter, used_vectors: Dim, start: Dim, length: Dim
    ) -> None:
        phase, overrun = self.phase, self.tuning.max_tile_rows
        row_addresses = phase.stack(INT64, self.key_block + overrun)
        with phase.repeat(length + overrun) as key:
            at_key = self._at_key(emitter, start + key).at({self.k: 0})
            row_addresses[key] = at_key.pointer(self.key_element).address()
        widths = [used_vectors] if isinstance(used_vectors, int) else range(1, self.vectors + 1)
        for vectors in widths:
            rows = self.scoring.max_rows(vectors, phase.target)
            with (
                phase.if_then(phase.index(used_vectors).equals(vectors)),
                phase.repeat(dims.ceildiv(length, rows)) as tile,
            ):
                call_micro_kernel(
                    self.writer,
                    self.scoring,
                    row_addresses=row_addresses + tile * rows,
                    rows=rows,
                    k_loops=[KLoop(self.head_dim, self.key_stride)],
                    right=(self.packed_queries, self.width),
                    vectors=vectors,
                    results=(self.scores + (start + tile * rows) * self.width, self.width),
                )

    def _finish_scores(self, emitter: ExprEmitter, lane: Dim, start: Dim, length: Dim) -> None:
        """Apply the element-wise operations to a vector of queries, and keep the highest scores."""
        phase, lanes = self.phase, self.lanes
        running_max = phase.variable((self.max_scores + lane).load(lanes))
        with phase.repeat(length) as number:
            key = phase.materialize(start + number, self.keys)
            pointer = self.scores + (key * self.width + lane)
            score = emitter.at({self.key: key}).value(self.score, pointer.load(lanes))
            if not isinstance(self.score, expressions.Given):
                pointer.store(score)
            running_max.set(running_max.get().max(score))
        (self.max_scores + lane).store(running_max.get())

    def _mix_blocks(self, emitter: ExprEmitter, count: Dim, used_vectors: Dim) -> None:
        phase, lanes = self.phase, self.lanes
        tiles = Tiles(count, self.mixing.max_rows(self._value_vectors, phase.target))
        row_addresses = address_table([self.weights + row for row in range(tiles.max_height)])
        with phase.repeat(used_vectors) as vector:
            (self.weight_sums + vector * lanes).store(phase.constant(0, self.dtype, lanes))
        with self._key_blocks() as (start, length):
            with phase.repeat(used_vectors) as vector:
                self._weigh(vector * lanes, start, length)
            k_loop = KLoop(dims.ceildiv(length, self.k_per_element), self.width)
            with tiles.each(phase) as (_, top, rows):
                self._mix(emitter, row_addresses, k_loop, start, top, rows, tiles)

    def _weigh(self, lane: Dim, start: Dim, length: Dim) -> None:
        """Turn a block of scores into weights for a vector of queries, and add to their sums."""
        phase, lanes = self.phase, self.lanes
        accumulator = phase.variable((self.weight_sums + lane).load(lanes))
        highest = (self.max_scores + lane).load(lanes)

        def weight(key: Dim) -> Value:
            score = (self.scores + ((start + key) * self.width + lane)).load(lanes)
            return vecmath.exp_not_positive(score - highest)

        if self.in_bfloat16:
            # An odd key pairs with one that has no weight.
            excluded = phase.constant(-math.inf, self.dtype, lanes)
            with phase.if_then(phase.index(length % 2).equals(1)):
                (self.scores + (self.keys * self.width + lane)).store(excluded)
        with phase.repeat(dims.ceildiv(length, self.k_per_element)) as number:
            if self.in_bfloat16:
                even, odd = weight(number * 2), weight(number * 2 + 1)
                stored, added = _round_pair(even, odd), even + odd
            else:
                stored = added = weight(number)
            accumulator.set(accumulator.get() + added)
            (self.weights + (number * self.width + lane)).store(stored)
        (self.weight_sums + lane).store(accumulator.get())

    def _drop_nan_queries(self, used_vectors: Dim) -> Value:
        """Give no weight to any key of a query whose sum is NaN. Says whether there was one."""
        phase, lanes = self.phase, self.lanes
        found = phase.variable(0, BOOL)
        with phase.repeat(used_vectors) as vector:
            weight_sum = (self.weight_sums + vector * lanes).load(lanes)
            highest = self.max_scores + vector * lanes
            is_nan = weight_sum.not_equals(weight_sum)
            with phase.if_then(is_nan.any()):
                found.set(1)
                highest.store(is_nan.select(0, highest.load(lanes)))
                with phase.repeat(self.keys) as key:
                    pointer = self.scores + (key * self.width + vector * lanes)
                    pointer.store(is_nan.select(-math.inf, pointer.load(lanes)))
        return found.get()


def _round_pair(first: Value, second: Value) -> Value:
    """Two weights as a word of bfloat16. A NaN may be lost here, but their sum keeps it."""
    low, high = (weight.bitcast(UINT32) + 0x8000 for weight in (first, second))
    return ((low >> 16) | (high & 0xFFFF0000)).bitcast(INT32)

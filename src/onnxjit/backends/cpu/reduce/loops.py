"""Loops for anchors that combine some axes of one operand: a row is what gets combined."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

from onnxjit.backends.cpu.loops import Loops
from onnxjit.backends.cpu.template import Phase
from onnxjit.base.dtypes import FLOAT32, FLOAT64, INT64, DType
from onnxjit.codegen.llvm.builder import LANES, Variable
from onnxjit.codegen.llvm.shuffles import fold_lanes
from onnxjit.codegen.llvm.values import Pointer, Value
from onnxjit.codegen.loops.emitter import ExprEmitter
from onnxjit.codegen.loops.expressions import Access, Expr, Index, Operation, walk
from onnxjit.codegen.loops.loop_nest import LoopNest, extent
from onnxjit.codegen.loops.reductions import Reader, main_offset
from onnxjit.codegen.math import elementwise
from onnxjit.codegen.math.sort_keys import PAST_NAN
from onnxjit.ir import dims
from onnxjit.ir.dims import Dim, Symbol
from onnxjit.ir.primitives import views
from onnxjit.ir.primitives.reductions import identity
from onnxjit.passes.schedule.layout import symbols_of, typical

# A float32 sum of more terms than this in one lane is spilled into float64.
_LONGEST_FLOAT32_SUM, _TERMS_BETWEEN_SPILLS = 128, 64
_MAX_UNROLLED_TERMS = 100
# A fold waits on its own chain if it has this many steps, and this few operations beside them.
_SHORTEST_CHAIN, _LIGHT_WORK = 32, 4
# With its epilogue, whose code grows with the number of chains.
_LIGHT_KERNEL = 28


class ReductionLoops:
    """Vectors run along a row if its elements are neighbours, and otherwise across rows."""

    def __init__(
        self,
        phase: Phase,
        roots: Sequence[Expr],
        index: Sequence[Dim],
        axes: Sequence[int],
        *,
        in_order: bool = False,
        in_vectors: bool = True,
        light: bool = False,
        part: Symbol | None = None,
    ) -> None:
        """`roots` are the terms to emit, the operand first and the place of the result last.

        With `in_order`, a row is visited from its start to its end. Without `in_vectors`, it is
        visited an element at a time. `light` says that the template does little with each element.
        `part` is a further axis, each of whose positions takes its own share of every row.
        """
        self.phase = phase
        read = sum(index[axis] for axis in axes) if in_order else main_offset(roots[0])
        kept = symbols_of([entry for axis, entry in enumerate(index) if axis not in axes])
        place = roots[-1]
        assert isinstance(place, Access)
        if part:
            # The term keeps the axis from being merged with another.
            kept, roots = [*kept, part], [Index(INT64, part.dim), *roots]
        nest = LoopNest(roots, [(kept, place.offset), (symbols_of([index[a] for a in axes]), read)])
        self.kept, self.combined = nest.groups
        along = self.combined[-1:] if in_order else self.combined
        across = [axis for axis in self.kept if axis is not part]
        self.loops = Loops(nest, phase.target.vector_bytes, across + along * in_vectors)
        self.along_row = self.loops.vector_axis in self.combined
        if self.along_row:
            # Innermost, so that the lanes are neighbours in `Kept` memory.
            self.combined.sort(key=lambda axis: axis is self.loops.vector_axis)
        self.length = dims.product(map(extent, self.combined))
        self._part = part
        self._shared = max(self.combined, key=_room_to_share) if part else None
        if self.loops.vector_axis:
            steps = sum(isinstance(term, Operation) for term in walk(roots[:1]))
            light = light and steps <= _LIGHT_WORK and nest.operations <= _LIGHT_KERNEL
            self.loops.lanes *= self._count_chains(extent(self.loops.vector_axis), light)

    def _count_chains(self, size: Dim, light: bool) -> int:
        """How many registers to fold side by side, so that they hide each other's latency."""
        vectors = typical(size) // self.loops.lanes
        is_even = isinstance(size, int) and size % (2 * self.loops.lanes) == 0
        if not (light and self.loops.is_contiguous):
            # Two registers also split an unknown length into whole steps and a masked rest.
            is_cheap = self.loops.is_contiguous and len(self.loops.nest.terms) <= _LIGHT_WORK
            is_split = is_cheap and not isinstance(size, int)
            return 2 if self.along_row and (is_even or is_split) else 1
        if self.along_row:
            return 2 if is_even or vectors >= 8 or not isinstance(size, int) else 1
        if self.loops.lanes == 1 or typical(self.length) < _SHORTEST_CHAIN:
            return 1
        if vectors >= 64 and not self.kept[:-1]:
            # Rows this far apart compete for the cache, so each visit takes much.
            return min(self.phase.target.registers // 2, max(LANES) // self.loops.lanes)
        return 4 if vectors >= 8 else 2 if vectors >= 2 else 1

    def each(self, passes: int = 1) -> Iterator[ExprEmitter]:
        length = self.length // extent(self._part) if self._part else self.length
        return self.loops.in_parallel(self.phase, self.kept, length * passes)

    def result_position(self, row: ExprEmitter) -> ExprEmitter:
        return self.loops.locate(row.at(dict.fromkeys(self.combined, 0)))

    def elements(self, row: ExprEmitter) -> Iterator[ExprEmitter]:
        looped = self.combined[: len(self.combined) - len(self._unrolled)]
        for outer in self.loops.in_order(row, looped, self._share(row)):
            for index in itertools.product(*(range(dims.hint(extent(a))) for a in self._unrolled)):
                yield self.loops.locate(outer.at(dict(zip(self._unrolled, index, strict=True))))

    def _share(self, row: ExprEmitter) -> dict[Symbol, tuple[Dim, Dim]]:
        if self._part is None or self._shared is None:
            return {}
        size, unit = extent(self._shared), self.loops.lanes_along(self._shared)
        share = self.phase.materialize(dims.round_up(dims.ceildiv(size, extent(self._part)), unit))
        start = self.phase.materialize(dims.minimum(row.index[self._part] * share, size))
        return {self._shared: (start, self.phase.materialize(dims.minimum(share, size - start)))}

    @cached_property
    def _unrolled(self) -> list[Symbol]:
        """The short innermost axes, such as those of a pool's window."""
        axes: list[Symbol] = []
        room = _MAX_UNROLLED_TERMS // len(self.loops.nest.terms)
        for axis in reversed(self.combined):
            size = extent(axis)
            is_taken = axis in (self.loops.vector_axis, self._shared)
            if is_taken or not isinstance(size, int) or not 0 < size <= room:
                break
            axes, room = [axis, *axes], room // size
        return axes

    def fold(
        self,
        row: ExprEmitter,
        combine: str,
        dtype: DType,
        element: Callable[[ExprEmitter], Value],
        function: Callable[[Value, Value], Value] | None = None,
    ) -> Value:
        """Combine `element` over a row with a primitive, or with a cheaper `function` like it."""
        if function is None and dtype.is_float and combine in PAST_NAN:
            return self._fold_extreme(row, combine, dtype, element)
        function = function or elementwise.OPERATIONS[combine]
        lanes = self.loops.lanes
        total = self.phase.variable(self.phase.constant(identity(combine, dtype), dtype, lanes))
        longest = _LONGEST_FLOAT32_SUM * (lanes if self.along_row else 1)
        is_long = (
            dtype is FLOAT32 and combine == "add" and not dims.known_at_most(self.length, longest)
        )
        spill = (
            _Spill(total, dims.hint(dims.product(map(extent, self._unrolled)))) if is_long else None
        )
        for position in self.elements(row):
            before = total.get()
            after = function(before, element(position).convert(dtype).splat(lanes))
            mask = position.mask if self.along_row else None
            total.set(after if mask is None else mask.select(after, before))
            if spill:
                spill.count_term()
        folded = spill.total() if spill else total.get()
        return fold_lanes(folded, function) if self.along_row else folded

    def _fold_extreme(
        self, row: ExprEmitter, combine: str, dtype: DType, element: Callable[[ExprEmitter], Value]
    ) -> Value:
        """Note NaN on the side, so that the chain is one instruction for each vector."""
        noted = self.phase.variable(self.phase.constant(0, dtype, self.loops.lanes))

        def note_nan(position: ExprEmitter) -> Value:
            value = element(position).splat(self.loops.lanes)
            is_nan = value.not_equals(value)
            is_nan = is_nan if position.mask is None else is_nan & position.mask
            noted.set(is_nan.select(value, noted.get()))
            return value

        extreme = self.fold(row, combine, dtype, note_nan, PAST_NAN[combine])
        found = noted.get().not_equals(0)
        return (found.any() if self.along_row else found).select(math.nan, extreme)

    def keep(self, dtype: DType) -> Kept:
        return Kept(self, dtype)


def _room_to_share(axis: Symbol) -> int:
    """Of the axes that are long enough, `max` takes the outermost."""
    return min(typical(extent(axis)), _SHORTEST_CHAIN)


class _Spill:
    """Empties a float32 sum into a float64 one now and then, so that it does not drift."""

    def __init__(self, recent: Variable, unrolled: int) -> None:
        builder = recent.get().builder
        self._recent, self._unrolled, self._emitted = recent, unrolled, 0
        self._earlier = builder.variable(builder.constant(0, FLOAT64, recent.lanes))
        self._terms = builder.variable(0)

    def count_term(self) -> None:
        self._emitted += 1
        if self._emitted % self._unrolled:
            return
        terms = self._terms.get() + self._unrolled
        self._terms.set(terms)
        with terms.builder.if_then(terms >= _TERMS_BETWEEN_SPILLS):
            self._earlier.set(self._earlier.get() + self._recent.get().convert(FLOAT64))
            self._recent.set(0)
            self._terms.set(0)

    def total(self) -> Value:
        return self._earlier.get().convert(FLOAT32) + self._recent.get()


class Kept:
    """Memory for a value of each element of a row, between two passes."""

    def __init__(self, rows: ReductionLoops, dtype: DType) -> None:
        self._rows, lanes = rows, rows.loops.lanes
        # Whole vectors fit, so that no mask is needed.
        self._sizes = [
            dims.round_up(extent(axis), lanes) if axis is rows.loops.vector_axis else extent(axis)
            for axis in rows.combined
        ]
        self._spread = 1 if rows.along_row else lanes
        self._memory = rows.phase.memory(dtype, dims.product(self._sizes) * self._spread)

    def _pointer(self, position: ExprEmitter) -> Pointer:
        rows = self._rows
        index = [position.index[axis] for axis in rows.combined]
        offset = views.flatten_index(index, self._sizes) * self._spread
        lane = dims.symbols(rows.phase.lane_numbers(rows.loops.lanes))
        return self._memory + dims.substitute(offset, dict.fromkeys(lane, 0))

    def passes(self, reader: Reader) -> tuple[Reader, Reader]:
        return lambda at: self.put(at, reader(at)), self.get

    def put(self, position: ExprEmitter, value: Value) -> Value:
        self._pointer(position).store(value.splat(position.lanes))
        return value

    def get(self, position: ExprEmitter) -> Value:
        return self._pointer(position).load(position.lanes)

"""Loops for anchors that combine some axes of one operand."""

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
from onnxjit.ir.indexing import symbols_of
from onnxjit.ir.primitives import views
from onnxjit.ir.primitives.reductions import identity
from onnxjit.passes.analysis.size_estimates import typical

# A float32 sum of more terms than this in one lane is spilled into float64.
_MAX_FLOAT32_SUM_LENGTH, _TERMS_BETWEEN_SPILLS = 128, 64
_MAX_UNROLLED_EXPRS = 100
# An axis this long can be shared among the parts of a reduction.
_MIN_SHARED_EXTENT = 32


class ReductionLoops:
    """The CPU's `Reducer`.

    Vectors run along a reduction if its elements are neighbours, and otherwise across reductions.
    """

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
        """`roots` are the expressions to emit, the operand first and the destination last.

        With `in_order`, a reduction is visited from its start to its end. Without `in_vectors`, it
        is visited an element at a time. `light` says that the template does little with each
        element. `part` is a further axis, each of whose entries takes a share of every reduction.
        """
        self.phase, self._tuning = phase, phase.target.tuning.reductions
        read = sum(index[axis] for axis in axes) if in_order else main_offset(roots[0])
        kept = symbols_of([entry for axis, entry in enumerate(index) if axis not in axes])
        destination = roots[-1]
        assert isinstance(destination, Access)
        if part:
            # Using the axis in an expression keeps it from being merged with another.
            kept, roots = [*kept, part], [Index(INT64, part.dim), *roots]
        combined = symbols_of([index[axis] for axis in axes])
        nest = LoopNest(roots, [(kept, destination.offset), (combined, read)])
        self.kept, self.combined = nest.groups
        vector_axes = [axis for axis in self.kept if axis is not part]
        if in_vectors:
            vector_axes += self.combined[-1:] if in_order else self.combined
        self.loops = Loops(nest, phase.target.vector_bytes, vector_axes)
        self.along_reduction = self.loops.vector_axis in self.combined
        if self.along_reduction:
            # Innermost, so that the lanes are neighbours in an `_ElementCache`.
            self.combined.sort(key=lambda axis: axis is self.loops.vector_axis)
        self.length = dims.product(map(extent, self.combined))
        self._part = part
        self._shared = max(self.combined, key=_room_to_share) if part else None
        if self.loops.vector_axis:
            operations = sum(isinstance(expr, Operation) for expr in walk(roots[:1]))
            light &= operations <= self._tuning.max_light_operations
            light &= nest.operations <= self._tuning.max_light_kernel_operations
            self.loops.lanes *= self._count_accumulators(extent(self.loops.vector_axis), light)

    def _count_accumulators(self, size: Dim, light: bool) -> int:
        """How many registers to fold side by side, so that they hide each other's latency."""
        vectors = typical(size) // self.loops.lanes
        is_even = isinstance(size, int) and size % (2 * self.loops.lanes) == 0
        if not (light and self.loops.is_contiguous):
            # Two registers also split an unknown length into whole chunks and a masked rest.
            is_small = len(self.loops.nest.exprs) <= self._tuning.max_light_operations
            is_split = is_small and self.loops.is_contiguous and not isinstance(size, int)
            return 2 if self.along_reduction and (is_even or is_split) else 1
        if self.along_reduction:
            return 2 if is_even or vectors >= 8 or not isinstance(size, int) else 1
        if self.loops.lanes == 1 or typical(self.length) < self._tuning.min_latency_bound_length:
            return 1
        if vectors >= 64 and not self.kept[:-1]:
            # Elements this far apart compete for cache sets, so read many lines at each visit.
            return min(self.phase.target.registers // 2, max(LANES) // self.loops.lanes)
        return 4 if vectors >= 8 else 2 if vectors >= 2 else 1

    def each(self, passes: int = 1) -> Iterator[ExprEmitter]:
        length = self.length // extent(self._part) if self._part else self.length
        return self.loops.in_parallel(self.phase, self.kept, length * passes)

    def result_emitter(self, reduction: ExprEmitter) -> ExprEmitter:
        return self.loops.locate(reduction.at(dict.fromkeys(self.combined, 0)))

    def elements(self, reduction: ExprEmitter) -> Iterator[ExprEmitter]:
        looped = self.combined[: len(self.combined) - len(self._unrolled)]
        for outer in self.loops.in_order(reduction, looped, self._share(reduction)):
            for index in itertools.product(*(range(dims.hint(extent(a))) for a in self._unrolled)):
                yield self.loops.locate(outer.at(dict(zip(self._unrolled, index, strict=True))))

    def _share(self, reduction: ExprEmitter) -> dict[Symbol, tuple[Dim, Dim]]:
        """The start and the length of this part's span of the shared axis."""
        if self._part is None or self._shared is None:
            return {}
        size, unit = extent(self._shared), self.loops.lanes_along(self._shared)
        share = self.phase.materialize(dims.round_up(dims.ceildiv(size, extent(self._part)), unit))
        start = self.phase.materialize(dims.minimum(reduction.index[self._part] * share, size))
        return {self._shared: (start, self.phase.materialize(dims.minimum(share, size - start)))}

    @cached_property
    def _unrolled(self) -> list[Symbol]:
        """The short innermost axes, such as those of a pool's window."""
        axes: list[Symbol] = []
        budget = _MAX_UNROLLED_EXPRS // len(self.loops.nest.exprs)
        for axis in reversed(self.combined):
            size = extent(axis)
            is_taken = axis in (self.loops.vector_axis, self._shared)
            if is_taken or not isinstance(size, int) or not 0 < size <= budget:
                break
            axes, budget = [axis, *axes], budget // size
        return axes

    def fold(
        self,
        reduction: ExprEmitter,
        combine: str,
        dtype: DType,
        element: Callable[[ExprEmitter], Value],
        function: Callable[[Value, Value], Value] | None = None,
    ) -> Value:
        """Combine every `element` with a primitive, or with a cheaper `function` like it."""
        if function is None and dtype.is_float and combine in PAST_NAN:
            return self._fold_extreme(reduction, combine, dtype, element)
        function = function or elementwise.OPERATIONS[combine]
        lanes = self.loops.lanes
        accumulator = self.phase.variable(
            self.phase.constant(identity(combine, dtype), dtype, lanes)
        )
        max_length = _MAX_FLOAT32_SUM_LENGTH * (lanes if self.along_reduction else 1)
        is_long = (
            dtype is FLOAT32
            and combine == "add"
            and not dims.known_at_most(self.length, max_length)
        )
        spill = None
        if is_long:
            spill = _Spill(accumulator, dims.hint(dims.product(map(extent, self._unrolled))))
        for emitter in self.elements(reduction):
            before = accumulator.get()
            after = function(before, element(emitter).convert(dtype).splat(lanes))
            mask = emitter.mask if self.along_reduction else None
            accumulator.set(after if mask is None else mask.select(after, before))
            if spill:
                spill.count_term()
        folded = spill.result() if spill else accumulator.get()
        return fold_lanes(folded, function) if self.along_reduction else folded

    def _fold_extreme(
        self,
        reduction: ExprEmitter,
        combine: str,
        dtype: DType,
        element: Callable[[ExprEmitter], Value],
    ) -> Value:
        """Track NaN apart, so that the accumulator waits on one instruction for each vector."""
        nans = self.phase.variable(self.phase.constant(0, dtype, self.loops.lanes))

        def record_nan(emitter: ExprEmitter) -> Value:
            value = element(emitter).splat(self.loops.lanes)
            is_nan = value.not_equals(value)
            is_nan = is_nan if emitter.mask is None else is_nan & emitter.mask
            nans.set(is_nan.select(value, nans.get()))
            return value

        extreme = self.fold(reduction, combine, dtype, record_nan, PAST_NAN[combine])
        found = nans.get().not_equals(0)
        return (found.any() if self.along_reduction else found).select(math.nan, extreme)

    def keep(self, dtype: DType) -> _ElementCache:
        return _ElementCache(self, dtype)


def _room_to_share(axis: Symbol) -> int:
    """Of the axes that are long enough, `max` takes the outermost."""
    return min(typical(extent(axis)), _MIN_SHARED_EXTENT)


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

    def result(self) -> Value:
        return self._earlier.get().convert(FLOAT32) + self._recent.get()


class _ElementCache:
    """Memory for a value of each element of a reduction, between two passes."""

    def __init__(self, reducer: ReductionLoops, dtype: DType) -> None:
        self._reducer, lanes = reducer, reducer.loops.lanes
        # Whole vectors fit, so that no mask is needed.
        self._sizes = [
            dims.round_up(extent(axis), lanes)
            if axis is reducer.loops.vector_axis
            else extent(axis)
            for axis in reducer.combined
        ]
        self._spread = 1 if reducer.along_reduction else lanes
        self._memory = reducer.phase.memory(dtype, dims.product(self._sizes) * self._spread)

    def _pointer(self, emitter: ExprEmitter) -> Pointer:
        reducer = self._reducer
        index = [emitter.index[axis] for axis in reducer.combined]
        offset = views.flatten_index(index, self._sizes) * self._spread
        lane = dims.symbols(reducer.phase.lane_numbers(reducer.loops.lanes))
        return self._memory + dims.substitute(offset, dict.fromkeys(lane, 0))

    def passes(self, reader: Reader) -> tuple[Reader, Reader]:
        return lambda at: self.put(at, reader(at)), self.get

    def put(self, emitter: ExprEmitter, value: Value) -> Value:
        self._pointer(emitter).store(value.splat(emitter.lanes))
        return value

    def get(self, emitter: ExprEmitter) -> Value:
        return self._pointer(emitter).load(emitter.lanes)

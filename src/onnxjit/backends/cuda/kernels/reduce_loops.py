"""Shares each reduction among a team of threads, and the reductions among blocks.

One reduction covers the elements that differ only on the reduced axes, such as a row of a softmax.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from onnxjit.backends.cuda.kernels.phase import BLOCK, WARP, Phase
from onnxjit.backends.cuda.kernels.template import likely
from onnxjit.base.dtypes import FLOAT32, DType
from onnxjit.codegen.llvm.values import Value
from onnxjit.codegen.loops.emitter import ExprEmitter
from onnxjit.codegen.loops.expressions import Access, Expr
from onnxjit.codegen.loops.loop_nest import LoopNest, extent
from onnxjit.codegen.loops.reductions import Combine, Reader, main_offset
from onnxjit.codegen.math import elementwise
from onnxjit.ir import dims
from onnxjit.ir.dims import Dim
from onnxjit.ir.indexing import symbols_of
from onnxjit.ir.primitives.reductions import identity
from onnxjit.passes.analysis.size_estimates import typical_stride

_ELEMENTS_FOR_A_THREAD = 8
# Reductions that lie this far apart share no sector of memory.
_FAR_APART = 8
# One thread takes a whole reduction if it is this short, or if there are this many.
_SHORT_REDUCTION, MANY_REDUCTIONS = 64, 1 << 15
_MAX_UNROLLED_ITERATIONS, _MAX_UNROLLED_OPERATIONS = 32, 512
# A thread adds a longer float32 sum in chunks of this length, so that it does not drift.
_MAX_SUM_LENGTH = 128


class ThreadPosition(ExprEmitter):
    """Every thread of a block must reach each exchange, so one with no element repeats another's.

    Only a thread for which `is_own` holds counts its element, and writes.
    """

    is_own: Value

    def store(self, place: Access, value: Value) -> None:
        pointer = self.pointer(place)
        with self.builder.if_then(self.is_own):
            pointer.store(value)


class ReductionLoops:
    """Neighbouring threads read neighbouring elements, within one reduction or across several."""

    def __init__(
        self,
        phase: Phase,
        roots: Sequence[Expr],
        index: Sequence[Dim],
        axes: Sequence[int],
        *,
        in_order: bool = False,
        alone: bool = False,
    ) -> None:
        """`roots` are the expressions to emit, the operand first and the place of the result last.

        With `in_order`, a team goes from the first element to the last. `alone` makes teams of one.
        """
        assert isinstance(roots[-1], Access)
        self.phase, read = phase, main_offset(roots[0])
        kept = symbols_of([entry for axis, entry in enumerate(index) if axis not in axes])
        combined = [index[axis] for axis in axes]
        groups = [
            (kept, roots[-1].offset),
            (symbols_of(combined), sum(combined) if in_order else read),
        ]
        self._nest = LoopNest(roots, groups)
        self._kept, self._combined = self._nest.groups
        self.length = dims.product(map(extent, self._combined))
        count = dims.product(map(extent, self._kept))

        is_along = self._runs_along(dims.substitute(read, self._nest.index))
        if alone:
            self._team = 1
        else:
            self._team = self._team_along() if is_along else self._team_across(count)
        self._iterations = dims.ceildiv(self.length, self._team)
        teams = BLOCK // self._team
        phase.blocks = dims.ceildiv(count, teams)
        spacing = 1 if is_along else teams
        # The bits of a thread's number that tell the members of a team apart, the lowest first.
        self.bits = [spacing << power for power in range(self._team.bit_length() - 1)]
        self._member = _digit(phase.thread, spacing, self._team)
        number = phase.block * teams + _digit(phase.thread, self._team if is_along else 1, teams)
        self._has_reduction = number < count
        counts = [extent(axis) for axis in self._kept]
        digits = phase.split(phase.as_dim(number.min(count - 1), count), counts)
        self._reduction = ExprEmitter(phase, dict(zip(self._kept, digits, strict=True)))
        self._unrolled: list[ThreadPosition] | None = None

    def _runs_along(self, offset: Dim) -> bool:
        """Whether neighbours in memory belong to the same reduction."""
        if not (self._kept and self._combined):
            return True
        across = typical_stride(offset, self._kept[-1])
        return across >= _FAR_APART and typical_stride(offset, self._combined[-1]) < across

    def _team_along(self) -> int:
        wanted = _power_of_two(likely(self.length)) // _ELEMENTS_FOR_A_THREAD
        return min(max(wanted, 1 if isinstance(self.length, int) else WARP), BLOCK)

    def _team_across(self, count: Dim) -> int:
        is_short = dims.known_at_most(self.length, _SHORT_REDUCTION)
        if is_short or dims.known_at_most(MANY_REDUCTIONS, count):
            return 1
        return BLOCK // (min(_power_of_two(count), WARP) if isinstance(count, int) else WARP)

    def each(self, passes: int = 1) -> Iterator[ExprEmitter]:
        yield self._reduction

    def result_emitter(self, reduction: ExprEmitter) -> ThreadPosition:
        return self._position([0] * len(self._combined), self._member.equals(0))

    def _position(self, digits: Iterable[Dim], is_own: Value) -> ThreadPosition:
        index = {**self._reduction.index, **dict(zip(self._combined, digits, strict=True))}
        position = ThreadPosition(self.phase, index, axes=self._nest.index)
        position.is_own = self._has_reduction & is_own
        return position

    def _at_iteration(self, iteration: Dim) -> ThreadPosition:
        phase, length = self.phase, self.length
        member = 0 if self._team == 1 else phase.as_dim(self._member, self._team)
        number = iteration * self._team + member
        is_own = phase.index(number) < length
        if length % self._team != 0:
            number = phase.as_dim(phase.index(number).min(length - 1), length)
        return self._position(phase.split(number, [*map(extent, self._combined)]), is_own)

    def elements(self, reduction: ExprEmitter) -> Iterator[ThreadPosition]:
        iterations = self._iterations
        if (
            isinstance(iterations, int)
            and iterations <= _MAX_UNROLLED_ITERATIONS
            and iterations * self._nest.operations <= _MAX_UNROLLED_OPERATIONS
        ):
            # Each pass gets the same positions, whose values are still in registers.
            self._unrolled = self._unrolled or [
                self._at_iteration(iteration) for iteration in range(iterations)
            ]
            yield from self._unrolled
            return
        with self.phase.repeat(iterations) as iteration:
            yield self._at_iteration(iteration)

    def fold(
        self,
        reduction: ExprEmitter,
        combine: str,
        dtype: DType,
        element: Reader,
        function: Combine | None = None,
    ) -> Value:
        """Combine `element` over a reduction. Every member of the team gets the result."""
        phase, joined = self.phase, function or elementwise.OPERATIONS[combine]

        def fold_positions(positions: Iterable[ThreadPosition]) -> Value:
            accumulator = phase.variable(identity(combine, dtype), dtype)
            for position in positions:
                before = accumulator.get()
                after = joined(before, element(position).convert(dtype))
                accumulator.set(after if self._is_even else position.is_own.select(after, before))
            return accumulator.get()

        may_drift = (dtype, combine) == (FLOAT32, "add")
        if not may_drift or dims.known_at_most(self._iterations, _MAX_SUM_LENGTH):
            result = fold_positions(self.elements(reduction))
        else:
            total = phase.variable(0, dtype)
            with phase.loop(0, self._iterations, _MAX_SUM_LENGTH) as start:
                chunk_sum = fold_positions(self._chunk(start))
                total.set(total.get() + chunk_sum)
            result = total.get()
        for bit in self.bits:
            result = joined(result, phase.exchange(result, bit))
        return result

    @property
    def _is_even(self) -> bool:
        return self.length % self._team == 0

    def _chunk(self, start: Value) -> Iterator[ThreadPosition]:
        with self.phase.loop(start, (start + _MAX_SUM_LENGTH).min(self._iterations)) as iteration:
            yield self._at_iteration(self.phase.as_dim(iteration, self._iterations))

    def keep(self, dtype: DType) -> ReductionLoops:
        return self

    def passes(self, reader: Reader) -> tuple[Reader, Reader]:
        """A short reduction stays in registers, and a long one is read again from the cache."""
        return reader, reader


def _power_of_two(minimum: int) -> int:
    return 1 << max(0, minimum - 1).bit_length()


def _digit(number: Value, unit: int, base: int) -> Value:
    """`number // unit % base`, where `unit` and `base` are powers of two."""
    return (number >> (unit.bit_length() - 1)) & (base - 1)

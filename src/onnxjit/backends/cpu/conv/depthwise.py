"""Convolutions of separate channels or narrow groups. Vectors run along the channels."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from onnxjit.backends.cpu.gemm.conditioning import MAX_SEQUENTIAL_TERMS
from onnxjit.backends.cpu.gemm.rules import addressable
from onnxjit.backends.cpu.template import KernelWriter, LoweringContext, Phase, template
from onnxjit.base.dtypes import INT64
from onnxjit.codegen.llvm.builder import Variable
from onnxjit.codegen.llvm.values import Value
from onnxjit.codegen.loops.emitter import ExprEmitter, VectorChunk, vector_chunks
from onnxjit.ir import Tensor, dims
from onnxjit.ir.dims import Dim, Symbol
from onnxjit.ir.primitives import linalg, views
from onnxjit.ir.tensor import Primitive, Role, node
from onnxjit.passes.rewrite.engine import Declined, Outcome, rule
from onnxjit.passes.schedule.layout import fresh_index

# Neighbouring results computed together, so that they share loads.
_RUN, _LONGEST_RUN = 4, 7
# The last axis of the filter is unrolled: whole, or in pieces if it is long and not too sparse.
_WIDEST, _LONG, _PIECE, _MAX_LONG_DILATION = 64, 17, 8, 16

DEPTHWISE = Primitive("depthwise", Role.ANCHOR, in_memory=(0, 1))


@rule(linalg.CONVOLUTION)
def convolve_depthwise(tensor: Tensor, machine: LoweringContext) -> Outcome:
    x, weights = tensor.inputs
    group, features = weights.shape[-2:]
    # Narrow groups that keep their channels lie whole in a vector.
    narrow = [n for n in (1, 2, 4, 8) if n == 1 or n < machine.target.lanes(tensor.dtype)]
    if group not in narrow or features != x.shape[-1] or features == group or weights.size == 0:
        return None
    is_sparse = tensor.attrs["window"].dilations[-1] > _MAX_LONG_DILATION
    if not dims.is_static(weights.shape) or (is_sparse and dims.hint(weights.shape[-3]) > _WIDEST):
        return Declined("the filter is too wide to unroll")
    operands = [addressable(x, 1, machine, dense=True), views.store(weights)]
    return node(DEPTHWISE, operands, tensor.dtype, tensor.shape, **tensor.attrs)


class _Spill:
    """Sets the sums of a very large filter aside now and then, so that they do not drift."""

    def __init__(self, phase: Phase, sums: Sequence[Variable], terms: int, piece: int) -> None:
        self._phase, self._most_pieces = phase, max(1, MAX_SEQUENTIAL_TERMS // piece)
        spilled = sums if terms > MAX_SEQUENTIAL_TERMS else ()
        self._pairs = [(recent, phase.variable(recent.get())) for recent in spilled]
        self._pieces = phase.variable(0) if spilled else None

    def count_piece(self) -> None:
        if self._pieces is None:
            return
        self._pieces.set(self._pieces.get() + 1)
        with self._phase.if_then(self._pieces.get() >= self._most_pieces):
            self._pieces.set(0)
            for recent, earlier in self._pairs:
                earlier.set(earlier.get() + recent.get())
                recent.set(0)

    def restore(self) -> None:
        for recent, earlier in self._pairs:
            recent.set(earlier.get() + recent.get())


@template(DEPTHWISE)
class _Depthwise:
    """A task is one line of results. Each run of them lists the addresses of the pixels that it
    reads, with a line of zeros for padding, and then goes through the channels."""

    def __init__(self, writer: KernelWriter) -> None:
        self.writer, anchor = writer, writer.anchor
        self.x, self.weights = anchor.inputs
        self.window, self.pads = anchor.attrs["window"], anchor.attrs["pads"]
        *self.outer_taps, self.taps, self.group, self.channels = views.hints(self.weights.shape)
        *self.lines, self.length, _ = anchor.shape
        self.lanes = writer.target.lanes(anchor.dtype)
        self.run = self._choose_run()
        self.is_long = self.taps >= _LONG and self.window.dilations[-1] <= _MAX_LONG_DILATION
        columns = self._columns(self.taps)
        # Pieces of a long filter find their pixels by number, so it lists them all.
        self.columns = range(columns[-1] + 1) if self.is_long else columns
        self.channel = Symbol("channel", extent=self.channels)
        with writer.phase() as self.phase:
            self._emit_tasks(self.phase)

    def _choose_run(self) -> int:
        """The one that loads the fewest vectors, counting those of results that are repeated."""
        length, stride = self.length, self.window.strides[-1]
        longest = _LONGEST_RUN if self.writer.target.registers >= 32 else _RUN
        if not isinstance(length, int):
            return longest if self.taps >= _LONG else _RUN
        runs = range(1, max(1, min(longest, length)) + 1)
        return min(runs, key=lambda run: -(-length // run) * (run * stride + 2 * self.taps))

    def _column(self, result: int, tap: int) -> int:
        return result * self.window.strides[-1] + tap * self.window.dilations[-1]

    def _columns(self, taps: int) -> Sequence[int]:
        return sorted({self._column(r, t) for r in range(self.run) for t in range(taps)})

    def _emit_tasks(self, phase: Phase) -> None:
        anchor, tap_lines = self.writer.anchor, dims.product(self.outer_taps)
        self.table = phase.memory(INT64, tap_lines * len(self.columns))
        self.zeros = phase.blank(anchor.dtype, self.channels)
        phase.operations = 2 * anchor.size * tap_lines * self.taps * self.group
        work = anchor.size * (tap_lines * self.taps * self.group + 6) // self.lanes
        # A sequence has only one line, so there each run is a task.
        runs = dims.ceildiv(self.length, self.run)
        outer, inner = (1, runs) if self.outer_taps else (runs, 1)
        with phase.tasks(dims.product(self.lines) * outer, work) as task:
            *line, start = phase.split(task, [*self.lines, outer])
            with phase.repeat(inner) as more:
                number = start + more
                # The last run steps back to fit, and repeats a few results.
                first = phase.materialize(
                    dims.maximum(0, dims.minimum(number * self.run, self.length - self.run))
                )
                with phase.repeat(tap_lines) as tap_line:
                    self._list_pixels(line, first, tap_line)
                self._emit_run(line, first)

    def _list_pixels(self, line: list[Dim], first: Dim, tap_line: Dim) -> None:
        phase, window = self.phase, self.window
        index = fresh_index(self.x.shape[:-1])
        pixel = self.writer.read(self.x, (*index, 0))
        taps = phase.split(tap_line, self.outer_taps)
        outer = [
            line[1 + a] * window.strides[a] + tap * window.dilations[a] - self.pads[a][0]
            for a, tap in enumerate(taps)
        ]
        for number in phase.unrolled(
            len(self.columns), most=0 if self.is_long else len(self.columns)
        ):
            column = self.columns[number] if isinstance(number, int) else number
            place = [line[0], *outer, first * window.strides[-1] + column - self.pads[-1][0]]
            at = ExprEmitter.of(phase, index, place)
            inside = at.inside(tuple(zip(place[1:], self.x.shape[1:-1], strict=True)))
            address = inside.select(at.pointer(pixel).address(), self.zeros.address())
            self.table[tap_line * len(self.columns) + number] = address

    def _member(self, pixel: Value, member: int) -> Value:
        """Repeat one channel of each group over that group's lanes."""
        places = [lane - lane % self.group + member for lane in range(self.lanes)]
        return pixel if self.group == 1 else pixel.shuffle(places)

    def _add_taps(
        self, sums: Sequence[Variable], step: VectorChunk, tap_line: Dim, first: Dim, taps: int
    ) -> None:
        phase, dtype, lanes = self.phase, self.writer.anchor.dtype, self.lanes
        filters = ExprEmitter(phase).pointer(
            self.writer.read(self.weights, [0] * self.weights.rank)
        )
        table = self.table + (tap_line * len(self.columns) + first * self.window.dilations[-1])
        pixels = {
            column: (table[self.columns.index(column)].as_pointer(dtype) + step.start).load(
                lanes, step.mask
            )
            for column in self._columns(taps)
        }
        for member, tap in itertools.product(range(self.group), range(taps)):
            row = (tap_line * self.taps + first + tap) * self.group + member
            weight = (filters + (row * self.channels + step.start)).load(lanes, step.mask)
            for number, total in enumerate(sums):
                element = self._member(pixels[self._column(number, tap)], member)
                total.set(element.fma(weight, total.get()))

    def _emit_run(self, line: list[Dim], first: Dim) -> None:
        phase, dtype, lanes = self.phase, self.writer.anchor.dtype, self.lanes
        index = fresh_index((*self.lines, self.length))
        result = self.writer.result((*index, self.channel.dim))
        for step in vector_chunks(phase, self.channels, lanes):
            sums = [phase.variable(phase.constant(0, dtype, lanes)) for _ in range(self.run)]
            piece, tap_lines = _PIECE if self.is_long else self.taps, math.prod(self.outer_taps)
            spill = _Spill(phase, sums, tap_lines * self.taps * self.group, piece * self.group)
            for tap_line in phase.unrolled(tap_lines, most=3 // self.group):
                with phase.repeat(self.taps // piece) as count:
                    self._add_taps(sums, step, tap_line, count * piece, piece)
                    spill.count_piece()
                if rest := self.taps % piece:
                    self._add_taps(sums, step, tap_line, self.taps - rest, rest)
                    spill.count_piece()
            spill.restore()
            for number, total in enumerate(sums):
                at = ExprEmitter.of(phase, index, (*line, first + number)).along(self.channel, step)
                if dims.known_at_most(number + 1, self.length) or number == 0:
                    at.write(result, total.get())
                else:
                    with phase.if_then(phase.index(self.length) > number):
                        at.write(result, total.get())

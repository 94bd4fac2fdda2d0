"""Convolutions of separate channels or narrow groups. Vectors run along the channels."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from onnxjit.backends.cpu.gemm.conditioning import MAX_SEQUENTIAL_TERMS
from onnxjit.backends.cpu.gemm.packing import addressable
from onnxjit.backends.cpu.template import KernelWriter, LoweringContext, Phase, template
from onnxjit.base.dtypes import INT64
from onnxjit.codegen.llvm.builder import Variable
from onnxjit.codegen.llvm.values import Value
from onnxjit.codegen.loops.emitter import ExprEmitter, VectorChunk, vector_chunks
from onnxjit.ir import Tensor, dims
from onnxjit.ir.dims import Dim, Symbol
from onnxjit.ir.indexing import fresh_index
from onnxjit.ir.primitives import linalg, views
from onnxjit.ir.tensor import Primitive, Role, node
from onnxjit.passes.rewrite.engine import Declined, Outcome, rule

DEPTHWISE = Primitive("depthwise", Role.ANCHOR, in_memory=(0, 1))


@rule(linalg.CONVOLUTION)
def convolve_depthwise(tensor: Tensor, context: LoweringContext) -> Outcome:
    x, weights = tensor.inputs
    group_size, features = weights.shape[-2:]
    # Narrow groups that keep their number of channels lie whole in a vector.
    narrow = [n for n in (1, 2, 4, 8) if n == 1 or n < context.target.lanes(tensor.dtype)]
    is_grouped = features == x.shape[-1] and features != group_size
    if group_size not in narrow or not is_grouped or weights.size == 0:
        return None
    tuning = context.target.tuning.gemm
    is_sparse = tensor.attrs["window"].dilations[-1] > tuning.max_long_filter_dilation
    if not dims.is_static(weights.shape) or (
        is_sparse and dims.hint(weights.shape[-3]) > tuning.max_unrolled_taps
    ):
        return Declined("the filter is too wide to unroll")
    operands = [addressable(x, 1, context, dense=True), views.store(weights)]
    return node(DEPTHWISE, operands, tensor.dtype, tensor.shape, **tensor.attrs)


@template(DEPTHWISE)
def write_depthwise(writer: KernelWriter) -> None:
    with writer.phase() as phase:
        _Depthwise(writer, phase).emit()


class _PartialSums:
    """Empties the accumulators of a very large filter now and then, so that they do not drift."""

    def __init__(
        self, phase: Phase, accumulators: Sequence[Variable], terms: int, terms_per_step: int
    ) -> None:
        self._phase = phase
        self._max_steps = max(1, MAX_SEQUENTIAL_TERMS // terms_per_step)
        emptied = accumulators if terms > MAX_SEQUENTIAL_TERMS else ()
        self._pairs = [(recent, phase.variable(recent.get())) for recent in emptied]
        self._steps = phase.variable(0) if emptied else None

    def count_step(self) -> None:
        if self._steps is None:
            return
        self._steps.set(self._steps.get() + 1)
        with self._phase.if_then(self._steps.get() >= self._max_steps):
            self._steps.set(0)
            for recent, earlier in self._pairs:
                earlier.set(earlier.get() + recent.get())
                recent.set(0)

    def restore(self) -> None:
        for recent, earlier in self._pairs:
            recent.set(earlier.get() + recent.get())


class _Depthwise:
    """A task is a *line*: the results along the last spatial axis.

    A *strip* is a few neighbouring results, which share their loads. Each strip lists the addresses
    of the pixels that it reads, with zeros for padding, and then goes through the channels.
    """

    def __init__(self, writer: KernelWriter, phase: Phase) -> None:
        self.writer, self.phase, anchor = writer, phase, writer.anchor
        self.tuning = writer.target.tuning.gemm
        self.x, self.weights = anchor.inputs
        self.window, self.pads = anchor.attrs["window"], anchor.attrs["pads"]
        *self.outer_taps, self.taps, self.group_size, self.channels = views.hints(
            self.weights.shape
        )
        self.tap_lines = math.prod(self.outer_taps)
        self.terms = self.tap_lines * self.taps * self.group_size
        *self.lines, self.length, _ = anchor.shape
        self.lanes = writer.target.lanes(anchor.dtype)
        self.strip = self._choose_strip()
        self.is_long = (
            self.taps >= self.tuning.min_long_filter_taps
            and self.window.dilations[-1] <= self.tuning.max_long_filter_dilation
        )
        columns = self._columns(self.taps)
        # The loop over a long filter finds its pixels by number, so it lists them all.
        self.columns = range(columns[-1] + 1) if self.is_long else columns
        self.channel = Symbol("channel", extent=self.channels)
        self.pixel_addresses = phase.memory(INT64, self.tap_lines * len(self.columns))

    def _choose_strip(self) -> int:
        """The length that loads the fewest vectors, counting those of results that are repeated."""
        length, stride, usual = self.length, self.window.strides[-1], self.tuning.depthwise_strip
        longest = self.tuning.max_depthwise_strip if self.writer.target.registers >= 32 else usual
        if not isinstance(length, int):
            return longest if self.taps >= self.tuning.min_long_filter_taps else usual

        def loads(strip: int) -> int:
            return int(-(-length // strip) * (strip * stride + 2 * self.taps))

        return min(range(1, max(1, min(longest, length)) + 1), key=loads)

    def _column(self, result: int, tap: int) -> int:
        """The pixel that a tap reads for one result, counted from the strip's first pixel."""
        return result * self.window.strides[-1] + tap * self.window.dilations[-1]

    def _columns(self, taps: int) -> Sequence[int]:
        pairs = itertools.product(range(self.strip), range(taps))
        return sorted({self._column(result, tap) for result, tap in pairs})

    def emit(self) -> None:
        phase, anchor = self.phase, self.writer.anchor
        phase.operations = 2 * anchor.size * self.terms
        work = anchor.size * (self.terms + 6) // self.lanes
        # A sequence has only one line, so there each strip is a task.
        strips = dims.ceildiv(self.length, self.strip)
        tasks_per_line, strips_per_task = (1, strips) if self.outer_taps else (strips, 1)
        with phase.tasks(dims.product(self.lines) * tasks_per_line, work) as task:
            *line, first_strip = phase.split(task, [*self.lines, tasks_per_line])
            with phase.repeat(strips_per_task) as number:
                # The last strip moves back to fit, and repeats a few results.
                first = dims.minimum((first_strip + number) * self.strip, self.length - self.strip)
                first = phase.materialize(dims.maximum(0, first))
                with phase.repeat(self.tap_lines) as tap_line:
                    self._list_pixels(line, first, tap_line)
                self._emit_strip(line, first)

    def _list_pixels(self, line: list[Dim], first: Dim, tap_line: Dim) -> None:
        phase, window, count = self.phase, self.window, len(self.columns)
        index = fresh_index(self.x.shape[:-1])
        pixel = self.writer.read(self.x, (*index, 0))
        zeros = phase.blank(self.writer.anchor.dtype, self.channels)
        sample, *position = line
        outer = [
            position[axis] * window.strides[axis]
            + tap * window.dilations[axis]
            - self.pads[axis][0]
            for axis, tap in enumerate(phase.split(tap_line, self.outer_taps))
        ]
        for number in phase.unrolled(count, 0 if self.is_long else count):
            column = self.columns[number] if isinstance(number, int) else number
            spatial = [*outer, first * window.strides[-1] + column - self.pads[-1][0]]
            emitter = ExprEmitter.of(phase, index, [sample, *spatial])
            inside = emitter.inside(tuple(zip(spatial, self.x.shape[1:-1], strict=True)))
            address = inside.select(emitter.pointer(pixel).address(), zeros.address())
            self.pixel_addresses[tap_line * count + number] = address

    def _member(self, pixel: Value, member: int) -> Value:
        """Repeat one channel of each group over that group's lanes."""
        sources = [lane - lane % self.group_size + member for lane in range(self.lanes)]
        return pixel if self.group_size == 1 else pixel.shuffle(sources)

    def _add_taps(
        self,
        accumulators: Sequence[Variable],
        chunk: VectorChunk,
        tap_line: Dim,
        first_tap: Dim,
        taps: int,
    ) -> None:
        dtype, lanes = self.writer.anchor.dtype, self.lanes
        first_weight = self.writer.read(self.weights, [0] * self.weights.rank)
        filters = ExprEmitter(self.phase).pointer(first_weight)
        first_pixel = tap_line * len(self.columns) + first_tap * self.window.dilations[-1]
        addresses = self.pixel_addresses + first_pixel

        def load_pixel(column: int) -> Value:
            pointer = addresses[self.columns.index(column)].as_pointer(dtype)
            return (pointer + chunk.start).load(lanes, chunk.mask)

        pixels = {column: load_pixel(column) for column in self._columns(taps)}
        for member, tap in itertools.product(range(self.group_size), range(taps)):
            row = (tap_line * self.taps + first_tap + tap) * self.group_size + member
            weight = (filters + (row * self.channels + chunk.start)).load(lanes, chunk.mask)
            for number, accumulator in enumerate(accumulators):
                element = self._member(pixels[self._column(number, tap)], member)
                accumulator.set(element.fma(weight, accumulator.get()))

    def _convolve(self, chunk: VectorChunk) -> list[Variable]:
        """A strip's results for one vector of channels."""
        phase = self.phase
        zero = phase.constant(0, self.writer.anchor.dtype, self.lanes)
        accumulators = [phase.variable(zero) for _ in range(self.strip)]
        unroll = self.tuning.long_filter_unroll if self.is_long else self.taps
        partial_sums = _PartialSums(phase, accumulators, self.terms, unroll * self.group_size)
        for tap_line in phase.unrolled(self.tap_lines, 3 // self.group_size):
            with phase.repeat(self.taps // unroll) as step:
                self._add_taps(accumulators, chunk, tap_line, step * unroll, unroll)
                partial_sums.count_step()
            if rest := self.taps % unroll:
                self._add_taps(accumulators, chunk, tap_line, self.taps - rest, rest)
                partial_sums.count_step()
        partial_sums.restore()
        return accumulators

    def _emit_strip(self, line: list[Dim], first: Dim) -> None:
        phase = self.phase
        index = fresh_index((*self.lines, self.length))
        result = self.writer.result((*index, self.channel.dim))
        for chunk in vector_chunks(phase, self.channels, self.lanes):
            for number, accumulator in enumerate(self._convolve(chunk)):
                emitter = ExprEmitter.of(phase, index, (*line, first + number))
                emitter = emitter.along(self.channel, chunk)
                if dims.known_at_most(number + 1, self.length) or number == 0:
                    emitter.write(result, accumulator.get())
                else:
                    # The line may be shorter than a strip.
                    with phase.if_then(phase.index(self.length) > number):
                        emitter.write(result, accumulator.get())

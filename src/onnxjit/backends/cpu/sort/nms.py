"""The template for non-maximum suppression. A task is one class of one image."""

from __future__ import annotations

from onnxjit.backends.cpu.sort.stable_sort import Sort
from onnxjit.backends.cpu.template import KernelWriter, Phase, template
from onnxjit.base.dtypes import BOOL, FLOAT32, INT32, INT64
from onnxjit.codegen.llvm.values import Pointer, Value
from onnxjit.codegen.loops.emitter import ExprEmitter, first_lanes, vector_chunks
from onnxjit.codegen.loops.expressions import TARGET
from onnxjit.codegen.math.sort_keys import sort_key
from onnxjit.ir import dims
from onnxjit.ir.dims import Dim, Symbol
from onnxjit.ir.indexing import fresh_index
from onnxjit.ir.primitives.nms import NON_MAX_SUPPRESSION


@template(NON_MAX_SUPPRESSION)
def write_non_max_suppression(writer: KernelWriter) -> None:
    _Suppression(writer).emit()


class _Suppression:
    """Each task writes a count and the boxes that it selects to its own slice of the result.

    A second phase closes the gaps between the slices.
    """

    def __init__(self, writer: KernelWriter) -> None:
        self.writer, self.capacity = writer, writer.anchor.attrs["room"]
        self.boxes, self.scores, self.eligible, *self.limits = writer.anchor.inputs
        *self.group_shape, self.count = self.scores.shape
        self.groups = dims.product(self.group_shape)
        self.group, self.box = fresh_index(self.group_shape), Symbol("box", extent=self.count)
        self.lanes = writer.target.lanes(FLOAT32)

    def emit(self) -> None:
        writer = self.writer
        with writer.phase() as phase, phase.tasks(self.groups, self.scores.size * 4) as task:
            at = ExprEmitter.of(phase, self.group, phase.split(task, self.group_shape))
            self._select(phase, at, task, *self._rank(phase, at))
        with writer.phase() as phase, phase.tasks(1, self.groups):
            self._close_gaps(phase)

    def _slice(self, phase: Phase, group: Dim) -> Pointer:
        return phase.buffer(TARGET) + (1 + group * (self.capacity + 1))

    def _rank(self, phase: Phase, at: ExprEmitter) -> tuple[Pointer, Value]:
        """The numbers of the eligible boxes, best first, and how many there are."""
        keys, numbers = (phase.memory(dtype, 2 * self.count + 1) for dtype in (INT32, INT64))
        index, found = (*self.group, self.box.dim), phase.variable(0)
        score, eligible = (self.writer.read(x, index) for x in (self.scores, self.eligible))
        spilled = phase.stack(INT32, 2 * self.lanes)
        for chunk in vector_chunks(phase, self.count, self.lanes):
            here = at.along(self.box, chunk)
            key = sort_key(here.value(score), INT32).splat(self.lanes)
            is_eligible = here.value(eligible).splat(self.lanes)
            is_eligible = is_eligible if chunk.mask is None else is_eligible & chunk.mask
            with phase.if_then(is_eligible.any()):
                spilled.store(key)
                (spilled + self.lanes).store(is_eligible.convert(INT32))
                with phase.repeat(self.lanes) as lane:
                    end = found.get()
                    keys[end], numbers[end] = spilled[lane], chunk.start + lane
                    found.set(end + spilled[self.lanes + lane].convert(INT64))
        phase.call(self.writer.use(Sort(INT32, INT64)), None, keys, numbers, found.get())
        return numbers, found.get()

    def _select(
        self, phase: Phase, at: ExprEmitter, group: Dim, numbers: Pointer, found: Value
    ) -> None:
        limit, max_overlap = (at.value(self.writer.read(x, ())) for x in self.limits)
        corners = [self.writer.read(self.boxes, (self.group[0], self.box.dim, n)) for n in range(4)]
        # The corners and areas of the boxes selected so far.
        kept = [phase.memory(FLOAT32, self.capacity + self.lanes) for _ in range(5)]
        selection, tried, selected = self._slice(phase, group), phase.variable(0), phase.variable(0)
        with phase.while_true() as stop_if:
            rank, end = tried.get(), selected.get()
            stop_if((rank >= found) | (end >= limit))
            tried.set(rank + 1)
            number = phase.as_dim(numbers[rank], self.count)
            box = [at.at({self.box: number}).value(corner) for corner in corners]
            box.append((box[2] - box[0]) * (box[3] - box[1]))
            with phase.if_then(~self._is_suppressed(phase, box, kept, end, max_overlap)):
                for memory, value in zip(kept, box, strict=True):
                    memory[end] = value
                selection[end + 1] = group * self.count + number
                selected.set(end + 1)
        selection[0] = selected.get()

    def _is_suppressed(
        self, phase: Phase, box: list[Value], kept: list[Pointer], end: Value, max_overlap: Value
    ) -> Value:
        first, suppressed = phase.variable(0), phase.variable(0, BOOL)
        with phase.while_true() as stop_if:
            start = first.get()
            stop_if((start >= end) | suppressed.get())
            mask = first_lanes(phase, phase.as_dim(end - start), self.lanes)
            others = [(memory + start).load(self.lanes, mask) for memory in kept]
            height, width = (
                (others[n + 2].min(box[n + 2]) - others[n].max(box[n])).max(0) for n in range(2)
            )
            intersection = height * width
            union = others[4] + box[4] - intersection
            suppressed.set(((intersection / union > max_overlap) & mask).any())
            first.set(start + self.lanes)
        return suppressed.get()

    def _close_gaps(self, phase: Phase) -> None:
        result, total = phase.buffer(TARGET), phase.variable(0)
        with phase.repeat(self.groups) as group:
            selection, end = self._slice(phase, group), total.get()
            count = selection[0]
            with phase.loop(1, count + 1) as offset:
                result[end + offset] = selection[offset]
            total.set(end + count)
        result[0] = total.get()
        # Nothing reads the rest, but no result of a plan holds stale memory.
        with phase.loop(total.get() + 1, self.writer.anchor.size) as offset:
            result[offset] = 0

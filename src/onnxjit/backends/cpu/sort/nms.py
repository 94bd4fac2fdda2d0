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
from onnxjit.ir.primitives.nms import NON_MAX_SUPPRESSION
from onnxjit.passes.schedule.layout import fresh_index


@template(NON_MAX_SUPPRESSION)
class _Suppression:
    """Each task lists its picks after their count, in a stretch of the result that is its own.
    A second phase closes the gaps."""

    def __init__(self, writer: KernelWriter) -> None:
        self.writer, self.room = writer, writer.anchor.attrs["room"]
        self.boxes, self.scores, self.eligible, *self.limits = writer.anchor.inputs
        *self.group_shape, self.count = self.scores.shape
        self.groups = dims.product(self.group_shape)
        self.group, self.box = fresh_index(self.group_shape), Symbol("box", extent=self.count)
        self.lanes = writer.target.lanes(FLOAT32)
        with writer.phase() as phase, phase.tasks(self.groups, self.scores.size * 4) as task:
            at = ExprEmitter.of(phase, self.group, phase.split(task, self.group_shape))
            self._pick(phase, at, task, *self._rank(phase, at))
        with writer.phase() as phase, phase.tasks(1, self.groups):
            self._close_gaps(phase)

    def _stretch(self, phase: Phase, group: Dim) -> Pointer:
        return phase.buffer(TARGET) + (1 + group * (self.room + 1))

    def _rank(self, phase: Phase, at: ExprEmitter) -> tuple[Pointer, Value]:
        """The numbers of the eligible boxes, best first, and how many there are."""
        keys, numbers = (phase.memory(dtype, 2 * self.count + 1) for dtype in (INT32, INT64))
        index, found = (*self.group, self.box.dim), phase.variable(0)
        score, eligible = (self.writer.read(x, index) for x in (self.scores, self.eligible))
        spilled = phase.stack(INT32, 2 * self.lanes)
        for step in vector_chunks(phase, self.count, self.lanes):
            here = at.along(self.box, step)
            key = sort_key(here.value(score), INT32).splat(self.lanes)
            takes = here.value(eligible).splat(self.lanes)
            takes = takes if step.mask is None else takes & step.mask
            with phase.if_then(takes.any()):
                spilled.store(key)
                (spilled + self.lanes).store(takes.convert(INT32))
                with phase.repeat(self.lanes) as lane:
                    end = found.get()
                    keys[end], numbers[end] = spilled[lane], step.start + lane
                    found.set(end + spilled[self.lanes + lane].convert(INT64))
        phase.call(self.writer.use(Sort(INT32, INT64)), None, keys, numbers, found.get())
        return numbers, found.get()

    def _pick(
        self, phase: Phase, at: ExprEmitter, group: Dim, numbers: Pointer, found: Value
    ) -> None:
        limit, most_overlap = (at.value(self.writer.read(x, ())) for x in self.limits)
        corners = [self.writer.read(self.boxes, (self.group[0], self.box.dim, n)) for n in range(4)]
        # The corners and areas of the picks so far.
        kept = [phase.memory(FLOAT32, self.room + self.lanes) for _ in range(5)]
        stretch, tried, picked = self._stretch(phase, group), phase.variable(0), phase.variable(0)
        with phase.while_true() as stop_if:
            place, end = tried.get(), picked.get()
            stop_if((place >= found) | (end >= limit))
            tried.set(place + 1)
            number = phase.as_dim(numbers[place], self.count)
            box = [at.at({self.box: number}).value(corner) for corner in corners]
            box.append((box[2] - box[0]) * (box[3] - box[1]))
            with phase.if_then(~self._is_covered(phase, box, kept, end, most_overlap)):
                for memory, value in zip(kept, box, strict=True):
                    memory[end] = value
                stretch[end + 1] = group * self.count + number
                picked.set(end + 1)
        stretch[0] = picked.get()

    def _is_covered(
        self, phase: Phase, box: list[Value], kept: list[Pointer], end: Value, most_overlap: Value
    ) -> Value:
        first, covered = phase.variable(0), phase.variable(0, BOOL)
        with phase.while_true() as stop_if:
            start = first.get()
            stop_if((start >= end) | covered.get())
            mask = first_lanes(phase, phase.as_dim(end - start), self.lanes)
            others = [(memory + start).load(self.lanes, mask) for memory in kept]
            height, width = (
                (others[n + 2].min(box[n + 2]) - others[n].max(box[n])).max(0) for n in range(2)
            )
            shared = height * width
            covered.set(((shared / (others[4] + box[4] - shared) > most_overlap) & mask).any())
            first.set(start + self.lanes)
        return covered.get()

    def _close_gaps(self, phase: Phase) -> None:
        result, total = phase.buffer(TARGET), phase.variable(0)
        with phase.repeat(self.groups) as group:
            stretch, end = self._stretch(phase, group), total.get()
            count = stretch[0]
            with phase.loop(1, count + 1) as place:
                result[end + place] = stretch[place]
            total.set(end + count)
        result[0] = total.get()
        # Nothing reads the rest, but no result of a plan holds stale memory.
        with phase.loop(total.get() + 1, self.writer.anchor.size) as place:
            result[place] = 0

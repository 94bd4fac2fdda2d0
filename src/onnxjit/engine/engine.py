"""Runs a program segment by segment, and asks a `Jit` for the segments that it lacks."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

from onnxjit.base import forking, progress
from onnxjit.base.settings import Settings
from onnxjit.engine import segment_functions
from onnxjit.engine.segment_functions import SegmentFunction, SlotValues
from onnxjit.engine.segments import CompiledRegion, DeviceRegion, Outline, Segment
from onnxjit.runtime.linker import LinkedPlan, Linker
from onnxjit.runtime.workspace import Workspace

if TYPE_CHECKING:
    from onnxjit.engine.jit import Jit

# For each `pc` at which a segment starts. The one that is tried last is dropped first.
MAX_PLANS = 32
_COMPILED = (CompiledRegion, DeviceRegion)


class LinkedRegion(NamedTuple):
    segment: CompiledRegion
    linked: LinkedPlan


class Engine:
    """`make_jit` is called when a segment is first missing, and `keep` with each new segment."""

    def __init__(
        self,
        outline: Outline,
        settings: Settings,
        make_jit: Callable[[], Jit],
        known: Iterable[Segment] = (),
    ) -> None:
        self.outline = outline
        self.compilations = 0
        self.segments: dict[int, list[Segment]] = {}
        self.regions: dict[int, list[LinkedRegion]] = {}
        self._functions: dict[int, list[SegmentFunction]] = {}
        self.keep: Callable[[Segment], None] = lambda _: None
        self._make_jit = make_jit
        self._jit: Jit | None = None
        self._linker = Linker(settings.threads)
        self._exported = frozenset(outline.outputs)
        self._lock = threading.RLock()
        for segment in known:
            self._add(segment)

    @property
    def jit(self) -> Jit:
        with forking.postponed(), self._lock:
            if self._jit is None:
                self._jit = self._make_jit()
                for segments in self.segments.values():
                    self._jit.learn(segments)
            return self._jit

    @property
    def plan_count(self) -> int:
        return sum(isinstance(x, _COMPILED) for each in list(self.segments.values()) for x in each)

    def compile_ahead(self) -> None:
        """Plan what can be from the declared types. The rest waits for the first call."""
        with forking.postponed(), self._lock:
            for segment in self.jit.plan_ahead():
                self._adopt(segment)

    def run(self, values: SlotValues, workspace: Workspace, pc: int = 0) -> list[Any]:
        """Compute the outputs from the slots at `pc`, whose arrays are in native form."""
        functions, end = self._functions, self.outline.end
        while pc != end:
            tried = functions.get(pc, _NONE)
            for run in tried:
                next_pc = run(values, workspace)
                if next_pc is not None:
                    break
            else:
                next_pc = self._run_new(pc, tried, values, workspace)
            pc = next_pc
        # Unlike `values[slot]`, `pop` leaves a result on the GPU where it is.
        return [values.pop(slot) for slot in self.outline.outputs]

    def _run_new(
        self, pc: int, tried: list[SegmentFunction], values: SlotValues, workspace: Workspace
    ) -> int:
        workspace.check_running()
        with progress.compiling(), forking.postponed(), self._lock:
            if self._functions.get(pc, _NONE) is not tried:
                return pc  # Another thread may have made what we need while we waited.
            run = self._adopt(self.jit.plan(pc, values))
        next_pc = run(values, workspace)
        assert next_pc is not None, "a plan refused the inputs that it was traced with"
        return next_pc

    def _adopt(self, segment: Segment) -> SegmentFunction:
        run = self._add(segment)
        self.compilations += isinstance(segment, _COMPILED)
        self.keep(segment)
        return run

    def _add(self, segment: Segment) -> SegmentFunction:
        """Lists are replaced, never changed, since running calls read them without the lock."""
        pc = segment.pc
        segments = [segment, *self.segments.get(pc, ())][:MAX_PLANS]
        regions = [each for each in self.regions.get(pc, ()) if each.segment in segments]
        if isinstance(segment, CompiledRegion):
            linked = self._linker.link(segment.plan)
            regions.insert(0, LinkedRegion(segment, linked))
            run = segment_functions.link_region(segment, linked)
        elif isinstance(segment, DeviceRegion):
            from onnxjit.engine.devices import link_device  # A warm start must not load the IR.

            run = link_device(segment, self._exported)
        else:
            run = segment_functions.link_host(segment, self._exported)
        run = segment_functions.with_fractions(segment, run)
        pairs = zip(segments, [run, *self._functions.get(pc, ())], strict=False)
        ordered = sorted(pairs, key=lambda pair: _trial_order(pair[0]))
        self.segments[pc] = [each for each, _ in ordered]
        self.regions[pc] = sorted(regions, key=lambda each: _trial_order(each.segment))
        self._functions[pc] = [each for _, each in ordered]
        return run


def _trial_order(segment: Segment) -> tuple[bool, int]:
    """A segment that serves more inputs is slower, so it is tried after the others."""
    return not isinstance(segment, _COMPILED), segment.generality


_NONE: list[SegmentFunction] = []

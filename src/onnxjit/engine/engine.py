"""Runs a program stage by stage, and asks a planner for the stages that it lacks."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

from onnxjit.base import forking, progress
from onnxjit.base.settings import Settings
from onnxjit.engine import segment_functions
from onnxjit.engine.segment_functions import SegmentFunction, Values
from onnxjit.engine.segments import CompiledRegion, DeviceRegion, Outline, Segment
from onnxjit.runtime.linker import LinkedPlan, Linker
from onnxjit.runtime.workspace import Workspace

if TYPE_CHECKING:
    from onnxjit.engine.jit import Jit

# For each place where a stage starts. The one that is tried last is dropped first.
MAX_PLANS = 32
_COMPILED = (CompiledRegion, DeviceRegion)


class LinkedRegion(NamedTuple):
    stage: CompiledRegion
    linked: LinkedPlan


class Engine:
    """`make_planner` is called when a stage is first missing, and `keep` with each new stage."""

    def __init__(
        self,
        outline: Outline,
        settings: Settings,
        make_planner: Callable[[], Jit],
        known: Iterable[Segment] = (),
    ) -> None:
        self.outline = outline
        self.compilations = 0
        self.stages: dict[int, list[Segment]] = {}
        self.regions: dict[int, list[LinkedRegion]] = {}
        self._runs: dict[int, list[SegmentFunction]] = {}
        self.keep: Callable[[Segment], None] = lambda _: None
        self._make_planner = make_planner
        self._planner: Jit | None = None
        self._linker = Linker(settings.threads)
        self._exported = frozenset(outline.outputs)
        self._lock = threading.RLock()
        for stage in known:
            self._add(stage)

    @property
    def planner(self) -> Jit:
        with forking.postponed(), self._lock:
            if self._planner is None:
                self._planner = self._make_planner()
                for stages in self.stages.values():
                    self._planner.learn(stages)
            return self._planner

    @property
    def plan_count(self) -> int:
        return sum(isinstance(x, _COMPILED) for each in list(self.stages.values()) for x in each)

    def compile_ahead(self) -> None:
        """Plan what can be from the declared types. The rest waits for the first call."""
        with forking.postponed(), self._lock:
            for stage in self.planner.plan_ahead():
                self._adopt(stage)

    def run(self, values: Values, workspace: Workspace, position: int = 0) -> list[Any]:
        """Compute the outputs from the slots at `position`, whose arrays are in native form."""
        runs, end = self._runs, self.outline.end
        while position != end:
            tried = runs.get(position, _NONE)
            for run in tried:
                following = run(values, workspace)
                if following is not None:
                    break
            else:
                following = self._run_new(position, tried, values, workspace)
            position = following
        # Unlike a read, this leaves a result on the GPU where it is.
        return [values.pop(slot) for slot in self.outline.outputs]

    def _run_new(
        self, position: int, tried: list[SegmentFunction], values: Values, workspace: Workspace
    ) -> int:
        workspace.check_running()
        with progress.compiling(), forking.postponed(), self._lock:
            if self._runs.get(position, _NONE) is not tried:
                return position  # Another thread may have made what we need while we waited.
            run = self._adopt(self.planner.plan(position, values))
        following = run(values, workspace)
        assert following is not None, "a plan refused the inputs that it was traced with"
        return following

    def _adopt(self, stage: Segment) -> SegmentFunction:
        run = self._add(stage)
        self.compilations += isinstance(stage, _COMPILED)
        self.keep(stage)
        return run

    def _add(self, stage: Segment) -> SegmentFunction:
        """Lists are replaced, never changed, since running calls read them without the lock."""
        position = stage.position
        stages = [stage, *self.stages.get(position, ())][:MAX_PLANS]
        regions = [each for each in self.regions.get(position, ()) if each.stage in stages]
        if isinstance(stage, CompiledRegion):
            linked = self._linker.link(stage.plan)
            regions.insert(0, LinkedRegion(stage, linked))
            run = segment_functions.link_region(stage, linked)
        elif isinstance(stage, DeviceRegion):
            from onnxjit.engine.devices import link_device  # A warm start must not load the IR.

            run = link_device(stage, self._exported)
        else:
            run = segment_functions.link_host(stage, self._exported)
        run = segment_functions.with_fractions(stage, run)
        pairs = zip(stages, [run, *self._runs.get(position, ())], strict=False)
        ordered = sorted(pairs, key=lambda pair: _breadth(pair[0]))
        self.stages[position] = [each for each, _ in ordered]
        self.regions[position] = sorted(regions, key=lambda each: _breadth(each.stage))
        self._runs[position] = [each for _, each in ordered]
        return run


def _breadth(stage: Segment) -> tuple[bool, int]:
    """A stage that serves more inputs is slower, so it must not hide the others."""
    return not isinstance(stage, _COMPILED), stage.generality


_NONE: list[SegmentFunction] = []

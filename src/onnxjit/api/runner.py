"""Runs an engine: lends workspaces to calls, and goes straight to native code where it can."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from onnxjit.api.profiling import Profiler, ProfilingWorkspace
from onnxjit.runtime.devices import Destination, DeviceValues
from onnxjit.runtime.linker import LinkedPlan
from onnxjit.runtime.workspace import Workspace

if TYPE_CHECKING:
    from onnxjit.api.options import RunOptions
    from onnxjit.base.signature import ValueInfo
    from onnxjit.engine.engine import Engine, LinkedRegion
    from onnxjit.engine.segment_functions import SlotValues
    from onnxjit.engine.segments import CompiledRegion
    from onnxjit.runtime.thread_pool import Workers

Bound = Mapping[int, Destination]  # By the number of the output.
_SHRINK = "memory.enable_memory_arena_shrinkage"


class FastPath(NamedTuple):
    """A plan that reads every input. Its native guards admit only valid feeds."""

    linked: LinkedPlan
    inputs: list[str]
    order: list[int] | None  # Of the model's outputs among the plan's; None if they agree.
    unfinished: CompiledRegion | None = None  # Set if more segments follow it.


class Runner:
    def __init__(
        self,
        engine: Engine,
        threads: int,
        workers: Workers,
        profiler: Profiler | None,
        *,
        keep_memory: bool,
        has_device: bool = False,
    ) -> None:
        self.engine = engine
        self._threads, self._workers = threads, workers
        self._profiler = profiler
        self._keep_memory, self._has_device = keep_memory, has_device
        self._idle: list[Workspace] = []
        self._find_fast_paths()

    def try_shortcut(self, feed: Mapping[str, Any]) -> list[Any] | None:
        """Run the caller's own arrays, unchecked. Returns None unless they suit a plan as is."""
        for linked, inputs, order, unfinished in self._fast_paths:
            try:
                arrays = [feed[name] for name in inputs]
                if len(feed) != len(inputs):
                    return None
                workspace = self._idle.pop()
            except (LookupError, TypeError):
                return None
            results = workspace.call(linked, arrays)
            if unfinished and results is not None:
                values = dict(zip(unfinished.outputs, results, strict=False))
                if len(unfinished.dead) < len(arrays):
                    values.update(zip(unfinished.inputs, arrays, strict=False))
                results = self.engine.run(values, workspace, unfinished.next_pc)
            self._idle.append(workspace)
            if results is not None:
                return results if order is None else [results[number] for number in order]
        return None

    def run(
        self, feed: Mapping[str, Any], options: RunOptions | None, bound: Bound | None = None
    ) -> list[Any]:
        """Compute every output from a checked feed."""
        if self._profiler is None:
            return self._run(feed, options, bound)
        with self._profiler.span("run"):
            return self._run(feed, options, bound)

    def _run(
        self, feed: Mapping[str, Any], options: RunOptions | None, bound: Bound | None
    ) -> list[Any]:
        values: SlotValues = {slot: feed.get(x.name) for x, slot in self.engine.outline.inputs}
        if self._has_device:
            outputs = self.engine.outline.outputs
            values = DeviceValues(values, {outputs[n]: where for n, where in (bound or {}).items()})
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = self._new_workspace()
        # After an exception the workspace is not returned, because its state is undefined.
        if options is None:
            results = self.engine.run(values, workspace)
        else:
            with options.watching(workspace):
                results = self.engine.run(values, workspace)
        if options is not None and options.config.get(_SHRINK):
            self._idle.clear()
        elif self._keep_memory:
            self._idle.append(workspace)
        if self._compilations != self.engine.compilations:
            self._find_fast_paths()
        return results

    def _new_workspace(self) -> Workspace:
        if self._profiler is None:
            workspace = Workspace(self._threads)
        else:
            workspace = ProfilingWorkspace(self._threads, self._profiler)
        workspace.assign(self._workers)
        return workspace

    def _find_fast_paths(self) -> None:
        self._compilations = self.engine.compilations
        found = map(self._fast_path, self.engine.regions.get(0, ()))
        self._fast_paths = [] if self._profiler else [path for path in found if path]

    def _fast_path(self, entry: LinkedRegion) -> FastPath | None:
        (region, linked), outline = entry, self.engine.outline
        inputs: dict[int | None, ValueInfo] = {slot: value for value, slot in outline.inputs}
        outputs = outline.outputs
        if set(region.inputs) != inputs.keys():
            return None
        for slot, port in zip(region.inputs, linked.plan.inputs, strict=True):
            shape = inputs[slot].type.shape
            if shape is not None and len(shape) != port.rank:
                return None  # A scalar that was fed as [1]: the plan may admit other lengths.
        names = [inputs[slot].name for slot in region.inputs]
        if region.next_pc != outline.end:
            return FastPath(linked, names, None, region)
        order = [region.outputs.index(slot) for slot in outputs]
        return FastPath(linked, names, None if order == sorted(order) else order)

"""Times each kernel and each host operator of a session's runs."""

from __future__ import annotations

import json
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import numpy as np

from onnxjit.base.dtypes import Array
from onnxjit.base.errors import Fail
from onnxjit.frontend.extensions import CPU, CUDA
from onnxjit.runtime import memory
from onnxjit.runtime.abi import CallContext, ProfileField
from onnxjit.runtime.linker import LinkedPlan
from onnxjit.runtime.plan import Launch
from onnxjit.runtime.workspace import Workspace

# Later events are dropped, so that a profile that is never ended cannot fill the memory.
_MAX_EVENTS = 1_000_000


@dataclass(frozen=True, slots=True)
class Event:
    """Times are in nanoseconds. The launches of a kernel in a compiled loop make one event."""

    kind: str  # "run", "host", or the primitive that leads the kernel.
    origins: tuple[str, ...]  # The model's nodes that it computes.
    start: int
    duration: int
    thread: int
    command: int = 0  # The number of its command, which tells apart the kernels of one plan.
    launches: int = 1
    operations: int = 0  # Multiplications and additions of matrix products and convolutions.
    title: str = ""  # The one of `origins` that leads the kernel, or a device's provider.


class Profiler:
    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self.start_time = time.time_ns()
        self.events: list[Event] = []
        self.active = True
        self._zero = time.perf_counter_ns()

    def now(self) -> int:
        return time.perf_counter_ns() - self._zero

    def record(self, event: Event) -> None:
        if self.active and len(self.events) < _MAX_EVENTS:
            self.events.append(event)

    @contextmanager
    def span(self, kind: str, title: str = "", origins: tuple[str, ...] = ()) -> Iterator[None]:
        start = self.now()
        yield
        duration, thread = self.now() - start, threading.get_native_id()
        self.record(Event(kind, origins, start, duration, thread, title=title))

    def finish(self) -> str:
        """Stop, write a Chrome trace, and return its path."""
        self.active = False
        path = f"{self._prefix}_{datetime.now():%Y-%m-%d_%H-%M-%S_%f}_{os.getpid()}.json"
        try:
            with open(path, "w", encoding="utf-8") as file:
                json.dump(chrome_trace(self.events), file)
        except OSError as error:
            raise Fail(f'cannot write the profile "{path}": {error.strerror}') from None
        self.events = []
        return path


class ProfilingWorkspace(Workspace):
    def __init__(self, threads: int, profiler: Profiler) -> None:
        super().__init__(threads)
        self.profiler = profiler

    def call(self, linked: LinkedPlan, arrays: Sequence[Any]) -> list[Array] | None:
        commands = linked.plan.commands
        counters = np.zeros((len(commands), len(ProfileField)), np.int64)
        self.context[CallContext.PROFILE] = memory.address(counters)
        start, thread = self.profiler.now(), threading.get_native_id()
        try:
            results = super().call(linked, arrays)
        finally:
            self.context[CallContext.PROFILE] = 0
        for number, (command, counted) in enumerate(zip(commands, counters.tolist(), strict=True)):
            if isinstance(command, Launch) and counted[ProfileField.LAUNCHES]:
                event = Event(
                    kind=command.kind,
                    origins=command.origins,
                    start=start,
                    duration=counted[ProfileField.NANOSECONDS],
                    thread=thread,
                    command=number,
                    launches=counted[ProfileField.LAUNCHES],
                    operations=counted[ProfileField.OPERATIONS],
                    title=command.title,
                )
                self.profiler.record(event)
                start += event.duration
        return results

    def call_host(
        self,
        origin: str,
        function: Callable[..., Any],
        inputs: Sequence[Any],
        nodes: tuple[str, ...] = (),
    ) -> Any:
        with self.profiler.span("host", origin, nodes or (origin,)):
            return function(*inputs)


def split_origin(origin: str) -> tuple[str, str]:
    """The name and the operator of a node that is described as `node "name" (Operator)`."""
    name, found, operator = origin.rpartition('" (')
    if not found:
        return origin, "Identity"  # The copy of an output, or of a branch's result.
    return name.rpartition('node "')[2], operator.removesuffix(")")


def chrome_trace(events: Iterable[Event]) -> list[dict[str, Any]]:
    """The events in the trace format of Chrome and Perfetto, with onnxruntime's field names."""
    return [
        {"ph": "X", "pid": os.getpid(), "tid": event.thread}
        | {"ts": event.start / 1000, "dur": event.duration / 1000}
        | _describe(event)
        for event in events
    ]


def _describe(event: Event) -> dict[str, Any]:
    if event.kind == "run":
        return {"cat": "Session", "name": "model_run", "args": {}}
    nodes = [split_origin(origin) for origin in event.origins] or [(event.kind, event.kind)]
    details = {
        "op_name": "+".join(dict.fromkeys(operator for _, operator in nodes)),
        "provider": CUDA if event.title == CUDA else CPU,
        "kernel": event.kind,
        "nodes": list(event.origins),
        "launches": event.launches,
    }
    name = split_origin(event.title or event.kind)[0]
    return {"cat": "Node", "name": f"{name}_kernel_time", "args": details}

"""Compiles in a child process, so that the parent keeps its GIL and outlives a crash of LLVM.

The two exchange records over pipes. A child holds one model at a time. Starting Python takes longer
than compiling a small model, so a model without a child takes over an idle one. A child leaves when
it has been idle for a while, which gives its memory back.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
import queue
import threading
import weakref
from collections.abc import Container, Mapping
from typing import Any

import numpy as np

from onnxjit.base import dtypes
from onnxjit.base.channel import Channel, pipes_to_parent
from onnxjit.base.dtypes import Array
from onnxjit.base.errors import EngineError, OnnxJitError, translated
from onnxjit.base.interruptions import is_interruption
from onnxjit.base.processes import Child
from onnxjit.base.settings import Settings
from onnxjit.engine.cache.records import RecordReader, RecordWriter
from onnxjit.engine.segments import Segment
from onnxjit.frontend.load.graph import Model
from onnxjit.frontend.trace.hints import CompileRequest, Deferred, NeedsHost, TensorSpec
from onnxjit.ir.analysis.shape_values import MAX_ELEMENTS
from onnxjit.runtime import memory
from onnxjit.runtime.abi import ALIGNMENT

_IDLE_SECONDS = 10
# The idle children, by the compiler whose model each holds. One ends with that compiler.
_IDLE: weakref.WeakKeyDictionary[ChildCompiler, Child] = weakref.WeakKeyDictionary()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_IDLE.clear)


class ChildCompiler:
    """Stands in for a `RegionCompiler`, and serves one request at a time."""

    def __init__(self, model: Model, settings: Settings, config: Mapping[str, str]) -> None:
        self._task = model, settings, dict(config)
        self._blobs: dict[str, Array] = {}  # So that plans share their weights.

    def __call__(self, request: CompileRequest) -> Segment | NeedsHost:
        values = {slot: _summary(value) for slot, value in request.values.items()}
        request = dataclasses.replace(request, values=values, shape_hints=dict(request.shape_hints))
        answer = None
        while answer is None:
            answer = self._ask(request)
        if isinstance(answer, tuple):
            error, detail = answer
            raise error(detail)
        return answer

    def _ask(self, request: CompileRequest) -> Any:
        """Returns None if a child from an earlier request is gone: idle, or killed meanwhile."""
        own = _IDLE.pop(self, None)
        child, is_new = (own, False) if own else _find_child()
        channel = Channel(child.answers, child.requests, memory.allocate)
        try:
            if not own:
                sent = _send(channel, self._task)
                # The child need not send back a weight that generated code can use where it lies.
                aligned = {n: x for n, x in sent.items() if memory.address(x) % ALIGNMENT == 0}
                self._blobs.update(aligned)
                _send(channel, list(self._blobs))
            _send(channel, request)
            answer = _receive(channel, self._blobs)
        except BaseException as error:
            if not isinstance(error, EOFError | OSError) or is_interruption(error):
                child.process.kill()
                raise
            status = child.process.wait()
            if is_new:
                how = f"was killed by signal {-status}" if status < 0 else f"exited with {status}"
                raise EngineError(f"the compiler's process {how}") from None
            return None
        _IDLE[self] = child
        return answer


def _find_child() -> tuple[Child, bool]:
    """Also tells whether the child is new."""
    with contextlib.suppress(KeyError):
        return _IDLE.popitem()[1], False
    try:
        return Child(__name__), True
    except OSError as error:
        raise EngineError(f"cannot start the compiler's process: {error}") from None


def _summary(value: Any) -> Array | TensorSpec | None:
    """As much of a value as a trace can look at."""
    if not isinstance(value, np.ndarray):
        return value if isinstance(value, TensorSpec) else None
    if value.size <= MAX_ELEMENTS and not value.dtype.hasobject:
        return value
    return TensorSpec(dtypes.from_numpy(value.dtype), value.shape)


def _send(channel: Channel, value: Any, known: Container[str] = ()) -> dict[str, Array]:
    """Leaves out the `known` blobs, and returns those that it sent."""
    writer = RecordWriter(value, known)
    channel.send(*writer.parts())
    return writer.blobs


def _receive(channel: Channel, blobs: dict[str, Array]) -> Any:
    """`blobs` supplies those that the sender left out, and gains the new ones."""
    record = RecordReader(np.frombuffer(channel.receive(), np.uint8))
    blobs.update(record.blobs)
    return record.value(blobs.__getitem__)


def _serve() -> None:
    channel = Channel(*pipes_to_parent(), memory.allocate)
    requests: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def listen() -> None:
        with contextlib.suppress(EOFError):
            while True:
                requests.put(_receive(channel, {}))
        os._exit(0)  # The parent is gone, so a compilation under way is of no use.

    threading.Thread(target=listen, daemon=True).start()
    from onnxjit.engine.compiling import RegionCompiler
    from onnxjit.frontend import ops
    from onnxjit.frontend.program.builder import build_program

    ops.load_all()  # While the model is still arriving.

    with contextlib.suppress(queue.Empty, BrokenPipeError):
        request = requests.get()
        while True:
            if not isinstance(request, CompileRequest):  # Another model takes over this child.
                model, settings, config = request
                known = set(requests.get())
                compile_region = RegionCompiler(build_program(model, None, config), settings)
                request = requests.get()
            answer: Any
            try:
                answer = compile_region(request)
            except Exception as error:
                ours = error if isinstance(error, OnnxJitError | Deferred) else translated(error)
                answer = type(ours), ours.detail if isinstance(ours, OnnxJitError) else ""
            known.update(_send(channel, answer, known))
            request = requests.get(timeout=_IDLE_SECONDS)
    os._exit(0)


if __name__ == "__main__":
    _serve()

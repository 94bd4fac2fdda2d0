"""Traces a region, and hands it to the back end of its provider."""

from __future__ import annotations

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from onnxjit.backends.cpu.compiler import Compiler
from onnxjit.base.settings import Settings
from onnxjit.engine.providers import compile_for_provider
from onnxjit.engine.segments import CompiledRegion, DeviceRegion, HostCall, Segment
from onnxjit.frontend.extensions import DeviceProvider
from onnxjit.frontend.program.instructions import Program
from onnxjit.frontend.trace import tracer
from onnxjit.frontend.trace.hints import CompileRequest, NeedsHost, TensorSpec
from onnxjit.ir.primitives.views import hints

# The compiler holds the GIL anyway, and its caches are shared by all sessions.
_COMPILING = threading.RLock()
_YOUNG_OBJECTS = 30_000


@contextmanager
def _collecting_rarely() -> Iterator[None]:
    """A compilation makes millions of objects. Collecting as usual would take a tenth of it."""
    usual = gc.get_threshold()
    gc.set_threshold(usual[0] and max(usual[0], _YOUNG_OBJECTS), *usual[1:])
    try:
        yield
    finally:
        gc.set_threshold(*usual)


class RegionCompiler:
    def __init__(self, program: Program, settings: Settings) -> None:
        self._program = program
        self._compiler = Compiler(settings)

    def __call__(self, request: CompileRequest) -> Segment | NeedsHost:
        with _COMPILING, _collecting_rarely():
            trace = tracer.trace(self._program, request)
            if isinstance(trace, NeedsHost):
                return trace
            outputs = zip(trace.outputs, trace.region.outputs, strict=True)
            specs = {slot: TensorSpec(x.dtype, hints(x.shape)) for slot, x in outputs}
            fields: dict[str, Any] = {
                "pc": request.pc,
                "inputs": trace.inputs,
                "outputs": trace.outputs,
                "next_pc": trace.next_pc,
                "fractions": trace.fractions,
                "shape_hints": trace.shape_hints,
                "answers": trace.answers,
                "output_specs": specs,
            }
            if isinstance(device := trace.provider, DeviceProvider):
                run = device.compile(trace.region)
                return DeviceRegion(region=trace.region, function=run, origin=device.name, **fields)
            if trace.provider:
                function = compile_for_provider(trace.provider, trace.region)
                return HostCall(function=function, origin=trace.provider.name, **fields)
            return CompiledRegion(plan=self._compiler.compile(trace.region), **fields)

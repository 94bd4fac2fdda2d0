"""Turns a phase into PTX, and has the driver compile that for its GPU."""

from __future__ import annotations

from functools import lru_cache
from weakref import WeakValueDictionary

import xxhash

from onnxjit.backends.cuda.device import driver
from onnxjit.backends.cuda.device.driver import Device
from onnxjit.backends.cuda.kernels.phase import NVPTX, Phase
from onnxjit.codegen.llvm.object_code import assembly
from onnxjit.passes.dump import Dump


class GpuFunction:
    def __init__(self, device: Device, ptx_text: str, name: str) -> None:
        module = int(driver.call("cuModuleLoadData", ptx_text.encode() + b"\0"))
        device.when_dropped(self, driver.call, "cuModuleUnload", module)
        self.handle = int(driver.call("cuModuleGetFunction", module, name.encode()))


_loaded: WeakValueDictionary[tuple[Device, str], GpuFunction] = WeakValueDictionary()


@lru_cache(512)
def ptx(text: str) -> str:
    return assembly(text, NVPTX)


def _stem(name: str, text: str) -> str:
    return f"{name}-{xxhash.xxh32_hexdigest(text.encode())}"


def source(phase: Phase) -> str:
    """Where a dump has this phase, as FILE:FUNCTION."""
    name = phase.function.name
    return f"{_stem(name, str(phase.module.llvm))}.ll:{name}"


def load(phase: Phase, device: Device, dump: Dump) -> GpuFunction:
    """Equal phases share one function, in all sessions. Call it with the device current."""
    text, name = str(phase.module.llvm), phase.function.name
    ptx_text = ptx(text)
    stem = _stem(name, text)
    dump.write(f"{stem}.ll", lambda: text)
    dump.write(f"{stem}.ptx", lambda: ptx_text)
    function = _loaded.get((device, ptx_text))
    if function is None:
        function = _loaded[device, ptx_text] = GpuFunction(device, ptx_text, name)
    return function

"""A GPU on the host, for tests. It checks our indexing, partitioning and transfers."""

import gc
from contextlib import contextmanager
from functools import cache

import pytest

from onnxjit.backends.cuda import execution
from onnxjit.backends.cuda.device import driver, memory, modules
from onnxjit.backends.cuda.libraries import loading
from onnxjit.backends.cuda.libraries.cublas import CUBLAS
from onnxjit.backends.cuda.libraries.cudnn import CUDNN
from tests.cuda.emulator.device import Driver
from tests.cuda.emulator.fakes import Cublas, Cudnn
from tests.cuda.emulator.threads import Processor

SOURCES = {}  # All the PTX of this process, with the LLVM IR that it came from.


@cache
def _device():
    emulated = Driver(Processor(), SOURCES)
    return emulated, {"cublas": Cublas(emulated).exports, "cudnn": Cudnn(emulated).exports}


def _forget():
    driver._function.cache_clear()
    driver.device.cache_clear()


@contextmanager
def emulation():
    """Everything made on this device must be dropped before the block ends."""
    emulated, exports = _device()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(driver, "api", lambda: emulated)
        patch.setattr(loading, "find", exports.__getitem__)
        for library in (CUBLAS, CUDNN):
            patch.setattr(library, "functions", {})
        _note_sources(patch)
        _note_bounds(patch, emulated)
        _forget()
        try:
            yield emulated
        finally:
            gc.collect()
            _forget()


def _note_sources(patch):
    translate = modules.ptx

    def ptx(text):
        code = translate(text)
        SOURCES[code] = text
        return code

    patch.setattr(modules, "ptx", ptx)


def _note_bounds(patch, emulated):
    """The driver sees whole allocations. Kernels are held to the buffers that lie in them."""
    allocate, place, run = (
        memory.MemoryPool.allocate,
        execution._BoundPlan._place,
        execution.Executable._run,
    )

    def allow(block, ranges):
        valid = emulated.bytes_at(block.address, block.size, valid=True)
        valid[:] = 0
        for start, size in ranges:
            # A load that does not change in a loop of no iterations may read an empty buffer.
            valid[start : start + (size or 16)] = 1

    def allocate_exactly(pool, size, **keywords):
        block = allocate(pool, size, **keywords)
        allow(block, [(0, size)])
        return block

    def place_exactly(bound, sizes):
        place(bound, sizes)
        vars(bound).setdefault("ranges", []).extend((bound.offsets[c], sizes[c]) for c in sizes)

    def run_in_bounds(executable, bound, *arguments):
        allow(executable._stream.arena(bound.end), bound.ranges)
        run(executable, bound, *arguments)

    patch.setattr(memory.MemoryPool, "allocate", allocate_exactly)
    patch.setattr(execution._BoundPlan, "_place", place_exactly)
    patch.setattr(execution.Executable, "_run", run_in_bounds)

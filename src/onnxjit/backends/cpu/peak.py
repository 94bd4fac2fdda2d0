"""Measures the limits of this machine. They drift with its load, so measure them in each run."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from onnxjit.base.dtypes import FLOAT32, INT64
from onnxjit.codegen.isa import target as targets
from onnxjit.codegen.llvm.builder import Address, Builder, Module
from onnxjit.codegen.llvm.object_code import assemble
from onnxjit.passes.dump import Dump
from onnxjit.runtime import memory, native

# Enough independent sums to fill two pipelines, and few enough for 16 registers.
_SUMS = 12
_STEPS = 4_000_000
# Past every cache, and read as several streams, which is how a core reads fastest.
_READ_BYTES = 256 << 20
_STREAMS = 4


def float32_operations(threads: int) -> float:
    """Multiplications and additions per second."""
    lanes = targets.current().lanes(FLOAT32)
    buffers = [memory.allocate(1 << 10) for _ in range(threads)]
    for buffer in buffers:
        buffer[:] = 0
    seconds = _time_threads(lambda n: _functions()[0](memory.address(buffers[n]), _STEPS), threads)
    return 2 * _SUMS * lanes * _STEPS * threads / seconds


def read_bandwidth(threads: int) -> float:
    """Bytes per second from main memory."""
    block, share = memory.allocate(_READ_BYTES), _READ_BYTES // threads >> 12 << 12
    block[:] = 0
    start, floats = memory.address(block), share // FLOAT32.itemsize
    seconds = _time_threads(
        lambda n: _functions()[1](start + n * share, floats // _STREAMS), threads
    )
    return share * threads / seconds


def _time_threads(function: Callable[[int], None], threads: int) -> float:
    _functions()
    times = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(3):
            start = time.perf_counter()
            list(pool.map(function, range(threads)))
            times.append(time.perf_counter() - start)
    return min(times)


@cache
def _functions() -> list[Any]:
    module = Module(targets.current())
    lanes = module.target.lanes(FLOAT32)
    with Builder(module, "multiply", [Address(FLOAT32), INT64]) as code:
        data, steps = code.arguments
        factor = data.load(lanes)
        sums = [code.variable((data + n * lanes).load(lanes)) for n in range(_SUMS)]
        with code.loop(0, steps):
            for total in sums:
                total.set(total.get().fma(factor, factor))
        for number, total in enumerate(sums):
            (data + number * lanes).store(total.get())
    with Builder(module, "read", [Address(FLOAT32), INT64]) as code:
        data, length = code.arguments
        sums = [code.variable(data.load(lanes)) for _ in range(_STREAMS)]
        with code.loop(0, length, lanes) as offset:
            for number, total in enumerate(sums):
                total.set(total.get() + (data + (length * number + offset)).load(lanes))
        for number, total in enumerate(sums):
            (data + number * lanes).store(total.get())
    jit, builder = native.create_jit(), llvm.JITLibraryBuilder()
    builder.add_object_img(assemble(module, "peak", Dump()).code)
    library = builder.export_symbol("multiply").export_symbol("read").link(jit, "peak")
    native.keep_forever((jit, library))
    prototype = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)
    return [prototype(library[name]) for name in ("multiply", "read")]

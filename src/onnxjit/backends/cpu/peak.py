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

# Enough independent accumulators to fill two pipelines, and few enough for 16 registers.
_ACCUMULATORS = 12
_ITERATIONS = 4_000_000
# Past every cache, and read as several streams, which is how a core reads fastest.
_READ_BYTES = 256 << 20
_STREAMS = 4
_PAGE_BYTES = 4096


def float32_operations(threads: int) -> float:
    """Floating-point operations per second. A multiply-add counts as two."""
    lanes = targets.current().lanes(FLOAT32)
    buffers = [memory.allocate(1 << 10) for _ in range(threads)]
    for buffer in buffers:
        buffer[:] = 0
    seconds = _time_threads(
        lambda n: _functions()[0](memory.address(buffers[n]), _ITERATIONS), threads
    )
    return 2 * _ACCUMULATORS * lanes * _ITERATIONS * threads / seconds


def read_bandwidth(threads: int) -> float:
    """Bytes per second from main memory."""
    block = memory.allocate(_READ_BYTES)
    share = _READ_BYTES // threads // _PAGE_BYTES * _PAGE_BYTES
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
    with Builder(module, "multiply", [Address(FLOAT32), INT64]) as builder:
        data, iterations = builder.arguments
        factor = data.load(lanes)
        accumulators = [
            builder.variable((data + n * lanes).load(lanes)) for n in range(_ACCUMULATORS)
        ]
        with builder.loop(0, iterations):
            for accumulator in accumulators:
                accumulator.set(accumulator.get().fma(factor, factor))
        for number, accumulator in enumerate(accumulators):
            (data + number * lanes).store(accumulator.get())
    with Builder(module, "read", [Address(FLOAT32), INT64]) as builder:
        data, length = builder.arguments
        accumulators = [builder.variable(data.load(lanes)) for _ in range(_STREAMS)]
        with builder.loop(0, length, lanes) as offset:
            for number, accumulator in enumerate(accumulators):
                accumulator.set(accumulator.get() + (data + (length * number + offset)).load(lanes))
        for number, accumulator in enumerate(accumulators):
            (data + number * lanes).store(accumulator.get())
    jit, linker = native.create_jit(), llvm.JITLibraryBuilder()
    linker.add_object_img(assemble(module, "peak", Dump()).code)
    library = linker.export_symbol("multiply").export_symbol("read").link(jit, "peak")
    native.keep_forever((jit, library))
    prototype = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)
    return [prototype(library[name]) for name in ("multiply", "read")]

"""The executor and the thread pool need only the C library, so any host can run a plan."""

import ctypes
import sys
import threading
import time
from functools import cache
from unittest import mock

import llvmlite.binding as llvm
import numpy as np
import pytest

import onnxjit
from onnxjit.backends.cpu.native.c_interface import executor_module
from onnxjit.codegen.isa import target as targets
from onnxjit.codegen.llvm.object_code import assemble
from onnxjit.passes.dump import Dump
from onnxjit.runtime import abi, memory, native
from onnxjit.runtime.abi import (
    ArgumentSlot,
    CallContext,
    CallResult,
    PoolField,
    Status,
    WorkerField,
)
from onnxjit.runtime.linker import Linker
from tests.compilation import normal
from tests.support import assert_close, parse

C_LIBRARY = {
    "memcpy",
    "clock_gettime",
    "sched_yield",
    "pthread_create",
    "pthread_detach",
    "pthread_mutex_init",
    "pthread_mutex_lock",
    "pthread_mutex_unlock",
    "pthread_cond_init",
    "pthread_cond_wait",
    "pthread_cond_signal",
}
THREADS = 3
UP, DOWN = normal(64, 512) / 8, normal(512, 20) / 8
NETWORK = parse(
    "g (float[N, 64] x) => (float[] y) { a = MatMul(x, up)  b = Relu(a)  y = MatMul(b, down) }",
    up=UP,
    down=DOWN,
)
_ELF_SYMBOL = np.dtype("<u4, u1, u1, <u2, V16")  # Its name, binding, visibility, section, place.


def executor_code(target):
    return assemble(executor_module(target), "executor", Dump()).code


def imports_and_exports(code):
    file = llvm.ObjectFileRef.from_data(code)
    tables = (b".symtab", b".strtab")
    sections = {each.name(): each.data() for each in file.sections() if each.name() in tables}
    imports, exports = set(), set()
    for start, binding, _, section, _ in np.frombuffer(sections[b".symtab"], _ELF_SYMBOL).tolist():
        if binding >> 4:  # It is not local.
            name = sections[b".strtab"][start:].partition(b"\0")[0].decode()
            (exports if section else imports).add(name)
    return imports, exports


@pytest.mark.skipif(sys.platform != "linux", reason="it reads ELF objects")
@pytest.mark.parametrize("target", [targets.current(), targets.NEON], ids=["host", "neon"])
def test_the_executor_needs_only_the_c_library(target):
    assert imports_and_exports(executor_code(target)) == (C_LIBRARY, {*abi.EXPORTS})


class Executor:
    """Linked apart from the launcher, with a pool of its own."""

    def __init__(self):
        builder = llvm.JITLibraryBuilder().add_current_process()
        builder.add_object_img(executor_code(targets.current()))
        for name in abi.EXPORTS:
            builder.export_symbol(name)
        self.jit = native.create_jit()
        self.library = builder.link(self.jit, "executor")
        self.workers = memory.allocate(THREADS * abi.WORKER_BYTES).view(np.uint64)
        self.pool = np.zeros(len(PoolField), np.int64)
        self.pool[PoolField.WORKERS] = memory.address(self.workers)
        native.keep_forever(self)
        self.call(abi.START_WORKERS, memory.address(self.pool), THREADS - 1)

    def call(self, name, *arguments):
        prototype = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * len(arguments))
        return prototype(self.library[name])(*arguments)


executor = cache(Executor)


class Host:
    """Does through ctypes what a C program would do."""

    def __init__(self, model):
        with mock.patch.object(Linker, "link", autospec=True, side_effect=Linker.link) as link:
            onnxjit.InferenceSession(model, onnxjit.SessionOptions(intra_op_num_threads=THREADS))
        [(_, self.plan)] = [call.args for call in link.call_args_list]
        self.header = Linker(THREADS).load(self.plan)
        self.workspace = memory.allocate(abi.CONTEXT_BYTES).view(np.int64)
        self.workspace[:] = 0
        self.workspace[CallContext.THREAD_LIMIT] = THREADS
        self.workspace[CallContext.POOL] = memory.address(executor().pool)

    @property
    def arguments(self):
        return self.workspace[abi.CONTEXT_BYTES // abi.FIELD_BYTES :]

    def run(self, *inputs):
        while (result := self._prepare(inputs)) > 0:
            context = self.workspace[: abi.CONTEXT_BYTES // abi.FIELD_BYTES]
            self.workspace = memory.allocate(result).view(np.int64)
            self.workspace[: context.size] = context
        if result != CallResult.OK:
            return result, []
        outputs = []
        for port in self.plan.outputs:
            outputs.append(np.empty(self.arguments[port.slot + 1 :][: port.rank], port.dtype.numpy))
            self.arguments[port.slot] = memory.address(outputs[-1])
        return executor().call(abi.EXECUTE, memory.address(self.workspace)), outputs

    def _prepare(self, inputs):
        header, workspace = memory.address(self.header), memory.address(self.workspace)
        if result := executor().call(abi.BEGIN, header, workspace, self.workspace.nbytes):
            return result
        for port, array in zip(self.plan.inputs, inputs, strict=True):
            self.arguments[port.slot :][: 1 + port.rank] = memory.address(array), *array.shape
        return executor().call(abi.PREPARE, workspace)


@pytest.mark.parametrize("samples", [0, 1, 50, 3000])
def test_a_plan_runs_without_the_python_entry(samples):
    host, x = Host(NETWORK), normal(samples, 64)
    result, [y] = host.run(x)
    assert result == CallResult.OK
    assert_close(y, np.maximum(x @ UP, 0) @ DOWN)
    assert (host.arguments[ArgumentSlot.MICRO_BATCHES] > 1) == (samples == 3000)


def test_inputs_that_fail_a_guard_are_a_miss():
    assert Host(NETWORK).run(normal(2, 63)) == (CallResult.MISS, [])


def test_a_failed_check_leaves_its_value_in_the_context():
    host = Host(parse("g (float[5] x, int64[1] i) => (float[] y) { y = Gather(x, i) }"))
    inputs = [normal(5) if port.dtype.is_float else np.int64([77]) for port in host.plan.inputs]
    assert host.run(*inputs)[0] == CallResult.STOPPED
    assert host.workspace[CallContext.STATUS] == Status.CHECK_FAILED
    assert host.workspace[CallContext.CHECK_VALUE] == 77


@pytest.mark.parametrize("samples", [1, 4 * THREADS], ids=["whole", "micro-batches"])
def test_the_calling_thread_alone_polls_and_can_stop_a_long_run(samples):
    graph = """g (float[N, n] x) => (float[N, n] y) {
        e = Softmax(x)  row = Unsqueeze(e, one)  column = Unsqueeze(e, two)
        p = Mul(row, column)  s = Sin(p)  y = ReduceMax<keepdims = 0>(s, two)
    }"""
    host, polls = Host(parse(graph, one=[1], two=[2])), []

    @ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)
    def poll(argument):
        polls.append((argument, threading.get_ident()))
        return len(polls) == 3

    host.workspace[CallContext.POLL] = ctypes.cast(poll, ctypes.c_void_p).value
    host.workspace[CallContext.POLL_ARGUMENT] = 42
    assert host.run(normal(samples, 1 << 17))[0] == CallResult.STOPPED
    assert host.workspace[CallContext.STATUS] == Status.INTERRUPTED
    assert polls == [(42, threading.get_ident())] * 3
    assert (host.arguments[ArgumentSlot.MICRO_BATCHES] > 1) == (samples > 1)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the clocks of other threads")
def test_workers_sleep_and_every_run_wakes_them():
    host, x = Host(NETWORK), normal(50, 64)
    workers = executor().workers.reshape(THREADS, -1)[: THREADS - 1]
    clocks = [*map(time.pthread_getcpuclockid, workers[:, WorkerField.THREAD].tolist())]

    def times_once_asleep():
        for _ in range(500):
            before = [*map(time.clock_gettime_ns, clocks)]
            time.sleep(0.05)
            if before == [*map(time.clock_gettime_ns, clocks)]:
                return np.array(before)
        pytest.fail("the workers never sleep")

    for _ in range(3):
        asleep = times_once_asleep()
        host.run(x)
        deadline = time.monotonic() + 30
        while not all([*map(time.clock_gettime_ns, clocks)] > asleep):
            assert time.monotonic() < deadline, "a worker was not woken"
            time.sleep(0.01)

"""Runs plans with a guard page on both sides of every buffer.

A stray access ends the process with a segmentation fault. A buffer can touch only one of its guards
at a time, so each call runs twice: with every buffer against the guard before it, then against the
one after it. Inputs and weights are read-only. The rest start with other bytes in each run, so a
result that depends on unwritten memory differs between the two.

The real launcher still runs the plan. A command added before the others moves the buffers by
changing their argument slots, and one added after them copies the outputs back. Each micro-batch
passes through both, so it has buffers and guards of its own.
"""

import ctypes
import dataclasses
import itertools
import math
import mmap
import os
import threading
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from unittest import mock

import numpy as np

from onnxjit.base.dtypes import INT64
from onnxjit.runtime import abi, memory
from onnxjit.runtime.abi import COMMAND_FIELDS, WORKER_SLOT_BYTES, CallContext, Opcode, PlanHeader
from onnxjit.runtime.linker import Linker
from onnxjit.runtime.plan import Control, Launch

PAGE = mmap.PAGESIZE
_FILLERS = (0xFF, 0x7B)  # A NaN or -1, then a huge number.
# Each piece of a thread's own memory has this much address space, and this much of it is filled.
_PIECES, _PIECE_BYTES, _FILLED_BYTES = 12, 1 << 25, 1 << 15
# Enough for the launcher to give even the smallest kernel to several threads.
_WORK_TO_SHARE = 1 << 20

_KERNEL = ctypes.CFUNCTYPE(None, *[ctypes.c_size_t] * 5)
_SIZES = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_size_t)
_protect = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int)(
    ("mprotect", ctypes.CDLL(None))
)
_local = threading.local()
# By the address of the calling thread's context, through which a worker finds its run.
_runs = {}


@contextmanager
def guard_pages():
    """Sessions must be both made and run inside this block."""
    from onnxjit.backends import plan_builder
    from onnxjit.backends.cpu.template import Phase

    link, share = Linker.link, plan_builder.share_scratch

    def share_nothing(*arguments):
        return [[buffer] for block in share(*arguments) for buffer in block]

    with ExitStack() as stack:
        enter = stack.enter_context
        enter(mock.patch.dict(os.environ, ONNXJIT_CACHE_DIR="off"))
        enter(mock.patch.object(plan_builder, "share_scratch", share_nothing))
        enter(mock.patch.object(Phase, "memory", _thread_memory))
        enter(mock.patch.object(Linker, "link", lambda self, plan: _link(link, self, plan)))
        yield


def _reserve(size):
    """Pages that fault on any access, until `_allow` opens some."""
    pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    block = np.frombuffer(pages, np.uint8)
    _allow(block, 0)
    return block


def _allow(block, access=mmap.PROT_READ | mmap.PROT_WRITE):
    if _protect(memory.address(block), block.size, access):
        raise MemoryError("cannot protect any more pages")
    return block


def _view(address, count, dtype=np.uint8):
    return np.frombuffer((ctypes.c_char * (count * dtype().itemsize)).from_address(address), dtype)


class _Buffer:
    def __init__(self, size, side, source=None):
        room = -(-size // PAGE) * PAGE
        self._block = _reserve(room + 2 * PAGE)
        self.address = memory.address(self._block) + PAGE + (room - size) * side
        self.size = size
        if size:
            pages = _allow(self._block[PAGE:-PAGE])
            pages[:] = _FILLERS[side]
            if source is not None:
                ctypes.memmove(self.address, source, size)
                _allow(pages, mmap.PROT_READ)


def _thread_memory(phase, dtype, count):
    """Stands in for `Phase.memory`. A thread's first word tells which guard the pieces touch."""
    number = next(vars(phase).setdefault("pieces", itertools.count()))
    assert number < _PIECES
    side = phase._memory.cast(INT64)[0]
    slack = side * phase.value(_PIECE_BYTES - PAGE - count * dtype.itemsize)
    return (phase._memory + 2 * PAGE + number * _PIECE_BYTES + slack).cast(dtype)


class _WorkerSlots:
    """For each thread: a page that ends with its slot, a page for the side, then the pieces."""

    STRIDE = 3 * PAGE + _PIECES * _PIECE_BYTES

    def __init__(self, count):
        self.count, self._block = count, _reserve(count * self.STRIDE)
        self._sides, self._pieces = [], []
        for area in self._block.reshape(count, -1):
            self._sides.append(_allow(area[: 2 * PAGE])[PAGE:].view(np.int64))
            pieces = area[3 * PAGE :].reshape(_PIECES, -1)
            self._pieces += [_allow(piece[:-PAGE]) for piece in pieces]

    def install(self, context, side):
        for word in self._sides:
            word[0] = side
        for piece in self._pieces:
            (piece[-_FILLED_BYTES:] if side else piece[:_FILLED_BYTES])[:] = _FILLERS[side]
        context[CallContext.WORKER_SLOTS] = memory.address(self._block) + PAGE - WORKER_SLOT_BYTES
        context[CallContext.WORKER_SLOT_STRIDE], context[CallContext.THREADS] = (
            self.STRIDE,
            self.count,
        )


class _Run:
    """One run of a plan, with its buffers against the guards on one side."""

    def __init__(self, plan, size_function, side):
        self.plan, self.size_function, self.side = plan, size_function, side
        self.root = self.error = None
        # By the address of a context. Each thread that runs micro-batches has one.
        self._buffers, self._outputs = {}, {}
        self._numbers = defaultdict(itertools.count().__next__)
        self._kept_slots = vars(_local).setdefault("worker_slots", {})

    def _worker_slots(self, address, count):
        if (key := (self._numbers[address], count)) not in self._kept_slots:
            self._kept_slots[key] = _WorkerSlots(count)
        return self._kept_slots[key]

    def move_buffers(self, address):
        plan, context = self.plan, _view(address, max(CallContext) + 1, np.int64)
        arguments = _view(int(context[CallContext.ARGUMENTS]), len(plan.arguments), np.int64)
        # The launcher has put addresses in place of the scratch sizes, so compute those again.
        sizes = arguments.copy()
        sizes[plan.scratch] = [plan.arguments[slot] for slot in plan.scratch]
        self.size_function(memory.address(sizes))

        buffers, outputs = self._buffers[address], self._outputs[address] = [], []

        def move(slot, size, *, is_read):
            buffers.append(_Buffer(size, self.side, int(arguments[slot]) if is_read else None))
            arguments[slot] = buffers[-1].address

        def size_of(port):
            shape = arguments[port.slot + 1 :][: port.rank].tolist()
            return math.prod(shape) * port.dtype.itemsize

        for port in plan.inputs:
            move(port.slot, size_of(port), is_read=True)
        for slot, array in plan.constants.items():
            move(slot, array.nbytes, is_read=True)
        for slot in plan.scratch:
            move(slot, int(sizes[slot]), is_read=False)
        for port in plan.outputs:
            home = int(arguments[port.slot])
            move(port.slot, size_of(port), is_read=False)
            outputs.append((home, buffers[-1]))
        threads = int(context[CallContext.THREAD_LIMIT]) if address == self.root else 1
        self._worker_slots(address, threads).install(context, self.side)
        if threads > 1:
            launches = (command for command in plan.commands if isinstance(command, Launch))
            slots = [launch.work for launch in launches if launch is not plan.commands[0]]
            arguments[slots] = np.maximum(arguments[slots], _WORK_TO_SHARE)

    def copy_outputs(self, address):
        for home, buffer in self._outputs[address]:
            ctypes.memmove(home, buffer.address, buffer.size)


@_KERNEL
def _register(context, *_):
    _local.run.root = context
    _runs[context] = _local.run


def _as_kernel(method):
    def kernel(context, *_):
        run = _runs[int(_view(context, max(CallContext) + 1, np.int64)[CallContext.ROOT])]
        try:
            method(run, context)
        except Exception as error:  # It cannot pass through generated code.
            run.error = error

    return _KERNEL(kernel)


_ADDED = (_register, _as_kernel(_Run.move_buffers), _as_kernel(_Run.copy_outputs))


def _with_added_commands(plan):
    def shifted(command):
        """Two commands are added before any loop."""
        match command:
            case Control(Opcode.TEST, fields):
                test = abi.TestFields(*fields)
                return Control(Opcode.TEST, test._replace(exit_command=test.exit_command + 2))
            case Control(Opcode.REPEAT, fields):
                repeat = abi.RepeatFields(*fields)
                return Control(Opcode.REPEAT, repeat._replace(test_command=repeat.test_command + 2))
            case Control(Opcode.SHARE, fields):
                # Threads would put their iterations' buffers side by side, so share each kernel.
                return Control(Opcode.RESET, abi.ResetFields(abi.ShareFields(*fields).counter_slot))
        return command

    one = len(plan.arguments)
    # Any function of the plan serves until it is linked.
    added = Launch(plan.size_function, (), one, one, "guard pages", (), ())
    split = [each for each in plan.commands[:1] if getattr(each, "opcode", None) == Opcode.SPLIT]
    commands = [added, *split, added, *map(shifted, plan.commands[len(split) :]), added]
    return dataclasses.replace(plan, arguments=[*plan.arguments, 1, 0], commands=commands)


def _link(link, linker, plan):
    plan, headers, load = _with_added_commands(plan), [], linker.load

    def note_header(plan):
        headers.append(load(plan))
        return headers[-1]

    with mock.patch.object(linker, "load", note_header):
        linked = link(linker, plan)
    [header], enter = headers, linked.enter
    fields = _view(int(header[PlanHeader.COMMANDS]), len(plan.commands) * COMMAND_FIELDS, np.int64)
    commands, kernel_field = fields.reshape(-1, COMMAND_FIELDS), 1
    added = [number for number, command in enumerate(plan.commands) if command is plan.commands[0]]
    for number, kernel in zip(added, _ADDED, strict=True):
        commands[number, kernel_field] = ctypes.cast(kernel, ctypes.c_void_p).value
    size_function = _SIZES(int(header[PlanHeader.SIZE_FUNCTION]))

    def enter_twice(*arguments):
        both = []
        for side in (0, 1):
            run = _local.run = _Run(plan, size_function, side)
            try:
                both.append(enter(*arguments))
            finally:
                _local.run = None
                _runs.pop(run.root, None)
            if run.error:
                raise run.error
            if not isinstance(both[-1], list):
                return both[-1]
        for number, (first, second) in enumerate(zip(*both, strict=True)):
            if first.tobytes() != second.tobytes():
                raise AssertionError(f"output {number} of a plan depends on unwritten memory")
        return both[0]

    linked.enter = enter_twice
    return linked

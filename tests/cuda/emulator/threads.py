"""Runs a GPU function's LLVM IR on the host, with the grid, barriers and shuffles emulated.

Each thread of a block is a fibre. A warp runs until its lanes meet at a shuffle, and on until they
reach a barrier, so it gets ahead of the others as it may on a GPU. The order of the warps keeps
turning round, and blocks run from the last to the first. Every access to device memory is checked
for its bounds and its alignment.
"""

import ctypes
import itertools
import mmap
import re
from functools import cache

import llvmlite.binding as llvm
import numpy as np

from onnxjit.base.dtypes import INT32, INT64, UINT8
from onnxjit.codegen.isa.target import current
from onnxjit.codegen.llvm.builder import Address, Builder, Module
from onnxjit.codegen.llvm.object_code import assemble
from onnxjit.passes.dump import Dump
from onnxjit.runtime import memory, native

WARP, MAX_THREADS = 32, 1024
HEAP_BYTES = 2 << 30
_STACK_BYTES, _CONTEXT_BYTES = 128 << 10, 8 << 10
# In the C library's `ucontext_t`, as 64-bit words.
_LINK, _STACK, _STACK_SIZE = 1, 2, 4
_THREAD, _BLOCK, _ENTRY, _FAULT = range(4)
_SHUFFLE, _BARRIER, _DONE = 1, 2, 3
FAULTS = [
    None,
    "an access outside every buffer",
    "a misaligned access",
    "the threads of a warp or a block went different ways",
    "a shuffle that is not over a whole warp",
]
_OUTSIDE, _MISALIGNED, _DIVERGED, _PARTIAL = range(1, 5)
_INTRINSICS = {
    "llvm.nvvm.read.ptx.sreg.tid.x": "thread_number",
    "llvm.nvvm.read.ptx.sreg.ctaid.x": "block_number",
    "llvm.nvvm.barrier0": "barrier",
    "llvm.nvvm.shfl.sync.bfly.i32": "shuffle",
}
_ACCESS = re.compile(
    r"^(.*?\b(?:load|store|cmpxchg|atomicrmw \w+) )(?:(.*), )?"
    r'ptr (%"[^"]*")(?:, align (\d+)|(, .*))$',
    re.MULTILINE,
)


def _reserve(size):
    """Zeros that cost nothing until they are touched."""
    return np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS), np.uint8)


class Processor:
    """`valid` has a 1 for each byte of `heap` that kernels may touch."""

    def __init__(self):
        self.heap, self.valid = _reserve(HEAP_BYTES), _reserve(HEAP_BYTES)
        self._state, self._arguments = np.zeros(4, np.int64), np.zeros(512, np.int64)
        self._waits, self._offers, self._bits, self._answers = np.zeros((4, MAX_THREADS), np.int64)
        self._contexts = _reserve((MAX_THREADS + 1) * _CONTEXT_BYTES)
        self._stacks = _reserve(MAX_THREADS * _STACK_BYTES)
        module = Module(current())
        self._emit_intrinsics(module)
        self._emit_touch(module)
        self._emit_scheduler(module)
        self._jit, self._numbers = native.create_jit(), itertools.count()
        self._imports = [*_INTRINSICS.values(), "touch"]
        code = assemble(module, "emulator", Dump()).code
        self._runtime = self._link(code, [*self._imports, "run", "fibre"], {})
        self._run = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)(self._runtime["run"])
        self._machine = llvm.Target.from_default_triple().create_target_machine(
            llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten(), opt=0, jit=True
        )
        self.compile = cache(self._compile)

    def _link(self, code, exports, imports):
        builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
        for name in exports:
            builder.export_symbol(name)
        for name, address in imports.items():
            builder.import_symbol(name, address)
        return builder.link(self._jit, f"library{next(self._numbers)}")

    def _compile(self, text):
        """Returns the library, which parameters are addresses, and whether threads exchange."""
        name, parameters = re.search(r'define ptx_kernel void (@"\w+")\((.*)\)', text).groups()
        kinds = [each.split()[0] for each in parameters.split(", ")]
        exchanges = "nvvm.barrier" in text or "nvvm.shfl" in text
        for intrinsic, ours in _INTRINSICS.items():
            text = text.replace(intrinsic, ours)
        assert "llvm.nvvm" not in text
        text = _ACCESS.sub(_checked, text).replace("ptx_kernel ", "").replace(" noalias", "")
        first = memory.address(self._arguments)
        loads = "".join(
            f"%a{n} = load {kind}, ptr inttoptr (i64 {first + 8 * n} to ptr)\n"
            for n, kind in enumerate(kinds)
        )
        passed = ", ".join(f"{kind} %a{n}" for n, kind in enumerate(kinds))
        text += "\ndeclare void @touch(ptr, i64, i64)\n"
        text += f"define void @entry() {{\n{loads}call void {name}({passed})\nret void\n}}"
        with llvm.create_context() as context, llvm.parse_assembly(text, context) as parsed:
            parsed.triple = llvm.get_process_triple()
            parsed.data_layout = str(self._machine.target_data)
            code = self._machine.emit_object(parsed)
        imports = {each: self._runtime[each] for each in self._imports}
        return self._link(code, ["entry"], imports), [kind == "ptr" for kind in kinds], exchanges

    def run(self, compiled, blocks, threads, arguments):
        library, _, exchanges = compiled
        self._arguments[: len(arguments)] = arguments
        self._state[[_ENTRY, _FAULT]] = library["entry"], 0
        self._run(blocks, threads, self._runtime["fibre"] if exchanges else 0)
        assert not self._state[_FAULT], FAULTS[self._state[_FAULT]]

    def _context(self, builder, number):
        return _at(builder, self._contexts) + builder.value(number) * (_CONTEXT_BYTES // 8)

    def _pause(self, builder, reason):
        thread = _at(builder, self._state)[_THREAD]
        _at(builder, self._waits)[thread] = reason
        builder.call(
            "swapcontext", INT32, *(self._context(builder, n) for n in (thread, MAX_THREADS))
        )

    def _fault_if(self, builder, condition, fault):
        with builder.if_then(condition & _at(builder, self._state)[_FAULT].equals(0)):
            _at(builder, self._state)[_FAULT] = fault

    def _emit_intrinsics(self, module):
        for name, field in (("thread_number", _THREAD), ("block_number", _BLOCK)):
            with Builder(module, name, [], INT32) as builder:
                builder.ret(_at(builder, self._state)[field].convert(INT32))
        with Builder(module, "barrier", []) as builder:
            self._pause(builder, _BARRIER)
        with Builder(module, "shuffle", [INT32] * 4, INT32) as builder:
            lanes, value, bit, last = (each.convert(INT64) for each in builder.arguments)
            is_partial = lanes.not_equals(-1) | last.not_equals(WARP - 1) | (bit >= WARP)
            self._fault_if(builder, is_partial, _PARTIAL)
            thread = _at(builder, self._state)[_THREAD]
            _at(builder, self._offers)[thread], _at(builder, self._bits)[thread] = (
                value,
                bit & WARP - 1,
            )
            self._pause(builder, _SHUFFLE)
            builder.ret(_at(builder, self._answers)[thread].convert(INT32))
        with Builder(module, "fibre", []) as builder:
            builder.call(_at(builder, self._state)[_ENTRY], None)
            self._pause(builder, _DONE)

    def _emit_touch(self, module):
        with Builder(module, "touch", [Address(UINT8), INT64, INT64]) as builder:
            pointer, size, alignment = builder.arguments
            self._fault_if(builder, (pointer.address() & alignment - 1).not_equals(0), _MISALIGNED)
            offset, valid = pointer.address() - memory.address(self.heap), _at(builder, self.valid)
            with builder.if_then((offset >= 0) & (offset < HEAP_BYTES - 64)):
                both = valid.cast(UINT8)[offset] & valid.cast(UINT8)[offset + size - 1]
                self._fault_if(builder, both.equals(0), _OUTSIDE)

    def _emit_scheduler(self, module):
        with Builder(module, "run", [INT64] * 3) as builder:
            blocks, threads, fibre = builder.arguments
            state = _at(builder, self._state)
            with builder.loop(0, blocks) as block:
                state[_BLOCK] = blocks - 1 - block
                with builder.if_then(fibre.equals(0)), builder.loop(0, threads) as thread:
                    state[_THREAD] = threads - 1 - thread
                    builder.call(state[_ENTRY], None)
                with builder.if_then(fibre.not_equals(0)):
                    self._emit_block(builder, threads, fibre)

    def _emit_block(self, builder, threads, fibre):
        state, waits = _at(builder, self._state), _at(builder, self._waits)
        with builder.loop(0, threads) as thread:
            context = self._context(builder, thread)
            builder.call("getcontext", INT32, context)
            context[_LINK], context[_STACK_SIZE] = 0, _STACK_BYTES
            context[_STACK] = thread * _STACK_BYTES + memory.address(self._stacks)
            builder.call("makecontext", None, context, fibre, builder.constant(0, INT32))
        backward = builder.variable(state[_BLOCK] & 1)
        with builder.while_true() as stop_if:
            with builder.loop(0, threads, WARP) as count:
                self._emit_warp(
                    builder, backward.get().equals(1).select(threads - WARP - count, count)
                )
            backward.set(backward.get() ^ 1)
            with builder.loop(0, threads) as thread:
                self._fault_if(builder, waits[thread].not_equals(waits[0]), _DIVERGED)
            stop_if(waits[0].equals(_DONE) | state[_FAULT].not_equals(0))

    def _emit_warp(self, builder, first):
        state, waits = _at(builder, self._state), _at(builder, self._waits)
        with builder.while_true() as stop_if:
            with builder.loop(first, first + WARP) as thread:
                state[_THREAD] = thread
                contexts = (self._context(builder, n) for n in (MAX_THREADS, thread))
                builder.call("swapcontext", INT32, *contexts)
            with builder.loop(first, first + WARP) as thread:
                self._fault_if(builder, waits[thread].not_equals(waits[first]), _DIVERGED)
                partner = thread ^ _at(builder, self._bits)[thread]
                _at(builder, self._answers)[thread] = _at(builder, self._offers)[partner]
            stop_if(waits[first].not_equals(_SHUFFLE) | state[_FAULT].not_equals(0))


def _at(builder, array):
    return builder.constant(memory.address(array)).as_pointer(INT64)


def _checked(match):
    """Check an access first. The host then needs no alignment, and would only crash without it."""
    start, moved, pointer, alignment, atomic = match.groups()
    lanes, kind = re.match(r"(?:<(\d+) x )?(\w+)", moved or atomic[2:]).groups(1)
    size = int(lanes) * ({"float": 4, "double": 8, "i1": 1}.get(kind) or int(kind[1:]) // 8)
    check = f"call void @touch(ptr {pointer}, i64 {size}, i64 {alignment or size})\n"
    return check + (match[0] if atomic else f"{start}{moved}, ptr {pointer}, align 1")

"""Generated code that walks through a plan's steps: launches, and the loops around them."""

from __future__ import annotations

from onnxjit.backends.cpu.native import thread_pool
from onnxjit.backends.cpu.native.thread_pool import CELLS
from onnxjit.base.dtypes import BOOL, INT64, UINT8
from onnxjit.codegen.llvm import atomics
from onnxjit.codegen.llvm.builder import Address, Builder, Module, Variable
from onnxjit.codegen.llvm.values import Pointer, Value
from onnxjit.runtime import abi
from onnxjit.runtime.abi import CallContext, Opcode, PlanHeader, Slot

STEPS, PARTS, _ITERATIONS = "onnxjit_steps", "onnxjit_parts", "onnxjit_iterations"
_WORK_OF_AN_ITERATION = 50


def emit(module: Module) -> None:
    _emit_iterations(module)
    _emit_steps(module)


def aligned(size: Value) -> Value:
    return (size + (abi.WORKER_SLOT_BYTES - 1)) & -abi.WORKER_SLOT_BYTES


def head_bytes(table: Pointer) -> Value:
    """A context and its frame."""
    return aligned(table[PlanHeader.FRAME_CELLS] * 8 + abi.CONTEXT_BYTES)


def frame_of(context: Pointer) -> Pointer:
    return (context.cast(UINT8) + abi.CONTEXT_BYTES).cast(INT64)


def place_scratch(
    context: Pointer, table: Pointer, total: Variable, begin: Value | int, end: Value
) -> None:
    """Turn the sizes of some scratch buffers into addresses, from `total` bytes past `context`.

    A negative size stands for a buffer in the middle of the slot before it. Threads that halve each
    buffer then always write on their own side, whose lines are in their own caches.
    """
    cells = frame_of(context) + table[PlanHeader.FIRST_SCRATCH]
    slot = end.builder.variable(0)
    with end.builder.loop(begin, end) as number:
        size = cells[number]
        slot.set((size > 0).select(aligned(size), slot.get()))
        total.set(total.get() + aligned(size.max(0)))
        margin = (slot.get() - abs(size)) / 2 & -abi.ALIGNMENT
        cells[number] = context.address() + total.get() - slot.get() + margin


def private_context(code: Builder, context: Pointer, memory: Pointer) -> tuple[Pointer, Value]:
    """A one-thread copy of the context and the frame, and its distance from the first thread's."""
    seat = memory.address() - abi.WORKER_SLOT_BYTES - context[CallContext.SEATS]
    shift = seat / context[CallContext.SEAT_STRIDE] * context[CallContext.PRIVATE_STRIDE]
    head = head_bytes(context[CallContext.TABLE].as_pointer(INT64))
    own = (context[CallContext.PRIVATE] + shift).as_pointer(INT64)
    code.call("memcpy", INT64, own, context.address(), head)
    own[CallContext.FRAME], own[CallContext.SEATS] = frame_of(own).address(), own.address() + head
    own[CallContext.COPIES], own[CallContext.THREADS] = context[CallContext.THREADS], 1
    return own, shift


def _emit_steps(module: Module) -> None:
    with Builder(module, STEPS, [CELLS, INT64, INT64]) as code:
        context, begin, end = code.arguments
        frame, table = (
            context[f].as_pointer(INT64) for f in (CallContext.FRAME, CallContext.TABLE)
        )
        following = code.variable(begin)
        with code.while_true() as stop_if:
            number = following.get()
            stop_if(thread_pool.is_stopped(context) | (number >= end))
            row = table[PlanHeader.STEPS].as_pointer(INT64) + number * abi.COMMAND_FIELDS
            opcode, first, second, third, fourth = (
                row[field] for field in range(abi.COMMAND_FIELDS)
            )
            following.set(number + 1)
            context[CallContext.STEP] = number
            with code.if_then(opcode.equals(Opcode.LAUNCH)):
                _launch(code, context, number, (first, second, frame[third]), frame + fourth)
            with code.if_then(opcode.equals(Opcode.RESET)):
                frame[first] = 0
            with code.if_then(opcode.equals(Opcode.SHARE)):
                frame[first] = _share(code, context, row, frame[second], frame[third])
            with code.if_then(opcode.equals(Opcode.SPLIT)), code.if_then(frame[first] > 0):
                kernel, work = code.function_address(PARTS), frame[Slot.WORK]
                code.call(thread_pool.LAUNCH, None, context, kernel, 0, frame[first], work)
                following.set(end)
            with code.if_then(opcode.equals(Opcode.TEST)):
                with code.if_then(frame[first] >= frame[second]):
                    following.set(fourth)
                with (
                    code.if_then(third.not_equals(0)),
                    code.if_then(~frame[third].as_pointer(BOOL)[0]),
                ):
                    following.set(fourth)
            with code.if_then(opcode.equals(Opcode.SWAP)):
                frame[first], frame[second] = frame[second], frame[first]
            with code.if_then(opcode.equals(Opcode.REPEAT)):
                frame[first] += 1
                following.set(second)
                code.call(thread_pool.POLL, None, context, _WORK_OF_AN_ITERATION)


def _launch(
    code: Builder, context: Pointer, step: Value, arguments: tuple[Value, ...], work: Pointer
) -> None:
    profile, start = context[CallContext.PROFILE], code.variable(0)
    with code.if_then(profile.not_equals(0)):
        start.set(thread_pool.now(code))
    code.call(thread_pool.LAUNCH, None, context, *arguments, work[0])
    with code.if_then(profile.not_equals(0)):
        counters = profile.as_pointer(INT64) + step * abi.PROFILE_FIELDS
        atomics.fetch_add(
            counters, (thread_pool.now(code) - start.get()) / context[CallContext.COPIES]
        )
        atomics.fetch_add(counters + 1, 1)
        atomics.fetch_add(counters + 2, work[1])


def _share(code: Builder, context: Pointer, row: Pointer, trips: Value, work: Value) -> Value:
    """Returns how many iterations are done. The rest share each of their kernels as usual."""
    count = context[CallContext.THREADS]
    shared = (count > 1).select(trips / count * count, 0)
    kernel = code.function_address(_ITERATIONS)
    code.call(thread_pool.LAUNCH, None, context, kernel, row.address(), shared, work)
    return shared


def _emit_iterations(module: Module) -> None:
    """A kernel whose tasks are iterations. It runs them in a one-thread copy of the context."""
    with Builder(module, _ITERATIONS, [CELLS, CELLS, INT64, INT64, Address(UINT8)]) as code:
        context, row, begin, end, memory = code.arguments
        table = context[CallContext.TABLE].as_pointer(INT64)
        own, shift = private_context(code, context, memory)
        frame = frame_of(own)
        last = table[PlanHeader.FIRST_SCRATCH] + table[PlanHeader.SCRATCH_COUNT]
        with code.loop(last - frame[Slot.PRIVATE_COUNT], last) as cell:
            frame[cell] += shift
        # The body starts after this step and the loop's test.
        body = context[CallContext.STEP] + 2
        with code.loop(begin, end) as iteration:
            frame[row[1]] = iteration
            code.call(STEPS, None, own, body, row[4])

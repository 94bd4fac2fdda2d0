"""Generated code that finds its way in a workspace, and lays one out.

A workspace holds a context, an argument table, a worker slot for each thread, the scratch buffers,
and then the threads' private areas. A private area is like a small workspace for one thread.
"""

from __future__ import annotations

from onnxjit.backends.cpu.native import system
from onnxjit.base.dtypes import INT64, UINT8
from onnxjit.codegen.llvm import atomics
from onnxjit.codegen.llvm.builder import Address, Builder, Variable
from onnxjit.codegen.llvm.values import Pointer, Value
from onnxjit.runtime import abi
from onnxjit.runtime.abi import ArgumentSlot, CallContext, PlanHeader, PortField, Status

# Declares a parameter that points to one of the structures of `abi`.
STRUCT = Address(INT64)


def header_of(context: Pointer) -> Pointer:
    return context[CallContext.HEADER].as_pointer(INT64)


def arguments_of(context: Pointer) -> Pointer:
    return (context.cast(UINT8) + abi.CONTEXT_BYTES).cast(INT64)


def port_of(header: Pointer, ports: PlanHeader, number: Value) -> Pointer:
    """`ports` is the field of the inputs or of the outputs."""
    return header[ports].as_pointer(INT64) + number * len(PortField)


def status_of(context: Pointer) -> Pointer:
    return context[CallContext.ROOT].as_pointer(INT64) + CallContext.STATUS


def is_stopped(context: Pointer) -> Value:
    return atomics.load(status_of(context)).not_equals(Status.RUNNING)


def worker_slot_of(context: Pointer, number: Value | int) -> Pointer:
    offset = context[CallContext.WORKER_SLOT_STRIDE] * number
    return (context[CallContext.WORKER_SLOTS] + offset).as_pointer(INT64)


def _aligned(size: Value) -> Value:
    return (size + (abi.WORKER_SLOT_BYTES - 1)) & -abi.WORKER_SLOT_BYTES


def head_bytes(header: Pointer) -> Value:
    """Of a context and its argument table."""
    return _aligned(header[PlanHeader.ARGUMENT_COUNT] * abi.FIELD_BYTES + abi.CONTEXT_BYTES)


def worker_slot_stride(arguments: Pointer) -> Value:
    """The bytes of a worker slot and of the thread's own memory, which follows it."""
    return _aligned(arguments[ArgumentSlot.THREAD_BYTES]) + abi.WORKER_SLOT_BYTES


def reset_arguments(builder: Builder, context: Pointer, header: Pointer) -> None:
    size = header[PlanHeader.ARGUMENT_COUNT] * abi.FIELD_BYTES
    system.copy(builder, arguments_of(context), header[PlanHeader.INITIAL_ARGUMENTS], size)


def place_scratch(
    context: Pointer, header: Pointer, used: Variable, begin: Value | int, end: Value
) -> None:
    """Turn the sizes of some scratch buffers into addresses, from `used` bytes past `context`.

    A positive size reserves a block. A negative one stands for a smaller buffer that reuses the
    latest block. It is centred there: when two threads each write half of every buffer, each then
    stays in its half of the block, which is in its own cache.
    """
    builder = end.builder
    slots = arguments_of(context) + header[PlanHeader.FIRST_SCRATCH_SLOT]
    block_bytes = builder.variable(0)
    with builder.loop(begin, end) as number:
        size = slots[number]
        block_bytes.set((size > 0).select(_aligned(size), block_bytes.get()))
        used.set(used.get() + _aligned(size.max(0)))
        block = context.address() + used.get() - block_bytes.get()
        margin = ((block_bytes.get() - abs(size)) / 2) & -abi.ALIGNMENT
        slots[number] = block + margin


def private_context(
    builder: Builder, context: Pointer, thread_memory: Pointer
) -> tuple[Pointer, Value]:
    """Copy the context and its argument table to this thread's private area, for one thread.

    Returns the copy, and its distance in bytes from the first thread's.
    """
    worker_slot = thread_memory.address() - abi.WORKER_SLOT_BYTES
    slot_offset = worker_slot - context[CallContext.WORKER_SLOTS]
    thread = slot_offset / context[CallContext.WORKER_SLOT_STRIDE]
    distance = thread * context[CallContext.PRIVATE_AREA_STRIDE]
    private = (context[CallContext.PRIVATE_AREAS] + distance).as_pointer(INT64)
    head = head_bytes(header_of(context))
    system.copy(builder, private, context.address(), head)
    private[CallContext.ARGUMENTS] = arguments_of(private).address()
    private[CallContext.WORKER_SLOTS] = private.address() + head
    private[CallContext.COPIES] = context[CallContext.THREADS]
    private[CallContext.THREADS] = 1
    # Only the calling thread, which has the first worker slot, may call back into the host.
    private[CallContext.POLL] = thread.equals(0).select(context[CallContext.POLL], 0)
    return private, distance

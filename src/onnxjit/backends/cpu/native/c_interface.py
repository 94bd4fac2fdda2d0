"""The generated functions through which any program runs a plan. `runtime.abi` says how."""

from __future__ import annotations

from onnxjit.backends.cpu.native import batch_split, executor, thread_pool, workspace
from onnxjit.backends.cpu.native.workspace import STRUCT, arguments_of, header_of
from onnxjit.base.dtypes import INT64, UINT8
from onnxjit.codegen.isa.target import Target
from onnxjit.codegen.llvm.builder import Builder, Module
from onnxjit.codegen.llvm.values import Pointer, Value
from onnxjit.runtime import abi
from onnxjit.runtime.abi import (
    ArgumentSlot,
    CallContext,
    CallResult,
    GuardResult,
    PlanHeader,
    Status,
)


def executor_module(target: Target) -> Module:
    """The executor, batch splitting and the thread pool. They call only what `system` names."""
    module = Module(target)
    thread_pool.emit(module)
    batch_split.emit(module)
    executor.emit(module)
    _emit_begin(module)
    _emit_prepare(module)
    _emit_execute(module)
    for function in module.llvm.functions:
        if not function.is_declaration and function.name not in abi.EXPORTS:
            function.linkage = "internal"
    return module


def _require(builder: Builder, context: Pointer, size: Value) -> None:
    """Return `size` to the host, if the workspace is smaller."""
    with builder.if_then(size > context[CallContext.WORKSPACE_BYTES]):
        builder.ret(size)


def _return_if_stopped(builder: Builder, context: Pointer) -> None:
    with builder.if_then(context[CallContext.STATUS].not_equals(Status.RUNNING)):
        builder.ret(CallResult.STOPPED)


def _emit_begin(module: Module) -> None:
    with Builder(module, abi.BEGIN, [STRUCT, STRUCT, INT64], INT64) as builder:
        header, context, workspace_bytes = builder.arguments
        context[CallContext.HEADER] = header.address()
        context[CallContext.WORKSPACE_BYTES] = workspace_bytes
        _require(builder, context, workspace.head_bytes(header))
        workspace.reset_arguments(builder, context, header)
        builder.ret(CallResult.OK)


def _emit_prepare(module: Module) -> None:
    with Builder(module, abi.PREPARE, [STRUCT], INT64) as builder:
        [context] = builder.arguments
        size_function = header_of(context)[PlanHeader.SIZE_FUNCTION]
        guard_result = builder.call(size_function, INT64, arguments_of(context))
        with builder.if_then(guard_result.equals(GuardResult.MISS)):
            builder.ret(CallResult.MISS)
        with builder.if_then(guard_result.equals(GuardResult.TOO_LARGE)):
            context[CallContext.STATUS] = Status.TOO_LARGE
        _return_if_stopped(builder, context)
        _lay_out_workspace(builder, context)
        builder.ret(CallResult.OK)


def _lay_out_workspace(builder: Builder, context: Pointer) -> None:
    header, arguments = header_of(context), arguments_of(context)
    head, stride = workspace.head_bytes(header), workspace.worker_slot_stride(arguments)
    is_small = arguments[ArgumentSlot.WORK] < builder.target.tuning.threads.min_work_to_wake
    threads = is_small.select(1, context[CallContext.THREAD_LIMIT])
    context[CallContext.ARGUMENTS] = arguments.address()
    context[CallContext.THREADS] = threads
    context[CallContext.WORKER_SLOTS] = context.address() + head
    context[CallContext.WORKER_SLOT_STRIDE] = stride

    micro_batch_bytes = builder.variable(0)
    with builder.if_then(arguments[ArgumentSlot.SAMPLES] > 1):
        _require(builder, context, head * 2)
        spare = (context.cast(UINT8) + head).cast(INT64)
        micro_batch_bytes.set(batch_split.choose(builder, context, spare))

    # Micro-batches have all their scratch buffers in the private areas.
    scratch_count = header[PlanHeader.SCRATCH_COUNT]
    first_private = scratch_count - arguments[ArgumentSlot.PRIVATE_COUNT]
    shared_count = (micro_batch_bytes.get() > 0).select(0, first_private)
    used = builder.variable(head + stride * threads)
    workspace.place_scratch(context, header, used, 0, shared_count)

    # The private buffers of independent iterations follow the head and the one worker slot there.
    areas_start, iterations = used.get(), arguments[ArgumentSlot.MAX_ITERATIONS]
    used.set(areas_start + (iterations > 0).select(head + stride, micro_batch_bytes.get()))
    workspace.place_scratch(context, header, used, first_private, scratch_count)
    area_bytes = used.get() - areas_start
    context[CallContext.PRIVATE_AREAS] = context.address() + areas_start
    context[CallContext.PRIVATE_AREA_STRIDE] = area_bytes
    area_count = (iterations + arguments[ArgumentSlot.MICRO_BATCHES] < threads).select(1, threads)
    _require(builder, context, areas_start + area_bytes * area_count)


def _emit_execute(module: Module) -> None:
    with Builder(module, abi.EXECUTE, [STRUCT], INT64) as builder:
        [context] = builder.arguments
        context[CallContext.ROOT] = context.address()
        context[CallContext.COPIES] = 1
        context[CallContext.WORK_SINCE_POLL] = 0
        context[CallContext.LAST_POLL] = 0
        command_count = header_of(context)[PlanHeader.COMMAND_COUNT]
        builder.call(executor.RUN_COMMANDS, None, context, 0, command_count)
        _return_if_stopped(builder, context)
        builder.ret(CallResult.OK)

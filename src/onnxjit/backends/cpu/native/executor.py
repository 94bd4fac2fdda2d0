"""Generated code that runs a plan's commands: launches, and the loops around them."""

from __future__ import annotations

from typing import Any, TypeVar

from onnxjit.backends.cpu.native import system, thread_pool, workspace
from onnxjit.backends.cpu.native.workspace import STRUCT, arguments_of, header_of
from onnxjit.base.dtypes import BOOL, INT64
from onnxjit.codegen.llvm import atomics
from onnxjit.codegen.llvm.builder import Builder, Module
from onnxjit.codegen.llvm.values import Pointer, Value
from onnxjit.runtime import abi
from onnxjit.runtime.abi import ArgumentSlot, CallContext, Opcode, PlanHeader, ProfileField

Fields = TypeVar("Fields", bound=Any)

RUN_COMMANDS, RUN_MICRO_BATCHES = "onnxjit_run_commands", "onnxjit_run_micro_batches"
_RUN_ITERATIONS = "onnxjit_run_iterations"


def emit(module: Module) -> None:
    _emit_run_iterations(module)
    _emit_run_commands(module)


def _read(command: Pointer, fields: type[Fields]) -> Fields:
    """The fields that follow the opcode."""
    return fields(*(command[1 + number] for number in range(len(fields._fields))))


def _emit_run_commands(module: Module) -> None:
    """Runs the commands from `begin` up to `end`, unless the call is stopped."""
    iteration_work = module.target.tuning.threads.iteration_work
    with Builder(module, RUN_COMMANDS, [STRUCT, INT64, INT64]) as builder:
        context, begin, end = builder.arguments
        arguments = arguments_of(context)
        commands = header_of(context)[PlanHeader.COMMANDS].as_pointer(INT64)
        next_command = builder.variable(begin)
        with builder.while_true() as stop_if:
            number = next_command.get()
            stop_if(workspace.is_stopped(context) | (number >= end))
            command = commands + number * abi.COMMAND_FIELDS
            opcode = command[0]
            next_command.set(number + 1)
            context[CallContext.COMMAND] = number
            with builder.if_then(opcode.equals(Opcode.LAUNCH)):
                _launch(builder, context, number, _read(command, abi.LaunchFields))
            with builder.if_then(opcode.equals(Opcode.RESET)):
                arguments[_read(command, abi.ResetFields).counter_slot] = 0
            with builder.if_then(opcode.equals(Opcode.SHARE)):
                _share_iterations(builder, context, command)
            with builder.if_then(opcode.equals(Opcode.SPLIT)):
                count = arguments[_read(command, abi.SplitFields).count_slot]
                with builder.if_then(count > 0):
                    kernel = builder.function_address(RUN_MICRO_BATCHES)
                    work = arguments[ArgumentSlot.WORK]
                    builder.call(thread_pool.LAUNCH, None, context, kernel, 0, count, work)
                    next_command.set(end)
            with builder.if_then(opcode.equals(Opcode.TEST)):
                test = _read(command, abi.TestFields)
                with builder.if_then(arguments[test.counter_slot] >= arguments[test.trips_slot]):
                    next_command.set(test.exit_command)
                with (
                    builder.if_then(test.condition_slot.not_equals(0)),
                    builder.if_then(~arguments[test.condition_slot].as_pointer(BOOL)[0]),
                ):
                    next_command.set(test.exit_command)
            with builder.if_then(opcode.equals(Opcode.SWAP)):
                swap = _read(command, abi.SwapFields)
                buffer, other_buffer = arguments[swap.slot], arguments[swap.other_slot]
                arguments[swap.slot], arguments[swap.other_slot] = other_buffer, buffer
            with builder.if_then(opcode.equals(Opcode.REPEAT)):
                repeat = _read(command, abi.RepeatFields)
                arguments[repeat.counter_slot] += 1
                next_command.set(repeat.test_command)
                builder.call(thread_pool.POLL, None, context, iteration_work)


def _launch(
    builder: Builder, context: Pointer, number: Value, launch: abi.LaunchFields[Value]
) -> None:
    arguments = arguments_of(context)
    tasks, work = arguments[launch.tasks_slot], arguments[launch.work_slot]
    profile, start = context[CallContext.PROFILE], builder.variable(0)
    with builder.if_then(profile.not_equals(0)):
        start.set(system.now(builder))
    builder.call(thread_pool.LAUNCH, None, context, launch.kernel, launch.operands, tasks, work)
    with builder.if_then(profile.not_equals(0)):
        counters = profile.as_pointer(INT64) + number * len(ProfileField)
        # Threads that run private copies overlap, so each adds only its share of the time.
        duration = (system.now(builder) - start.get()) / context[CallContext.COPIES]
        atomics.fetch_add(counters + ProfileField.NANOSECONDS, duration)
        atomics.fetch_add(counters + ProfileField.LAUNCHES, 1)
        atomics.fetch_add(counters + ProfileField.OPERATIONS, arguments[launch.work_slot + 1])


def _share_iterations(builder: Builder, context: Pointer, command: Pointer) -> None:
    """The iterations that are left over run one by one, and share each kernel as usual."""
    arguments, share = arguments_of(context), _read(command, abi.ShareFields)
    threads = context[CallContext.THREADS]
    count = (threads > 1).select(arguments[share.trips_slot] / threads * threads, 0)
    kernel, work = builder.function_address(_RUN_ITERATIONS), arguments[share.work_slot]
    builder.call(thread_pool.LAUNCH, None, context, kernel, command.address(), count, work)
    arguments[share.counter_slot] = count


def _emit_run_iterations(module: Module) -> None:
    """A kernel whose tasks are iterations, and whose operands are the loop's SHARE command."""
    with Builder(module, _RUN_ITERATIONS, thread_pool.KERNEL_PARAMETERS) as builder:
        context, command, begin, end, thread_memory = builder.arguments
        header, share = header_of(context), _read(command, abi.ShareFields)
        private, distance = workspace.private_context(builder, context, thread_memory)
        arguments = arguments_of(private)
        # The private buffers were placed in the first thread's area.
        scratch_end = header[PlanHeader.FIRST_SCRATCH_SLOT] + header[PlanHeader.SCRATCH_COUNT]
        with builder.loop(scratch_end - arguments[ArgumentSlot.PRIVATE_COUNT], scratch_end) as slot:
            arguments[slot] += distance
        # The body starts after this command and the loop's test.
        body = context[CallContext.COMMAND] + 2
        with builder.loop(begin, end) as iteration:
            arguments[share.counter_slot] = iteration
            builder.call(RUN_COMMANDS, None, private, body, share.repeat_command)

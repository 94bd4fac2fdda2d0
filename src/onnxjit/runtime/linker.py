"""Loads plans into this process."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import llvmlite.binding as llvm
import numpy as np

from onnxjit.runtime import memory, native
from onnxjit.runtime.abi import COMMAND_FIELDS, LaunchFields, Opcode, PlanHeader, PortField
from onnxjit.runtime.plan import Control, Launch, Plan, Port
from onnxjit.runtime.thread_pool import start_workers

_PLANS_PER_JIT = 64


class Header(np.ndarray[Any, Any]):
    """The fields of `PlanHeader`. It holds what they point to, so a running call keeps its code."""

    held: list[object]


class LinkedPlan:
    """`enter(workspace, *arrays)` gives a list of arrays, or None if a guard fails.

    Or else it gives an int: `CallResult.STOPPED`, or the bytes that the workspace must have.
    """

    def __init__(self, plan: Plan, enter: Callable[..., Any]) -> None:
        self.plan = plan
        self.enter = enter


class Linker:
    """One for each session, since a JIT gives all its memory back only when it is dropped.

    For the same reason, a session that keeps replacing its plans moves on to new JITs.
    """

    def __init__(self, threads: int) -> None:
        native.check_binary_interfaces()
        self._threads = threads
        self._jit: Any = None
        self._numbers = itertools.count()

    def link(self, plan: Plan) -> LinkedPlan:
        """Load a plan, and make it callable from Python."""
        launcher = native.launcher(plan.launcher)
        start_workers(self._threads, launcher.start_workers)
        return LinkedPlan(plan, launcher.bind(self.load(plan)))

    def load(self, plan: Plan) -> Header:
        """Put a plan in memory, as the executor's C interface takes it."""
        library_builder = llvm.JITLibraryBuilder().add_current_process()
        for code in plan.objects:
            library_builder.add_object_img(code)
        launches = [command for command in plan.commands if isinstance(command, Launch)]
        for name in {plan.size_function, *(launch.function for launch in launches)}:
            library_builder.export_symbol(name)
        number = next(self._numbers)
        if self._jit is None or number % _PLANS_PER_JIT == 0:
            self._jit = native.create_jit()
        library = library_builder.link(self._jit, f"plan{number}")
        return _build_header(plan, library, self._jit)


def _build_header(plan: Plan, library: Any, jit: Any) -> Header:
    header = np.zeros(len(PlanHeader), np.int64).view(Header)
    header.held = [plan.constants, jit, library]

    def place(values: Sequence[Any]) -> int:
        array = np.array(values, np.int64)
        header.held.append(array)
        return memory.address(array)

    def encode(command: Launch | Control) -> list[int]:
        if isinstance(command, Launch):
            kernel, operands = library[command.function], place(command.operands)
            fields = [Opcode.LAUNCH, *LaunchFields(kernel, operands, command.tasks, command.work)]
        else:
            fields = [command.opcode, *command.fields]
        return fields + [0] * (COMMAND_FIELDS - len(fields))

    arguments = list(plan.arguments)
    for slot, array in plan.constants.items():
        arguments[slot] = memory.address(array)
    header[PlanHeader.SIZE_FUNCTION] = library[plan.size_function]
    header[PlanHeader.INITIAL_ARGUMENTS] = place(arguments)
    header[PlanHeader.ARGUMENT_COUNT] = len(arguments)
    header[PlanHeader.INPUTS] = place([*map(_encode_port, plan.inputs)])
    header[PlanHeader.INPUT_COUNT] = len(plan.inputs)
    header[PlanHeader.OUTPUTS] = place([*map(_encode_port, plan.outputs)])
    header[PlanHeader.OUTPUT_COUNT] = len(plan.outputs)
    header[PlanHeader.FIRST_SCRATCH_SLOT] = plan.scratch.start
    header[PlanHeader.SCRATCH_COUNT] = len(plan.scratch)
    header[PlanHeader.COMMANDS] = place([*map(encode, plan.commands)])
    header[PlanHeader.COMMAND_COUNT] = len(plan.commands)
    return header


def _encode_port(port: Port) -> list[int]:
    fields = [0] * len(PortField)
    fields[PortField.HOST_TYPE] = native.host_type(port.dtype)
    fields[PortField.RANK] = port.rank
    fields[PortField.SLOT] = port.slot
    fields[PortField.ITEM_BYTES] = port.dtype.itemsize
    return fields

"""Loads plans into this process."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import llvmlite.binding as llvm
import numpy as np

from onnxjit.runtime import memory, native
from onnxjit.runtime.abi import COMMAND_FIELDS, Opcode, PlanHeader
from onnxjit.runtime.plan import Launch, Plan, Port
from onnxjit.runtime.thread_pool import start_workers

_PLANS_PER_JIT = 64


class _Table(np.ndarray[Any, Any]):
    """Holds what its addresses point to, so that a running call keeps its code and weights."""

    held: list[object]


class LinkedPlan:
    """`enter(workspace, *arrays)` gives a list of arrays, None if a guard fails, or else an int.

    See `Workspace.call` for the int.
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
        launcher = native.launcher(plan.launcher)
        start_workers(self._threads, launcher.worker_address)
        builder = llvm.JITLibraryBuilder().add_current_process()
        for code in plan.objects:
            builder.add_object_img(code)
        launches = [step for step in plan.steps if isinstance(step, Launch)]
        for name in {plan.sizes_function, *(step.function for step in launches)}:
            builder.export_symbol(name)
        number = next(self._numbers)
        if self._jit is None or number % _PLANS_PER_JIT == 0:
            self._jit = native.create_jit()
        library = builder.link(self._jit, f"plan{number}")
        return LinkedPlan(plan, launcher.bind(_build_table(plan, library, self._jit)))


def _build_table(plan: Plan, library: Any, jit: Any) -> _Table:
    table = np.zeros(len(PlanHeader), np.int64).view(_Table)
    table.held = [plan.constants, jit, library]

    def place(values: Sequence[Any]) -> int:
        array = np.array(values, np.int64)
        table.held.append(array)
        return memory.address(array)

    def place_ports(ports: Sequence[Port]) -> int:
        return place([(id(x.dtype.numpy), x.rank, x.cell, x.dtype.itemsize) for x in ports])

    frame = list(plan.frame)
    for cell, array in plan.constants.items():
        frame[cell] = memory.address(array)
    rows = [
        (Opcode.LAUNCH, library[step.function], place(step.operands), step.tasks, step.work)
        if isinstance(step, Launch)
        else (step.opcode, *step.fields, *[0] * COMMAND_FIELDS)[:COMMAND_FIELDS]
        for step in plan.steps
    ]
    table[PlanHeader.SIZES] = library[plan.sizes_function]
    table[[PlanHeader.FRAME, PlanHeader.FRAME_CELLS]] = place(frame), len(frame)
    table[[PlanHeader.INPUTS, PlanHeader.INPUT_COUNT]] = place_ports(plan.inputs), len(plan.inputs)
    table[[PlanHeader.OUTPUTS, PlanHeader.OUTPUT_COUNT]] = (
        place_ports(plan.outputs),
        len(plan.outputs),
    )
    table[[PlanHeader.FIRST_SCRATCH, PlanHeader.SCRATCH_COUNT]] = (
        plan.scratch.start,
        len(plan.scratch),
    )
    table[[PlanHeader.STEPS, PlanHeader.STEP_COUNT]] = place(rows), len(rows)
    return table

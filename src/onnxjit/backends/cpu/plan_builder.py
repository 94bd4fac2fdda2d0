"""Generates the kernels of a schedule, and wires them into a `Plan`."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cache

from onnxjit.backends.cpu.constants import Constants
from onnxjit.backends.cpu.native import batch_split
from onnxjit.backends.cpu.native.python_entry import launcher_code
from onnxjit.backends.cpu.plan_text import plan_lines
from onnxjit.backends.cpu.size_function import MAX_REDUCTION_LENGTH, SIZES, ArgumentTable
from onnxjit.backends.cpu.template import TEMPLATES, KernelWriter, Routine
from onnxjit.base import progress
from onnxjit.base.errors import error_context
from onnxjit.codegen.isa.target import Target
from onnxjit.codegen.llvm.builder import Module
from onnxjit.codegen.llvm.object_code import assemble
from onnxjit.ir import dims
from onnxjit.ir.dims import Dim, Symbol
from onnxjit.ir.region import Region
from onnxjit.passes.dump import Dump
from onnxjit.passes.schedule.memory_plan import share_scratch
from onnxjit.passes.schedule.schedule import Buffer, Kernel, Loop, Schedule, kernels
from onnxjit.runtime.abi import Opcode, Slot
from onnxjit.runtime.plan import Control, Launch, Plan, Port

# What a launch costs beside its tasks, in cycles.
_LAUNCH_WORK = 40


@dataclass(frozen=True)
class _Function:
    name: str
    sizes: tuple[Symbol, ...]
    tasks: Dim
    work: Dim
    work_cell: int  # The next cell counts the operations.


class PlanBuilder:
    def __init__(self, target: Target, dump: Dump) -> None:
        self.target, self.dump = target, dump
        self.plan = Plan(launcher_code(target))
        self.frame = ArgumentTable()
        self._cells: dict[Buffer, int] = {}
        self._functions: dict[Hashable, list[_Function]] = {}
        self._objects: dict[bytes, None] = {}
        self._sources: dict[str, str] = {}
        self._thread_bytes: list[Dim] = []
        self._independent_trips: list[Dim] = []

    def build(self, region: Region, schedule: Schedule, constants: Constants) -> Plan:
        plan, frame = self.plan, self.frame
        self._place_ports(region, schedule)
        self._place_scratch(schedule)
        read = {x: buffer for k in kernels(schedule.items) for x, buffer in k.buffers.items()}
        folded = [x for x in read if x.foldable]
        self._cells.update((read[x], frame.add()) for x in folded)
        rows = self._rows_to_split(region, schedule)
        plan.steps += [Control(Opcode.SPLIT, (int(Slot.PARTS),))] if rows else []
        frame.estimate(Slot.WORK, work := self._add_steps(schedule.items))
        if rows:
            batch_split.describe(frame, region, rows, schedule.items, work)
        frame.assign(Slot.THREAD_BYTES, self._thread_bytes)
        frame.assign(Slot.MAX_ITERATIONS, self._independent_trips)
        cells = [self._cells[read[x]] for x in folded]
        progress.report("packing weights")
        plan.constants = dict(zip(cells, constants.arrays(folded), strict=True))
        sizes = assemble(frame.sizes_module(region.guards, self.target), "plan", self.dump, [SIZES])
        plan.objects, [plan.sizes_function] = [*self._objects, sizes.code], sizes.names
        plan.frame = frame.cells
        self._sources.update(zip(sizes.names, sizes.sources, strict=True))
        self.dump.write_plan(region, lambda: plan_lines(plan, self._sources))
        return plan

    def _rows_to_split(self, region: Region, schedule: Schedule) -> Symbol | None:
        is_split = any(k.loop and k.loop.is_independent for k in kernels(schedule.items))
        return batch_split.independent_rows(region) if self.plan.scratch and not is_split else None

    def _place_ports(self, region: Region, schedule: Schedule) -> None:
        for described in region.inputs:
            tensor, cell = described.tensor, self.frame.add_input(described)
            self.plan.inputs.append(Port(tensor.dtype, tensor.rank, cell))
            if tensor in schedule.buffers:
                self._cells[schedule.buffers[tensor]] = cell
        for tensor, buffer in zip(region.outputs, schedule.outputs, strict=True):
            # Even an empty array must have strides that fit.
            filled = dims.product(dims.maximum(size, 1) for size in tensor.shape)
            self.frame.limit(filled * tensor.dtype.itemsize)
            cell = self._cells[buffer] = self.frame.add(1 + tensor.rank)
            self.plan.outputs.append(Port(tensor.dtype, tensor.rank, cell))
            for axis, size in enumerate(tensor.shape):
                self.frame.assign(cell + 1 + axis, [size])

    def _place_scratch(self, schedule: Schedule) -> None:
        every = list(kernels(schedule.items))
        private = {kernel.target for kernel in every if kernel.is_private}
        slots = share_scratch(schedule.items, {*schedule.outputs, *private})
        private_slots = share_scratch(every, {kernel.target for kernel in every} - private)
        first = len(self.frame.cells)
        for slot in slots:
            self._place_slot(slot)
        first_private = len(self.frame.cells)
        for slot in private_slots:
            self._place_slot(slot)
        self.plan.scratch = range(first, len(self.frame.cells))
        self.frame.assign(Slot.PRIVATE_COUNT, [self.plan.scratch.stop - first_private])

    def _place_slot(self, buffers: Sequence[Buffer]) -> None:
        frame, sizes = self.frame, list(dict.fromkeys(buffer.bytes for buffer in buffers))
        frame.assign(whole := frame.add(), sizes)
        cells = {size: frame.add() if len(sizes) > 1 else whole for size in sizes}
        for size, cell in cells.items():
            frame.limit(size)
            if cell != whole:
                frame.assign(cell, [-size])
        self._cells.update((buffer, cells[buffer.bytes]) for buffer in buffers)

    def _cell(self, buffer: Buffer) -> int:
        """An empty buffer has no writer, and so no place: it is given the harmless null cell."""
        if buffer not in self._cells:
            self._cells[buffer] = self.frame.holding(0)
        return self._cells[buffer]

    def _add_steps(self, items: Sequence[Kernel | Loop]) -> Dim:
        """Returns their work."""
        work: Dim = 0
        for item in items:
            work += self._add_loop(item) if isinstance(item, Loop) else self._add_kernel(item)
        return work

    def _add_loop(self, loop: Loop) -> Dim:
        steps = self.plan.steps
        counter = self.frame.add_counter(loop.tag.counter)
        steps += [Control(Opcode.RESET, (counter,))] * 2
        test = len(steps) - 1
        work = self._add_steps(loop.body)
        steps += [Control(Opcode.SWAP, tuple(map(self._cell, pair))) for pair in loop.states]
        steps.append(Control(Opcode.REPEAT, (counter, test)))
        condition = self._cell(loop.condition) if loop.condition else 0
        trips, work = self.frame.holding(loop.trips), (work + _LAUNCH_WORK) * loop.trips
        steps[test] = Control(Opcode.TEST, (counter, trips, condition, len(steps)))
        if loop.tag.is_independent:
            self._independent_trips.append(loop.trips)
            self.frame.estimate(cell := self.frame.add(), work)
            steps[test - 1] = Control(Opcode.SHARE, (counter, trips, cell, len(steps) - 1))
        return work

    def _add_kernel(self, kernel: Kernel) -> Dim:
        frame, structure = self.frame, kernel.structure()
        if structure not in self._functions:
            progress.report(f"generating kernel {len(self._functions) + 1}")
            self._limit_sizes(kernel)
            self._functions[structure] = self._generate(kernel)
        buffers = [self._cell(buffer) for buffer in (kernel.target, *kernel.buffers.values())]
        work: Dim = 0
        for function in self._functions[structure]:
            sizes = [frame.holding(symbol.dim) for symbol in function.sizes]
            operands = (frame.holding(kernel.start), *buffers, *sizes)
            tasks = frame.holding(function.tasks)
            self.plan.steps.append(
                Launch(
                    function.name,
                    operands,
                    tasks,
                    function.work_cell,
                    kernel.kind,
                    kernel.origins,
                    kernel.failures,
                    kernel.title,
                )
            )
            work += function.work + _LAUNCH_WORK
        return work

    def _limit_sizes(self, kernel: Kernel) -> None:
        for tensor in kernel.nodes:
            self.frame.limit(tensor.size)
        if (anchor := kernel.anchor) is not None and anchor.size != 0:
            with error_context(kernel.title):
                self.frame.limit(anchor.inputs[0].size // anchor.size, MAX_REDUCTION_LENGTH)

    def _generate(self, kernel: Kernel) -> list[_Function]:
        writer = KernelWriter(kernel, self.target)
        TEMPLATES[None if kernel.anchor is None else kernel.anchor.op](writer)
        code = assemble(
            writer.module, kernel.kind, self.dump, [p.function.name for p in writer.phases]
        )
        self._objects[code.code] = None
        self._sources.update(zip(code.names, code.sources, strict=True))
        for routine in writer.routines:
            self._objects[_routine_code(routine, self.target)] = None
        functions = []
        for name, phase in zip(code.names, writer.phases, strict=True):
            self.frame.limit(phase.thread_bytes)
            self._thread_bytes.append(phase.thread_bytes)
            cell = self.frame.add(2)
            self.frame.estimate(cell, phase.work)
            self.frame.estimate(cell + 1, phase.operations)
            functions.append(
                _Function(name, tuple(phase.sizes), phase.task_count, phase.work, cell)
            )
        return functions


@cache
def _routine_code(routine: Routine, target: Target) -> bytes:
    module = Module(target)
    routine.emit(module)
    return assemble(module, routine.name, Dump()).code

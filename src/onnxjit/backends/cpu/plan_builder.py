"""The CPU's plans: object code, an argument table, and a flat list of commands with jumps."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

from onnxjit.backends.cpu.constants import Constants
from onnxjit.backends.cpu.native import batch_split
from onnxjit.backends.cpu.native.python_entry import launcher_code
from onnxjit.backends.cpu.plan_text import plan_lines
from onnxjit.backends.cpu.size_function import MAX_REDUCTION_LENGTH, SIZE_FUNCTION, ArgumentTable
from onnxjit.backends.cpu.template import TEMPLATES, KernelWriter, Routine
from onnxjit.backends.plan_builder import PlanBuilder
from onnxjit.base import progress
from onnxjit.base.errors import error_context
from onnxjit.codegen.isa.target import Target
from onnxjit.codegen.llvm.builder import Module
from onnxjit.codegen.llvm.object_code import assemble
from onnxjit.ir import Tensor, dims
from onnxjit.ir.dims import Dim, Symbol
from onnxjit.ir.region import Region, RegionInput
from onnxjit.passes.dump import Dump
from onnxjit.passes.schedule.schedule import Buffer, Kernel, Loop, Schedule, kernels
from onnxjit.runtime import abi
from onnxjit.runtime.abi import ArgumentSlot, Opcode
from onnxjit.runtime.plan import Control, Launch, Plan, Port


@dataclass(frozen=True)
class _CompiledPhase:
    name: str
    sizes: tuple[Symbol, ...]
    tasks: Dim
    work: Dim
    work_slot: int  # The next slot counts the operations.


class CpuPlanBuilder(PlanBuilder[list[_CompiledPhase], Plan]):
    runs_iterations_in_parallel = True

    def __init__(
        self, region: Region, schedule: Schedule, target: Target, constants: Constants, dump: Dump
    ) -> None:
        super().__init__(region, schedule)
        self._target, self._constants, self._dump = target, constants, dump
        self._plan = Plan(launcher_code(target))
        self._table = ArgumentTable()
        self._launch_work = target.tuning.threads.launch_work
        self._objects: dict[bytes, None] = {}
        self._sources: dict[str, str] = {}  # Where the dump has each function.
        self._private_slots = 0
        self._thread_bytes: list[Dim] = []
        self._independent_trips: list[Dim] = []
        self._batch_size: Symbol | None = None  # Set if a call may run as micro-batches.
        self._work: Dim = 0  # Estimated cycles of the commands so far, within the innermost loop.

    def _add_input(self, described: RegionInput, *, is_read: bool) -> int:
        tensor, slot = described.tensor, self._table.add_input(described)
        self._plan.inputs.append(Port(tensor.dtype, tensor.rank, slot))
        return slot

    def _add_output(self, tensor: Tensor) -> int:
        # Even an empty array must have strides that fit.
        filled = dims.product(dims.maximum(size, 1) for size in tensor.shape)
        self._table.limit(filled * tensor.dtype.itemsize)
        slot = self._table.add(1 + tensor.rank)
        self._plan.outputs.append(Port(tensor.dtype, tensor.rank, slot))
        for axis, size in enumerate(tensor.shape):
            self._table.assign(slot + 1 + axis, [size])
        return slot

    def _add_scratch(
        self, buffers: Sequence[Buffer], *, is_private: bool
    ) -> list[tuple[Buffer, int]]:
        """The first slot asks for the largest of the buffers' sizes.

        If they differ, a slot follows for each size. It holds that size negated, which asks for a
        part of the first slot's memory.
        """
        table, plan = self._table, self._plan
        sizes = list(dict.fromkeys(buffer.bytes for buffer in buffers))
        whole = table.add()
        table.assign(whole, sizes)
        slots = dict.fromkeys(sizes, whole)
        for size in sizes:
            table.limit(size)
            if len(sizes) > 1:
                slots[size] = table.add()
                table.assign(slots[size], [-size])
        end = len(table.slots)
        plan.scratch = range(plan.scratch.start if plan.scratch else whole, end)
        if is_private:
            self._private_slots += end - whole
        return [(buffer, slots[buffer.bytes]) for buffer in buffers]

    def _begin(self, constants: Collection[Buffer]) -> None:
        plan, table = self._plan, self._table
        if not plan.scratch:
            plan.scratch = range(len(table.slots), len(table.slots))
        table.assign(ArgumentSlot.PRIVATE_COUNT, [self._private_slots])
        self._slots.update((buffer, table.add()) for buffer in constants)
        is_tiled = any(k.loop and k.loop.is_independent for k in kernels(self.schedule.items))
        if plan.scratch and not is_tiled:
            self._batch_size = batch_split.independent_batch_size(self.region)
        if self._batch_size:
            split = abi.SplitFields(int(ArgumentSlot.MICRO_BATCHES))
            plan.commands.append(Control(Opcode.SPLIT, split))

    def _slot_for_unplaced(self) -> int:
        """A null address is harmless for a buffer without elements."""
        return self._table.holding(0)

    @contextmanager
    def _loop(self, loop: Loop) -> Iterator[None]:
        """The commands are RESET or SHARE, TEST, the body, a SWAP for each state, and REPEAT."""
        commands, table = self._plan.commands, self._table
        counter = table.add_counter(loop.tag.counter)
        start, test = len(commands), len(commands) + 1
        # The second keeps a place for the TEST, whose jump target is known only after the body.
        commands += [Control(Opcode.RESET, abi.ResetFields(counter))] * 2
        work_before, self._work = self._work, 0
        yield
        for current, following in loop.states:
            swap = abi.SwapFields(self._slot(current), self._slot(following))
            commands.append(Control(Opcode.SWAP, swap))
        repeat = len(commands)
        commands.append(Control(Opcode.REPEAT, abi.RepeatFields(counter, test)))
        condition = self._slot(loop.condition) if loop.condition else 0
        trips = table.holding(loop.trips)
        commands[test] = Control(Opcode.TEST, abi.TestFields(counter, trips, condition, repeat + 1))
        work = (self._work + self._launch_work) * loop.trips
        self._work = work_before + work
        if loop.tag.is_independent:
            self._independent_trips.append(loop.trips)
            work_slot = table.add()
            table.estimate(work_slot, work)
            commands[start] = Control(
                Opcode.SHARE, abi.ShareFields(counter, trips, work_slot, repeat)
            )

    def _generate(self, kernel: Kernel) -> list[_CompiledPhase]:
        self._limit_sizes(kernel)
        writer, table = KernelWriter(kernel, self._target), self._table
        TEMPLATES.write(writer)
        functions = [phase.function.name for phase in writer.phases]
        assembled = assemble(writer.module, kernel.kind, self._dump, functions)
        self._objects[assembled.code] = None
        self._sources.update(zip(assembled.names, assembled.sources, strict=True))
        for routine in writer.routines:
            self._objects[_routine_code(routine, self._target)] = None
        compiled = []
        for name, phase in zip(assembled.names, writer.phases, strict=True):
            table.limit(phase.thread_bytes)
            self._thread_bytes.append(phase.thread_bytes)
            work_slot = table.add(2)
            table.estimate(work_slot, phase.work)
            table.estimate(work_slot + 1, phase.operations)
            compiled.append(
                _CompiledPhase(name, tuple(phase.sizes), phase.task_count, phase.work, work_slot)
            )
        return compiled

    def _limit_sizes(self, kernel: Kernel) -> None:
        for tensor in kernel.nodes:
            self._table.limit(tensor.size)
        if (anchor := kernel.anchor) is not None and anchor.size != 0:
            with error_context(kernel.title):
                self._table.limit(anchor.inputs[0].size // anchor.size, MAX_REDUCTION_LENGTH)

    def _add_launches(self, kernel: Kernel, code: list[_CompiledPhase]) -> None:
        table = self._table
        buffers = [self._slot(buffer) for buffer in (kernel.target, *kernel.buffers.values())]
        for phase in code:
            sizes = [table.holding(symbol.dim) for symbol in phase.sizes]
            operands = (table.holding(kernel.start), *buffers, *sizes)
            launch = Launch(
                phase.name,
                operands,
                table.holding(phase.tasks),
                phase.work_slot,
                kernel.kind,
                kernel.origins,
                kernel.failures,
                kernel.title,
            )
            self._plan.commands.append(launch)
            self._work += phase.work + self._launch_work

    def _finish(self, constants: Mapping[int, Tensor]) -> Plan:
        plan, table, region = self._plan, self._table, self.region
        table.estimate(ArgumentSlot.WORK, self._work)
        if self._batch_size:
            items, tuning = self.schedule.items, self._target.tuning.batch_split
            batch_split.describe(table, region, self._batch_size, items, self._work, tuning)
        table.assign(ArgumentSlot.THREAD_BYTES, self._thread_bytes)
        table.assign(ArgumentSlot.MAX_ITERATIONS, self._independent_trips)
        progress.report("packing weights")
        arrays = self._constants.arrays(list(constants.values()))
        plan.constants = dict(zip(constants, arrays, strict=True))
        # Last, since everything above may add guards.
        module = table.size_function_module(region.guards, self._target)
        sizes = assemble(module, "plan", self._dump, [SIZE_FUNCTION])
        plan.objects = [*self._objects, sizes.code]
        [plan.size_function] = sizes.names
        plan.arguments = table.slots
        self._sources.update(zip(sizes.names, sizes.sources, strict=True))
        self._dump.write_plan(region, lambda: plan_lines(plan, self._sources))
        return plan


@cache
def _routine_code(routine: Routine, target: Target) -> bytes:
    module = Module(target)
    routine.emit(module)
    return assemble(module, routine.name, Dump()).code

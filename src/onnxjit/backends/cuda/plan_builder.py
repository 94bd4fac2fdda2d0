"""The GPU's plans: launches and library calls, with loops as nested lists of commands."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from onnxjit.backends.cuda.device import modules
from onnxjit.backends.cuda.device.driver import Device
from onnxjit.backends.cuda.device.memory import DeviceBlock
from onnxjit.backends.cuda.kernels.elementwise import VECTOR_WIDTH
from onnxjit.backends.cuda.kernels.phase import Parameter, Phase, Reporting
from onnxjit.backends.cuda.kernels.template import TEMPLATES, KernelWriter, LibraryCall
from onnxjit.backends.cuda.plan import (
    STATUS,
    ZERO,
    Command,
    Launch,
    LibraryLaunch,
    Operand,
    Plan,
    Port,
    Repeat,
)
from onnxjit.backends.cuda.plan_text import plan_lines
from onnxjit.backends.plan_builder import PlanBuilder
from onnxjit.codegen.loops.expressions import TARGET
from onnxjit.ir import Tensor
from onnxjit.ir.dims import Dim, Symbol
from onnxjit.ir.region import Region, RegionInput
from onnxjit.passes.dump import Dump
from onnxjit.passes.schedule.schedule import Buffer, Kernel, Loop, Schedule


class _LoadedPhase(NamedTuple):
    function: modules.GpuFunction
    phase: Phase


_Code = list[_LoadedPhase | LibraryCall]


class CudaPlanBuilder(PlanBuilder[_Code, Plan]):
    """Call `build` with the device current."""

    runs_iterations_in_parallel = False

    def __init__(
        self,
        region: Region,
        schedule: Schedule,
        device: Device,
        upload: Callable[[Tensor], DeviceBlock],
        dump: Dump,
    ) -> None:
        """`upload` puts a constant on the device."""
        super().__init__(region, schedule)
        self._device, self._upload, self._dump = device, upload, dump
        self._plan = Plan()
        self._commands = self._plan.commands  # Those of the innermost loop.
        self._counters: dict[Symbol, int] = {}

    def _new_slot(self) -> int:
        self._plan.slot_count += 1
        return self._plan.slot_count - 1

    def _add_input(self, described: RegionInput, *, is_read: bool) -> int | None:
        tensor, slot = described.tensor, self._new_slot() if is_read else None
        self._plan.inputs.append(Port(slot, tensor.dtype, tensor.shape))
        return slot

    def _add_output(self, tensor: Tensor) -> int:
        slot = self._new_slot()
        self._plan.outputs.append(Port(slot, tensor.dtype, tensor.shape))
        return slot

    def _add_scratch(
        self, buffers: Sequence[Buffer], *, is_private: bool
    ) -> list[tuple[Buffer, int]]:
        slot = self._new_slot()
        self._plan.scratch[slot] = {buffer.bytes for buffer in buffers}
        return [(buffer, slot) for buffer in buffers]

    def _slot_for_unplaced(self) -> int:
        return self._new_slot()

    @contextmanager
    def _loop(self, loop: Loop) -> Iterator[None]:
        if loop.tag.counter not in self._counters:
            self._counters[loop.tag.counter] = self._new_slot()
        counter = self._counters[loop.tag.counter]
        condition = self._slot(loop.condition) if loop.condition else None
        swaps = [(self._slot(current), self._slot(following)) for current, following in loop.states]
        body: list[Command] = []
        outer, self._commands = self._commands, body
        yield
        outer.append(Repeat(counter, loop.trips, condition, swaps, body))
        self._commands = outer

    def _code_key(self, kernel: Kernel) -> Hashable:
        return kernel.structure(), _alignment(kernel)

    def _generate(self, kernel: Kernel) -> _Code:
        self._plan.sizes.update(tensor.size for tensor in kernel.nodes)
        writer = KernelWriter(kernel, _alignment(kernel))
        TEMPLATES.write(writer)
        return [
            _LoadedPhase(modules.load(launch, self._device, self._dump), launch)
            if isinstance(launch, Phase)
            else launch
            for launch in writer.launches
        ]

    def _add_launches(self, kernel: Kernel, code: _Code) -> None:
        buffers = [kernel.target, *kernel.buffers.values()]
        first_check = len(self._plan.failures) + 1
        self._plan.failures += kernel.failures

        def address(number: int, first: Dim = 0) -> Operand:
            """Of the element `first` in one of the kernel's buffers."""
            first += kernel.start if number == TARGET else 0
            return self._slot(buffers[number]), first * buffers[number].dtype.itemsize

        def operand(parameter: Parameter) -> Operand:
            if isinstance(parameter, Reporting):
                return (STATUS, 0) if parameter is Reporting.STATUS else (ZERO, first_check)
            if isinstance(parameter, Symbol):
                is_counter = parameter in self._counters
                return (self._counters[parameter], 0) if is_counter else (ZERO, parameter.dim)
            return address(parameter)

        for launch in code:
            if isinstance(launch, LibraryCall):
                operands = [*(address(*each) for each in launch.operands), address(TARGET)]
                self._commands.append(LibraryLaunch(launch.problem, operands, kernel.target.bytes))
            else:
                operands = [operand(parameter) for parameter in launch.phase.parameters]
                self._commands.append(Launch(launch.function, launch.phase.blocks, operands))

    def _finish(self, constants: Mapping[int, Tensor]) -> Plan:
        plan = self._plan
        plan.constants = {slot: self._upload(tensor) for slot, tensor in constants.items()}
        self._dump.write_plan(self.region, lambda: plan_lines(plan, self._sources(), constants))
        return plan

    def _sources(self) -> dict[modules.GpuFunction, str]:
        launches = (launch for code in self._generated.values() for launch in code)
        return {
            launch.function: modules.source(launch.phase)
            for launch in launches
            if isinstance(launch, _LoadedPhase)
        }


def _alignment(kernel: Kernel) -> int:
    """Of the first element that it writes, in elements."""
    return VECTOR_WIDTH if kernel.start % VECTOR_WIDTH == 0 else 1

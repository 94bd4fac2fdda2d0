"""Generates the kernels of a region, and wires them into a `Plan`."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import numpy as np

from onnxjit.backends.cuda.device import modules
from onnxjit.backends.cuda.device.memory import DeviceBlock
from onnxjit.backends.cuda.device.stream import Stream
from onnxjit.backends.cuda.kernels import conv, gemm, reductions, scatters
from onnxjit.backends.cuda.kernels.elementwise import VECTOR_WIDTH
from onnxjit.backends.cuda.kernels.phase import Parameter, Phase, Reporting
from onnxjit.backends.cuda.kernels.template import (
    TEMPLATES,
    KernelWriter,
    LibraryCall,
    LoweringContext,
)
from onnxjit.backends.cuda.plan import (
    STATUS,
    ZERO,
    Launch,
    Library,
    Operand,
    Plan,
    Port,
    Repeat,
    Step,
)
from onnxjit.backends.cuda.plan_text import plan_lines
from onnxjit.codegen.loops.expressions import TARGET
from onnxjit.ir import Tensor, dims
from onnxjit.ir.dims import Dim, Symbol
from onnxjit.ir.evaluator import evaluate
from onnxjit.ir.origins import Origins, parts_of
from onnxjit.ir.primitives import linalg
from onnxjit.ir.primitives.sorting import TOP_K
from onnxjit.ir.region import Region
from onnxjit.ir.tensor import Role, topological
from onnxjit.passes.dump import Dump
from onnxjit.passes.pipeline import expanded, schedule_region
from onnxjit.passes.rewrite.engine import Outcome, RuleSet, rule
from onnxjit.passes.schedule.layout import Layouts
from onnxjit.passes.schedule.memory_plan import share_scratch
from onnxjit.passes.schedule.schedule import Buffer, Kernel, Loop, Schedule, kernels

_IN_LIBRARIES = (linalg.MATMUL, linalg.CONVOLUTION)


@rule(None)
def expand_without_template(tensor: Tensor, machine: LoweringContext) -> Outcome:
    return expanded(tensor, TEMPLATES)


CUDA_RULES = RuleSet(
    conv.convolve_with_cudnn,
    gemm.multiply_with_cublas,
    reductions.reduce_in_parts,
    reductions.expand_long_rows,
    scatters.scatter_all_at_once,
    expand_without_template,
)


def unsupported_reason(tensor: Tensor) -> str | None:
    """Why the GPU cannot compute this node from its inputs."""
    if tensor.foldable or tensor.op.role is not Role.ANCHOR or tensor.op in _IN_LIBRARIES:
        return None
    if tensor.op is TOP_K:
        count = tensor.shape[tensor.attrs["axis"]]
        length = tensor.inputs[0].shape[tensor.attrs["axis"]]
        if not any(dims.known_at_most(size, reductions.MAX_CHOSEN) for size in (count, length)):
            return f"it may choose more than {reductions.MAX_CHOSEN} elements"
    if tensor.op in TEMPLATES:
        return None
    if tensor.op.expand is None:
        return f"it has no GPU kernel for {tensor.op}"
    given = parts_of(tensor.inputs)
    parts = topological([tensor.op.expand(tensor)], given.__contains__)
    return next(
        (reason for x in parts if x not in given and (reason := unsupported_reason(x))), None
    )


class Compiler:
    """One for each session, whose plans share the weights on the device."""

    def __init__(self, lane: Stream, *, optimize: bool, deterministic: bool) -> None:
        self._lane, self._optimize, self._deterministic = lane, optimize, deterministic
        # Holding the tensors keeps them interned, so that a later trace finds the same objects.
        self._constants: dict[Tensor, DeviceBlock] = {}

    def compile(self, region: Region) -> Plan:
        dump = Dump(Origins(region.nodes))
        with dump.origins.naming_failed_checks():
            return self._compile(region, dump)

    def _compile(self, region: Region, dump: Dump) -> Plan:
        lane = self._lane

        def lower(outputs: Sequence[Tensor], layouts: Layouts) -> list[Tensor]:
            if self._optimize:
                outputs = gemm.join_siblings(outputs, dump)
            machine = LoweringContext(lane.options, self._deterministic, layouts)
            return CUDA_RULES.apply(outputs, dump, machine)

        schedule = schedule_region(region, lower, dump, optimize=self._optimize)
        with lane.device:
            planner = _Planner(lane, dump)
            plan = planner.build(region, schedule)
            read = (pair for kernel in kernels(schedule.items) for pair in kernel.buffers.items())
            constants = {planner.cell(buffer): x for x, buffer in read if x.foldable}
            plan.constants = {cell: self._constant(x) for cell, x in constants.items()}
        dump.write_plan(region, lambda: plan_lines(plan, planner.sources(), constants))
        return plan

    def _constant(self, tensor: Tensor) -> DeviceBlock:
        if tensor not in self._constants:
            array, lane = np.asarray(evaluate([tensor])[0], order="C"), self._lane
            block = lane.pool.allocate(array.nbytes)
            if array.size:
                with lane.lock:
                    lane.upload(block.address, array)
                    lane.wait()
            self._constants[tensor] = block
        return self._constants[tensor]


class _Planner:
    def __init__(self, lane: Stream, dump: Dump) -> None:
        self.plan, self._device, self._dump = Plan(), lane.device, dump
        self._cells: dict[Buffer | Symbol, int] = {}
        self._written: dict[Hashable, list[LibraryCall | tuple[modules.GpuFunction, Phase]]] = {}

    def build(self, region: Region, schedule: Schedule) -> Plan:
        plan = self.plan
        for x in (each.tensor for each in region.inputs):
            cell = self.cell(schedule.buffers[x]) if x in schedule.buffers else None
            plan.inputs.append(Port(cell, x.dtype, x.shape))
        for x, buffer in zip(region.outputs, schedule.outputs, strict=True):
            plan.outputs.append(Port(self.cell(buffer), x.dtype, x.shape))
        for buffers in share_scratch(schedule.items, set(schedule.outputs)):
            cell = self.cell(buffers[0])
            self._cells.update(dict.fromkeys(buffers, cell))
            plan.scratch[cell] = {buffer.bytes for buffer in buffers}
        plan.steps = self._steps(schedule.items)
        return plan

    def sources(self) -> dict[modules.GpuFunction, str]:
        steps = (step for each in self._written.values() for step in each)
        phases = (step for step in steps if not isinstance(step, LibraryCall))
        return {function: modules.source(phase) for function, phase in phases}

    def cell(self, owner: Buffer | Symbol) -> int:
        if owner not in self._cells:
            self._cells[owner] = self.plan.cells
            self.plan.cells += 1
        return self._cells[owner]

    def _steps(self, items: Sequence[Kernel | Loop]) -> list[Step]:
        steps: list[Step] = []
        for item in items:
            steps += [self._repeat(item)] if isinstance(item, Loop) else self._launches(item)
        return steps

    def _repeat(self, loop: Loop) -> Repeat:
        counter = self.cell(loop.tag.counter)
        condition = self.cell(loop.condition) if loop.condition else None
        swaps = [(self.cell(current), self.cell(following)) for current, following in loop.states]
        return Repeat(counter, loop.trips, condition, swaps, self._steps(loop.body))

    def _launches(self, kernel: Kernel) -> list[Step]:
        buffers = [kernel.target, *kernel.buffers.values()]
        first_check = len(self.plan.failures) + 1
        self.plan.failures += kernel.failures

        def address(number: int, first: Dim = 0) -> Operand:
            first += kernel.start if number == TARGET else 0
            return self.cell(buffers[number]), first * buffers[number].dtype.itemsize

        def operand(parameter: Parameter) -> Operand:
            if isinstance(parameter, Reporting):
                return (STATUS, 0) if parameter is Reporting.STATUS else (ZERO, first_check)
            if isinstance(parameter, Symbol):
                is_counter = parameter in self._cells
                return (self._cells[parameter], 0) if is_counter else (ZERO, parameter.dim)
            return address(parameter)

        steps: list[Step] = []
        for step in self._write(kernel):
            if isinstance(step, LibraryCall):
                operands = [*(address(*each) for each in step.operands), address(TARGET)]
                steps.append(Library(step.problem, operands, kernel.target.bytes))
            else:
                function, phase = step
                steps.append(Launch(function, phase.blocks, [*map(operand, phase.parameters)]))
        return steps

    def _write(self, kernel: Kernel) -> list[LibraryCall | tuple[modules.GpuFunction, Phase]]:
        alignment = VECTOR_WIDTH if kernel.start % VECTOR_WIDTH == 0 else 1
        key = kernel.structure(), alignment
        if key not in self._written:
            self.plan.sizes.update(tensor.size for tensor in kernel.nodes)
            writer = KernelWriter(kernel, alignment)
            TEMPLATES[None if kernel.anchor is None else kernel.anchor.op](writer)
            self._written[key] = [
                (modules.load(step, self._device, self._dump), step)
                if isinstance(step, Phase)
                else step
                for step in writer.steps
            ]
        return self._written[key]

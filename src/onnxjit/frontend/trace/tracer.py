"""Traces consecutive instructions into a `Region`, with the sizes at hand as hints."""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from onnxjit.base.dtypes import BOOL, INT32, INT64, STRING
from onnxjit.base.errors import Fail, InvalidArgument, OnnxJitError, error_context
from onnxjit.frontend.extensions import DeviceProvider, Provider
from onnxjit.frontend.ops.tensor.generators import zero_of
from onnxjit.frontend.program.instructions import Apply, Jump, LoopStart, Move, Program, assignments
from onnxjit.frontend.program.loops import ENDLESS
from onnxjit.frontend.registry import UseHost
from onnxjit.frontend.trace.guards import Assumptions, TracedInput
from onnxjit.frontend.trace.hints import (
    CompileRequest,
    Deferred,
    Generality,
    NeedsHost,
    Pattern,
    Question,
    ShapeHint,
    TensorSpec,
)
from onnxjit.frontend.trace.history import History
from onnxjit.ir import Dim, Iteration, Tensor, dims, loop
from onnxjit.ir.analysis.shape_values import MAX_ELEMENTS, NeedsValue
from onnxjit.ir.origins import Origins, TracedNode
from onnxjit.ir.primitives import leaves
from onnxjit.ir.primitives.loops import StateChangesShape, invariant_checks
from onnxjit.ir.region import Region, RegionInput
from onnxjit.ir.tensor import topological
from onnxjit.runtime.readings import READINGS, Reading


@dataclass
class Trace:
    region: Region
    inputs: list[int]
    outputs: list[int]
    next_pc: int  # The `pc` of the instruction that runs next.
    provider: Provider | None
    shape_hints: dict[int, ShapeHint]  # What was learnt about the inputs and outputs.
    answers: dict[Question, str]
    fractions: dict[int, tuple[int, Reading]]  # As in a `Segment`.


class _AssumptionCounts(NamedTuple):
    guards: int
    element_reads: int
    inputs: int


def trace(program: Program, request: CompileRequest) -> Trace | NeedsHost:
    """Trace as far as one call of generated code can go."""
    history = History(request)
    while not history.is_settled:
        tracer = Tracer(program, request, history)
        next_pc = tracer.run(len(program.instructions))
        history.is_settled = not history.is_outdated
    if not tracer.computes:
        return NeedsHost(is_general=tracer.needs_host_at_any_size)
    if tracer.has_needless_guards:  # Trace again, and stop before the instruction that added them.
        tracer = Tracer(program, request, history)
        next_pc = tracer.run(next_pc)
    if tracer.assumptions.learn_equalities():
        next_pc = tracer.run(next_pc)
    return tracer.finish(next_pc)


class Tracer:
    def __init__(self, program: Program, request: CompileRequest, history: History) -> None:
        self.program, self.request, self.history = program, request, history
        self.inputs: dict[int, TracedInput] = {}
        self.assumptions = Assumptions(history)
        self.assigned: MutableMapping[int, Tensor] = {}
        self.nodes: list[TracedNode] = []
        self._producers: dict[int, TracedNode | None] = {}
        self._on_device: set[Tensor] = set()
        self.computes = False  # Whether an operator has been traced.
        # About the instruction that ended the trace: whether it assumed something before it gave
        # up, and whether it would have given up for other sizes too.
        self.has_needless_guards = False
        self.needs_host_at_any_size = True
        self._provider: Provider | None = None
        self._has_branched = False

    def read(self, slot: int) -> Tensor:
        """Raises `UseHost` for a value that compiled code cannot hold."""
        if slot in self.assigned:
            return self.assigned[slot]
        if slot in self.program.constants:
            if self.program.constants[slot].dtype is STRING:
                raise UseHost
            return self.program.constants[slot]
        if slot not in self.inputs:
            if slot not in self.request.values:
                raise Deferred
            if not isinstance(value := self.request.values[slot], np.ndarray | TensorSpec):
                raise UseHost
            shape_hint = self.request.shape_hints.get(slot, ShapeHint())
            name = self.program.names[slot]
            self.inputs[slot] = TracedInput(self.assumptions, name, value, shape_hint)
        return self.inputs[slot].placeholder()

    def run(self, end: int) -> int:
        """Trace up to `end`, or until an instruction needs Python. Returns the next `pc`."""
        self.assigned, self.nodes, self._producers, self.computes = {}, [], {}, False
        pc = self.request.pc
        self.history.begin_attempt()
        while pc < end:
            before = self._count_assumptions()
            node_count = len(self.nodes)
            traced_pc = pc
            try:
                pc = self._trace_instruction(pc)
            except (NeedsValue, UseHost):
                del self.nodes[node_count:]  # Those of a loop that could not be traced whole.
                after = self._count_assumptions()
                self.has_needless_guards = before != after
                if not isinstance(self.program.instructions[pc], LoopStart):
                    self.needs_host_at_any_size = before.guards == after.guards
                break
            except OnnxJitError as error:
                if self._has_branched and self.request.is_guess:
                    raise Deferred from None
                Origins(self.nodes).run_constant_checks()
                error.args = (error.detail + self._name_inputs(pc, error),)
                raise
            if self.history.isolates(traced_pc):
                break
        self.history.enter(None)
        return pc

    def _count_assumptions(self) -> _AssumptionCounts:
        guards, reads = self.assumptions.guards, self.assumptions.reads
        return _AssumptionCounts(len(guards), reads, len(self.inputs))

    def _trace_instruction(self, pc: int) -> int:
        instruction = self.program.instructions[pc]
        if isinstance(instruction, Jump) and not instruction.inputs:
            return pc + instruction.distance
        self.history.enter(pc, may_generalize=not isinstance(instruction, Jump))
        if self.history.isolates(pc) and (self.computes or isinstance(instruction, Jump)):
            raise NeedsValue
        with error_context(instruction.origin):
            if isinstance(instruction, Jump):
                condition = self.read(instruction.inputs[0])
                return pc + (1 if self._holds(condition) else instruction.distance)
            if isinstance(instruction, Move):
                moved = [self.read(slot) for slot in instruction.inputs]
                self.assigned.update(assignments(instruction, moved))
                producers = [*map(self._producers.get, instruction.inputs)]
                self._producers.update(zip(instruction.outputs, producers, strict=False))
                return pc + 1
            if not self.computes:
                self._provider = instruction.provider
            elif instruction.provider is not self._provider:
                raise UseHost
            if isinstance(instruction, LoopStart):
                found, next_pc = self._trace_loop(instruction, pc)
            elif instruction.compiled is None:
                raise UseHost
            else:
                operands = [None if s is None else self.read(s) for s in instruction.inputs]
                results = instruction.compiled(*operands)
                found, next_pc = assignments(instruction, results), pc + 1
        if any(x.dtype is STRING for x in found.values()):
            raise UseHost
        if isinstance(instruction.provider, DeviceProvider):
            self._leave_unsupported_to_cpu(instruction, instruction.provider, found.values())
        self._record(instruction, found)
        self.assigned.update(found)
        self.computes = True
        return next_pc

    def _record(self, instruction: Apply, found: Mapping[int, Tensor]) -> None:
        slots = [slot for slot in instruction.inputs if slot is not None]
        producers = [*map(self._producers.get, slots)]
        node = TracedNode(
            instruction.origin, [*map(self.read, slots)], [*found.values()], producers
        )
        self.nodes.append(node)
        self._producers.update(dict.fromkeys(found, node))

    def _holds(self, condition: Tensor) -> bool:
        reads, self._has_branched = self.assumptions.reads, True
        holds = bool(condition.dim())
        # Input flags vary independently, so n of them in one region could need 2**n plans.
        if self.request.generality is Generality.ISOLATED and self.assumptions.reads != reads:
            raise NeedsValue
        return holds

    def _leave_unsupported_to_cpu(
        self, instruction: Apply, device: DeviceProvider, results: Iterable[Tensor]
    ) -> None:
        accepted = self._on_device
        made = [x for x in topological(results, accepted.__contains__) if x not in accepted]
        with error_context(instruction.origin):
            reason = next(filter(None, map(device.unsupported_reason, made)), None)
        if not reason:
            accepted.update(made)
        else:
            instruction.provider, instruction.unsupported_reason = None, f"{device.name}: {reason}"
            if self.computes:
                raise UseHost
            self._provider = None

    def _trace_loop(self, instruction: LoopStart, pc: int) -> tuple[dict[int, Tensor], int]:
        body, first = instruction.body, pc + 2
        if body is None:
            raise UseHost
        operands = [self.read(slot) for slot in instruction.inputs if slot is not None]
        max_trips, condition, *initial = operands
        trips = max_trips.dim()
        trips = min(max(trips, 0), ENDLESS) if isinstance(trips, int) else dims.maximum(trips, 0)
        if body.condition is not None:
            initial.append(condition.reshape(()))
        elif not condition.dim():
            trips = 0

        def trace_body(number: Tensor, state: Sequence[Tensor]) -> Iteration:
            self.assigned.update(zip((body.number, *body.state), (number, *state), strict=False))
            body_pc = first
            while body_pc < first + body.length:
                body_pc = self._trace_instruction(body_pc)
            next_state = [self.read(slot) for slot in body.next_state]
            if body.condition is not None:
                next_state.append(self.read(body.condition).reshape(()))
            made = Iteration(next_state, [self.read(slot) for slot in body.stacked])
            instructions = self.program.instructions[first : first + body.length]
            slots = {slot for each in instructions for slot in each.inputs if slot is not None}
            given = {outer[slot] for slot in slots if slot in outer}
            hoisted_checks.extend(invariant_checks(made, [number, *state], given))
            return made

        hoisted_checks: list[Tensor] = []
        outer, computes = self.assigned, self.computes
        self.assigned, self.computes = ChainMap({}, outer), True
        try:
            while_state = None if body.condition is None else len(body.state)
            last = loop(trips, initial, trace_body, while_state=while_state)
        except StateChangesShape:
            raise UseHost from None
        except OnnxJitError:
            # Python raises the error again, if the body ever runs.
            self.needs_host_at_any_size = False
            raise UseHost from None
        finally:
            self.assigned, self.computes = outer, computes
            self.history.enter(pc, may_generalize=True)
        if hoisted_checks and not (trips > 0 and (body.condition is None or condition.dim())):
            # They would run before the loop, and fail a call that never reaches them.
            empty = [zero_of(x.dtype).broadcast((0, *x.shape[1:])) for x in last.stacked]
            last = Iteration(initial, empty)
        results = [*last.state[: len(body.state)], *last.stacked]
        return dict(zip(body.results, results, strict=True)), first + body.length + 3

    def _name_inputs(self, pc: int, error: OnnxJitError) -> str:
        """Say which of the model's inputs gave a failed instruction its sizes."""
        if not isinstance(error, Fail | InvalidArgument):
            return ""
        operands = [
            self.read(slot)
            for slot in self.program.instructions[pc].inputs
            if slot is not None and (slot in self.assigned or slot in self.inputs)
        ]
        symbols = {s for x in operands for size in x.shape for s in dims.symbols(size)}
        fed = {slot: value.name for value, slot in self.program.inputs}
        sources = [
            f'axis {axis} of the input "{fed[slot]}" is {dims.hint(size)}'
            for slot, each in self.inputs.items()
            for axis, size in enumerate(each.sizes)
            if slot in fed and dims.symbols(self.assumptions.simplify(size)) & symbols
        ]
        names = ", ".join(f'"{fed[slot]}"' for slot in self.program.inputs_behind(pc))
        listed = f" ({', '.join(sources)})" if sources else ""
        return f". Its operands come from the inputs {names}{listed}" if names else ""

    def finish(self, next_pc: int) -> Trace:
        next_pc = self.program.destination(next_pc)
        live = {s: x for s, x in self.assigned.items() if self.program.is_live(s, next_pc)}
        shape_hints = {slot: each.shape_hint for slot, each in self.inputs.items()}
        if next_pc == len(self.program.instructions):
            live = {slot: live[slot] for _, slot in self.program.outputs if slot in live}
        else:
            for slot, tensor in live.items():
                with self.assumptions.without_guards():  # A shape hint is only an expectation.
                    shape_hint = _shape_hint_of(tensor)
                shape_hints[slot] = self.request.shape_hints.get(slot, shape_hint).meet(shape_hint)
        read, fractions = dict(self.inputs), {}
        for slot, each in self.inputs.items():
            for reading, made in each.fractions.items():
                # These inputs get negative slots, which no instruction uses.
                number = -1 - slot * len(READINGS) - [*READINGS].index(reading)
                read[number], fractions[number] = made, (slot, reading)
        inputs = []
        for each in read.values():
            inputs.append(RegionInput(each.placeholder(), each.sizes, each.elements, each.exact))
            # The graph may outlive this call; the caller's arrays should not.
            each.value = TensorSpec(each.dtype, each.value.shape)
        region = Region(inputs, self.assumptions.guards.keys(), list(live.values()), self.nodes)
        return Trace(
            region,
            [*read],
            [*live],
            next_pc,
            self._provider,
            shape_hints,
            self.history.answers,
            fractions,
        )


def _shape_hint_of(tensor: Tensor) -> ShapeHint:
    def pattern(entries: Sequence[Dim]) -> Pattern:
        return tuple(entry if isinstance(entry, int) else repr(entry) for entry in entries)

    elements = None
    small = dims.is_static(tensor.shape) and math.prod(map(dims.hint, tensor.shape)) <= MAX_ELEMENTS
    if small and tensor.dtype in (INT32, INT64, BOOL):
        below = topological([tensor], lambda x: x.dtype not in (INT32, INT64, BOOL))
        if not any(x.op is leaves.INPUT for x in below):
            try:
                elements = pattern(tensor.dims())
            except NeedsValue:
                elements = None
    return ShapeHint(pattern(tensor.shape), elements)

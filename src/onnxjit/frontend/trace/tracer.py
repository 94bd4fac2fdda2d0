"""Traces a run of steps into a `Region`, with the sizes of the values at hand as hints."""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass

import numpy as np

from onnxjit.base.dtypes import BOOL, INT32, INT64, STRING
from onnxjit.base.errors import Fail, InvalidArgument, OnnxJitError, error_context
from onnxjit.frontend.extensions import DeviceProvider, Provider
from onnxjit.frontend.ops.tensor.generators import zero_of
from onnxjit.frontend.program.instructions import Apply, Jump, Loop, Move, Program, assignments
from onnxjit.frontend.program.loops import ENDLESS
from onnxjit.frontend.registry import UseHost
from onnxjit.frontend.trace.guards import Assumptions, Input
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
    following: int  # The step that runs next.
    provider: Provider | None
    facts: dict[int, ShapeHint]  # What was learnt about the inputs and outputs.
    answers: dict[Question, str]
    fractions: dict[int, tuple[int, Reading]]  # As in a `Stage`.


def trace(program: Program, request: CompileRequest) -> Trace | NeedsHost:
    """Trace as far as one native call can go."""
    history = History(request)
    while not history.is_settled:
        tracer = Tracer(program, request, history)
        following = tracer.run(len(program.steps))
        history.is_settled = not history.is_outdated
    if not tracer.computes:
        return NeedsHost(is_general=tracer.declines_any_size)
    if tracer.has_needless_guards:
        tracer = Tracer(program, request, history)
        following = tracer.run(following)
    if tracer.scope.learn_equalities():
        following = tracer.run(following)
    return tracer.finish(following)


class Tracer:
    def __init__(self, program: Program, request: CompileRequest, history: History) -> None:
        self.program, self.request, self.history = program, request, history
        self.inputs: dict[int, Input] = {}
        self.scope = Assumptions(history)
        self.assigned: MutableMapping[int, Tensor] = {}
        self.nodes: list[TracedNode] = []
        self._producers: dict[int, TracedNode | None] = {}
        self._on_device: set[Tensor] = set()
        self.computes = False  # Whether an operator has been traced.
        # These two are about the step that ended the trace.
        self.has_needless_guards = False
        self.declines_any_size = True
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
            fact = self.request.facts.get(slot, ShapeHint())
            self.inputs[slot] = Input(self.scope, self.program.names[slot], value, fact)
        return self.inputs[slot].placeholder()

    def run(self, end: int) -> int:
        """Trace up to `end`, or until a step needs Python. Returns the step that comes next."""
        self.assigned, self.nodes, self._producers, self.computes = {}, [], {}, False
        position = self.request.position
        self.history.begin_attempt()
        while position < end:
            before = len(self.scope.guards), self.scope.reads, len(self.inputs)
            node_count = len(self.nodes)
            traced = position
            try:
                position = self._trace_step(position)
            except (NeedsValue, UseHost):
                del self.nodes[node_count:]  # Those of a loop that could not be traced whole.
                after = len(self.scope.guards), self.scope.reads, len(self.inputs)
                self.has_needless_guards = before != after
                if not isinstance(self.program.steps[position], Loop):
                    self.declines_any_size = before[0] == after[0]
                break
            except OnnxJitError as error:
                if self._has_branched and self.request.is_guess:
                    raise Deferred from None
                Origins(self.nodes).run_constant_checks()
                error.args = (error.detail + self._name_inputs(position, error),)
                raise
            if self.history.isolates(traced):
                break
        self.history.enter(None)
        return position

    def _trace_step(self, position: int) -> int:
        step = self.program.steps[position]
        if isinstance(step, Jump) and not step.inputs:
            return position + step.distance
        self.history.enter(position, may_generalize=not isinstance(step, Jump))
        if self.history.isolates(position) and (self.computes or isinstance(step, Jump)):
            raise NeedsValue
        with error_context(step.origin):
            if isinstance(step, Jump):
                return position + (1 if self._holds(self.read(step.inputs[0])) else step.distance)
            if isinstance(step, Move):
                self.assigned.update(assignments(step, [self.read(s) for s in step.inputs]))
                producers = [*map(self._producers.get, step.inputs)]
                self._producers.update(zip(step.outputs, producers, strict=False))
                return position + 1
            if not self.computes:
                self._provider = step.provider
            elif step.provider is not self._provider:
                raise UseHost
            if isinstance(step, Loop):
                found, following = self._trace_loop(step, position)
            elif step.compiled is None:
                raise UseHost
            else:
                results = step.compiled(*(None if s is None else self.read(s) for s in step.inputs))
                found, following = assignments(step, results), position + 1
        if any(x.dtype is STRING for x in found.values()):
            raise UseHost
        if isinstance(step.provider, DeviceProvider):
            self._leave_gaps_to_cpu(step, step.provider, found.values())
        self._record(step, found)
        self.assigned.update(found)
        self.computes = True
        return following

    def _record(self, step: Apply, found: Mapping[int, Tensor]) -> None:
        slots = [slot for slot in step.inputs if slot is not None]
        producers = [*map(self._producers.get, slots)]
        node = TracedNode(step.origin, [*map(self.read, slots)], [*found.values()], producers)
        self.nodes.append(node)
        self._producers.update(dict.fromkeys(found, node))

    def _holds(self, condition: Tensor) -> bool:
        reads, self._has_branched = self.scope.reads, True
        holds = bool(condition.dim())
        # Flags vary apart from each other, and waiting for each to change would cost plans.
        if self.request.generality is Generality.ISOLATED and self.scope.reads != reads:
            raise NeedsValue
        return holds

    def _leave_gaps_to_cpu(
        self, step: Apply, device: DeviceProvider, results: Iterable[Tensor]
    ) -> None:
        accepted = self._on_device
        made = [x for x in topological(results, accepted.__contains__) if x not in accepted]
        with error_context(step.origin):
            reason = next(filter(None, map(device.gap, made)), None)
        if not reason:
            accepted.update(made)
        else:
            step.provider, step.refusal = None, f"{device.name}: {reason}"
            if self.computes:
                raise UseHost
            self._provider = None

    def _trace_loop(self, step: Loop, position: int) -> tuple[dict[int, Tensor], int]:
        body, first = step.body, position + 2
        if body is None:
            raise UseHost
        most, condition, *initial = (self.read(slot) for slot in step.inputs if slot is not None)
        trips = most.dim()
        trips = min(max(trips, 0), ENDLESS) if isinstance(trips, int) else dims.maximum(trips, 0)
        if body.condition is not None:
            initial.append(condition.reshape(()))
        elif not condition.dim():
            trips = 0

        def trace_body(number: Tensor, state: Sequence[Tensor]) -> Iteration:
            self.assigned.update(zip((body.number, *body.state), (number, *state), strict=False))
            place = first
            while place < first + body.length:
                place = self._trace_step(place)
            following = [self.read(slot) for slot in body.following]
            if body.condition is not None:
                following.append(self.read(body.condition).reshape(()))
            made = Iteration(following, [self.read(slot) for slot in body.stacked])
            steps = self.program.steps[first : first + body.length]
            slots = {slot for each in steps for slot in each.inputs if slot is not None}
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
            self.declines_any_size = False
            raise UseHost from None
        finally:
            self.assigned, self.computes = outer, computes
            self.history.enter(position, may_generalize=True)
        if hoisted_checks and not (trips > 0 and (body.condition is None or condition.dim())):
            # They would run before the loop, and fail a call that never reaches them.
            empty = [zero_of(x.dtype).broadcast((0, *x.shape[1:])) for x in last.stacked]
            last = Iteration(initial, empty)
        results = [*last.state[: len(body.state)], *last.stacked]
        return dict(zip(body.results, results, strict=True)), first + body.length + 3

    def _name_inputs(self, position: int, error: OnnxJitError) -> str:
        """Say which of the model's inputs gave a failed step its sizes."""
        if not isinstance(error, Fail | InvalidArgument):
            return ""
        operands = [
            self.read(slot)
            for slot in self.program.steps[position].inputs
            if slot is not None and (slot in self.assigned or slot in self.inputs)
        ]
        symbols = {s for x in operands for size in x.shape for s in dims.symbols(size)}
        fed = {slot: value.name for value, slot in self.program.inputs}
        sources = [
            f'axis {axis} of the input "{fed[slot]}" is {dims.hint(size)}'
            for slot, each in self.inputs.items()
            for axis, size in enumerate(each.sizes)
            if slot in fed and dims.symbols(self.scope.simplify(size)) & symbols
        ]
        names = ", ".join(f'"{fed[slot]}"' for slot in self.program.inputs_behind(position))
        listed = f" ({', '.join(sources)})" if sources else ""
        return f". Its operands come from the inputs {names}{listed}" if names else ""

    def finish(self, following: int) -> Trace:
        following = self.program.destination(following)
        live = {s: x for s, x in self.assigned.items() if self.program.is_live(s, following)}
        facts = {slot: each.fact for slot, each in self.inputs.items()}
        if following == len(self.program.steps):
            live = {slot: live[slot] for _, slot in self.program.outputs if slot in live}
        else:
            for slot, tensor in live.items():
                with self.scope.without_guards():  # A fact is only an expectation.
                    fact = _fact_of(tensor)
                facts[slot] = self.request.facts.get(slot, fact).meet(fact)
        read, fractions = dict(self.inputs), {}
        for slot, each in self.inputs.items():
            for reading, made in each.fractions.items():
                # No step has a negative slot.
                number = -1 - slot * len(READINGS) - [*READINGS].index(reading)
                read[number], fractions[number] = made, (slot, reading)
        inputs = []
        for each in read.values():
            inputs.append(RegionInput(each.placeholder(), each.sizes, each.elements, each.exact))
            # The graph may outlive this call; the caller's arrays should not.
            each.value = TensorSpec(each.dtype, each.value.shape)
        region = Region(inputs, self.scope.guards.keys(), list(live.values()), self.nodes)
        return Trace(
            region,
            [*read],
            [*live],
            following,
            self._provider,
            facts,
            self.history.answers,
            fractions,
        )


def _fact_of(tensor: Tensor) -> ShapeHint:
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

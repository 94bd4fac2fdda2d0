"""The operators that shape a program, rather than compute a value."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from onnxjit.base.errors import InvalidGraph
from onnxjit.base.signature import ValueType
from onnxjit.frontend.load.graph import Graph, Node
from onnxjit.frontend.load.schemas import TypeName
from onnxjit.frontend.program import loops
from onnxjit.frontend.program.instructions import Apply, Body, Jump, Loop, Move
from onnxjit.frontend.program.partition import HOST, Partition
from onnxjit.frontend.program.scopes import Scope
from onnxjit.frontend.program.sequences import without_appending
from onnxjit.ir import Tensor
from onnxjit.ir.evaluator import evaluate

if TYPE_CHECKING:
    from onnxjit.frontend.program.builder import ProgramBuilder

_INT64 = "tensor(int64)"


def add_identity(builder: ProgramBuilder, node: Node, scope: Scope, version: int) -> list[int]:
    return [_require_input(node, scope, 0)]


def add_if(builder: ProgramBuilder, node: Node, scope: Scope, version: int) -> list[int]:
    branches = []
    for name in ("then_branch", "else_branch"):
        builder.begin()
        outputs = builder.add_graph(node.attributes[name], scope, [])
        if len(outputs) != len(node.outputs):
            raise InvalidGraph(f"{name} has {len(outputs)} outputs, not {len(node.outputs)}")
        branches.append((builder.finish(outputs), tuple(outputs)))
    (first, first_outputs), (second, second_outputs) = branches
    results = tuple(
        builder.new_slot(name, _common_type(builder, name, *slots))
        for name, *slots in zip(node.outputs, first_outputs, second_outputs, strict=True)
    )
    test = Jump(len(first.steps) + 3, (_require_input(node, scope, 0),), str(node))
    move = Move(first_outputs, results, str(node))
    steps = [test, *first.steps, move, Jump(len(second.steps) + 2)]
    steps += [*second.steps, Move(second_outputs, results, str(node))]
    builder.place(node, test)
    is_compiled = first.lane == second.lane == builder.lane(move) == builder.home
    builder.add_block(Partition(steps, builder.home if is_compiled else HOST))
    return list(results)


def _require_input(node: Node, scope: Scope, number: int) -> int:
    if not any(node.inputs[number : number + 1]):
        raise InvalidGraph(f"input {number} is missing")
    return scope.require(node.inputs[number])


def _common_type(builder: ProgramBuilder, name: str, *slots: int) -> TypeName:
    """An optional value may meet a plain one, but tensors must agree."""
    types = {builder.types[slot] for slot in slots}
    tensors = sorted(each for each in types if each and each.startswith("tensor"))
    if len(tensors) > 1:
        raise InvalidGraph(f'"{name}" is both {" and ".join(tensors)}')
    return types.pop() if len(types) == 1 else None


@dataclass
class _Pass:
    """What one pass through a loop's body yields."""

    state: Sequence[int]
    stacked: Sequence[int]
    declared: Sequence[ValueType]  # Of `stacked`.
    condition: int | None = None


class _Looping:
    """Lays out the loops of one node."""

    def __init__(self, builder: ProgramBuilder, node: Node, scope: Scope) -> None:
        self.builder, self.node, self.scope = builder, node, scope
        self.body: Graph = node.attributes["body"]
        self.true = builder.add_constant("true", np.array(True))

    def inputs(self, start: int) -> list[int]:
        numbers = range(start, len(self.node.inputs))
        return [_require_input(self.node, self.scope, number) for number in numbers]

    def compute(self, function: Callable[..., Tensor], *inputs: int) -> int:
        """Add a step whose result has the type of its first input."""
        result = self.builder.new_slot(self.node.label, self.builder.types[inputs[0]])
        step = Apply(inputs, (result,), str(self.node), lambda *x: [function(*x)])
        step.provider = self.builder.device
        self.builder.add_step(step)
        return result

    def count(self, function: Callable[..., Tensor], *inputs: int) -> int:
        result = self.compute(function, *inputs)
        self.builder.types[result] = _INT64
        return result

    def add_body(self, inputs: Sequence[int], states: int, *, conditions: int = 0) -> _Pass:
        outputs = self.builder.add_graph(self.body, self.scope, inputs)
        least = conditions + max(states, len(self.node.outputs))
        if len(outputs) < least:
            raise InvalidGraph(f"the body has {len(outputs)} outputs, and needs {least}")
        end = conditions + states
        declared = [value.type for value in self.body.outputs[end:]]
        return _Pass(outputs[conditions:end], outputs[end:], declared, *outputs[:conditions])

    def repeat(
        self,
        trips: int,
        initial: Sequence[int],
        add_pass: Callable[[int, Sequence[int]], _Pass],
        *,
        condition: int | None = None,
        as_sequences: bool = False,
        loose: int = 0,
    ) -> list[int]:
        """Add a loop. Returns the slots of its last state and of what it stacks.

        The last `loose` stacks may change shape, so they are lists unless the loop runs natively.
        """
        builder, label, origin = self.builder, self.node.label, str(self.node)
        running, stacks = builder.new_slot(label), builder.new_slot(label)
        number = builder.new_slot(f"the iteration of {label}", _INT64)
        # A sequence or an optional value may turn into the other on the way round.
        state = tuple(builder.new_slot(label, _if_tensor(builder.types[x])) for x in initial)
        builder.begin()
        made = add_pass(number, state)
        again = self.true if made.condition is None else made.condition
        body = builder.finish([again, *made.state, *made.stacked])

        types = [
            _common_type(builder, f"state {place}", *pair)
            for place, pair in enumerate(zip(initial, made.state, strict=True))
        ]
        tight = 0 if as_sequences else len(made.stacked) - loose
        known = [builder.types[slot] for slot in made.stacked[:tight]]
        types += known + [None] * (len(made.stacked) - tight)
        results = tuple(builder.new_slot(label, each) for each in types)
        variables = (running, number, stacks, *state)
        start = (trips, self.true if condition is None else condition, *initial)
        loop = Loop(start, variables, origin, host=partial(loops.begin, len(made.stacked)))
        loop.provider = builder.device
        # The length of a stack must be known before a native loop starts.
        if not as_sequences and (made.condition is None or not made.stacked):
            slots = number, state, tuple(made.state), tuple(made.stacked), made.condition
            loop.body = Body(len(body.steps), *slots, results)
        empties = list(zip(made.declared, known, strict=False))
        carried = (trips, again, number, stacks, *made.stacked, *made.state)
        steps = [
            loop,
            Jump(len(body.steps) + 3, (running,), origin),
            *body.steps,
            Apply(carried, variables, origin, host=loops.advance),
            Jump(-len(body.steps) - 2),
            Apply((stacks, *state), results, origin, host=partial(loops.finish, empties)),
        ]
        builder.place(self.node, loop)
        builder.add_block(Partition(steps, body.lane if loop.may_compile else HOST))
        return list(results)


def _if_tensor(name: TypeName) -> TypeName:
    return name if name and name.startswith("tensor") else None


def _is_true(builder: ProgramBuilder, slot: int | None) -> bool:
    tensor = builder.program.constants.get(-1 if slot is None else slot)
    return tensor is not None and tensor.size == 1 and bool(evaluate([tensor])[0].all())


def add_loop(builder: ProgramBuilder, node: Node, scope: Scope, version: int) -> list[int]:
    looping = _Looping(builder, node, scope)
    trips, condition = map(scope.find, (*node.inputs, "", "")[:2])
    initial, lists = looping.inputs(2), list[int]()
    if not builder.is_overridden("SequenceInsert", scope):
        looping.body, lists = without_appending(looping.body, len(initial))

    def add_pass(number: int, state: Sequence[int]) -> _Pass:
        # The body runs only while the condition holds, and may declare it and the count as vectors.
        ranks = [len(value.type.shape or ()) for value in looping.body.inputs[:2]] + [0, 0]
        if ranks[0] == 1:
            number = looping.compute(lambda x: x.reshape([1]), number)
        true = builder.add_constant("true", np.ones([1] * (ranks[1] == 1), bool))
        made = looping.add_body([number, true, *state], len(state), conditions=1)
        assert made.condition is not None
        _common_type(builder, "the condition", made.condition, true)
        if _is_true(builder, made.condition) or (condition is None and trips is not None):
            made.condition = None
        starts = condition is None or _is_true(builder, condition)
        if trips is None and made.condition is None and starts:
            raise InvalidGraph(
                "the loop never ends: it has no trip count, and its condition is always true"
            )
        return made

    most = builder.add_constant("trips", np.array(loops.ENDLESS)) if trips is None else trips
    carried = [slot for number, slot in enumerate(initial) if number not in lists]
    results = looping.repeat(most, carried, add_pass, condition=condition, loose=len(lists))
    stacks = [results.pop() for _ in lists][::-1]
    for number, stack in zip(lists, stacks, strict=True):
        results.insert(number, builder.new_slot(node.label, builder.types[initial[number]]))
        step = Apply((initial[number], stack), (results[number],), str(node))
        step.host = loops.extended
        builder.add_step(step)
    return results


def add_scan(builder: ProgramBuilder, node: Node, scope: Scope, version: int) -> list[int]:
    looping = _Looping(builder, node, scope)
    inputs, count = looping.inputs(int(version == 8)), node.attributes["num_scan_inputs"]
    if not 0 < count <= len(inputs):
        raise InvalidGraph(f"num_scan_inputs is {count}, and there are {len(inputs)} inputs")
    if version == 8:
        return _add_batched_scan(looping, inputs, count)
    initial, scanned = inputs[:-count], inputs[-count:]
    axes = _one_for_each(node, "scan_input_axes", count)
    trips = looping.count(partial(loops.common_length, axes), *scanned)
    directions = _one_for_each(node, "scan_input_directions", count)
    results = _scan(looping, trips, initial, scanned, axes, directions)
    stacks = results[len(initial) :]
    axes = _one_for_each(node, "scan_output_axes", len(stacks))
    directions = _one_for_each(node, "scan_output_directions", len(stacks))
    return results[: len(initial)] + [
        looping.compute(partial(loops.arrange, axis, backward), stack)
        for stack, axis, backward in zip(stacks, axes, directions, strict=True)
    ]


def _one_for_each(node: Node, name: str, count: int) -> Sequence[int]:
    values = node.attributes.get(name) or (0,) * count
    if len(values) != count:
        raise InvalidGraph(f"{name} has {len(values)} entries, not {count}")
    if name.endswith("directions") and not set(values) <= {0, 1}:
        raise InvalidGraph(f"{name} holds only 0 and 1, not {list(values)}")
    return values


def _scan(
    looping: _Looping,
    trips: int,
    initial: Sequence[int],
    scanned: Sequence[int],
    axes: Sequence[int],
    directions: Sequence[int],
) -> list[int]:
    def add_pass(number: int, state: Sequence[int]) -> _Pass:
        elements = [
            looping.compute(partial(loops.element, axis, backward), x, number)
            for x, axis, backward in zip(scanned, axes, directions, strict=True)
        ]
        return looping.add_body([*state, *elements], len(state))

    return looping.repeat(trips, initial, add_pass)


def _add_batched_scan(looping: _Looping, inputs: Sequence[int], count: int) -> list[int]:
    """Scan-8 scans each row of a batch, up to that row's own length."""
    lengths, states = looping.scope.find(looping.node.inputs[0]), len(inputs) - count
    batched = [*inputs] if lengths is None else [*inputs, lengths]
    directions, zeros = _one_for_each(looping.node, "directions", count), [0] * count

    def add_row(number: int, _: Sequence[int]) -> _Pass:
        row = [looping.compute(partial(loops.element, 0, 0), x, number) for x in batched]
        scanned = row[states : len(inputs)]
        trips = longest = looping.count(partial(loops.common_length, zeros), *scanned)
        if lengths is not None:
            trips = row[-1]
            scanned = [looping.compute(loops.shortened, x, trips) for x in scanned]
        results = _scan(looping, trips, row[:states], scanned, zeros, directions)
        results[states:] = [looping.compute(loops.padded, x, longest) for x in results[states:]]
        return _Pass([], results, [ValueType("unknown")] * len(results))

    rows = looping.count(partial(loops.common_length, [0] * len(batched)), *batched)
    return looping.repeat(rows, [], add_row)


def add_sequence_map(builder: ProgramBuilder, node: Node, scope: Scope, version: int) -> list[int]:
    looping = _Looping(builder, node, scope)
    inputs = (_require_input(node, scope, 0), *looping.inputs(1))
    trips = builder.new_slot(node.label, _INT64)
    builder.add_step(Apply(inputs, (trips,), str(node), host=loops.count_elements))

    def add_pass(number: int, _: Sequence[int]) -> _Pass:
        held = [builder.types[slot] for slot in inputs]
        types = [name[4:-1] if name and name.startswith("seq(") else name for name in held]
        elements = tuple(builder.new_slot(node.label, each) for each in types)
        builder.add_step(Apply((number, *inputs), elements, str(node), host=loops.elements))
        return looping.add_body(elements, 0)

    return looping.repeat(trips, [], add_pass, as_sequences=True)


STRUCTURES: dict[tuple[str, str], Callable[[ProgramBuilder, Node, Scope, int], list[int]]] = {
    ("", "Identity"): add_identity,
    ("", "If"): add_if,
    ("", "Loop"): add_loop,
    ("", "Scan"): add_scan,
    ("", "SequenceMap"): add_sequence_map,
}

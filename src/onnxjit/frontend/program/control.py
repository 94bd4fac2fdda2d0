"""The operators that shape a program, rather than compute a value."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from onnxjit.base.errors import InvalidGraph
from onnxjit.base.signature import ValueType
from onnxjit.frontend.load.graph import Graph, Node
from onnxjit.frontend.load.schemas import TypeName
from onnxjit.frontend.program import loops
from onnxjit.frontend.program.assembler import Assembler
from onnxjit.frontend.program.instructions import Apply, Jump, LoopBody, LoopStart, Move
from onnxjit.frontend.program.partition import HOST, InstructionBlock
from onnxjit.frontend.program.scopes import NameScope
from onnxjit.frontend.program.sequences import without_appending
from onnxjit.ir import Tensor
from onnxjit.ir.evaluator import evaluate

_INT64 = "tensor(int64)"


def add_identity(assembler: Assembler, node: Node, scope: NameScope, version: int) -> list[int]:
    return [_require_input(node, scope, 0)]


def add_if(assembler: Assembler, node: Node, scope: NameScope, version: int) -> list[int]:
    branches = []
    for name in ("then_branch", "else_branch"):
        assembler.begin()
        outputs = assembler.add_graph(node.attributes[name], scope, [])
        if len(outputs) != len(node.outputs):
            raise InvalidGraph(f"{name} has {len(outputs)} outputs, not {len(node.outputs)}")
        branches.append((assembler.finish(outputs), tuple(outputs)))
    (first, first_outputs), (second, second_outputs) = branches
    results = tuple(
        assembler.new_slot(name, _common_type(assembler, name, *slots))
        for name, *slots in zip(node.outputs, first_outputs, second_outputs, strict=True)
    )
    # A false condition skips the first branch, its move and the jump over the second.
    test = Jump(len(first.instructions) + 3, (_require_input(node, scope, 0),), str(node))
    move = Move(first_outputs, results, str(node))
    instructions = [
        test,
        *first.instructions,
        move,
        Jump(len(second.instructions) + 2),
        *second.instructions,
        Move(second_outputs, results, str(node)),
    ]
    assembler.place(node, test)
    partitions = {first.partition, second.partition, assembler.partition_of(move)}
    partition = assembler.control_partition if partitions == {assembler.control_partition} else HOST
    assembler.add_block(InstructionBlock(instructions, partition))
    return list(results)


def _require_input(node: Node, scope: NameScope, number: int) -> int:
    if not any(node.inputs[number : number + 1]):
        raise InvalidGraph(f"input {number} is missing")
    return scope.require(node.inputs[number])


def _common_type(assembler: Assembler, name: str, *slots: int) -> TypeName:
    """An optional value may meet a plain one, but tensors must agree."""
    types = {assembler.types[slot] for slot in slots}
    tensors = sorted(each for each in types if each and each.startswith("tensor"))
    if len(tensors) > 1:
        raise InvalidGraph(f'"{name}" is both {" and ".join(tensors)}')
    return types.pop() if len(types) == 1 else None


@dataclass
class _BodyResults:
    """The slots that one iteration of a loop's body yields."""

    state: Sequence[int]
    stacked: Sequence[int]
    declared: Sequence[ValueType]  # Of `stacked`.
    condition: int | None = None


class _LoopLayout:
    """Lays out the loops of one node."""

    def __init__(self, assembler: Assembler, node: Node, scope: NameScope) -> None:
        self.assembler, self.node, self.scope = assembler, node, scope
        self.body: Graph = node.attributes["body"]
        self.true = assembler.add_constant("true", np.array(True))

    def inputs(self, start: int) -> list[int]:
        numbers = range(start, len(self.node.inputs))
        return [_require_input(self.node, self.scope, number) for number in numbers]

    def compute(self, function: Callable[..., Tensor], *inputs: int) -> int:
        """Add an instruction whose result has the type of its first input."""
        result = self.assembler.new_slot(self.node.label, self.assembler.types[inputs[0]])
        instruction = Apply(inputs, (result,), str(self.node), lambda *x: [function(*x)])
        instruction.provider = self.assembler.device
        self.assembler.add_instruction(instruction)
        return result

    def count(self, function: Callable[..., Tensor], *inputs: int) -> int:
        """Add an instruction whose result is an int64."""
        result = self.compute(function, *inputs)
        self.assembler.types[result] = _INT64
        return result

    def add_body(self, inputs: Sequence[int], states: int, *, conditions: int = 0) -> _BodyResults:
        outputs = self.assembler.add_graph(self.body, self.scope, inputs)
        needed = conditions + max(states, len(self.node.outputs))
        if len(outputs) < needed:
            raise InvalidGraph(f"the body has {len(outputs)} outputs, and needs {needed}")
        end = conditions + states
        declared = [value.type for value in self.body.outputs[end:]]
        return _BodyResults(outputs[conditions:end], outputs[end:], declared, *outputs[:conditions])

    def repeat(
        self,
        trips: int,
        initial: Sequence[int],
        add_iteration: Callable[[int, Sequence[int]], _BodyResults],
        *,
        condition: int | None = None,
        as_sequences: bool = False,
        ragged: int = 0,
    ) -> list[int]:
        """Add a loop. Returns the slots of its last state and of what it stacks.

        The last `ragged` stacks may change shape, so they are lists unless the loop is compiled.
        """
        assembler, label, origin = self.assembler, self.node.label, str(self.node)
        running, stacks = assembler.new_slot(label), assembler.new_slot(label)
        number = assembler.new_slot(f"the iteration of {label}", _INT64)
        # A sequence or an optional value may turn into the other on the way round.
        state = tuple(assembler.new_slot(label, _if_tensor(assembler.types[x])) for x in initial)
        assembler.begin()
        yielded = add_iteration(number, state)
        next_condition = self.true if yielded.condition is None else yielded.condition
        body = assembler.finish([next_condition, *yielded.state, *yielded.stacked])

        types = [
            _common_type(assembler, f"state {index}", *pair)
            for index, pair in enumerate(zip(initial, yielded.state, strict=True))
        ]
        uniform = 0 if as_sequences else len(yielded.stacked) - ragged
        known = [assembler.types[slot] for slot in yielded.stacked[:uniform]]
        types += known + [None] * (len(yielded.stacked) - uniform)
        results = tuple(assembler.new_slot(label, each) for each in types)
        variables = (running, number, stacks, *state)
        start = (trips, self.true if condition is None else condition, *initial)
        loop = LoopStart(start, variables, origin, host=partial(loops.begin, len(yielded.stacked)))
        loop.provider = assembler.device
        # The length of a stack must be known before a compiled loop starts.
        if not as_sequences and (yielded.condition is None or not yielded.stacked):
            loop.body = LoopBody(
                length=len(body.instructions),
                number=number,
                state=state,
                next_state=tuple(yielded.state),
                stacked=tuple(yielded.stacked),
                condition=yielded.condition,
                results=results,
            )
        stack_types = list(zip(yielded.declared, known, strict=False))
        carried = (trips, next_condition, number, stacks, *yielded.stacked, *yielded.state)
        instructions = [
            loop,
            Jump(len(body.instructions) + 3, (running,), origin),  # To the last one.
            *body.instructions,
            Apply(carried, variables, origin, host=loops.advance),
            Jump(-len(body.instructions) - 2),  # To the other jump.
            Apply((stacks, *state), results, origin, host=partial(loops.finish, stack_types)),
        ]
        assembler.place(self.node, loop)
        partition = body.partition if loop.may_compile else HOST
        assembler.add_block(InstructionBlock(instructions, partition))
        return list(results)


def _if_tensor(name: TypeName) -> TypeName:
    return name if name and name.startswith("tensor") else None


def _is_true(assembler: Assembler, slot: int | None) -> bool:
    tensor = assembler.program.constants.get(-1 if slot is None else slot)
    return tensor is not None and tensor.size == 1 and bool(evaluate([tensor])[0].all())


def add_loop(assembler: Assembler, node: Node, scope: NameScope, version: int) -> list[int]:
    layout = _LoopLayout(assembler, node, scope)
    trips, condition = map(scope.find, (*node.inputs, "", "")[:2])
    initial, appended = layout.inputs(2), list[int]()
    if not assembler.is_overridden("SequenceInsert", scope):
        layout.body, appended = without_appending(layout.body, len(initial))

    def add_iteration(number: int, state: Sequence[int]) -> _BodyResults:
        # The body runs only while the condition holds, and may declare it and the count as vectors.
        ranks = [len(value.type.shape or ()) for value in layout.body.inputs[:2]] + [0, 0]
        if ranks[0] == 1:
            number = layout.compute(lambda x: x.reshape([1]), number)
        true = assembler.add_constant("true", np.ones([1] * (ranks[1] == 1), bool))
        yielded = layout.add_body([number, true, *state], len(state), conditions=1)
        assert yielded.condition is not None
        _common_type(assembler, "the condition", yielded.condition, true)
        if _is_true(assembler, yielded.condition) or (condition is None and trips is not None):
            yielded.condition = None
        starts = condition is None or _is_true(assembler, condition)
        if trips is None and yielded.condition is None and starts:
            raise InvalidGraph(
                "the loop never ends: it has no trip count, and its condition is always true"
            )
        return yielded

    max_trips = assembler.add_constant("trips", np.array(loops.ENDLESS)) if trips is None else trips
    carried = [slot for number, slot in enumerate(initial) if number not in appended]
    results = layout.repeat(
        max_trips, carried, add_iteration, condition=condition, ragged=len(appended)
    )
    stacks = [results.pop() for _ in appended][::-1]
    for number, stack in zip(appended, stacks, strict=True):
        results.insert(number, assembler.new_slot(node.label, assembler.types[initial[number]]))
        instruction = Apply((initial[number], stack), (results[number],), str(node))
        instruction.host = loops.extended
        assembler.add_instruction(instruction)
    return results


def add_scan(assembler: Assembler, node: Node, scope: NameScope, version: int) -> list[int]:
    layout = _LoopLayout(assembler, node, scope)
    inputs, count = layout.inputs(int(version == 8)), node.attributes["num_scan_inputs"]
    if not 0 < count <= len(inputs):
        raise InvalidGraph(f"num_scan_inputs is {count}, and there are {len(inputs)} inputs")
    if version == 8:
        return _add_batched_scan(layout, inputs, count)
    initial, scanned = inputs[:-count], inputs[-count:]
    axes = _one_for_each(node, "scan_input_axes", count)
    trips = layout.count(partial(loops.common_length, axes), *scanned)
    directions = _one_for_each(node, "scan_input_directions", count)
    results = _scan(layout, trips, initial, scanned, axes, directions)
    stacks = results[len(initial) :]
    axes = _one_for_each(node, "scan_output_axes", len(stacks))
    directions = _one_for_each(node, "scan_output_directions", len(stacks))
    return results[: len(initial)] + [
        layout.compute(partial(loops.arrange, axis, backward), stack)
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
    layout: _LoopLayout,
    trips: int,
    initial: Sequence[int],
    scanned: Sequence[int],
    axes: Sequence[int],
    directions: Sequence[int],
) -> list[int]:
    def add_iteration(number: int, state: Sequence[int]) -> _BodyResults:
        elements = [
            layout.compute(partial(loops.element, axis, backward), x, number)
            for x, axis, backward in zip(scanned, axes, directions, strict=True)
        ]
        return layout.add_body([*state, *elements], len(state))

    return layout.repeat(trips, initial, add_iteration)


def _add_batched_scan(layout: _LoopLayout, inputs: Sequence[int], count: int) -> list[int]:
    """Scan-8 scans each sample of a batch, up to that sample's own length."""
    lengths, states = layout.scope.find(layout.node.inputs[0]), len(inputs) - count
    batched = [*inputs] if lengths is None else [*inputs, lengths]
    directions, zeros = _one_for_each(layout.node, "directions", count), [0] * count

    def add_sample(number: int, _: Sequence[int]) -> _BodyResults:
        sample = [layout.compute(partial(loops.element, 0, 0), x, number) for x in batched]
        scanned = sample[states : len(inputs)]
        trips = longest = layout.count(partial(loops.common_length, zeros), *scanned)
        if lengths is not None:
            trips = sample[-1]
            scanned = [layout.compute(loops.shortened, x, trips) for x in scanned]
        results = _scan(layout, trips, sample[:states], scanned, zeros, directions)
        results[states:] = [layout.compute(loops.padded, x, longest) for x in results[states:]]
        return _BodyResults([], results, [ValueType("unknown")] * len(results))

    samples = layout.count(partial(loops.common_length, [0] * len(batched)), *batched)
    return layout.repeat(samples, [], add_sample)


def add_sequence_map(assembler: Assembler, node: Node, scope: NameScope, version: int) -> list[int]:
    layout = _LoopLayout(assembler, node, scope)
    inputs = (_require_input(node, scope, 0), *layout.inputs(1))
    trips = assembler.new_slot(node.label, _INT64)
    assembler.add_instruction(Apply(inputs, (trips,), str(node), host=loops.count_elements))

    def add_iteration(number: int, _: Sequence[int]) -> _BodyResults:
        held = [assembler.types[slot] for slot in inputs]
        types = [name[4:-1] if name and name.startswith("seq(") else name for name in held]
        elements = tuple(assembler.new_slot(node.label, each) for each in types)
        assembler.add_instruction(
            Apply((number, *inputs), elements, str(node), host=loops.elements)
        )
        return layout.add_body(elements, 0)

    return layout.repeat(trips, [], add_iteration, as_sequences=True)


STRUCTURES: dict[tuple[str, str], Callable[[Assembler, Node, NameScope, int], list[int]]] = {
    ("", "Identity"): add_identity,
    ("", "If"): add_if,
    ("", "Loop"): add_loop,
    ("", "Scan"): add_scan,
    ("", "SequenceMap"): add_sequence_map,
}

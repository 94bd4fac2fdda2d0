"""Checks every node of a model, and lays the graph out as a `Program`."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from functools import partial

from onnxjit.base.dtypes import Array
from onnxjit.base.errors import InvalidGraph, OnnxJitError, Unsupported, error_context
from onnxjit.frontend import custom
from onnxjit.frontend.extensions import Extensions
from onnxjit.frontend.load import schemas
from onnxjit.frontend.load.graph import Graph, LocalFunction, Model, Node, Recipe
from onnxjit.frontend.load.schemas import Schema, TypeName
from onnxjit.frontend.program import resolve
from onnxjit.frontend.program.assembler import Assembler
from onnxjit.frontend.program.control import STRUCTURES
from onnxjit.frontend.program.functions import LocalFunctions, check_depth
from onnxjit.frontend.program.instructions import Apply, Instruction, Move, Program, assignments
from onnxjit.frontend.program.labels import split_string_labels
from onnxjit.frontend.program.partition import HOST
from onnxjit.frontend.program.scopes import Closure, NameScope
from onnxjit.frontend.program.toposort import sorted_nodes
from onnxjit.frontend.registry import KEY_OPERATOR, Definition, UseHost
from onnxjit.ir import Tensor
from onnxjit.ir.analysis.shape_values import NeedsValue
from onnxjit.ir.evaluator import evaluate
from onnxjit.ir.primitives.elementwise import REQUIRE
from onnxjit.ir.tensor import topological

_OptionalSlots = Sequence[int | None]


def build_program(
    model: Model, extensions: Extensions | None = None, config: Mapping[str, str] | None = None
) -> Program:
    builder = ProgramBuilder(LocalFunctions(model, config or {}), extensions or Extensions())
    graph, program = model.graph, builder.program
    fed = [value for value in graph.inputs if value.name not in graph.initializers]
    inputs = [builder.new_slot(value.name, schemas.type_name(value.type)) for value in fed]
    graph = dataclasses.replace(graph, inputs=fed)
    outputs = builder.add_graph(graph, NameScope(model.opsets), inputs)
    # A result shares its memory with no input, constant or other result.
    taken = {*inputs, *program.constants}
    for value, slot in zip(graph.outputs, outputs, strict=True):
        if slot in taken:
            copy = builder.new_slot(value.name, builder.types[slot])
            builder.add_instruction(Move((slot,), (copy,), f'output "{value.name}"'))
            slot = copy
        taken.add(slot)
        program.outputs.append((value, slot))
    program.inputs = list(zip(fed, inputs, strict=True))
    program.instructions = [*builder.finish(slot for _, slot in program.outputs).instructions]
    return program


class ProgramBuilder(Assembler):
    def __init__(self, functions: LocalFunctions, extensions: Extensions) -> None:
        super().__init__(extensions)
        self._functions = functions
        self._depth = 0
        self._checked: set[Tensor] = set()
        self._check_results: dict[Tensor, Array] = {}

    # Graphs

    def add_graph(self, graph: Graph, outer: NameScope, inputs: Sequence[int]) -> list[int]:
        scope = (graph.scope if isinstance(graph, Closure) else outer).child()
        names = scope.names.maps[0]
        for name, array in graph.initializers.items():
            names[name] = self.add_constant(name, array)
        formal = graph.inputs
        if len(formal) != len(inputs):
            formal = [value for value in formal if value.name not in graph.initializers]
        if len(formal) != len(inputs):
            raise InvalidGraph(f"the subgraph has {len(formal)} inputs, not {len(inputs)}")
        if len({value.name for value in formal}) < len(formal):
            raise InvalidGraph(f"an input is defined twice in {[each.name for each in formal]}")
        names.update(zip((value.name for value in formal), inputs, strict=True))
        self._add_nodes(graph, scope)
        return [scope.require(value.name) for value in graph.outputs]

    def _add_nodes(self, graph: Graph, scope: NameScope) -> None:
        self._depth += 1
        check_depth(self._depth)
        for node in sorted_nodes(graph, scope.names.maps[0]):
            with error_context(node):
                slots = self._add_node(scope.resolve(node), scope)
            scope.names.update((n, s) for n, s in zip(node.outputs, slots, strict=False) if n)
        self._depth -= 1

    def _add_node(self, node: Node, scope: NameScope) -> _OptionalSlots:
        if scope.prefix:
            self._functions.count(node)
        for operator in self._extensions.operators:
            if operator.serves(node.domain, node.op_type, scope.opsets.get(node.domain, 0)):
                self.program.is_extended = True
                opset = scope.opsets[node.domain]
                return self._add_operator(node, scope, custom.define(operator), opset, None, True)
        if function := self._functions.find(node, scope.opsets):
            return self._add_call(function, node, scope)
        opset = resolve.opset_of(node, scope.opsets)
        schema = resolve.checked_schema(node, opset)
        if schema and (add_structure := STRUCTURES.get((node.domain, node.op_type))):
            schema.infer_types(node, self._types_of(map(scope.find, node.inputs)))
            return add_structure(self, node, scope, schema.version)
        if parts := split_string_labels(node):
            label, *scores = self._add_node(parts[0], scope)
            scope = scope.child()
            scope.names[node.outputs[0]] = label
            return [*self._add_node(parts[1], scope), *scores]
        definition = resolve.built_in(node, opset, schema)
        version = schema.version if schema else definition.since
        if definition.then:
            return self._add_with_computed_size(node, scope, definition, version, schema)
        return self._add_operator(node, scope, definition, version, schema, False)

    def _add_call(self, function: LocalFunction, call: Node, outer: NameScope) -> _OptionalSlots:
        self._functions.admit(function, call)
        scope = outer.enter(function, call)
        self._add_nodes(function.body, scope)
        pairs = zip(function.body.outputs, call.outputs, strict=False)
        return [scope.require(value.name) if name else None for value, name in pairs]

    # Operators

    def _types_of(self, slots: Iterable[int | None]) -> list[TypeName]:
        return [None if slot is None else self.types[slot] for slot in slots]

    def _add_operator(
        self,
        node: Node,
        scope: NameScope,
        definition: Definition,
        version: int,
        schema: Schema | None,
        is_custom: bool,
    ) -> _OptionalSlots:
        inputs = [scope.find(name) for name in node.inputs]
        while inputs and inputs[-1] is None:
            inputs.pop()
        types = self._types_of(inputs)
        typed = zip(node.outputs, resolve.output_types(node, schema, types), strict=True)
        outputs = tuple(self.new_slot(*pair) if pair[0] else None for pair in typed)
        for name, value in node.attributes.items():
            if isinstance(value, Graph):
                node.attributes[name] = self._as_function(value, scope)
        keyed = node
        constants = [None if slot is None else self.program.constants.get(slot) for slot in inputs]
        if definition.draws and definition.draws(node, constants):
            keyed, inputs = self._add_key(node, scope, definition, inputs)
        host = definition.bind_host(node, version)
        instruction = Apply(tuple(inputs), outputs, str(node), host=host)
        if compiled := definition.bind_compiled(keyed, version):
            instruction.compiled = resolve.checked(compiled, node, schema)
        if self._fold(instruction):
            self.place(node, None)
            return outputs
        reason = "a custom operator" if is_custom else ""
        if definition.host and not is_custom:
            module = definition.host.function.__module__
            instruction.recipe = Recipe(module, node, definition.since, version)
        providers = self._extensions.providers
        if providers and not is_custom and self.partition_of(instruction) != HOST:
            instruction.provider, reason = resolve.choose_provider(providers, node, version, types)
            self.program.is_extended |= instruction.provider is not None
        self.place(node, instruction, reason)
        self.add_instruction(instruction)
        return outputs

    def _add_with_computed_size(
        self,
        node: Node,
        scope: NameScope,
        definition: Definition,
        version: int,
        schema: Schema | None,
    ) -> _OptionalSlots:
        """One instruction computes the size of the result, and a second makes it: see `op`."""
        assert definition.then is not None
        finish, names = definition.then.function, [p.name for p in definition.then.positional]
        first = dataclasses.replace(node, name=node.label, outputs=tuple(names))
        parts = tuple(self._add_operator(first, scope, definition, version, schema, False))
        result = self.new_slot(node.label, self._types_of(parts)[0])
        instruction = Apply(parts, (result,), str(node), lambda *x: [finish(*x)])
        if not self._fold(instruction):
            self.add_instruction(instruction)
        return [result]

    def _add_key(
        self, node: Node, scope: NameScope, definition: Definition, inputs: _OptionalSlots
    ) -> tuple[Node, list[int | None]]:
        """Draw a key from the node's `seed`. Return the node and its inputs, with that key last."""
        attributes = dict(node.attributes)
        seed = {"seed": attributes.pop("seed")} if "seed" in attributes else {}
        source = dataclasses.replace(KEY_OPERATOR, name=node.label, attributes=seed)
        key = self._add_operator(source, scope, resolve.built_in(source, 1, None), 1, None, False)
        assert definition.compiled is not None
        absent = len(definition.compiled.positional) - len(inputs) - 1
        names = (*node.inputs[: len(inputs)], *[""] * absent, *source.outputs)
        keyed = dataclasses.replace(node, inputs=names, attributes=attributes)
        return keyed, [*inputs, *[None] * absent, *key]

    def _fold(self, instruction: Apply) -> bool:
        """Fold an instruction that reads only constants, so that every region sees the results."""
        constants, slots = self.program.constants, instruction.inputs
        if instruction.compiled is None or any(s is not None and s not in constants for s in slots):
            return False
        # A failure is left for the run, which may never take this branch.
        failures = OnnxJitError, NeedsValue, UseHost
        with contextlib.suppress(*failures), error_context(instruction.origin):
            results = instruction.compiled(*(None if s is None else constants[s] for s in slots))
            found = assignments(instruction, results)
            for slot, tensor in found.items():
                self.types[slot] = tensor.dtype.tensor_type
            if all(x.foldable for x in found.values()):
                self._run_checks(found.values())
                constants.update(found)
                return True
        return False

    def _run_checks(self, results: Iterable[Tensor]) -> None:
        """Run the checks inside new constants now, while an error can still name their node."""
        made = topological(results, self._checked.__contains__)
        for check in (x for x in made if x.op is REQUIRE and x not in self._checked):
            [self._check_results[check]] = evaluate([check], self._check_results)
        self._checked.update(made)

    def _as_function(self, graph: Graph, scope: NameScope) -> partial[list[Tensor]]:
        """A graph that is an operator's attribute, as a function from tensors to tensors."""
        inputs = [self.new_slot(value.name) for value in graph.inputs]
        self.begin()
        outputs = self.add_graph(graph, scope, inputs)
        instructions = self.finish(outputs).instructions
        return partial(_trace_without_jumps, instructions, self.program.constants, inputs, outputs)


def _trace_without_jumps(
    instructions: Sequence[Instruction],
    constants: Mapping[int, Tensor],
    inputs: Sequence[int],
    outputs: Sequence[int],
    *arguments: Tensor,
) -> list[Tensor]:
    if len(arguments) != len(inputs):
        raise InvalidGraph(f"the subgraph has {len(inputs)} inputs, not {len(arguments)}")
    values = dict(zip(inputs, arguments, strict=True))

    def read(slot: int) -> Tensor:
        if slot not in values and slot not in constants:
            raise Unsupported("this subgraph may read only its own inputs and constants")
        return values[slot] if slot in values else constants[slot]

    for instruction in instructions:
        if not isinstance(instruction, Apply) or instruction.compiled is None:
            raise Unsupported(f"{instruction.origin} cannot be part of this subgraph")
        operands = [None if slot is None else read(slot) for slot in instruction.inputs]
        results = instruction.compiled(*operands)
        values.update(assignments(instruction, results))
    return [read(slot) for slot in outputs]

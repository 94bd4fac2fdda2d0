"""Collects the slots and instructions of a program."""

from __future__ import annotations

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence

from onnxjit import ir
from onnxjit.base.dtypes import Array
from onnxjit.frontend.extensions import CPU, DeviceProvider, Extensions, Placement
from onnxjit.frontend.load.graph import Graph, Node
from onnxjit.frontend.load.schemas import TypeName
from onnxjit.frontend.program.instructions import Apply, Instruction, Program
from onnxjit.frontend.program.partition import HOST, InstructionBlock, schedule
from onnxjit.frontend.program.scopes import NameScope

# Smaller initializers are compared by content, so that equal ones become one node.
_HASHED_BYTES = 1 << 14


class Assembler(ABC):
    """All that laying out a branch or a loop needs. `ProgramBuilder` adds the reading of graphs."""

    def __init__(self, extensions: Extensions) -> None:
        self.program = Program()
        self.types: list[TypeName] = []  # Of each slot.
        self._extensions = extensions
        self._blocks: list[list[InstructionBlock]] = [[]]  # For each graph that is being read.
        self.device = next((x for x in extensions.providers if isinstance(x, DeviceProvider)), None)
        # Where branches and loops run, with the instructions that serve them.
        self.control_partition = self.device.name if self.device else CPU
        self.program.is_extended = self.device is not None

    @abstractmethod
    def add_graph(self, graph: Graph, outer: NameScope, inputs: Sequence[int]) -> list[int]:
        """Add the instructions of a graph or a subgraph, and return the slots of its outputs."""

    def is_overridden(self, op_type: str, scope: NameScope) -> bool:
        """Whether a custom operator replaces this standard one."""
        opset = scope.opsets.get("", 0)
        return any(operator.serves("", op_type, opset) for operator in self._extensions.operators)

    def new_slot(self, name: str, type_name: TypeName = None) -> int:
        self.program.names.append(name)
        self.types.append(type_name)
        return len(self.types) - 1

    def add_constant(self, name: str, array: Array) -> int:
        tensor = ir.constant(array, key=object() if array.nbytes > _HASHED_BYTES else None)
        slot = self.new_slot(name, tensor.dtype.tensor_type)
        self.program.constants[slot] = tensor
        return slot

    def add_instruction(self, instruction: Instruction) -> None:
        self.add_block(InstructionBlock([instruction], self.partition_of(instruction)))

    def add_block(self, block: InstructionBlock) -> None:
        self._blocks[-1].append(block)

    def partition_of(self, instruction: Instruction) -> str:
        """Where the instruction is expected to run. The trace has the last word."""
        if isinstance(instruction, Apply) and not instruction.may_compile:
            return HOST
        slots = (slot for slot in (*instruction.inputs, *instruction.outputs) if slot is not None)
        if any(_needs_python(self.types[slot]) for slot in slots):
            return HOST
        return self._provider_of(instruction)

    def _provider_of(self, instruction: Instruction | None) -> str:
        if isinstance(instruction, Apply):
            return instruction.provider.name if instruction.provider else CPU
        return CPU if instruction is None else self.control_partition

    def begin(self) -> None:
        """Start a subgraph, whose instructions are kept apart until `finish`."""
        self._blocks.append([])

    def finish(self, results: Iterable[int]) -> InstructionBlock:
        """The instructions since `begin` that `results` need, in the order in which they run."""
        blocks = schedule(self._blocks.pop(), results)
        is_compiled = all(block.partition == self.control_partition for block in blocks)
        instructions = [each for block in blocks for each in block.instructions]
        return InstructionBlock(instructions, self.control_partition if is_compiled else HOST)

    def place(self, node: Node, instruction: Instruction | None, reason: str = "") -> None:
        """Note where a node runs. One without an instruction has become a constant."""
        provider = self._provider_of(instruction)
        placement = Placement(node.label, node.op_type, provider, "compiled", reason)
        if instruction is None:
            placement = dataclasses.replace(placement, mode="constant")
        elif self.partition_of(instruction) == HOST:
            placement = dataclasses.replace(placement, provider=CPU, mode="host")
        self.program.placements.append((placement, instruction))


def _needs_python(name: TypeName) -> bool:
    """Compiled code holds no strings, sequences, maps or optional values."""
    return name is not None and (name == "tensor(string)" or not name.startswith("tensor"))

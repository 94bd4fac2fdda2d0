"""A model as a flat list of instructions. Branches and loops are jumps.

Each value lives in a numbered *slot*. The program counter, `pc`, is an index into the list.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from onnxjit.base.signature import ValueInfo
from onnxjit.frontend.extensions import Placement, Provider
from onnxjit.frontend.load.graph import Recipe
from onnxjit.frontend.registry import HostOperator, TraceFunction
from onnxjit.ir import Tensor


@dataclass(eq=False)
class Apply:
    """Run an operator. None stands for an input or output that is left out."""

    inputs: tuple[int | None, ...]
    outputs: tuple[int | None, ...]
    origin: str
    compiled: TraceFunction | None = None
    host: HostOperator | None = None
    recipe: Recipe | None = None  # Makes `host` again, where it is a built-in operator.
    provider: Provider | None = None  # None is the CPU.
    unsupported_reason: str = ""  # Why a device gave it back to the CPU, once it was traced.

    @property
    def may_compile(self) -> bool:
        return self.compiled is not None


@dataclass(frozen=True)
class LoopBody:
    """The slots of a loop that can be traced whole."""

    length: int  # In instructions.
    number: int  # Holds the number of the iteration.
    state: tuple[int, ...]
    next_state: tuple[int, ...]
    stacked: tuple[int, ...]  # What each iteration adds to the scan outputs.
    condition: int | None  # The next condition; None if only the trip count ends the loop.
    results: tuple[int, ...]


@dataclass(eq=False)
class LoopStart(Apply):
    """Begins a loop, from its trip count, its condition and its first state.

    A `Jump` follows, then the body, and then three instructions that advance, jump back and finish.
    A trace that can hold the whole loop reads the body alone, and skips the rest.
    """

    body: LoopBody | None = None

    @property
    def may_compile(self) -> bool:
        return self.body is not None


@dataclass(eq=False)
class Move:
    """Assign all `outputs` at once."""

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    origin: str = ""


@dataclass(eq=False)
class Jump:
    """Move by `distance` instructions: always, or else when the one input is false."""

    distance: int
    inputs: tuple[int, ...] = ()
    origin: str = ""
    outputs: tuple[int, ...] = ()


Instruction = Apply | Move | Jump


def assignments(instruction: Instruction, results: Sequence[Tensor | None]) -> dict[int, Tensor]:
    """The traced results of an instruction by slot, without those that are left out."""
    pairs = zip(instruction.outputs, results, strict=False)
    return {slot: x for slot, x in pairs if slot is not None and x is not None}


@dataclass(eq=False)
class Program:
    instructions: list[Instruction] = field(default_factory=list)
    inputs: list[tuple[ValueInfo, int]] = field(default_factory=list)
    # Each output has a slot of its own, which an instruction assigns.
    outputs: list[tuple[ValueInfo, int]] = field(default_factory=list)
    # Slots that depend on no input. They are foldable, and no instruction assigns them.
    constants: dict[int, Tensor] = field(default_factory=dict)
    names: list[str] = field(default_factory=list)  # Of each slot.
    # For each node, with the instruction that computes it, if one does.
    placements: list[tuple[Placement, Instruction | None]] = field(default_factory=list)
    is_extended: bool = False  # Whether it calls a custom operator or a provider.

    @cached_property
    def _last_reads(self) -> dict[int | None, int]:
        """For each slot, the last `pc` at which it is needed."""
        numbered = list(enumerate(self.instructions))
        last = {slot: pc for pc, each in numbered for slot in each.inputs}
        first_write = {slot: pc for pc, each in reversed(numbered) for slot in each.outputs}
        for end, instruction in numbered:
            if isinstance(instruction, Jump) and instruction.distance < 0:
                # What a loop reads from before its start is needed by its next iteration too.
                start = end + instruction.distance
                for slot in {slot for each in self.instructions[start:end] for slot in each.inputs}:
                    if first_write.get(slot, -1) < start:
                        last[slot] = max(last[slot], end)
        return {**last, **{slot: len(self.instructions) for _, slot in self.outputs}}

    def is_live(self, slot: int, pc: int) -> bool:
        """Whether an instruction from `pc` on, or the caller, may read `slot`."""
        return self._last_reads.get(slot, -1) >= pc

    def destination(self, pc: int) -> int:
        """The first instruction from `pc` on that is not an unconditional jump."""
        while pc < len(self.instructions):
            instruction = self.instructions[pc]
            if not isinstance(instruction, Jump) or instruction.inputs:
                break
            pc += instruction.distance
        return pc

    def inputs_behind(self, pc: int) -> list[int]:
        """The slots of the model's inputs that the instruction at `pc` depends on."""
        needed = set(self.instructions[pc].inputs)
        for instruction in reversed(self.instructions[:pc]):
            if not needed.isdisjoint(set(instruction.outputs) - {None}):
                needed.update(instruction.inputs)
        return [slot for _, slot in self.inputs if slot in needed]

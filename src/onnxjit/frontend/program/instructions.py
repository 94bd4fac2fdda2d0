"""A model as a flat list of steps over numbered slots. Branches and loops are jumps."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from onnxjit.base.signature import ValueInfo
from onnxjit.frontend.extensions import Placement, Provider
from onnxjit.frontend.load.graph import Recipe
from onnxjit.frontend.registry import Hosting, Tracing
from onnxjit.ir import Tensor


@dataclass(eq=False)
class Apply:
    """Run an operator. None stands for an input or output that is left out."""

    inputs: tuple[int | None, ...]
    outputs: tuple[int | None, ...]
    origin: str
    compiled: Tracing | None = None
    host: Hosting | None = None
    recipe: Recipe | None = None  # Makes `host` again, where it is a built-in operator.
    provider: Provider | None = None  # None is the CPU.
    refusal: str = ""  # Why a device gave it back to the CPU, once it was traced.

    @property
    def may_compile(self) -> bool:
        return self.compiled is not None


@dataclass(frozen=True)
class Body:
    """The slots of a loop that can be traced whole."""

    length: int  # In steps.
    number: int
    state: tuple[int, ...]
    following: tuple[int, ...]  # The next state.
    stacked: tuple[int, ...]
    condition: int | None  # The next condition; None if only the trip count ends the loop.
    results: tuple[int, ...]


@dataclass(eq=False)
class Loop(Apply):
    """Begins a loop, from its trip count, its condition and its first state.

    A `Jump` follows, then the body, and then three steps that advance, jump back and finish. A
    trace that can hold the whole loop reads the body alone, and skips the rest.
    """

    body: Body | None = None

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
    """Move by `distance` steps: always, or else when the one input is false."""

    distance: int
    inputs: tuple[int, ...] = ()
    origin: str = ""
    outputs: tuple[int, ...] = ()


Instruction = Apply | Move | Jump


def assignments(step: Instruction, results: Sequence[Tensor | None]) -> dict[int, Tensor]:
    """The traced results of a step by slot, without those that are left out."""
    pairs = zip(step.outputs, results, strict=False)
    return {slot: x for slot, x in pairs if slot is not None and x is not None}


@dataclass(eq=False)
class Program:
    steps: list[Instruction] = field(default_factory=list)
    inputs: list[tuple[ValueInfo, int]] = field(default_factory=list)
    # Each output has a slot of its own, which a step assigns.
    outputs: list[tuple[ValueInfo, int]] = field(default_factory=list)
    # Slots that depend on no input. They are foldable, and no step assigns them.
    constants: dict[int, Tensor] = field(default_factory=dict)
    names: list[str] = field(default_factory=list)  # Of each slot.
    # For each node, with the step that computes it, if one does.
    placements: list[tuple[Placement, Instruction | None]] = field(default_factory=list)
    is_extended: bool = False  # Whether it calls a custom operator or a provider.

    @cached_property
    def _last_reads(self) -> dict[int | None, int]:
        last = {slot: number for number, step in enumerate(self.steps) for slot in step.inputs}
        numbered = list(enumerate(self.steps))
        born = {slot: number for number, step in reversed(numbered) for slot in step.outputs}
        for end, step in numbered:
            if isinstance(step, Jump) and step.distance < 0:
                # What a loop reads from before its start is needed by its next iteration too.
                start = end + step.distance
                for slot in {slot for each in self.steps[start:end] for slot in each.inputs}:
                    if born.get(slot, -1) < start:
                        last[slot] = max(last[slot], end)
        return {**last, **{slot: len(self.steps) for _, slot in self.outputs}}

    def is_live(self, slot: int, position: int) -> bool:
        """Whether a step from `position` on, or the caller, may read `slot`."""
        return self._last_reads.get(slot, -1) >= position

    def destination(self, position: int) -> int:
        """The first step from `position` on that is not an unconditional jump."""
        while position < len(self.steps):
            step = self.steps[position]
            if not isinstance(step, Jump) or step.inputs:
                break
            position += step.distance
        return position

    def inputs_behind(self, position: int) -> list[int]:
        """The slots of the model's inputs that the step at `position` depends on."""
        needed = set(self.steps[position].inputs)
        for step in reversed(self.steps[:position]):
            if not needed.isdisjoint(set(step.outputs) - {None}):
                needed.update(step.inputs)
        return [slot for _, slot in self.inputs if slot in needed]

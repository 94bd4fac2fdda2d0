"""What an engine runs, as plain data. Each segment starts at one instruction of the program."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from onnxjit.base.dtypes import Array
from onnxjit.base.signature import ValueInfo
from onnxjit.frontend.load.graph import Recipe
from onnxjit.frontend.trace.hints import Generality, Question, ShapeHint, TensorSpec
from onnxjit.runtime.plan import Plan
from onnxjit.runtime.readings import Reading

if TYPE_CHECKING:
    from onnxjit.ir.region import Region

# Returns None if it does not serve these inputs.
HostFunction = Callable[..., Sequence[Any] | None]


@dataclass(frozen=True)
class Outline:
    """As much of a program as a run needs, once its segments are known."""

    inputs: list[tuple[ValueInfo, int]]
    outputs: list[int]
    end: int


@dataclass(eq=False, kw_only=True)
class Segment:
    """The instructions from `pc` on that one function runs. The engine goes on at `next_pc`."""

    pc: int
    inputs: Sequence[int | None]
    next_pc: int
    outputs: Sequence[int | None] = ()
    dead: Sequence[int] = ()  # Slots that nothing reads afterwards.
    origin: str = ""
    constants: dict[int, Array] = field(default_factory=dict)  # Those among the inputs.
    # Inputs that hold the floats of another slot as fractions, and are made for each call.
    fractions: dict[int, tuple[int, Reading]] = field(default_factory=dict)
    generality: Generality = Generality.SPECIAL
    # What the trace learnt, for later traces.
    answers: dict[Question, str] = field(default_factory=dict)
    shape_hints: dict[int, ShapeHint] = field(default_factory=dict)
    output_specs: dict[int, TensorSpec] = field(default_factory=dict)  # As they were traced.


@dataclass(eq=False, kw_only=True)
class CompiledRegion(Segment):
    plan: Plan


@dataclass(eq=False, kw_only=True)
class DeviceRegion(Segment):
    region: Region
    function: Callable[..., Sequence[Any]]  # What a `DeviceProvider` made of it.


@dataclass(eq=False, kw_only=True)
class HostCall(Segment):
    """Calls a Python function. With neither a function nor a recipe, passes its inputs on."""

    function: HostFunction | None = None
    recipe: Recipe | None = None
    shapes: list[tuple[int, ...] | None] | None = None  # The only ones that it serves.


@dataclass(eq=False, kw_only=True)
class Branch(Segment):
    otherwise: int

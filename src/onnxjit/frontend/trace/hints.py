"""What is expected to stay the same between calls. Hints steer a trace; guards keep it right."""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from onnxjit.base.dtypes import DType
from onnxjit.base.errors import Bailout

Pattern = tuple[int | str | None, ...]
# Something that a trace decides by looking at the call: an instruction's `pc`, and what it asks.
Question = tuple[int, str]
# An instruction that needs an operand's exact value is compiled for this many values.
# After that it runs in Python.
MAX_VALUES = 3


class Generality(enum.IntEnum):
    """What a trace does about the questions whose answers have changed."""

    SPECIAL = 0  # Nothing: it serves the case at hand.
    GENERAL = 1  # Where an operator has code for every answer, it takes that.
    ISOLATED = 2  # Any other instruction that varies also gets a region of its own.


@dataclass(frozen=True)
class TensorSpec:
    """Stands in for a tensor whose elements are not at hand."""

    dtype: DType
    shape: tuple[int, ...]


class Deferred(Bailout):
    """The trace must wait for a real call."""


@dataclass(frozen=True)
class CompileRequest:
    """Asks for a trace from the instruction at `pc` on."""

    pc: int
    values: Mapping[int, Any]
    shape_hints: Mapping[int, ShapeHint]
    is_guess: bool = False  # Whether the sizes are made up, before the first call.
    generality: Generality = Generality.SPECIAL
    answers: Mapping[Question, Sequence[str]] = field(default_factory=dict)  # Of earlier traces.


@dataclass(frozen=True)
class NeedsHost:
    """The first instruction runs in Python: at any size, or just at these."""

    is_general: bool = True


@dataclass(frozen=True)
class ShapeHint:
    """An int is expected to stay fixed, and entries of one name to stay equal."""

    shape: Pattern | None = None
    elements: Pattern | None = None

    def meet(self, other: ShapeHint) -> ShapeHint:
        return ShapeHint(_meet(self.shape, other.shape), _meet(self.elements, other.elements))


def _meet(first: Pattern | None, second: Pattern | None) -> Pattern | None:
    if first is None or second is None or len(first) != len(second):
        return None
    return tuple(a if a == b else None for a, b in zip(first, second, strict=True))


def confirmed(pattern: Pattern | None, actual: tuple[int, ...]) -> Pattern:
    """The part of `pattern` that `actual` bears out."""
    if pattern is None or len(pattern) != len(actual):
        return (None,) * len(actual)
    pairs = zip(pattern, actual, strict=True)
    return tuple(a if isinstance(a, str) or a == b else None for a, b in pairs)

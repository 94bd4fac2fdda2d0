"""What a trace hands to a back end: a graph, and the inputs for which it is right."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from onnxjit.base.dtypes import Array
from onnxjit.ir.dims import Dim, Expression, Relation
from onnxjit.ir.origins import TracedNode
from onnxjit.ir.tensor import Tensor


@dataclass
class RegionInput:
    """A placeholder, and how its array defines symbols.

    Each of `sizes` and `elements` is an int that must match, or a symbol or its negation. The first
    mention of a symbol defines it, and later ones must agree.
    """

    tensor: Tensor
    sizes: tuple[Dim, ...]
    elements: tuple[Dim, ...] | None = None
    exact: Array | None = None  # The bytes that the array must hold.


@dataclass
class Region:
    inputs: list[RegionInput]
    # A live view, since rewrites and templates branch on sizes too. Read it after they have run.
    guards: Collection[tuple[Expression, Relation]]
    outputs: list[Tensor]
    nodes: Sequence[TracedNode] = ()  # The model's own, in order. `Origins` reads them.


# An element of an input becomes a symbol only below this magnitude.
ELEMENT_LIMIT = 1 << 31

"""What a trace hands to a back end: a graph, and the inputs for which it is right."""

from __future__ import annotations

import operator
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxjit.base.dtypes import Array
from onnxjit.ir import dims
from onnxjit.ir.dims import Dim, Expression, Relation, Symbol
from onnxjit.ir.origins import TracedNode
from onnxjit.ir.tensor import Tensor
from onnxjit.runtime.devices import DeviceArray

# An element of an input becomes a symbol only below this magnitude.
ELEMENT_LIMIT = 1 << 31
_ARRAY_TYPES: Any = (np.ndarray, DeviceArray)
_RELATIONS = {">=": operator.ge, "==": operator.eq, "!=": operator.ne}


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
    """A graph that is right for the inputs that fit `inputs` and pass `guards`.

    A guard such as `(n - 2, ">=")` compares an expression with zero. It is recorded whenever Python
    code branches on a symbolic size, which rewrites, templates and providers may do as well as
    operators. So `guards` is a view of the trace's own record, and grows until the region has been
    compiled. Whoever turns the guards into code must read them last.
    """

    inputs: list[RegionInput]
    guards: Collection[tuple[Expression, Relation]]
    outputs: list[Tensor]
    nodes: Sequence[TracedNode] = ()  # The model's own, in order. `Origins` reads them.

    def match(self, arrays: Sequence[Any]) -> dict[Symbol, int] | None:
        """The values of the region's symbols, or None if it is not right for these inputs."""
        elements: list[tuple[Dim, int]] = []
        for expected, array in zip(self.inputs, arrays, strict=True):
            if not isinstance(array, _ARRAY_TYPES) or array.dtype != expected.tensor.dtype.numpy:
                return None
            if expected.exact is not None and expected.exact.tobytes() != array.tobytes():
                return None
            if expected.elements is not None:
                # An array with another number of elements is refused for its shape.
                elements += zip(expected.elements, map(int, array.flat), strict=False)
        if any(dims.symbols(dim) and abs(value) >= ELEMENT_LIMIT for dim, value in elements):
            return None
        return self.match_shapes([array.shape for array in arrays], elements)

    def match_shapes(
        self, shapes: Sequence[Sequence[int]], elements: Iterable[tuple[Dim, int]] = ()
    ) -> dict[Symbol, int] | None:
        """The part of `match` that needs no arrays. `elements` pairs traced and actual ones."""
        pairs: list[tuple[Dim, int]] = []
        for expected, shape in zip(self.inputs, shapes, strict=True):
            if len(shape) != len(expected.sizes):
                return None
            pairs += zip(expected.sizes, shape, strict=True)
        values: dict[Symbol, int] = {}
        for dim, actual in (*pairs, *elements):
            for symbol in dims.symbols(dim):
                is_signed = symbol.bounds[0] < 0
                values.setdefault(symbol, actual if is_signed else abs(actual))
            if dims.substitute(dim, values) != actual:
                return None
        return values if self.guards_hold(values) else None

    def guards_hold(self, values: Mapping[Symbol, int]) -> bool:
        """A symbol that is not in `values` keeps the value that it was traced with."""

        def value_of(symbol: Symbol) -> int:
            return values.get(symbol, symbol.hint)

        return all(
            _RELATIONS[relation](dims.evaluate(expression, value_of), 0)
            for expression, relation in self.guards
        )

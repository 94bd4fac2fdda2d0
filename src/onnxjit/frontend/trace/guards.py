"""What a trace assumes of its inputs: their symbols, and the guards on those."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np

from onnxjit.base import dtypes
from onnxjit.base.dtypes import BOOL, STRING, Array
from onnxjit.frontend.registry import UseHost
from onnxjit.frontend.trace.hints import Deferred, Pattern, ShapeHint, TensorSpec, confirmed
from onnxjit.frontend.trace.history import History
from onnxjit.ir import Dim, Tensor, dims
from onnxjit.ir.analysis.ratios import Ratio
from onnxjit.ir.analysis.shape_values import MAX_ELEMENTS, NeedsValue, exact_ratios
from onnxjit.ir.dims import Expression, Reach, Relation, Symbol
from onnxjit.ir.primitives import leaves
from onnxjit.ir.region import ELEMENT_LIMIT
from onnxjit.runtime.readings import Reading, as_fractions


class Assumptions:
    def __init__(self, history: History) -> None:
        self.history = history
        self.guards: dict[tuple[Expression, Relation], None] = {}
        self.reads = 0  # Of the inputs' elements.
        self._symbols: dict[object, Symbol] = {}
        self._named: dict[str, int] = {}
        self._equalities: dict[Symbol, Dim] = {}

    def symbol(self, name: str | None, value: int, prefix: str) -> Dim:
        key = (name, value) if name else object()
        if key not in self._symbols:
            self._symbols[key] = Symbol(
                f"{prefix}{len(self._symbols)}", hint=abs(value), scope=self
            )
        return self._symbols[key].dim * (-1 if value < 0 else 1)

    def signed_symbol(self, value: int) -> Dim:
        symbol = Symbol(f"v{len(self._symbols)}", hint=value, scope=self, lowest=1 - ELEMENT_LIMIT)
        return self._symbols.setdefault(object(), symbol).dim

    def confirmed(self, pattern: Pattern | None, actual: tuple[int, ...]) -> Pattern:
        """The part of `pattern` that holds. A name met with a second value is dropped there."""
        return tuple(
            None if isinstance(x, str) and self._named.setdefault(x, value) != value else x
            for x, value in zip(confirmed(pattern, actual), actual, strict=True)
        )

    def assume(self, expression: Expression, relation: Relation) -> None:
        self.guards[expression, relation] = None
        self.history.note_assumption((expression, relation))

    @contextmanager
    def without_guards(self) -> Iterator[None]:
        count = len(self.guards)
        yield
        while len(self.guards) > count:
            self.guards.popitem()

    def specializes(self, question: object, answer: object, reach: Reach) -> bool:
        return self.history.specializes(question, answer, reach)

    def pin(self, question: object, value: object) -> None:
        if not self.history.admits(question, value):
            raise NeedsValue
        self.history.note_assumption(value)

    def simplify(self, dim: Dim) -> Dim:
        return dims.substitute(dim, self._equalities)

    def learn_equalities(self) -> bool:
        """Eliminate the symbols that guards determine, so that a second trace is simpler."""
        for expression, relation in self.guards:
            solved = _solve(self.simplify(expression)) if relation == "==" else {}
            self._equalities = {s: dims.substitute(v, solved) for s, v in self._equalities.items()}
            self._equalities.update(solved)
        return bool(self._equalities)


def _solve(difference: Dim) -> dict[Symbol, Dim]:
    """Solve `difference == 0` for a symbol, if the solution is evidently not negative."""
    for symbol in sorted(dims.symbols(difference), key=lambda s: int(s.text[1:]), reverse=True):
        factor = dims.coefficient(difference, symbol)
        if factor in (1, -1):
            solution = symbol.dim - difference * factor
            if dims.bounds(solution)[0] >= 0:
                return {symbol: solution}
    return {}


class TracedInput:
    """A slot that the region reads."""

    def __init__(
        self, assumptions: Assumptions, name: str, value: Array | TensorSpec, shape_hint: ShapeHint
    ) -> None:
        self.assumptions, self.name = assumptions, name
        self.value = value
        self.dtype = (
            value.dtype if isinstance(value, TensorSpec) else dtypes.from_numpy(value.dtype)
        )
        if self.dtype is STRING:
            raise UseHost
        self.shape_hint = ShapeHint(
            assumptions.confirmed(shape_hint.shape, value.shape), shape_hint.elements
        )
        self.sizes = tuple(
            size if isinstance(entry, int) else assumptions.symbol(entry, size, "s")
            for entry, size in zip(self.shape_hint.shape or (), value.shape, strict=True)
        )
        self.elements: tuple[Dim, ...] | None = None
        self.exact: Array | None = None
        self.fractions: dict[
            Reading, TracedInput
        ] = {}  # Further inputs, made from this one's elements.
        assumptions.history.note_premise((name, self.sizes))

    def __repr__(self) -> str:
        return repr(self.name)

    def placeholder(self) -> Tensor:
        return leaves.placeholder(self.dtype, [*map(self.assumptions.simplify, self.sizes)], self)

    def _array(self) -> Array:
        if math.prod(self.value.shape) > MAX_ELEMENTS:
            raise NeedsValue
        if isinstance(self.value, TensorSpec):
            raise Deferred
        self.assumptions.reads += 1
        for size in self.sizes:
            dims.pin(size)
        return self.value

    def read_exactly(self) -> Array:
        array = self._array()
        self.assumptions.pin(self.name, array.tobytes())
        self.exact = array.copy()
        return self.exact

    def read_ratios(self, reading: Reading) -> Array:
        array = self._array()
        fractions = as_fractions(array, reading)
        if fractions is None or abs(fractions).max(initial=0) >= ELEMENT_LIMIT:
            return exact_ratios(self.read_exactly(), reading)
        # An element that never changes stays a constant, such as Resize's scale for the channels.
        are_fixed = [
            self.assumptions.specializes((self.name, number), value, Reach.ITSELF)
            for number, value in enumerate(array.ravel().tolist())
        ]
        if reading not in self.fractions:
            if all(are_fixed):
                self.exact = array.copy()
                return exact_ratios(array, reading)
            self.fractions[reading] = self._make_fractions(fractions, are_fixed)
        sizes = self.fractions[reading].read_dims()
        return np.array([Ratio(*pair) for pair in sizes], object).reshape(array.shape)

    def _make_fractions(self, fractions: Array, are_fixed: Iterable[bool]) -> TracedInput:
        made = TracedInput(self.assumptions, self.name, fractions, ShapeHint(fractions.shape))
        made.elements = tuple(
            value if is_fixed else self.assumptions.symbol(None, value, "v")
            for pair, is_fixed in zip(fractions.tolist(), are_fixed, strict=True)
            for value in pair
        )
        return made

    def read_dims(self) -> Array:
        array = self._array()
        if self.elements is None:
            actual = tuple(map(int, array.flat))
            pattern = self.assumptions.confirmed(self.shape_hint.elements, actual)
            self.shape_hint = ShapeHint(self.shape_hint.shape, pattern)
            self.assumptions.history.note_premise(pattern)
            self.elements = tuple(map(self._element, range(array.size), pattern, actual))
        return np.array([*map(self.assumptions.simplify, self.elements)], object).reshape(
            array.shape
        )

    def _element(self, number: int, expected: int | str | None, value: int) -> Dim:
        assumptions = self.assumptions
        if isinstance(expected, int):
            return value
        # Huge values are flags, such as "to the end", and not sizes. So is -1, unless it varies.
        if self.dtype is BOOL or abs(value) >= ELEMENT_LIMIT:
            assumptions.pin((self.name, number), value)
            return value
        sign = -1 if value == -1 else value >= 0  # Three cases: -1, other negatives, the rest.
        if not assumptions.specializes(("sign", self.name, number), sign, Reach.REGION):
            return assumptions.signed_symbol(value)
        return value if value == -1 else assumptions.symbol(expected, value, "v")

"""Integer expressions over symbols, for sizes and for index arithmetic.

An expression is a polynomial whose variables are symbols, floor divisions, minima and maxima.
Those are its atoms. A monomial is a product of atoms, and a term is a monomial with its factor.
A remainder is written `a - b * (a // b)`, so splitting an index and joining it again cancels.

`==` compares structure and never adds a guard: it means "known to be equal". The ordering
operators, and `same`, answer from the symbols' hints and record a guard that keeps the answer true.
Where every answer is valid, use `indicator`, `is_zero`, `pick_minimum` and `pick_maximum`: they
do the same while the answers hold steady, and give an expression once those keep changing.
"""

from __future__ import annotations

import enum
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import starmap
from typing import Any, Literal, Protocol, TypeAlias

Relation = Literal[">=", "==", "!="]


class Reach(enum.Enum):
    """Whose answers must have varied for a choice to take the code that serves every answer.

    The less that code costs, the wider the reach: each choice that waits may cost one more plan.
    """

    ITSELF = enum.auto()  # This very choice's.
    INSTRUCTION = enum.auto()  # Those of any choice of the same instruction.
    REGION = enum.auto()  # Those of any choice in the region.


class Scope(Protocol):
    """The trace that a size belongs to, and that keeps the guards on it. An index has none."""

    def assume(self, expression: Expression, relation: Relation) -> None:
        """Record that `expression relation 0` must hold."""

    def specializes(self, question: object, answer: object, reach: Reach) -> bool:
        """Whether to compile for this answer alone. If not, the caller must serve every answer."""

    def pin(self, question: object, value: object) -> None:
        """Announce a guard on one value out of many. Leaves the trace if there were too many."""


class Symbol:
    """An integer from `lowest` on, and below `extent` if that is given."""

    def __init__(
        self,
        text: str,
        *,
        hint: int = 0,
        scope: Scope | None = None,
        extent: Dim | None = None,
        lowest: int = 0,
    ) -> None:
        self.text = text
        self.hint = hint
        self.scope = scope
        self.extent = extent
        self.bounds: tuple[float, float] = (
            lowest,
            math.inf if extent is None else max(0, bounds(extent)[1] - 1),
        )
        self.symbols = frozenset([self])
        self.dim = Expression({(self,): 1})

    def __repr__(self) -> str:
        return self.text


class AxisSymbol(Symbol):
    """Stands for the index along one axis of whichever node mentions it in an attribute."""

    def __init__(self, axis: int) -> None:
        super().__init__(f"i{axis}")
        self.axis = axis


@dataclass(frozen=True)
class Application:
    """A floor division by a positive value, a minimum or a maximum."""

    function: Literal["floordiv", "minimum", "maximum"]
    left: Dim
    right: Dim

    @cached_property
    def text(self) -> str:
        if self.function == "floordiv":
            return f"(({self.left}) // ({self.right}))"
        return f"{self.function[:3]}({self.left}, {self.right})"

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        return symbols(self.left) | symbols(self.right)

    @cached_property
    def bounds(self) -> tuple[float, float]:
        (low, high), (other_low, other_high) = bounds(self.left), bounds(self.right)
        if self.function != "floordiv":
            pick = min if self.function == "minimum" else max
            return pick(low, other_low), pick(high, other_high)
        least = max(1, other_low)
        if low >= 0:
            low = 0 if other_high == math.inf else low // max(1, other_high)
        elif low > -math.inf:
            low //= least
        return low, high if high == math.inf else max(0, high) // least


Atom: TypeAlias = Symbol | Application
Monomial: TypeAlias = tuple[Atom, ...]
_by_text = operator.attrgetter("text")


class Expression:
    """A polynomial that is not constant. Constants are plain `int`s."""

    __array_ufunc__ = None

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = terms

    @cached_property
    def _hash(self) -> int:
        return hash(frozenset(self.terms.items()))

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        return frozenset().union(*(atom.symbols for monomial in self.terms for atom in monomial))

    @cached_property
    def ordered_terms(self) -> list[tuple[Monomial, int]]:
        """Terms of the highest degree first, in an order that is the same in every process."""
        return sorted(self.terms.items(), key=lambda t: (-len(t[0]), [a.text for a in t[0]]))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expression) and self.terms == other.terms

    def __repr__(self) -> str:
        parts = []
        for monomial, factor in self.ordered_terms:
            written = [] if factor == 1 and monomial else [str(factor)]
            parts.append("*".join(written + [atom.text for atom in monomial]))
        return " + ".join(parts).replace("+ -", "- ")

    def __add__(self, other: Dim) -> Dim:
        if not isinstance(other, int | Expression):
            return NotImplemented
        total = dict(self.terms)
        for monomial, factor in _terms(other).items():
            total[monomial] = total.get(monomial, 0) + factor
        return _from_terms(total)

    def __mul__(self, other: Dim) -> Dim:
        if not isinstance(other, int | Expression):
            return NotImplemented
        total: dict[Monomial, int] = {}
        for right, right_factor in _terms(other).items():
            for left, left_factor in self.terms.items():
                monomial = tuple(sorted(left + right, key=_by_text)) if right else left
                total[monomial] = total.get(monomial, 0) + left_factor * right_factor
        return _from_terms(total)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other if isinstance(other, int | Expression) else NotImplemented

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return floordiv(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return floordiv(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - floordiv(self, other) * other

    def __rmod__(self, other: Dim) -> Dim:
        return other - floordiv(other, self) * self

    def __ge__(self, other: Dim) -> bool:
        if not isinstance(other, int | Expression):
            return NotImplemented
        return _decide_not_negative(self - other)

    def __gt__(self, other: Dim) -> bool:
        if not isinstance(other, int | Expression):
            return NotImplemented
        return _decide_not_negative(self - other - 1)

    def __le__(self, other: Dim) -> bool:
        if not isinstance(other, int | Expression):
            return NotImplemented
        return _decide_not_negative(other - self)

    def __lt__(self, other: Dim) -> bool:
        if not isinstance(other, int | Expression):
            return NotImplemented
        return _decide_not_negative(other - self - 1)

    def __bool__(self) -> bool:
        return not same(self, 0)


Dim: TypeAlias = int | Expression
"""A size or an index: an `int`, or an expression over sizes that are known only at run time.

Expressions take `+ - * // %` with each other and with `int`s. `==` compares their structure. `<`,
`>` and `bool()` answer for the call being traced, and the plan then serves only calls that give
the same answer.
"""
Shape: TypeAlias = tuple[Dim, ...]
"""The size of each axis, outermost first."""


def _terms(dim: Dim) -> dict[Monomial, int]:
    return dim.terms if isinstance(dim, Expression) else {(): dim}


def _from_terms(terms: Mapping[Monomial, int]) -> Dim:
    kept = {monomial: factor for monomial, factor in terms.items() if factor}
    return Expression(kept) if any(kept) else kept.get((), 0)


def _application(function: Any, left: Dim, right: Dim) -> Expression:
    return Expression({(Application(function, left, right),): 1})


def symbols(dim: Dim) -> frozenset[Symbol]:
    return dim.symbols if isinstance(dim, Expression) else frozenset()


def varying_terms(dim: Dim) -> Iterator[Expression]:
    """Each product of symbols that evaluating `dim` computes, with its factor."""
    for monomial, factor in dim.ordered_terms if isinstance(dim, Expression) else ():
        for atom in monomial:
            if isinstance(atom, Application):
                yield from varying_terms(atom.left)
                yield from varying_terms(atom.right)
        if monomial:
            yield Expression({monomial: factor})


def product(dims: Iterable[Dim]) -> Dim:
    return reduce(operator.mul, dims, 1)


def is_static(dims: Iterable[Dim]) -> bool:
    return not any(isinstance(dim, Expression) for dim in dims)


# What can be proved without guards


def bounds(dim: Dim) -> tuple[float, float]:
    """Return an interval that holds every value of `dim`."""
    low: float = 0
    high: float = 0
    for monomial, factor in _terms(dim).items():
        ends: Iterable[float] = (factor,)
        for atom in monomial:
            products = [a * b if a and b else 0 for a in ends for b in atom.bounds]
            ends = (min(products), max(products))
        low, high = low + min(ends), high + max(ends)
    return low, high


def _largest(dim: Dim) -> Dim:
    """Bound `dim` from above by moving each index symbol to the end of its extent."""
    total: Dim = 0
    for monomial, factor in _terms(dim).items():
        indexed = any(s.extent is not None for atom in monomial for s in atom.symbols)
        if not indexed or any(atom.bounds[0] < 0 for atom in monomial):
            total += _from_terms({monomial: factor})
        elif factor > 0:
            total += factor * product(map(_largest_atom, monomial))
    return total


def _largest_atom(atom: Atom) -> Dim:
    if isinstance(atom, Symbol):
        return atom.dim if atom.extent is None else atom.extent - 1
    if atom.function == "floordiv":
        return _largest(atom.left) // atom.right
    return Expression({(atom,): 1})


def known_at_most(small: Dim, large: Dim) -> bool:
    return bounds(small - large)[1] <= 0 or bounds(_largest(small - large))[1] <= 0


def known_in_range(index: Dim, size: Dim) -> bool:
    return bounds(index)[0] >= 0 and known_at_most(index + 1, size)


def coefficient(dim: Dim, symbol: Symbol) -> Dim | None:
    """Return how far `dim` moves when `symbol` grows by one, or None if that varies."""
    found: dict[Monomial, int] = {}
    for monomial, factor in _terms(dim).items():
        rest = tuple(atom for atom in monomial if symbol not in atom.symbols)
        if len(rest) == len(monomial):
            continue
        if len(rest) != len(monomial) - 1 or symbol not in monomial:
            return None
        found[rest] = factor
    return _from_terms(found)


# Functions that stay symbolic


def floordiv(dividend: Dim, divisor: Dim) -> Dim:
    """Floor division. A symbolic divisor must not be negative; dividing by zero gives any value."""
    if isinstance(divisor, int):
        if divisor < 0:
            return floordiv(-dividend, -divisor)
        if divisor == 0:
            return 0
        if isinstance(dividend, int):
            return dividend // divisor
    quotient, rest = _divide(dividend, divisor)
    if rest == 0 or known_in_range(rest, divisor):
        return quotient
    if len(_terms(divisor)) > 1:
        quotient, rest = 0, dividend
    return quotient + _divide_rest(rest, divisor)


def _divide(dividend: Dim, divisor: Dim) -> tuple[Dim, Dim]:
    """Take the evident multiples of `divisor` out of `dividend`."""
    lead, lead_factor = ((), divisor) if isinstance(divisor, int) else divisor.ordered_terms[0]
    quotient: dict[Monomial, int] = {}
    for monomial, factor in _terms(dividend).items():
        left = list(monomial)
        if all(monomial.count(atom) >= lead.count(atom) for atom in lead):
            for atom in lead:
                left.remove(atom)
            if factor % lead_factor == 0 or not monomial:
                quotient[tuple(left)] = factor // lead_factor
    whole = _from_terms(quotient)
    return whole, dividend - whole * divisor


def _divide_rest(rest: Dim, divisor: Dim) -> Dim:
    terms = _terms(rest)
    if len(terms) == 1:
        [(monomial, factor)] = terms.items()
        inner = monomial[0] if len(monomial) == 1 and factor == 1 else None
        if isinstance(inner, Application) and inner.function == "floordiv":
            return floordiv(inner.left, inner.right * divisor)
    if isinstance(divisor, int):
        # (g * a + b) // (g * c) is a // c when 0 <= b < g.
        common = {math.gcd(factor, divisor) for monomial, factor in terms.items() if monomial}
        for g in sorted(common - {1, divisor}, reverse=True):
            a, b = _divide(rest, g)
            if known_in_range(b, g):
                return floordiv(a, divisor // g)
    return _application("floordiv", rest, divisor)


def ceildiv(dividend: Dim, divisor: Dim) -> Dim:
    if isinstance(divisor, int) and divisor < 0:
        return ceildiv(-dividend, -divisor)
    return floordiv(dividend + divisor - 1, divisor)


def round_up(dim: Dim, multiple: Dim) -> Dim:
    return ceildiv(dim, multiple) * multiple


def minimum(left: Dim, right: Dim) -> Dim:
    if known_at_most(left, right):
        return left
    if known_at_most(right, left):
        return right
    return _application("minimum", *sorted((left, right), key=repr))


def maximum(left: Dim, right: Dim) -> Dim:
    if known_at_most(left, right):
        return right
    if known_at_most(right, left):
        return left
    return _application("maximum", *sorted((left, right), key=repr))


# Evaluation

Functions: TypeAlias = Mapping[str, Callable[[Any, Any], Any]]
_SYMBOLIC: Functions = {"floordiv": floordiv, "minimum": minimum, "maximum": maximum}
_INTEGER: Functions = {"floordiv": lambda a, b: a // (b or 1), "minimum": min, "maximum": max}


def evaluate(dim: Dim, lookup: Callable[[Symbol], Any], functions: Functions = _SYMBOLIC) -> Any:
    """Compute `dim` from values of any kind that can be added and multiplied."""
    if not isinstance(dim, Expression):
        return dim

    def value(atom: Atom) -> Any:
        if isinstance(atom, Symbol):
            return lookup(atom)
        left, right = (evaluate(side, lookup, functions) for side in (atom.left, atom.right))
        return functions[atom.function](left, right)

    def term(monomial: Monomial, factor: int) -> Any:
        factors = [value(atom) for atom in monomial]
        if factor != 1 or not factors:
            factors.append(factor)
        return reduce(operator.mul, factors)

    return reduce(operator.add, starmap(term, dim.ordered_terms))


def substitute(dim: Dim, values: Mapping[Symbol, Dim]) -> Dim:
    if not isinstance(dim, Expression) or dim.symbols.isdisjoint(values):
        return dim
    return evaluate(dim, lambda symbol: values.get(symbol, symbol.dim))


def hint(dim: Dim) -> int:
    """The value in the call being traced. Use it for choices of speed and for messages only."""
    if not isinstance(dim, Expression):
        return dim
    return evaluate(dim, lambda symbol: symbol.hint, _INTEGER)


# Decisions, which record guards


def _scope(expression: Expression) -> Scope:
    scopes = [symbol.scope for symbol in expression.symbols]
    if scopes[0] is None or None in scopes:
        raise TypeError(f"cannot branch on the index {expression}; use minimum or maximum")
    return scopes[0]


def _assume(expression: Expression, relation: Relation) -> None:
    _scope(expression).assume(expression, relation)


def _decide_not_negative(dim: Dim) -> bool:
    low, high = bounds(dim)
    if low >= 0 or high < 0:
        return low >= 0
    assert isinstance(dim, Expression)
    answer = hint(dim) >= 0
    condition = dim if answer else -1 - dim
    assert isinstance(condition, Expression)
    _assume(condition, ">=")
    return answer


def same(left: Dim, right: Dim) -> bool:
    """Whether two dimensions are equal, under a guard if that is not evident."""
    difference = left - right
    if isinstance(difference, int):
        return difference == 0
    low, high = bounds(difference)
    if low > 0 or high < 0:
        return False
    answer = hint(difference) == 0
    _assume(difference, "==" if answer else "!=")
    return answer


def pin(dim: Dim) -> int:
    """Return `dim` as an int. The plan then serves this value only, so avoid it for sizes."""
    value = hint(dim)
    if isinstance(dim, Expression):
        _scope(dim).pin(dim, value)
    same(dim, value)
    return value


def any_not_negative(*dims: Dim) -> bool:
    """An `or` under one guard, which does not care which of `dims` makes it true."""
    return any(bounds(dim)[0] >= 0 for dim in dims) or reduce(maximum, dims) >= 0


# Decisions that give way to an expression where their guards keep failing


def specializes(dim: Dim, answer: object, reach: Reach, question: str = "") -> bool:
    """Whether to branch on `dim`, which gives `answer` in this call, or to serve every answer.

    `question` identifies the choice within its operator, where `dim` may not. An answer of None
    says that this call could go either way.
    """
    if not isinstance(dim, Expression):
        return True
    return _scope(dim).specializes(question or dim, answer, reach)


def _branches_on_sign(dim: Dim, reach: Reach = Reach.REGION) -> bool:
    low, high = bounds(dim)
    return low >= 0 or high < 0 or specializes(dim, hint(dim) >= 0, reach)


def indicator(dim: Dim, reach: Reach = Reach.REGION) -> Dim:
    """1 if `dim` is 0 or more, and otherwise 0."""
    if _branches_on_sign(dim, reach):
        return int(dim >= 0)
    return minimum(maximum(dim + 1, 0), 1)


def is_zero(dim: Dim, reach: Reach = Reach.REGION, question: str = "") -> Dim:
    """1 if `dim` is 0, and otherwise 0."""
    low, high = bounds(dim)
    if low > 0 or high < 0 or specializes(dim, hint(dim) == 0, reach, question):
        return int(same(dim, 0))
    return maximum(1 - maximum(dim, -dim), 0)


def choose(condition: Dim, chosen: Dim, otherwise: Dim) -> Dim:
    """Select by a `condition` that is 1 or 0."""
    return otherwise + condition * (chosen - otherwise)


def pick_maximum(left: Dim, right: Dim) -> Dim:
    """The larger side itself if it can, which keeps later sizes simpler than `maximum` would."""
    if _branches_on_sign(left - right):
        return left if left >= right else right
    return maximum(left, right)


def pick_minimum(left: Dim, right: Dim) -> Dim:
    if _branches_on_sign(right - left):
        return left if left <= right else right
    return minimum(left, right)

"""Random expressions over symbols, against the same arithmetic on Python's integers."""

import itertools
import operator
import random

import pytest

from onnxjit.ir import dims
from onnxjit.ir.dims import Expression, Symbol

RELATIONS = {">=": operator.ge, "==": operator.eq, "!=": operator.ne}
# Each has its symbolic form, then its meaning.
OPERATIONS = [
    *[(operator.add, operator.add), (operator.sub, operator.sub), (operator.mul, operator.mul)] * 2,
    (dims.minimum, min),
    (dims.maximum, max),
]
DIVISIONS = [
    *[(operator.floordiv, operator.floordiv), (operator.mod, operator.mod)] * 2,
    (dims.ceildiv, lambda a, b: -(-a // b)),
    (dims.round_up, lambda a, b: a + -a % b),
]


class Guards(list):
    """A scope that keeps its guards."""

    branches = True

    def assume(self, expression, relation):
        self.append((expression, relation))

    def specializes(self, question, answer, reach):
        return self.branches

    def pin(self, question, value):
        pass

    def hold(self, values):
        return all(RELATIONS[relation](at(left, values), 0) for left, relation in self)


class Sampler:
    """Two sizes, a signed value and, if asked, three indices with extents."""

    def __init__(self, seed, *, indices=True):
        self.random, self.guards = random.Random(seed), Guards()
        self.sizes = [
            Symbol(name, hint=self.random.randrange(6), scope=self.guards) for name in "mn"
        ]
        self.signed = Symbol("v", hint=self.random.randint(-6, 6), scope=self.guards, lowest=-6)
        m, n = (size.dim for size in self.sizes)
        extents = {"i": self.random.choice([2, 3, 4, 6]), "j": m + 1, "k": (n + 1) * 2}
        self.indices = [Symbol(name, extent=size) for name, size in extents.items() if indices]
        self.symbols = [*self.sizes, self.signed, *self.indices]

    def values(self):
        choose = self.random.choice
        values = {size: choose([0, 1, 2, 3, 5, 8, 2**40]) for size in self.sizes}
        values[self.signed] = choose([-6, -1, 0, 1, 4, 100])
        for index in self.indices:
            extent = at(index.extent, values)
            values[index] = choose([0, extent - 1, self.random.randrange(extent)])
        return values

    def expression(self, depth=3):
        """A `Dim`, and a function that computes it from the symbols' values without `dims`."""
        if depth == 0 or self.random.random() < 0.1:
            if self.random.random() < 0.3:
                number = self.random.choice([-3, -1, 0, 1, 2, 3, 4, 6, 12])
                return number, lambda _: number
            symbol = self.random.choice(self.symbols)
            return symbol.dim, operator.itemgetter(symbol)
        left, left_value = self.expression(depth - 1)
        if self.random.random() < 0.4:
            (build, compute), (right, right_value) = self.random.choice(DIVISIONS), self.divisor()
        else:
            build, compute = self.random.choice(OPERATIONS)
            right, right_value = self.expression(depth - 1)
        return build(left, right), lambda values: compute(left_value(values), right_value(values))

    def divisor(self):
        if self.random.random() < 0.6:
            number = self.random.choice([1, 2, 3, 4, 6, 12])
            return number, lambda _: number
        if self.random.random() < 0.5:
            size, factor = self.random.choice(self.sizes), self.random.choice([1, 2])
            return (size.dim + 1) * factor, lambda values: (values[size] + 1) * factor
        dim, value = self.expression(1)
        return dims.maximum(dim, 1), lambda values: max(value(values), 1)


def at(dim, values):
    functions = {"floordiv": operator.floordiv, "minimum": min, "maximum": max}
    return dims.evaluate(dim, values.__getitem__, functions)


def samplers(count, **options):
    return (Sampler(seed, **options) for seed in range(count))


def test_simplifying_keeps_the_value_and_bounds_hold():
    for sampler in samplers(1500):
        dim, value = sampler.expression()
        low, high = dims.bounds(dim)
        for values in (sampler.values() for _ in range(6)):
            assert at(dim, values) == value(values), (dim, values)
            assert low <= value(values) <= high, (dim, values)
        assert not sampler.guards


def test_what_is_known_is_true():
    proofs = 0
    for sampler in samplers(1500):
        (a, a_value), (b, b_value) = sampler.expression(2), sampler.expression(2)
        at_most, in_range = dims.known_at_most(a, b), dims.known_in_range(a, b)
        proofs += at_most + in_range
        for values in (sampler.values() for _ in range(8 * (at_most or in_range))):
            assert not at_most or a_value(values) <= b_value(values), (a, b, values)
            assert not in_range or 0 <= a_value(values) < b_value(values), (a, b, values)
    assert proofs > 100


def test_a_coefficient_is_the_step_of_its_symbol():
    found = 0
    for sampler in samplers(600):
        (dim, value), symbol = sampler.expression(), sampler.random.choice(sampler.sizes)
        step, values = dims.coefficient(dim, symbol), sampler.values()
        if step is not None:
            found += step != 0
            assert value({**values, symbol: values[symbol] + 1}) - value(values) == at(step, values)
    assert found > 30


def test_substitution_composes():
    for sampler in samplers(400, indices=False):
        (outer, outer_value), (inner, inner_value) = sampler.expression(2), sampler.expression(2)
        size, values = sampler.sizes[0], sampler.values()
        composed = dims.substitute(outer, {size: dims.maximum(inner, 0)})
        assert at(composed, values) == outer_value({**values, size: max(inner_value(values), 0)})


def test_equal_polynomials_are_one_key():
    for sampler in samplers(300):
        a, b, c = (sampler.expression(2)[0] for _ in range(3))
        assert len({(a + b) * c, c * b + a * c}) == 1
        assert a - a == 0
        assert len({dims.minimum(a, b), dims.minimum(b, a)}) == 1


@pytest.mark.parametrize("divisor", [-1, -2, -3, -12])
def test_a_negative_constant_divides_as_in_python(divisor):
    for sampler in samplers(60):
        (dim, value), values = sampler.expression(2), sampler.values()
        assert at(dim // divisor, values) == value(values) // divisor
        assert at(dim % divisor, values) == value(values) % divisor
        assert at(dims.ceildiv(dim, divisor), values) == -(-value(values) // divisor)


def test_splitting_an_index_and_joining_it_cancels():
    sampler = Sampler(0)
    i, j, k = sampler.indices
    offset = (j.dim * k.extent + k.dim) * i.extent + i.dim
    assert (offset % i.extent, offset // i.extent) == (i.dim, j.dim * k.extent + k.dim)
    assert offset // 5 * 5 + offset % 5 == offset


# Each has its symbolic form, then its meaning.
DECISIONS = [
    *[(compare, compare) for compare in (operator.lt, operator.le, operator.gt, operator.ge)],
    (dims.same, operator.eq),
    (lambda a, _: bool(a), lambda a, _: a != 0),
    (lambda a, _: dims.pin(a), lambda a, _: a),
    (dims.any_not_negative, lambda a, b: a >= 0 or b >= 0),
    (lambda a, _: dims.indicator(a), lambda a, _: a >= 0),
    (lambda a, _: dims.is_zero(a), lambda a, _: a == 0),
    (lambda a, b: dims.choose(dims.indicator(a), a, b), lambda a, b: a if a >= 0 else b),
    (dims.pick_minimum, min),
    (dims.pick_maximum, max),
]


@pytest.mark.parametrize("branches", [True, False])
def test_a_decision_is_right_wherever_its_guards_hold(branches):
    served = 0
    for seed, (decide, expected) in itertools.product(range(60), DECISIONS):
        sampler = Sampler(seed, indices=False)
        sampler.guards.branches = branches
        (a, a_value), (b, b_value) = sampler.expression(2), sampler.expression(2)
        answer = decide(a, b)
        traced = {symbol: symbol.hint for symbol in sampler.symbols}
        assert dims.hint(a) == a_value(traced)
        assert sampler.guards.hold(traced)
        for values in (traced, *(sampler.values() for _ in range(5))):
            if sampler.guards.hold(values):
                served += values is not traced
                assert at(answer, values) == expected(a_value(values), b_value(values)), (a, b)
    assert served > 1000


@pytest.mark.parametrize("decide", [dims.indicator, dims.is_zero])
def test_a_decision_that_gives_way_records_no_guard(decide):
    sampler = Sampler(0, indices=False)
    sampler.guards.branches = False
    assert isinstance(decide(sampler.signed.dim), Expression)
    assert not sampler.guards


def test_branching_on_an_index_is_refused():
    with pytest.raises(TypeError, match="cannot branch on the index"):
        bool(Symbol("i", extent=4).dim < 2)

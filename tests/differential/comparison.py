"""Decides whether a result is one that a right implementation could give."""

from functools import cached_property
from itertools import combinations

import ml_dtypes
import numpy as np

from tests.differential import oracle
from tests.differential.oracle import BITWISE, ROUNDED, Oracle
from tests.differential.products import PRODUCTS, Product
from tests.differential.specification import is_float

_CLOSE_ULP = 8
# How many times its spread under noise an element may be off.
_SPREADS = 4
_NOISY_RUNS = (2, 6, 40)
# What the oracle raises when rounding has changed a size or an index.
_CHANGED = (oracle.Undefined, ValueError, IndexError)


class Expectation:
    """The outputs of one call. The spread of each is worked out only if a result is not close."""

    def __init__(self, case, call, *, wide_layers=()):
        self._case, self._call, self._wide_layers = case, call, wide_layers
        self.values = self._run() if wide_layers else case.values[call]
        self._precisions = oracle.precisions(case.model.graph, self.values)
        self._makers = {name: node for node in case.model.graph.node for name in node.output}
        self._noise, self._noisy, self._products = np.random.default_rng(0), [], {}

    def difference(self, name, got):
        """Describe what is wrong with `got`, or return None."""
        want = self.values[name]
        if got.dtype != want.dtype:
            return f"{name} is {got.dtype}, not {want.dtype}"
        if got.shape != want.shape:
            return f"{name} has the shape {list(got.shape)}, not {list(want.shape)}"
        with np.errstate(all="ignore"):
            wrong = self._wrong_elements(name, got)
            for other in self._other_readings if wrong.any() else ():
                if wrong.any() and other.values[name].dtype == want.dtype:
                    wrong = wrong & other._wrong_elements(name, got)
        if not wrong.any():
            return None
        at = tuple(np.argwhere(wrong)[0].tolist())
        return f"{name}{list(at)} is {got[at]}, not {want[at]} ({wrong.sum()} of {got.size} differ)"

    def has_settled_shapes(self, *, under_noise=True):
        """Whether rounding leaves every size as it is. Otherwise no result could be judged."""
        count = _NOISY_RUNS[-1] * under_noise
        try:
            readings = [self, *self._other_readings]
        except _CHANGED:
            return False
        runs = [values for each in readings for values, _ in each._noisy_runs(count)]
        return len(runs) == count * len(readings) and all(
            values[name].shape == self.values[name].shape
            for values in (*runs, *(each.values for each in readings))
            for name in self._makers
        )

    @cached_property
    def _other_readings(self):
        """A layer that is spelled out in 16 bits may round each step, or only its result."""
        layers = sorted(oracle.layers(self._case.model.graph))
        return [
            Expectation(self._case, self._call, wide_layers=chosen)
            for count in range(len(layers), 0, -1)
            for chosen in combinations(layers, count)
        ]

    def _run(self, noise=None, product_reach=1):
        options = {"product_reach": product_reach, "wide_layers": self._wide_layers}
        evaluator = Oracle(self._case.opset, noise, **options)
        return evaluator.run(self._case.model.graph, self._case.feeds[self._call])

    def _precision(self, name):
        return self._precisions.get(name, BITWISE)

    def _wrong_elements(self, name, got):
        want, node = self.values[name], self._makers.get(name)
        wrong = _differs(got, want, self._precision(name))
        if not wrong.any() or self._precision(name) == BITWISE:
            return wrong
        if node.op_type in PRODUCTS and is_float(want.dtype) and not self._wide_layers:
            if name not in self._products:
                self._products[name] = Product(node.op_type, *oracle.arguments(node, self.values))
            wrong = ~self._products[name].admits(got)
            if all(self._precision(x) == BITWISE for x in node.input):
                return wrong
        for count in _NOISY_RUNS:
            if wrong.any():
                others = [(values[name], spreads) for values, spreads in self._noisy_runs(count)]
                wrong = wrong & ~_within_spread(got, want, others)
        return wrong

    def _noisy_runs(self, count):
        """Each run's values, and how many times its distance from the expected ones is allowed.

        Products err by their whole bound in every other run, and by a share of it in the rest, so
        that a result may be off by that bound and no more.
        """
        for number in range(len(self._noisy), count):
            spreads = 1 if number % 2 else _SPREADS
            try:
                self._noisy.append((self._run(self._noise, 1 / spreads), spreads))
            except _CHANGED:
                self._noisy.append(None)
        return [run for run in self._noisy[:count] if run]


def _differs(got, want, precision):
    if not is_float(want.dtype):
        return np.asarray(got != want)
    info, ulp = ml_dtypes.finfo(want.dtype), _CLOSE_ULP if want.itemsize > 2 else 1
    got, want = got.astype(np.float64), want.astype(np.float64)
    same = got == want
    if precision == BITWISE:
        same &= np.signbit(got) == np.signbit(want)
    if precision == ROUNDED:
        unit = float(info.eps) * np.maximum(np.abs(want), float(info.tiny))
        same |= np.isfinite(want) & (np.abs(got - want) <= ulp * unit)
    return np.asarray(~(same | (np.isnan(got) & np.isnan(want))))


def _within_spread(got, want, others):
    """Where noise alone changes an integer, or makes a float infinite, anything goes."""
    others = [(other, spreads) for other, spreads in others if other.shape == want.shape]
    if not is_float(want.dtype):
        return np.any([other != want for other, _ in others], axis=0)
    got, want, allowed = got.astype(np.float64), want.astype(np.float64), np.zeros(want.shape)
    for other, spreads in others:
        other = other.astype(np.float64)
        same = (other == want) | (np.isnan(other) & np.isnan(want))
        gap = np.nan_to_num(np.abs(other - want), nan=np.inf, posinf=np.inf)
        allowed = np.maximum(allowed, np.where(same, 0, gap * spreads))
    return np.isinf(allowed) | (np.abs(got - want) <= allowed)

"""Turns trees with ONNX's kinds of split into an `ir.primitives.trees.Forest`."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from onnxjit import ir
from onnxjit.base import dtypes
from onnxjit.base.dtypes import FLOAT32, FLOAT64, Array, DType
from onnxjit.base.errors import InvalidArgument, InvalidGraph, Unsupported
from onnxjit.frontend.ops.ml.common import as_rows
from onnxjit.ir import Tensor
from onnxjit.ir.evaluator import evaluate
from onnxjit.ir.primitives import trees

_MAX_WEIGHTS = 1 << 30


class Mode(enum.IntEnum):
    BRANCH_LEQ = 0
    BRANCH_LT = 1
    BRANCH_GTE = 2
    BRANCH_GT = 3
    BRANCH_EQ = 4
    BRANCH_NEQ = 5
    BRANCH_MEMBER = 6


@dataclass(frozen=True)
class Splits:
    """The inner nodes. A root or child is the number of a split, or `~leaf`."""

    roots: Array
    features: Array
    modes: Array
    thresholds: Array
    nan_is_true: Array
    children: Array  # [splits, 2]: for true, and for false.
    members: Mapping[int, Array]  # By split.


@dataclass(frozen=True)
class Leaves:
    """Parallel arrays, with any number of entries for each of `count` leaves."""

    count: int
    owners: Array
    targets: Array
    weights: Array


def check_range(name: str, values: Array, limit: int) -> None:
    outside = values[(values < 0) | (values >= limit)]
    if outside.size:
        raise InvalidGraph(f"{name} holds {outside[0]}, which is outside [0, {limit - 1}]")


class Ensemble:
    """Maps [rows, features] to [rows, targets]. `aggregate` is SUM, AVERAGE, MIN or MAX."""

    def __init__(self, splits: Splits, leaves: Leaves, targets: int, aggregate: str) -> None:
        if not 0 < targets < 1 << 31:
            raise InvalidGraph(f"the model has {targets} targets")
        check_range("nodes_featureids", splits.features, 1 << 31)
        trees.depths(splits.roots, splits.children)
        self._splits, self._leaves = splits, leaves
        self._targets, self._aggregate = targets, aggregate
        self._columns = _KeyColumns(splits)
        self._forests: dict[tuple[DType, DType], trees.Forest] = {}

    def __call__(self, x: Tensor, result: DType) -> Tensor:
        x = as_rows(x)
        x = x if x.dtype is FLOAT32 else x.cast(FLOAT64)
        if (x.dtype, result) not in self._forests:
            self._forests[x.dtype, result] = self._build(x.dtype, result)
        scores = self._forests[x.dtype, result](self._columns.keys(x))
        if self._aggregate == "SUM":
            return scores
        if self._aggregate == "AVERAGE":
            return scores / max(1, len(self._splits.roots))
        # A target that got no vote scores zero.
        return ir.where(ir.equal(scores, -np.inf), 0, scores * self._sign)

    @property
    def _sign(self) -> int:
        """A minimum is the negated maximum of the negated weights."""
        return -1 if self._aggregate == "MIN" else 1

    def _build(self, compared: DType, result: DType) -> trees.Forest:
        votes, vote_of_leaf = self._votes(result)
        splits = self._splits

        def renumber(nodes: Array) -> Array:
            return np.where(nodes < 0, ~vote_of_leaf[np.maximum(~nodes, 0)], nodes)

        tests = _TestBuilder(splits, compared, self._columns.of_split, renumber(splits.children))
        return trees.Forest(tests.finish(renumber(splits.roots)), votes)

    def _votes(self, dtype: DType) -> tuple[trees.Votes, Array]:
        """Return the distinct votes, and the one of each leaf."""
        leaves, adds = self._leaves, self._aggregate in ("SUM", "AVERAGE")
        kept = leaves.weights != 0 if adds else slice(None)
        owners, targets = leaves.owners[kept], leaves.targets[kept]
        starts, width = np.zeros(max(1, leaves.count), np.int64), self._targets
        starts[owners] = targets
        if (starts[owners] == targets).all():
            width = 1  # No leaf votes for two targets, as in boosted and in fully grown trees.
        else:
            starts[:] = 0
        if leaves.count * width > _MAX_WEIGHTS:
            raise Unsupported(f"{leaves.count} leaves with {width} targets each are too many")
        weights = np.full((len(starts), width), 0 if adds else -np.inf, dtype.numpy)
        combine = np.add if adds else np.maximum
        values = (leaves.weights[kept] * self._sign).astype(dtype.numpy)
        combine.at(weights, (owners, targets - starts[owners]), values)
        rows = np.column_stack([starts.astype(np.float64), weights])
        _, first, numbers = np.unique(
            rows.view(f"V{rows[0].nbytes}").ravel(), return_index=True, return_inverse=True
        )
        return trees.Votes(starts[first], weights[first], self._targets, combine.__name__), numbers


def _is_true_above(splits: Splits) -> Array:
    """Whether each split is true for the keys above its threshold."""
    return np.isin(splits.modes, (Mode.BRANCH_GTE, Mode.BRANCH_GT))


class _KeyColumns:
    """The keys that are tested. A feature has two if its splits send NaN to different sides."""

    def __init__(self, splits: Splits) -> None:
        nan_is_high = splits.nan_is_true == _is_true_above(splits)
        nan_is_high |= splits.modes >= Mode.BRANCH_EQ
        pairs, self.of_split = np.unique(2 * splits.features + nan_is_high, return_inverse=True)
        self._features, self._nan_is_high = pairs // 2, pairs % 2 == 1
        self._needed = int(splits.features.max(initial=-1)) + 1
        if np.diff(self._features).all() and self._needed <= 4 * len(pairs):
            # Converting a few idle features costs less than picking the others out.
            sides = np.full(self._needed, self._nan_is_high.any())
            sides[self._features] = self._nan_is_high
            self._features, self._nan_is_high = np.arange(self._needed), sides
            self.of_split = splits.features

    def keys(self, x: Tensor) -> Tensor:
        word = dtypes.integer(x.dtype.bits, signed=False)
        if x.shape[1] < self._needed:
            raise InvalidArgument(f"the trees read {self._needed} features, and the input is {x}")
        if not self._needed:
            return ir.full((x.shape[0], 1), 0, word)
        if np.array_equal(self._features, np.arange(len(self._features))):
            x = x.slice(1, 0, self._needed)
        else:
            x = ir.take(x, ir.constant(self._features), 1)
        fills = self._nan_is_high * np.array(word.highest, word.numpy)
        fill = ir.constant(fills[0] if (fills == fills[0]).all() else fills)
        return ir.where(ir.is_nan(x), fill, _sorting_keys(x))


def _sorting_keys(x: Tensor) -> Tensor:
    """Unsigned integers in the order of the floats, with one key for both zeros."""
    bits, sign = x.bitcast(dtypes.integer(x.dtype.bits, signed=False)), 1 << (x.dtype.bits - 1)
    return ir.where(bits >= sign, 0 - bits, bits ^ sign)


def _limits(thresholds: Array, dtype: DType) -> tuple[Array, Array]:
    """The key of the largest `dtype` that is at most each threshold, and if they are equal."""
    with np.errstate(over="ignore"):
        nearest = thresholds.astype(dtype.numpy)
    [keys] = evaluate([_sorting_keys(ir.constant(nearest, key=object()))])
    return keys - (nearest > thresholds), nearest == thresholds


class _TestBuilder:
    """Starts with a test for each split, and adds more for the splits on sets."""

    def __init__(self, splits: Splits, dtype: DType, columns: Array, children: Array) -> None:
        limits, exact = _limits(splits.thresholds, dtype)
        limits -= exact & np.isin(splits.modes, (Mode.BRANCH_LT, Mode.BRANCH_GTE))
        self._nan_key = int(np.iinfo(limits.dtype).max)
        rising = _is_true_above(splits)
        # No number compares true with NaN.
        unordered = np.isnan(splits.thresholds)
        limits[unordered & rising], limits[unordered & ~rising] = self._nan_key - 1, 0
        branches = np.where(rising[:, None], children[:, ::-1], children)  # Below, then above.
        self._first = (columns, limits, branches)
        self._added: list[tuple[int, int, int, int]] = []
        for split in np.flatnonzero(splits.modes >= Mode.BRANCH_EQ).tolist():
            if split in splits.members:
                keys, possible = _limits(splits.members[split], dtype)
            else:
                keys, possible = limits[split : split + 1], exact[split : split + 1]
            inverted = bool(splits.modes[split] == Mode.BRANCH_NEQ)
            if_true, if_false = children[split].tolist()
            inside, outside = (if_false, if_true) if inverted else (if_true, if_false)
            bounds = self._bounds(keys[possible].tolist(), splits.nan_is_true[split] != inverted)
            _, limit, below, above = self._search(int(columns[split]), bounds, (outside, inside))
            limits[split], branches[split] = limit, (below, above)

    def _bounds(self, members: list[int], holds_nan: bool) -> list[int]:
        """The limits at which rising keys pass into and out of the set, in turn."""
        bounds = [bound for key in sorted(set(members)) for bound in (key - 1, key)]
        return [*bounds, self._nan_key - 1] if holds_nan else bounds or [self._nan_key]

    def _search(
        self, column: int, bounds: list[int], sides: tuple[int, int]
    ) -> tuple[int, int, int, int]:
        """The first test of a binary search. `sides` alternate from below the first bound."""
        middle = len(bounds) // 2
        below = self._add(column, bounds[:middle], sides)
        above = self._add(column, bounds[middle + 1 :], sides if middle % 2 else sides[::-1])
        return column, bounds[middle], below, above

    def _add(self, column: int, bounds: list[int], sides: tuple[int, int]) -> int:
        if not bounds:
            return sides[0]
        self._added.append(self._search(column, bounds, sides))
        return len(self._first[0]) + len(self._added) - 1

    def finish(self, roots: Array) -> trees.Tests:
        added = np.array(self._added, object).reshape(-1, 4)
        parts = zip(self._first, (added[:, 0], added[:, 1], added[:, 2:]), strict=True)
        return trees.Tests(roots, *(np.concatenate([a, b.astype(a.dtype)]) for a, b in parts))

"""Lays out small trees so that a vector of rows can pass through every test, without gathers.

A tree's leaves are numbered from the left, and each row holds the leftmost one that it can still
reach. Tests come parent first. A row stands at a test if it holds that test's leftmost leaf, and
then moves on to the leftmost of the second child if its key is above the limit. Keys shrink to
their ranks among the limits, so that a vector holds up to 64 rows.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from onnxjit.base.dtypes import INT8, INT16, INT32, Array, DType
from onnxjit.codegen.isa.target import Target

# Trees and vectors of rows at once, so that no test waits for the one before it.
TREES, VECTORS = 4, 2
_MAX_LEAVES, _DEEPEST = 2048, 64
# In cycles: a test of a vector, a comparison of a vector with a limit, and the count of a vote.
_TEST, _COMPARISON, _VOTE = 1.75, 0.7, 2


class Field(IntEnum):
    """The words of a test. All but the first repeat their value, so that loads can spread them."""

    KEYS = 0  # Where its column's ranks start.
    LIMIT = 1
    LEFT = 2
    RIGHT = 3


@dataclass(frozen=True)
class BitVectorTables:
    lane: DType  # Of ranks and leaves.
    rows: int  # At once.
    fewest_rows: int  # That repay a sweep.
    cycles: int  # For a row.


@dataclass(frozen=True)
class _Unfolded:
    """An entry for each test, and then the leaves' votes, tree after tree."""

    trees: Array
    order: Array  # Within its tree.
    places: Array  # Of its record.
    lefts: Array
    rights: Array
    votes: Array


def lay_out(
    records: Array, bits: int, roots: range, deepest: int, walk_cycles: int, target: Target
) -> tuple[BitVectorTables, list[Array]] | None:
    """If it beats walks of `walk_cycles` a row: the columns, where their limits start, the limits,
    where each group's tests start, the tests, where each tree's votes start, and the votes."""
    if deepest > _DEEPEST or not 0 < len(records) - roots.stop < 2 * _MAX_LEAVES * len(roots):
        return None
    children, columns = (part.astype(np.int64) for part in divmod(records[:, 1], 1 << bits))
    is_test = children >= roots.stop
    sizes, first = np.ones(len(records), np.int64), children[is_test]
    for _ in range(deepest):
        sizes[is_test] = np.minimum(sizes[first] + sizes[first + 1], _MAX_LEAVES + 1)
    leaves = sizes[roots.start : roots.stop]
    if not 1 < leaves.max() <= _MAX_LEAVES:
        return None
    lengths = np.maximum.reduceat(leaves, np.arange(0, len(leaves), TREES)) - 1
    limits, limit_numbers = np.unique(records[:, 0], return_inverse=True)
    cut_numbers = columns * len(limits) + limit_numbers
    cuts = np.unique(cut_numbers[is_test])
    used, cut_starts, cut_counts = np.unique(
        cuts // len(limits), return_index=True, return_counts=True
    )

    needed = max(leaves.max(), cut_counts.max() + 1)
    lane = INT8 if needed <= 1 << INT8.bits else INT16
    rows = VECTORS * target.lanes(lane)
    # The cycles for a whole sweep, and those for each row in it.
    comparisons = len(cuts) * rows // target.lanes(INT32)
    fixed = int(lengths.sum() * TREES * VECTORS * _TEST + comparisons * _COMPARISON)
    each = len(used) + len(roots) * _VOTE
    sweep = BitVectorTables(
        lane, rows, fixed // max(walk_cycles - each, 1) + 2, fixed // rows + each
    )
    if needed > 1 << lane.bits or sweep.fewest_rows > rows * 3 // 4:
        return None

    tests = _unfold(children, sizes, roots)
    slots = np.searchsorted(used, columns[tests.places])
    ranks = np.searchsorted(cuts, cut_numbers[tests.places]) - cut_starts[slots]
    values = np.stack([ranks + lane.lowest, tests.lefts, tests.rights], 1)
    words = values.astype(lane.numpy).repeat(4 // lane.itemsize, 1).view(np.int32)
    # A shorter tree waits on tests that lead from leaf 0 to leaf 0.
    starts, table = _starts(lengths), np.zeros((lengths.sum(), TREES, len(Field)), np.int32)
    groups, members = divmod(tests.trees, TREES)
    table[starts[groups] + tests.order, members] = np.column_stack([slots * rows, words])
    cut_tables = [used.astype(np.int32), _starts(cut_counts), limits[cuts % len(limits)]]
    return sweep, [*cut_tables, starts, table, _starts(leaves), tests.votes]


def _starts(lengths: Array) -> Array:
    return np.concatenate([[0], lengths.cumsum()]).astype(np.int32)


def _unfold(children: Array, sizes: Array, roots: range) -> _Unfolded:
    """Level by level. A test with two parents comes out twice."""
    places, trees = np.array(roots), np.arange(len(roots))
    order, lefts, starts = np.zeros_like(trees), np.zeros_like(trees), _starts(sizes[places])
    votes, levels = np.zeros(starts[-1], np.int32), []
    while places.size:
        ends = sizes[places] == 1
        votes[starts[trees[ends]] + lefts[ends]] = children[places[ends]]
        trees, order, places, lefts = (x[~ends] for x in (trees, order, places, lefts))
        first = children[places]
        skipped = sizes[first]
        levels.append([trees, order, places, lefts, lefts + skipped])
        trees, order = np.r_[trees, trees], np.r_[order + 1, order + skipped]
        places, lefts = np.r_[first, first + 1], np.r_[lefts, lefts + skipped]
    trees, order, places, lefts, rights = np.concatenate(levels, axis=1)
    return _Unfolded(trees, order, places, lefts, rights, votes)

"""Lays out small trees so that a vector of samples can pass through every test, without gathers.

A tree's leaves are numbered from the left, and each sample holds the leftmost one that it can still
reach. Tests come parent first. A sample is at a test if it holds that test's leftmost leaf, and
then moves on to the leftmost of the second child if its key is above the limit. Keys shrink to
their ranks among the limits, so that a vector holds up to 64 samples.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from onnxjit.base.dtypes import INT8, INT16, INT32, Array, DType
from onnxjit.codegen.isa.target import Target

# Trees and vectors of samples at once, so that no test waits for the one before it.
TREES, VECTORS = 4, 2
_MAX_LEAVES, _MAX_DEPTH = 2048, 64


class Field(IntEnum):
    """The words of a test. All but the first repeat their value, so that loads can spread them."""

    KEYS = 0  # Where its column's ranks start.
    LIMIT = 1
    LEFT = 2
    RIGHT = 3


@dataclass(frozen=True)
class BitVectorLayout:
    lane_type: DType  # Of ranks and leaves.
    samples: int  # At once.
    min_samples: int  # With fewer, traversal is faster.
    cycles: int  # For a sample.


@dataclass(frozen=True)
class _Unfolded:
    """An entry for each test, and then the leaves' votes, tree after tree."""

    trees: Array
    order: Array  # Within its tree.
    nodes: Array  # Of its record.
    lefts: Array
    rights: Array
    votes: Array


def lay_out(
    records: Array, bits: int, roots: range, max_depth: int, traversal_cycles: int, target: Target
) -> tuple[BitVectorLayout, list[Array]] | None:
    """The layout and its tables, or None if a traversal of `traversal_cycles` a sample is faster.

    The tables are the columns, where their limits start, the limits, where each group's tests
    start, the tests, where each tree's votes start, and the votes.
    """
    if max_depth > _MAX_DEPTH or not 0 < len(records) - roots.stop < 2 * _MAX_LEAVES * len(roots):
        return None
    children, columns = (part.astype(np.int64) for part in divmod(records[:, 1], 1 << bits))
    is_test = children >= roots.stop
    # The number of leaves under each node.
    sizes, first = np.ones(len(records), np.int64), children[is_test]
    for _ in range(max_depth):
        sizes[is_test] = np.minimum(sizes[first] + sizes[first + 1], _MAX_LEAVES + 1)
    leaves = sizes[roots.start : roots.stop]
    if not 1 < leaves.max() <= _MAX_LEAVES:
        return None
    lengths = np.maximum.reduceat(leaves, np.arange(0, len(leaves), TREES)) - 1
    limits, limit_numbers = np.unique(records[:, 0], return_inverse=True)
    # A cut is a distinct pair of a column and a limit.
    cut_numbers = columns * len(limits) + limit_numbers
    cuts = np.unique(cut_numbers[is_test])
    used, cut_starts, cut_counts = np.unique(
        cuts // len(limits), return_index=True, return_counts=True
    )

    needed = max(leaves.max(), cut_counts.max() + 1)
    lane_type = INT8 if needed <= 1 << INT8.bits else INT16
    samples = VECTORS * target.lanes(lane_type)
    # The cycles for one pass through all tests, and those for each sample in it.
    tuning = target.tuning.trees
    comparisons = len(cuts) * samples // target.lanes(INT32)
    test_count = lengths.sum() * TREES * VECTORS
    fixed = int(test_count * tuning.test_work + comparisons * tuning.comparison_work)
    per_sample = len(used) + len(roots) * tuning.vote_work
    min_samples = fixed // max(traversal_cycles - per_sample, 1) + 2
    layout = BitVectorLayout(lane_type, samples, min_samples, fixed // samples + per_sample)
    if needed > 1 << lane_type.bits or layout.min_samples > samples * 3 // 4:
        return None

    tests = _unfold(children, sizes, roots)
    used_columns = np.searchsorted(used, columns[tests.nodes])
    ranks = np.searchsorted(cuts, cut_numbers[tests.nodes]) - cut_starts[used_columns]
    values = np.stack([ranks + lane_type.lowest, tests.lefts, tests.rights], 1)
    words = values.astype(lane_type.numpy).repeat(4 // lane_type.itemsize, 1).view(np.int32)
    # A shorter tree waits on tests that lead from leaf 0 to leaf 0.
    starts, table = _starts(lengths), np.zeros((lengths.sum(), TREES, len(Field)), np.int32)
    groups, members = divmod(tests.trees, TREES)
    table[starts[groups] + tests.order, members] = np.column_stack([used_columns * samples, words])
    cut_tables = [used.astype(np.int32), _starts(cut_counts), limits[cuts % len(limits)]]
    return layout, [*cut_tables, starts, table, _starts(leaves), tests.votes]


def _starts(lengths: Array) -> Array:
    return np.concatenate([[0], lengths.cumsum()]).astype(np.int32)


def _unfold(children: Array, sizes: Array, roots: range) -> _Unfolded:
    """Level by level. A test with two parents comes out twice."""
    nodes, trees = np.array(roots), np.arange(len(roots))
    order, lefts, starts = np.zeros_like(trees), np.zeros_like(trees), _starts(sizes[nodes])
    votes, levels = np.zeros(starts[-1], np.int32), []
    while nodes.size:
        ends = sizes[nodes] == 1
        votes[starts[trees[ends]] + lefts[ends]] = children[nodes[ends]]
        trees, order, nodes, lefts = (x[~ends] for x in (trees, order, nodes, lefts))
        first = children[nodes]
        skipped = sizes[first]
        levels.append([trees, order, nodes, lefts, lefts + skipped])
        trees, order = np.r_[trees, trees], np.r_[order + 1, order + skipped]
        nodes, lefts = np.r_[first, first + 1], np.r_[lefts, lefts + skipped]
    trees, order, nodes, lefts, rights = np.concatenate(levels, axis=1)
    return _Unfolded(trees, order, nodes, lefts, rights, votes)

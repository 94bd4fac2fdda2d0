"""Ensembles of decision trees, in a form that is traversed without branches.

Features become unsigned integer keys that sort as the floats do. Every kind of split is then one
or more tests `key > limit`, and a missing value is just a key at one end of the range.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from onnxjit.base import dtypes
from onnxjit.base.dtypes import INT64, UINT32, UINT64, Array
from onnxjit.base.errors import InvalidGraph
from onnxjit.ir.primitives import leaves, reductions, views
from onnxjit.ir.tensor import Primitive, Role, Tensor, node


@dataclass(frozen=True)
class Tests:
    """The inner nodes of a forest. A root or child is the number of a test, or `~vote`."""

    roots: Array
    columns: Array
    limits: Array
    children: Array  # [tests, 2]: the second is taken where the column's key is above the limit.


@dataclass(frozen=True)
class Votes:
    """What leaves contribute. A vote has a weight for every target, or for its `start` only."""

    starts: Array
    weights: Array
    targets: int
    combine: str  # "add" or "maximum"


def depths(roots: Array, children: Array) -> Array:
    """The most tests on a way down from each root. Raises if the children form a cycle."""
    # Leaves count as one more node, at the end.
    count = len(children)
    children = np.where(children < 0, count, children)
    waiting = np.bincount(children.ravel(), minlength=count + 1)
    levels = [np.flatnonzero(waiting[:count] == 0)]
    while levels[-1].size:
        reached, times = np.unique(children[levels[-1]], return_counts=True)
        waiting[reached] -= times
        levels.append(reached[(waiting[reached] == 0) & (reached < count)])
    if waiting.any():
        raise InvalidGraph("the nodes of a tree form a cycle")
    heights = np.zeros(count + 1, np.int64)
    for level in reversed(levels):
        heights[level] = heights[children[level]].max(axis=1) + 1
    return heights[np.where(roots < 0, count, roots)]


class Forest:
    """Trees packed into records of two words: a limit, and `child << column_bits | column`.

    Each move goes to the record `child + (key > limit)`. The first records stand for the votes and
    lead to themselves, and a leaf leads to its vote's. So extra moves do no harm, and after as many
    as the tree is deep, `child` is the vote. The roots come next, then a pair for each test.
    """

    def __init__(self, tests: Tests, votes: Votes) -> None:
        vote_count = len(votes.weights)
        first_pair = vote_count + len(tests.roots)
        entries = np.concatenate([~np.arange(vote_count), tests.roots, tests.children.ravel()])
        # A 32-bit word will do if the column's bits fit beside the child's.
        needed = int(tests.columns.max(initial=0)).bit_length()
        spare = 32 - _bits(len(entries))
        narrow = tests.limits.itemsize == 4 and needed <= spare
        self.word = UINT32 if narrow else UINT64
        # A whole byte or two is the cheapest to extract.
        self.column_bits = (
            next(b for b in (8, 16, needed) if needed <= b <= spare) if narrow else 32
        )

        records = np.empty((len(entries), 2), self.word.numpy)
        is_test = entries >= 0
        chosen = entries[is_test]
        records[:, 0], records[:, 1] = self.word.highest, ~entries << self.column_bits
        records[is_test, 0] = tests.limits[chosen]
        first_children = first_pair + 2 * chosen
        records[is_test, 1] = (first_children << self.column_bits) | tests.columns[chosen]

        tree_depths = depths(tests.roots, tests.children)
        self._targets, self._combine = votes.targets, votes.combine
        self.deepest = int(tree_depths.max(initial=0))
        # Padding lets any processor add a vote in whole vectors.
        width = votes.weights.shape[1]
        weights = np.pad(votes.weights, [(0, 0), (0, -width % min(16, 1 << _bits(width)))])
        others = (tree_depths.astype(np.int32), votes.starts.astype(np.int32), weights)
        self.tables = [leaves.constant(table) for table in (records, *others)]

    def __call__(self, keys: Tensor) -> Tensor:
        """Combine the votes for each row of `keys`, which holds every column that is tested."""
        return node(
            FOREST,
            [keys.cast(self.word), *self.tables],
            self.tables[-1].dtype,
            (keys.shape[0], self._targets),
            combine=self._combine,
            column_bits=self.column_bits,
            deepest=self.deepest,
        )


def _bits(count: int) -> int:
    return (count - 1).bit_length()


def _evaluate_forest(
    tensor: Tensor, keys: Array, records: Array, tree_depths: Array, starts: Array, weights: Array
) -> Array:
    combine, bits = tensor.attrs["combine"], tensor.attrs["column_bits"]
    limits = records[:, 0]
    children, columns = (part.astype(INT64.numpy) for part in divmod(records[:, 1], 1 << bits))
    rows = np.arange(len(keys))
    start = reductions.identity(combine, dtypes.from_numpy(weights.dtype))
    targets = views.hints(tensor.shape)[1]
    result = np.full((len(keys), max(targets, weights.shape[1])), start, weights.dtype)
    for root, depth in enumerate(tree_depths, len(weights)):
        record = np.full(len(keys), root)
        for _ in range(depth):
            record = children[record] + (keys[rows, columns[record]] > limits[record])
        vote = children[record]
        covered = rows[:, None], starts[vote, None] + np.arange(weights.shape[1])
        result[covered] = getattr(np, combine)(result[covered], weights[vote])
    return result[:, :targets]


# Keys of [rows, columns] and a `Forest`'s tables give [rows, targets].
FOREST = Primitive("forest", Role.ANCHOR, _evaluate_forest, in_memory=(0, 1, 2, 3, 4))

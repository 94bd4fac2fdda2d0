"""Counts n-grams. All positions of a batch descend a trie together, one level at a time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import pairwise, repeat
from typing import Any

import numpy as np

from onnxjit.base.dtypes import Array
from onnxjit.base.errors import InvalidArgument, InvalidGraph
from onnxjit.frontend.ops.ml.common import check_count, choose, one_of
from onnxjit.frontend.registry import host_op

_NONE = -1


class _Trie:
    """Nodes are numbered, and the first `len(tokens)` are the single tokens."""

    def __init__(self, grams: Sequence[Sequence[Any]]) -> None:
        distinct = dict.fromkeys(token for gram in grams for token in gram)
        self.tokens = {token: number for number, token in enumerate(distinct)}
        count = len(self.tokens)
        edges: dict[int, int] = {}
        ends = []
        for first, *others in grams:
            node = self.tokens[first]
            for token in others:
                node = edges.setdefault(node * count + self.tokens[token], count + len(edges))
            ends.append(node)
        if len(set(ends)) < len(ends):
            raise InvalidGraph("the pool holds an n-gram twice")
        self.gram_at = np.full(count + len(edges), _NONE)
        self.gram_at[ends] = np.arange(len(ends))
        # The last edge stops a search from running off the end.
        pairs = np.array([*sorted(edges.items()), (np.iinfo(np.int64).max, _NONE)], np.int64)
        self._edges, self._children = pairs.T.copy()
        self.is_inner = np.zeros(len(self.gram_at), bool)
        self.is_inner[self._edges[:-1] // count] = True

    def descend(self, nodes: Array, tokens: Array) -> Array:
        edges = nodes * len(self.tokens) + tokens
        positions = self._edges.searchsorted(edges)
        return np.where(
            (self._edges[positions] == edges) & (tokens >= 0), self._children[positions], _NONE
        )


def _split_pool(pool: list[Any], starts: Sequence[int]) -> list[list[Any]]:
    grams = []
    for length, (start, end) in enumerate(pairwise([*starts, len(pool)]), 1):
        if not 0 <= start <= end <= len(pool) or (end - start) % length:
            raise InvalidGraph(f"ngram_counts {list(starts)} do not fit a pool of {len(pool)}")
        grams += [pool[position : position + length] for position in range(start, end, length)]
    return grams


@host_op("TfIdfVectorizer", since=9, fresh=True)
class TfIdfVectorizer:
    def __init__(
        self,
        *,
        mode: str,
        min_gram_length: int,
        max_gram_length: int,
        max_skip_count: int,
        ngram_counts: Sequence[int],
        ngram_indexes: Sequence[int],
        pool_int64s: Sequence[int] | None = None,
        pool_strings: Sequence[str] | None = None,
        weights: Sequence[float] = (),
    ) -> None:
        if not 0 < min_gram_length <= max_gram_length or max_skip_count < 0:
            lengths = f"{min_gram_length} to {max_gram_length}"
            raise InvalidGraph(f"n-grams cannot have {lengths} items and {max_skip_count} skips")
        if min(ngram_indexes, default=-1) < 0:
            raise InvalidGraph("ngram_indexes must not be empty or negative")
        pool = one_of(pool_int64s=pool_int64s, pool_strings=pool_strings)
        grams = _split_pool(pool.tolist(), ngram_counts)
        check_count("ngram_indexes", ngram_indexes, len(grams))
        check_count("weights", weights, 0, len(grams))
        self._trie, self._kind = _Trie(grams), pool.dtype.kind
        self._shortest, self._longest = min_gram_length, min(max_gram_length, len(grams[-1]))
        self._skips = max_skip_count if self._longest > 1 else 0
        self._columns, self._width = np.array(ngram_indexes), max(ngram_indexes) + 1
        self._mode = choose("mode", mode, {name: name for name in ("TF", "IDF", "TFIDF")})
        self._weights = np.array(weights or [1] * len(grams), np.float32)

    def __call__(self, x: Array) -> Array:
        if not isinstance(x, np.ndarray) or x.dtype.kind != self._kind:
            raise InvalidGraph("the input must be strings for pool_strings, and otherwise integers")
        if x.ndim > 2:
            raise InvalidArgument(f"the input's shape must be [C] or [N, C], not {list(x.shape)}")
        numbers = map(self._trie.tokens.get, x.ravel().tolist(), repeat(_NONE))
        tokens, length = np.fromiter(numbers, np.int64, x.size), x.shape[-1] if x.ndim else 1
        result = np.zeros((*x.shape[:-1], self._width), np.float32)
        flat, hits = result.reshape(-1), []
        for starts, nodes in self._traverse(tokens, length):
            grams = self._trie.gram_at[nodes]
            starts, grams = starts[grams != _NONE], grams[grams != _NONE]
            hits.append((starts // length * self._width + self._columns[grams], grams))
            if self._mode == "IDF":
                flat[hits[-1][0]] = self._weights[grams]
            else:
                np.add.at(flat, hits[-1][0], np.float32(1))
        if self._mode == "TFIDF" and hits:
            positions, grams = map(np.concatenate, zip(*hits, strict=True))
            flat[positions] *= self._weights[grams]
        return result

    def _traverse(self, tokens: Array, length: int) -> Iterator[tuple[Array, Array]]:
        """Yield where the prefixes of each wanted length start, and their nodes in the trie."""
        known = (tokens != _NONE).nonzero()[0]
        if self._shortest == 1:
            yield known, tokens[known]
        known = known[self._trie.is_inner[tokens[known]]]
        for stride in range(1, min(self._skips + 2, length)):
            starts, nodes = known, tokens[known]
            for size in range(2, self._longest + 1):
                reach = (size - 1) * stride
                nodes = self._trie.descend(nodes, tokens.take(starts + reach, mode="clip"))
                alive = (nodes != _NONE) & (starts % length + reach < length)
                starts, nodes = starts[alive], nodes[alive]
                if size >= self._shortest:
                    yield starts, nodes

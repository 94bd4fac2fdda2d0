"""Chooses the order of each stored tensor's axes in memory.

A tensor takes the order of what it is computed from. So a transposition moves nothing, and the
layers between two convolutions stay channels-last although the graph says channels-first.
"""

from __future__ import annotations

from collections.abc import Sequence

from onnxjit.ir import dims
from onnxjit.ir.dims import Dim, Symbol
from onnxjit.ir.indexing import fresh_index
from onnxjit.ir.primitives import leaves, reductions, views
from onnxjit.ir.tensor import Role, Tensor, topological
from onnxjit.passes.analysis.size_estimates import TYPICAL_SIZE, typical

Order = tuple[int, ...]  # Outermost axis first.

_INHERITING = (
    *(views.CONCAT, views.PAD),
    *(reductions.SOFTMAX, reductions.LOG_SOFTMAX, reductions.NORMALIZE),
)


def _first_stride(offset: Dim, axis: Symbol) -> int:
    """The stride after any repeats of the first element, as in an upsampled image."""
    reach = range(1, TYPICAL_SIZE) if axis in dims.symbols(offset) else ()
    return next(filter(None, (abs(typical(offset, {axis: n}) - typical(offset)) for n in reach)), 0)


def flatten_in_order(index: Sequence[Dim], shape: Sequence[Dim], order: Order) -> Dim:
    return views.flatten_index([index[axis] for axis in order], [shape[axis] for axis in order])


def _grows_an_input(joined: Tensor) -> bool:
    """Whether it appends to a cache, which arrives and will leave in row-major order."""
    first, *others = (x.shape[joined.attrs["axis"]] for x in joined.inputs)
    is_long = not isinstance(first, int) or first > typical(sum(others))
    return is_long and joined.inputs[0].op is leaves.INPUT


class Layouts:
    """The order of each tensor's axes in memory, chosen when it is first asked for."""

    def __init__(self) -> None:
        self._orders: dict[Tensor, Order] = {}
        # The latest anchor that each tensor has its order from, by a rising number; or else 0.
        self._anchors: dict[Tensor, int] = {}

    def order(self, tensor: Tensor) -> Order:
        if tensor not in self._orders:
            for each in topological([tensor], lambda x: x in self._orders or x.foldable):
                if each not in self._orders:
                    self._orders[each] = self._choose(each)
                    self._anchors[each] = self._latest_anchor(each)
        return self._orders[tensor]

    def offset(self, tensor: Tensor, index: Sequence[Dim]) -> Dim:
        """Where an element lies in the buffer of `views.base(tensor)`."""
        while tensor.op.is_plain_view:
            tensor, index = tensor.inputs[0], views.source_index(tensor, index)
        return flatten_in_order(index, tensor.shape, self.order(tensor))

    def _choose(self, tensor: Tensor) -> Order:
        natural = tuple(range(tensor.rank))
        if tensor.foldable or tensor.rank < 2:
            return natural
        if tensor.op.is_plain_view:
            return self._order_of_view(tensor) or natural
        if tensor.op is reductions.REDUCE:
            kept = [a for a in range(tensor.inputs[0].rank) if a not in tensor.attrs["axes"]]
            return tuple(kept.index(a) for a in self._orders[tensor.inputs[0]] if a in kept)
        if tensor.op is views.GATHER and (order := self._order_of_gather(tensor)):
            return order
        if tensor.op is views.CONCAT and _grows_an_input(tensor):
            return natural
        if tensor.op.role is Role.SCALAR or tensor.op in _INHERITING:
            # The latest anchor is the one whose loops this tensor will be computed in.
            deciding = max(tensor.inputs, default=None, key=self._precedence)
            return natural if deciding is None else self._orders[deciding]
        return natural

    def _precedence(self, x: Tensor) -> tuple[int, bool]:
        return self._anchors[x], self._orders[x] != tuple(range(x.rank))

    def _latest_anchor(self, tensor: Tensor) -> int:
        if tensor.foldable or views.repeated_axes(tensor):
            return 0
        if tensor.op.role is Role.ANCHOR and tensor.op not in _INHERITING:
            return len(self._orders)
        return max((self._anchors[x] for x in tensor.inputs), default=0)

    def _order_of_gather(self, tensor: Tensor) -> Order | None:
        """Keep the input's order if the looked-up axes are replaced where they stand."""
        x, source = tensor.inputs[0], tensor.attrs["source"]
        own, extra = leaves.axis_indices(tensor.shape), tensor.rank - x.rank
        if extra < 0 or None not in source or (extra and source.count(None) > 1):
            return None
        first = source.index(None)
        # The result's axes for each of the input's. Only the first looked-up one has several.
        spans = [
            *(range(a, a + 1) for a in range(first)),
            range(first, first + 1 + extra),
            *(range(a + extra, a + extra + 1) for a in range(first + 1, x.rank)),
        ]
        moved = zip(source, spans, x.shape, strict=True)
        if any(entry not in (None, own[span[0]]) and size != 1 for entry, span, size in moved):
            return None
        return tuple(axis for old in self._orders[x] for axis in spans[old])

    def _order_of_view(self, tensor: Tensor) -> Order | None:
        index = fresh_index(tensor.shape)
        offset = self.offset(tensor, index)
        moves = {a: _first_stride(offset, *dims.symbols(i)) for a, i in enumerate(index) if i != 0}
        if 0 in moves.values():
            return None  # What is broadcast should not decide for the other operands.
        # Axes of size 1 keep their places.
        moving = iter(sorted(moves, key=lambda axis: -moves[axis]))
        return tuple(next(moving) if axis in moves else axis for axis in range(tensor.rank))

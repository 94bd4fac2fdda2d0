"""Stand-ins for sizes that are known only at run time. They serve choices of speed alone."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from onnxjit.ir import dims
from onnxjit.ir.dims import Dim, Symbol

# Stands in for every symbolic size, since a hint of 1 would make strides tie.
TYPICAL_SIZE = 61


def typical(dim: Dim, at: Mapping[Symbol, int] | None = None) -> int:
    """`dim` for a middling value of each size, with indices at 0 unless `at` has them."""

    def lookup(symbol: Symbol) -> int:
        return (at or {}).get(symbol, 0 if symbol.scope is None else TYPICAL_SIZE)

    return int(dims.evaluate(dim, lookup))


def likely_size(shape: Sequence[Dim]) -> int:
    """The number of elements in `shape`, with a middling size for each unknown axis."""
    return math.prod(size if isinstance(size, int) else TYPICAL_SIZE for size in shape)


def typical_stride(offset: Dim, axis: Symbol) -> int:
    """How far `offset` moves from the first position along `axis` to the second."""
    return abs(typical(offset, {axis: 1}) - typical(offset))

"""Memory for large results. Fresh pages from the system can cost more than the run itself."""

from __future__ import annotations

import weakref

import numpy as np

from onnxjit.base.dtypes import Array
from onnxjit.runtime import memory

# A caller often holds one result while it asks for the next, as with a growing cache.
_BLOCKS_PER_OUTPUT = 2
_MAX_OUTPUTS = 1024


class OutputPool:
    """Keeps the latest blocks of each output, and lends one again once nothing refers to it."""

    def __init__(self) -> None:
        self._blocks: dict[int, list[tuple[Array, weakref.ref[Array]]]] = {}

    def __call__(self, output: int, size: int) -> Array:
        """Lend `size` bytes. `output` is any number that tells the outputs of all plans apart."""
        if output not in self._blocks and len(self._blocks) >= _MAX_OUTPUTS:
            self._blocks.clear()
        kept = self._blocks.setdefault(output, [])
        free = (block for block, loan in kept if loan() is None)
        block = next((each for each in free if size <= each.size <= 2 * size), None)
        if block is None:
            # An output that has grown is likely to grow again.
            has_grown = bool(kept) and kept[0][0].size < size
            block = memory.allocate(size + size // 8 if has_grown else size)
        # Every view of a result refers to this array, since NumPy does not look past a memoryview.
        lent = np.frombuffer(block.data, np.uint8, size)
        others = [entry for entry in kept if entry[0] is not block]
        kept[:] = [(block, weakref.ref(lent)), *others][:_BLOCKS_PER_OUTPUT]
        return lent

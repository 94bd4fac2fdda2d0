"""Lets buffers whose lifetimes do not overlap share scratch memory."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Collection, Sequence

from onnxjit.passes.analysis.size_estimates import typical
from onnxjit.passes.schedule.schedule import Buffer, Kernel, Loop


def share_scratch(
    items: Sequence[Kernel | Loop], outputs: Collection[Buffer]
) -> list[list[Buffer]]:
    """Group the written buffers by the memory that they share, which must hold the largest."""
    lifetimes = _Lifetimes()
    lifetimes.visit(items)
    starting, ending = defaultdict(list), defaultdict(list)
    for buffer, first in lifetimes.first.items():
        if buffer not in lifetimes.swapped and buffer not in outputs:
            starting[first].append(buffer)
            ending[lifetimes.last[buffer]].append(buffer)
    groups: list[list[Buffer]] = []
    assigned: dict[Buffer, tuple[int, int]] = {}  # The size and the number of its group.
    # (size, -time, group): of equal sizes, the latest freed is the likeliest to be in a cache.
    free: list[tuple[int, int, int]] = []
    for time in range(lifetimes.time):
        for buffer in starting[time]:
            needed = typical(buffer.bytes)
            if free:
                # The smallest that is large enough, or else the largest.
                best = min(bisect.bisect_left(free, (needed,)), len(free) - 1)
                size, _, number = free.pop(best)
            else:
                size, number = 0, len(groups)
                groups.append([])
            groups[number].append(buffer)
            assigned[buffer] = (max(size, needed), number)
        for buffer in ending[time]:
            size, number = assigned[buffer]
            bisect.insort(free, (size, -time, number))
    return groups + [[buffer] for buffer in lifetimes.swapped]


class _Lifetimes:
    def __init__(self) -> None:
        self.time = 0
        self.first: dict[Buffer, int] = {}
        self.last: dict[Buffer, int] = {}
        # A loop exchanges these buffers' addresses, so they cannot share.
        self.swapped: dict[Buffer, None] = {}

    def visit(self, items: Sequence[Kernel | Loop]) -> list[Buffer]:
        """Returns the buffers that `items` touch."""
        touched: list[Buffer] = []
        for item in items:
            if isinstance(item, Kernel):
                self.first.setdefault(item.target, self.time)
                buffers = [item.target, *item.buffers.values()]
            else:
                start = self.time
                self.swapped.update((buffer, None) for pair in item.states for buffer in pair)
                # Whatever a loop touches must survive from one iteration to the next.
                buffers = self.visit(item.body)
                self.first.update(
                    (b, min(self.first[b], start)) for b in buffers if b in self.first
                )
            self.last.update((buffer, self.time) for buffer in buffers)
            touched += buffers
            self.time += 1
        return touched

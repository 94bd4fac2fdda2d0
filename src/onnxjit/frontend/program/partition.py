"""Orders a graph's steps so that those of one provider, or of Python, run together."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from onnxjit.frontend.program.instructions import Instruction

# The lane of steps that run in Python. Every other lane is named after its provider.
HOST = "host"


@dataclass(eq=False)
class Partition:
    """The steps of one node, which stay together."""

    steps: Sequence[Instruction]
    lane: str


def schedule(blocks: Sequence[Partition], results: Iterable[int]) -> list[Partition]:
    """Drop what `results` do not need, and keep to one lane for as long as it has work.

    Each change of lane ends a region. Within a lane the model's own order is kept.
    """
    blocks = _needed(blocks, set(results))
    producers = {slot: n for n, block in enumerate(blocks) for slot in _written(block)}
    readers = defaultdict(list)
    waiting = []
    ready: dict[str, list[int]] = defaultdict(list)
    for number, block in enumerate(blocks):
        sources = {producers[slot] for slot in _read(block) if slot in producers} - {number}
        waiting.append(len(sources))
        for source in sources:
            readers[source].append(number)
        if not sources:
            ready[block.lane].append(number)
    order: list[Partition] = []
    lane = HOST
    while len(order) < len(blocks):
        if not ready[lane]:
            lane = (
                HOST if ready[HOST] else min((heap[0], k) for k, heap in ready.items() if heap)[1]
            )
        number = heapq.heappop(ready[lane])
        order.append(blocks[number])
        for reader in readers[number]:
            waiting[reader] -= 1
            if not waiting[reader]:
                heapq.heappush(ready[blocks[reader].lane], reader)
    return order


def _needed(blocks: Sequence[Partition], slots: set[int]) -> list[Partition]:
    kept = []
    for block in reversed(blocks):
        if not slots.isdisjoint(_written(block)):
            slots.update(_read(block))
            kept.append(block)
    return kept[::-1]


def _read(block: Partition) -> Collection[int]:
    return [slot for step in block.steps for slot in step.inputs if slot is not None]


def _written(block: Partition) -> Collection[int]:
    return [slot for step in block.steps for slot in step.outputs if slot is not None]

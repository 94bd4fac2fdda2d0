"""Orders a graph's instructions so that those of one provider, or of Python, run together."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from onnxjit.frontend.program.instructions import Instruction

# The partition of instructions that run in Python. The others are named after providers.
HOST = "host"


@dataclass(eq=False)
class InstructionBlock:
    """The instructions of one node, which stay together."""

    instructions: Sequence[Instruction]
    partition: str


def schedule(blocks: Sequence[InstructionBlock], results: Iterable[int]) -> list[InstructionBlock]:
    """Drop what `results` do not need, and keep to one partition for as long as it has work.

    Each change of partition ends a region. Within a partition the model's own order is kept.
    """
    blocks = _needed(blocks, set(results))
    producers = {slot: n for n, block in enumerate(blocks) for slot in _written(block)}
    readers = defaultdict(list)
    waiting = []  # For each block, how many of its sources have yet to run.
    ready: dict[str, list[int]] = defaultdict(list)
    for number, block in enumerate(blocks):
        sources = {producers[slot] for slot in _read(block) if slot in producers} - {number}
        waiting.append(len(sources))
        for source in sources:
            readers[source].append(number)
        if not sources:
            ready[block.partition].append(number)
    order: list[InstructionBlock] = []
    partition = HOST
    while len(order) < len(blocks):
        if not ready[partition]:
            partition = _next_partition(ready)
        number = heapq.heappop(ready[partition])
        order.append(blocks[number])
        for reader in readers[number]:
            waiting[reader] -= 1
            if not waiting[reader]:
                heapq.heappush(ready[blocks[reader].partition], reader)
    return order


def _next_partition(ready: Mapping[str, list[int]]) -> str:
    """Python's if it has work, and else that of the earliest block that is ready."""
    if ready[HOST]:
        return HOST
    _, partition = min((heap[0], partition) for partition, heap in ready.items() if heap)
    return partition


def _needed(blocks: Sequence[InstructionBlock], slots: set[int]) -> list[InstructionBlock]:
    kept = []
    for block in reversed(blocks):
        if not slots.isdisjoint(_written(block)):
            slots.update(_read(block))
            kept.append(block)
    return kept[::-1]


def _read(block: InstructionBlock) -> Collection[int]:
    return [slot for each in block.instructions for slot in each.inputs if slot is not None]


def _written(block: InstructionBlock) -> Collection[int]:
    return [slot for each in block.instructions for slot in each.outputs if slot is not None]

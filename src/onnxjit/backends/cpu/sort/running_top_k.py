"""Ways to keep the largest keys seen so far, and their positions. Ties go to the first."""

from __future__ import annotations

from typing import Protocol

from onnxjit.backends.cpu.sort.stable_sort import Sort
from onnxjit.backends.cpu.template import KernelWriter, Phase
from onnxjit.base.dtypes import DType
from onnxjit.codegen.llvm.shuffles import shift_up
from onnxjit.codegen.llvm.values import Pointer, Value
from onnxjit.ir.dims import Dim


class RunningTopK(Protocol):
    def clear(self) -> None: ...

    def threshold(self) -> Value:
        """A key that is not above this one cannot enter the top k, once that is full."""

    def add(self, key: Value, position: Value) -> None:
        """Positions rise, and none is left out before the top k is full."""

    def finish(self) -> Pointer:
        """The positions of the top k, the best first."""


def choose_running_top_k(
    writer: KernelWriter, phase: Phase, count: Dim, key_type: DType, position_type: DType
) -> RunningTopK:
    max_in_registers = phase.target.tuning.sort.max_top_k_vectors * phase.target.lanes(key_type)
    if isinstance(count, int) and count <= max_in_registers:
        return _InRegisters(phase, count, key_type, position_type)
    sort = writer.use(Sort(key_type, position_type))
    return _InMemory(phase, count, key_type, position_type, sort)


class _InRegisters:
    """A sorted vector, into which a key is inserted without a branch."""

    def __init__(self, phase: Phase, count: int, key_type: DType, position_type: DType) -> None:
        self.phase, self.count, self.lanes = phase, count, max(4, 1 << (count - 1).bit_length())
        self.keys = phase.variable(phase.constant(0, key_type, self.lanes))
        self.positions = phase.variable(phase.constant(0, position_type, self.lanes))

    def clear(self) -> None:
        self.keys.set(self.keys.dtype.lowest)
        self.positions.set(0)

    def threshold(self) -> Value:
        return self.keys.get().lane(self.count - 1)

    def add(self, key: Value, position: Value) -> None:
        keys, positions = self.keys.get(), self.positions.get()
        position = position.convert(positions.dtype)
        ranks = self.phase.vector(range(self.lanes), positions.dtype)
        above = shift_up(keys, 1, key.dtype.highest)
        # Lanes from `position` on are still empty.
        beaten = (keys < key) | (ranks >= position)
        # Where the lane above is beaten too, its entry moves down. Elsewhere the new one enters.
        moves = (above < key) | (ranks > position)
        self.keys.set(keys.max(above.min(key)))
        entering = moves.select(shift_up(positions, 1, 0), position)
        self.positions.set(beaten.select(entering, positions))

    def finish(self) -> Pointer:
        memory = self.phase.stack(self.positions.dtype, self.lanes)
        memory.store(self.positions.get())
        return memory


class _InMemory:
    """A list that is sorted, and cut back to the top k, whenever it has doubled."""

    def __init__(
        self, phase: Phase, count: Dim, key_type: DType, position_type: DType, sort: str
    ) -> None:
        self.phase, self.count, self.sort, self.capacity = phase, count, sort, 2 * count
        self.keys = phase.memory(key_type, 2 * self.capacity)
        self.positions = phase.memory(position_type, 2 * self.capacity)
        self.used, self.last_key = phase.variable(0), phase.variable(0, key_type)

    def clear(self) -> None:
        self.used.set(0)
        self.last_key.set(self.keys.dtype.lowest)

    def threshold(self) -> Value:
        return self.last_key.get()

    def add(self, key: Value, position: Value) -> None:
        used = self.used.get()
        self.keys[used], self.positions[used] = key, position.convert(self.positions.dtype)
        self.used.set(used + 1)
        with self.phase.if_then((used + 1).equals(self.capacity)):
            self.finish()
            self.used.set(self.count)
            self.last_key.set(self.keys[self.count - 1])

    def finish(self) -> Pointer:
        self.phase.call(self.sort, None, self.keys, self.positions, self.used.get())
        return self.positions

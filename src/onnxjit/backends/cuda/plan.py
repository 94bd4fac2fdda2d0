"""A compiled region: commands over an argument table, whose slots hold addresses and loop counters.

A command is bound to the sizes of a call, and can then put its work on a stream.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from onnxjit.backends.cuda.device.memory import DeviceBlock
from onnxjit.backends.cuda.device.modules import GpuFunction
from onnxjit.backends.cuda.device.stream import Stream
from onnxjit.backends.cuda.libraries.cublas import GemmProblem
from onnxjit.backends.cuda.libraries.cudnn import Convolution
from onnxjit.base.dtypes import DType
from onnxjit.base.errors import Fail
from onnxjit.ir.dims import Dim, Expression, Shape
from onnxjit.runtime.plan import Failure

ZERO, STATUS = 0, 1  # The first slots of every argument table.
STATUS_FIELDS = 3  # At the address in STATUS: the failed check or 0, its value, and its limit.
_MAX_BLOCKS = (1 << 31) - 1
# A longer loop is not written out in a graph, and stops this often to see whether it should go on.
_MAX_TRIPS_AT_ONCE = 512

# A slot and a number. The operand is what the slot holds, plus that number.
Operand = tuple[int, Dim]
Sizer = Callable[[Dim], int]  # The value of a size in one call.


@dataclass
class CallState:
    """The state of one run."""

    stream: Stream
    table: list[int]
    check_running: Callable[[], None]

    def read(self, slot: int, dtype: Any) -> Any:
        """Wait for the work so far, and fetch the first element of a buffer."""
        value = np.empty(1, dtype)
        self.stream.download(value, self.table[slot])
        self.stream.wait()
        return value[0]


@dataclass(frozen=True)
class BoundCommand:
    enqueue: Callable[[CallState], None]
    # How many launches it makes. Infinite if it waits for the GPU, which a graph cannot do.
    launches: float = 1


@dataclass(frozen=True)
class Launch:
    function: GpuFunction
    blocks: Dim
    operands: Sequence[Operand]

    def bind(self, size: Sizer) -> BoundCommand | None:
        function, blocks = self.function, size(self.blocks)
        operands = [(slot, size(number)) for slot, number in self.operands]
        if blocks > _MAX_BLOCKS:
            raise Fail(
                f"these inputs need {blocks:,} blocks of GPU threads, past the limit of 2^31"
            )

        def enqueue(call: CallState) -> None:
            arguments = tuple([call.table[slot] + number for slot, number in operands])
            call.stream.launch(function, blocks, arguments)

        return BoundCommand(enqueue) if blocks > 0 else None


@dataclass(frozen=True)
class LibraryLaunch:
    problem: GemmProblem | Convolution
    operands: Sequence[Operand]  # The result comes last.
    result_bytes: Dim

    def bind(self, size: Sizer) -> BoundCommand | None:
        operands = [(slot, size(number)) for slot, number in self.operands]
        result_bytes = size(self.result_bytes)
        if not result_bytes:
            return None
        problem = self.problem
        # Neither library takes sums of no terms.
        if not size(problem.k if isinstance(problem, GemmProblem) else problem.summed_size):
            result, _ = operands[-1]
            return BoundCommand(lambda call: call.stream.clear(call.table[result], result_bytes))
        return BoundCommand(_LibraryWork(_sized(problem, size), operands))


class _LibraryWork:
    def __init__(self, problem: GemmProblem | Convolution, operands: list[tuple[int, int]]) -> None:
        self._problem, self._operands = problem, operands
        self._micro_batches: Any = None

    def __call__(self, call: CallState) -> None:
        stream = call.stream
        left, right, result = (call.table[slot] + offset for slot, offset in self._operands)
        if isinstance(self._problem, GemmProblem):
            stream.cublas.multiply(self._problem, left, right, result)
            return
        # Held here, so that a capture finds the algorithm that the first run chose.
        self._micro_batches = self._micro_batches or stream.cudnn.prepare(self._problem)
        stream.cudnn.convolve(self._micro_batches, left, right, result, stream.workspace)


def _sized(value: Any, size: Sizer) -> Any:
    """Nested tuples, named or not, with a number for each symbolic size."""
    if isinstance(value, tuple):
        items = [_sized(item, size) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    return size(value) if isinstance(value, Expression) else value


@dataclass(frozen=True)
class Repeat:
    counter: int
    trips: Dim
    condition: int | None  # The slot of a bool that is tested before each iteration.
    swaps: Sequence[tuple[int, int]]
    body: Sequence[Command]

    def bind(self, size: Sizer) -> BoundCommand | None:
        trips, body = size(self.trips), bind(self.body, size)

        def enqueue(call: CallState) -> None:
            table = call.table
            for number in range(trips):
                if self.condition is not None or (number + 1) % _MAX_TRIPS_AT_ONCE == 0:
                    call.check_running()
                    if call.read(STATUS, np.int64):
                        return
                if self.condition is not None and not call.read(self.condition, np.bool_):
                    return
                table[self.counter] = number
                body.enqueue(call)
                for current, following in self.swaps:
                    table[current], table[following] = table[following], table[current]

        if not trips:
            return None
        waits = self.condition is not None or trips >= _MAX_TRIPS_AT_ONCE
        return BoundCommand(enqueue, float("inf") if waits else trips * body.launches)


Command = Launch | LibraryLaunch | Repeat


def bind(commands: Sequence[Command], size: Sizer) -> BoundCommand:
    bound = [each for command in commands if (each := command.bind(size))]

    def enqueue(call: CallState) -> None:
        for command in bound:
            command.enqueue(call)

    return BoundCommand(enqueue, sum(command.launches for command in bound))


@dataclass(frozen=True)
class Port:
    slot: int | None  # None for an input of which only the sizes matter.
    dtype: DType
    shape: Shape


@dataclass
class Plan:
    slot_count: int = 2
    inputs: list[Port] = field(default_factory=list)
    outputs: list[Port] = field(default_factory=list)
    constants: dict[int, DeviceBlock] = field(default_factory=dict)  # By slot.
    scratch: dict[int, set[Dim]] = field(default_factory=dict)  # The bytes that each slot may need.
    sizes: set[Dim] = field(default_factory=set)  # Of every tensor, stored or not.
    commands: list[Command] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)  # A status of n stands for number n - 1.

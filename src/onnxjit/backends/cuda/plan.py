"""A compiled region: steps over a frame of cells, which hold addresses and loop counters.

Binding a step to a call's sizes gives a command, which puts its work on a lane's stream.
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

ZERO, STATUS = 0, 1  # The first cells of every frame.
STATUS_CELLS = 3
_MAX_BLOCKS = (1 << 31) - 1
# A longer loop is not written out in a graph, and stops this often to see whether it should go on.
_MAX_TRIPS_AT_ONCE = 512

# What a cell holds, plus a number.
Operand = tuple[int, Dim]
Sizer = Callable[[Dim], int]


@dataclass
class Call:
    """The state of one run."""

    lane: Stream
    frame: list[int]
    check_running: Callable[[], None]

    def read(self, cell: int, dtype: Any) -> Any:
        """Wait for the work so far, and fetch the first element of a buffer."""
        value = np.empty(1, dtype)
        self.lane.download(value, self.frame[cell])
        self.lane.wait()
        return value[0]


@dataclass(frozen=True)
class Command:
    enqueue: Callable[[Call], None]
    # How many launches it makes. Infinite if it waits for the GPU, which a graph cannot do.
    launches: float = 1


@dataclass(frozen=True)
class Launch:
    function: GpuFunction
    blocks: Dim
    operands: Sequence[Operand]

    def bind(self, size: Sizer) -> Command | None:
        function, blocks = self.function, size(self.blocks)
        operands = [(cell, size(number)) for cell, number in self.operands]
        if blocks > _MAX_BLOCKS:
            raise Fail(
                f"these inputs need {blocks:,} blocks of GPU threads, past the limit of 2^31"
            )

        def enqueue(call: Call) -> None:
            call.lane.launch(function, blocks, tuple([call.frame[c] + n for c, n in operands]))

        return Command(enqueue) if blocks > 0 else None


@dataclass(frozen=True)
class Library:
    problem: GemmProblem | Convolution
    operands: Sequence[Operand]  # The result comes last.
    result_bytes: Dim

    def bind(self, size: Sizer) -> Command | None:
        operands = [(cell, size(number)) for cell, number in self.operands]
        result_bytes = size(self.result_bytes)
        if not result_bytes:
            return None
        if not size(self.problem.depth):  # Neither library takes sums of no terms.
            return Command(lambda call: call.lane.clear(call.frame[operands[-1][0]], result_bytes))
        return Command(_LibraryWork(_sized(self.problem, size), operands))


class _LibraryWork:
    def __init__(self, problem: GemmProblem | Convolution, operands: list[tuple[int, int]]) -> None:
        self._problem, self._operands = problem, operands
        self._pieces: Any = None

    def __call__(self, call: Call) -> None:
        lane = call.lane
        left, right, result = (call.frame[cell] + offset for cell, offset in self._operands)
        if isinstance(self._problem, GemmProblem):
            lane.cublas.multiply(self._problem, left, right, result)
            return
        # Held here, so that a capture finds the algorithm that the first run chose.
        self._pieces = self._pieces or lane.cudnn.prepare(self._problem)
        lane.cudnn.convolve(self._pieces, left, right, result, lane.workspace)


def _sized(value: Any, size: Sizer) -> Any:
    if isinstance(value, tuple):
        items = [_sized(item, size) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    return size(value) if isinstance(value, Expression) else value


@dataclass(frozen=True)
class Repeat:
    counter: int
    trips: Dim
    condition: int | None  # The cell of a bool that is tested before each iteration.
    swaps: Sequence[tuple[int, int]]
    body: Sequence[Step]

    def bind(self, size: Sizer) -> Command | None:
        trips, body = size(self.trips), bind(self.body, size)

        def enqueue(call: Call) -> None:
            frame = call.frame
            for number in range(trips):
                if self.condition is not None or (number + 1) % _MAX_TRIPS_AT_ONCE == 0:
                    call.check_running()
                    if call.read(STATUS, np.int64):
                        return
                if self.condition is not None and not call.read(self.condition, np.bool_):
                    return
                frame[self.counter] = number
                body.enqueue(call)
                for current, following in self.swaps:
                    frame[current], frame[following] = frame[following], frame[current]

        if not trips:
            return None
        waits = self.condition is not None or trips >= _MAX_TRIPS_AT_ONCE
        return Command(enqueue, float("inf") if waits else trips * body.launches)


Step = Launch | Library | Repeat


def bind(steps: Sequence[Step], size: Sizer) -> Command:
    commands = [command for step in steps if (command := step.bind(size))]

    def enqueue(call: Call) -> None:
        for command in commands:
            command.enqueue(call)

    return Command(enqueue, sum(command.launches for command in commands))


@dataclass(frozen=True)
class Port:
    cell: int | None  # None for an input of which only the sizes matter.
    dtype: DType
    shape: Shape


@dataclass
class Plan:
    cells: int = 2
    inputs: list[Port] = field(default_factory=list)
    outputs: list[Port] = field(default_factory=list)
    constants: dict[int, DeviceBlock] = field(default_factory=dict)  # By cell.
    scratch: dict[int, set[Dim]] = field(default_factory=dict)  # The bytes that each cell may need.
    sizes: set[Dim] = field(default_factory=set)  # Of every tensor, stored or not.
    steps: list[Step] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)  # A status of n stands for number n - 1.

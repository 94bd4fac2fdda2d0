"""The C interface of the executor: its functions, and the structures that they share with a host.

The host is the program that runs a plan. Every field, parameter and result is 64 bits.

    result = onnxjit_begin(header, workspace, workspace_bytes)
        The host then writes each input's address and sizes into the argument table.
    result = onnxjit_prepare(workspace)
        The host then reads each output's sizes there, allocates it, and writes its address.
    result = onnxjit_execute(workspace)

A result is a `CallResult`, or a positive number of bytes: start again with a workspace that large.
A workspace starts on a cache line with a `CallContext`, which the host zeroes once and fills in.

    onnxjit_start_workers(pool, count)
        Starts workers until the pool has that many, or the system refuses. One caller at a time.
"""

from __future__ import annotations

from enum import IntEnum, auto
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")

BEGIN, PREPARE, EXECUTE = "onnxjit_begin", "onnxjit_prepare", "onnxjit_execute"
START_WORKERS = "onnxjit_start_workers"
EXPORTS = (BEGIN, PREPARE, EXECUTE, START_WORKERS)

FIELD_BYTES = 8
# Scratch buffers, constants and each thread's memory start on a cache line.
ALIGNMENT = 64
# Two lines, since processors prefetch neighbouring lines together.
WORKER_SLOT_BYTES = 128
# No tensor has more elements or bytes than this. Sums of such sizes cannot overflow.
MAX_SIZE = 1 << 47


class _Fields(IntEnum):
    """Counts from 0."""

    @staticmethod
    def _generate_next_value_(name: str, start: int, count: int, last_values: list[int]) -> int:
        return count


class CallResult(IntEnum):
    OK = 0
    MISS = -1  # The plan's guards do not admit these inputs.
    STOPPED = -2  # The context's status says why.


class Status(_Fields):
    RUNNING = auto()
    CANCELLED = auto()  # The host may write this from any thread.
    CHECK_FAILED = auto()
    INTERRUPTED = auto()  # By the host's poll function.
    TOO_LARGE = auto()


class GuardResult(_Fields):
    """What a plan's size function returns."""

    FITS = auto()
    MISS = auto()
    TOO_LARGE = auto()


class CallContext(_Fields):
    """The start of a workspace. The argument table follows it, then worker slots and scratch."""

    # Read by every thread between tasks.
    STATUS = auto()
    ROOT = auto()  # The context that holds the status: this one, unless it is a private copy.
    ARGUMENTS = auto()  # The address of the argument table.
    WORKER_SLOTS = auto()
    WORKER_SLOT_STRIDE = auto()
    # Set by the host.
    THREAD_LIMIT = auto()
    POOL = auto()
    SPIN_NANOSECONDS = auto()  # How long workers then look for more work before they sleep.
    HOST_DATA = auto()  # For the host's own use.
    PROFILE = auto()  # Null, or the counters of `ProfileField` for each command.
    # A failed check.
    CHECK = auto()
    CHECK_VALUE = auto()
    CHECK_LIMIT = auto()
    CHECK_COMMAND = auto()
    # The calling thread writes the rest often, so it sits on cache lines of its own.
    COMMAND = 16  # The number of the running command.
    THREADS = 17
    # Set by the host: null, or a function that the calling thread calls with the next field,
    # about ten times a second. Any result but 0 interrupts the call.
    POLL = 18
    POLL_ARGUMENT = 19
    WORK_SINCE_POLL = 20
    LAST_POLL = 21
    HEADER = 22
    WORKSPACE_BYTES = 23
    # Each thread runs micro-batches and independent iterations in a private area of the workspace.
    PRIVATE_AREAS = 24
    PRIVATE_AREA_STRIDE = 25
    COPIES = 26  # How many threads do so at the same time.


CONTEXT_BYTES = 256


class ProfileField(_Fields):
    NANOSECONDS = auto()
    LAUNCHES = auto()
    OPERATIONS = auto()


class ArgumentSlot(_Fields):
    """The slots with which every argument table starts."""

    WORK = auto()  # Estimated cycles of the whole call.
    THREAD_BYTES = auto()
    MAX_ITERATIONS = auto()  # Of the independent loops.
    PRIVATE_COUNT = auto()  # This many of the last scratch buffers serve one such iteration.
    # If the samples of a batch are independent, a call may run in micro-batches.
    SAMPLES = auto()
    SAMPLE_BYTES = auto()  # Where the slots with those of each input, then each output, start.
    MIN_MICRO_BATCH_WORK = auto()
    MICRO_BATCHES = auto()  # How many the executor has chosen; 0 if the call runs whole.


class PlanHeader(_Fields):
    """A plan in memory."""

    SIZE_FUNCTION = auto()
    INITIAL_ARGUMENTS = auto()  # Each call's argument table starts as a copy of this.
    ARGUMENT_COUNT = auto()
    INPUTS = auto()
    INPUT_COUNT = auto()
    OUTPUTS = auto()
    OUTPUT_COUNT = auto()
    FIRST_SCRATCH_SLOT = auto()
    SCRATCH_COUNT = auto()
    COMMANDS = auto()
    COMMAND_COUNT = auto()


class PortField(_Fields):
    """An input or output: dense, row-major and aligned to its elements."""

    HOST_TYPE = auto()  # The host's own tag for the element type.
    RANK = auto()
    SLOT = auto()  # This argument slot holds the address, and the next ones hold the sizes.
    ITEM_BYTES = auto()


class Opcode(_Fields):
    """The first field of a command. The classes below name those that follow it."""

    LAUNCH = auto()
    RESET = auto()
    TEST = auto()
    SWAP = auto()
    REPEAT = auto()
    SHARE = auto()
    SPLIT = auto()


COMMAND_FIELDS = 5


class LaunchFields(NamedTuple, Generic[T]):
    """Shares a kernel's tasks among threads."""

    kernel: T
    operands: T  # The address of the numbers of the argument slots that it reads.
    tasks_slot: T
    work_slot: T  # The next slot counts its multiplications and additions.


class ResetFields(NamedTuple, Generic[T]):
    """Starts a loop."""

    counter_slot: T


class TestFields(NamedTuple, Generic[T]):
    """Leaves a loop after its last iteration, or once its condition is false."""

    counter_slot: T
    trips_slot: T
    condition_slot: T  # It holds the address of a bool. 0 if the loop has no condition.
    exit_command: T


class SwapFields(NamedTuple, Generic[T]):
    """Exchanges the buffer from which a loop reads a state with the one that it writes."""

    slot: T
    other_slot: T


class RepeatFields(NamedTuple, Generic[T]):
    """Ends an iteration."""

    counter_slot: T
    test_command: T


class ShareFields(NamedTuple, Generic[T]):
    """Starts an independent loop, by giving every thread equally many of its iterations."""

    counter_slot: T
    trips_slot: T
    work_slot: T
    repeat_command: T


class SplitFields(NamedTuple, Generic[T]):
    """Comes first, and runs all the other commands for each micro-batch, if there are any."""

    count_slot: T


class PoolField(_Fields):
    WORKER_COUNT = auto()
    WORKERS = auto()  # Memory from the host: `WORKER_BYTES` for each, starting on a cache line.


class WorkerField(_Fields):
    MAILBOX = auto()
    SPIN_NANOSECONDS = auto()  # Those of the call that last offered it work.
    THREAD = auto()  # The system's handle.
    WAKER = 16  # From here on, the system's objects on which it sleeps.


WORKER_BYTES = 256

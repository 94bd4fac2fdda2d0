"""The memory layouts that Python and generated code agree on. Every field is 64 bits."""

from __future__ import annotations

from enum import IntEnum, auto

# Scratch buffers, constants and each thread's memory start on a cache line.
ALIGNMENT = 64
# Two lines, since processors fetch neighbouring lines together.
WORKER_SLOT_BYTES = 128
# No tensor has more elements or bytes than this. Sums of such sizes cannot overflow.
MAX_SIZE = 1 << 47


class _Fields(IntEnum):
    @staticmethod
    def _generate_next_value_(name: str, start: int, count: int, last_values: list[int]) -> int:
        return count


class Status(_Fields):
    RUNNING = auto()
    CANCELLED = auto()
    CHECK_FAILED = auto()
    INTERRUPTED = auto()  # A signal handler raised an exception.
    TOO_LARGE = auto()


class GuardResult(_Fields):
    """What a plan's sizes function returns."""

    FITS = auto()
    MISS = auto()
    TOO_LARGE = auto()


class CallContext(_Fields):
    """The head of a call's workspace. The frame follows it, then the scratch memory."""

    # Read by every thread between tasks.
    STATUS = auto()
    # The context that holds the status: this one, unless it is a thread's copy for some iterations.
    ROOT = auto()
    FRAME = auto()
    SEATS = auto()
    SEAT_STRIDE = auto()
    # Set by Python.
    THREAD_LIMIT = auto()
    POOL = auto()
    SPIN_NANOSECONDS = auto()
    RECYCLER = auto()  # A Python object, which gives the memory of large outputs.
    PROFILE = auto()  # Null, or counters for each step: nanoseconds, launches and operations.
    # A failed check.
    CHECK = auto()
    CHECK_VALUE = auto()
    CHECK_LIMIT = auto()
    CHECK_STEP = auto()
    # Only the calling thread uses the rest, so it sits on lines of its own.
    STEP = 16
    THREADS = 17
    THREAD_STATE = 18
    WORK_SINCE_POLL = 19
    LAST_POLL = 20
    RAISED = 21  # Whether a signal handler has left an exception.
    TABLE = 22
    PRIVATE = 23  # The first thread's room for independent iterations.
    PRIVATE_STRIDE = 24
    COPIES = 25  # How many threads run such iterations at the same time.


CONTEXT_BYTES = 256
PROFILE_FIELDS = 3


class Slot(_Fields):
    """The first cells of every frame."""

    WORK = auto()  # Estimated cycles of the whole call.
    THREAD_BYTES = auto()
    MAX_ITERATIONS = auto()  # Of the independent loops.
    PRIVATE_COUNT = auto()  # This many of the last scratch buffers serve one such iteration.
    # If the rows of a batch are independent, a call may run in parts.
    ROWS = auto()
    ROW_BYTES = auto()  # The first of some cells with those of each input, then each output.
    MIN_PART_WORK = auto()
    PARTS = auto()  # Set by the launcher; 0 for a call that runs whole.


class PlanHeader(_Fields):
    """A linked plan."""

    SIZES = auto()
    FRAME = auto()
    FRAME_CELLS = auto()
    INPUTS = auto()
    INPUT_COUNT = auto()
    OUTPUTS = auto()
    OUTPUT_COUNT = auto()
    FIRST_SCRATCH = auto()
    SCRATCH_COUNT = auto()
    STEPS = auto()
    STEP_COUNT = auto()


class PortField(_Fields):
    """An input or output. Its cell holds the address, and the next cells hold the sizes."""

    DESCRIPTOR = auto()
    RANK = auto()
    CELL = auto()
    ITEM_BYTES = auto()


class Opcode(_Fields):
    LAUNCH = auto()  # kernel, operands, cell of the task count, cells of work and operations
    RESET = auto()  # counter cell
    TEST = auto()  # counter cell, cell of the trip count, cell of a bool's address or 0, exit step
    SWAP = auto()  # cell, cell
    REPEAT = auto()  # counter cell, step
    # Starts an independent loop, by sharing out as many iterations as keep the threads level.
    SHARE = auto()  # counter cell, cell of the trip count, cell of the work, step of the REPEAT
    SPLIT = auto()  # cell of the number of parts. It comes first, and runs the other steps in each.


COMMAND_FIELDS = 5


class PoolField(_Fields):
    WORKER_COUNT = auto()
    WORKERS = auto()
    MAIN_THREAD = auto()


class WorkerField(_Fields):
    MAILBOX = auto()
    LOCK = auto()
    SPIN_NANOSECONDS = auto()  # Those of the call that last offered it work.

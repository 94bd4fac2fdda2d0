"""Generated code that shares a kernel's tasks among threads.

Each thread of a launch has a seat, with a range of the tasks. It works through its own range, and
then helps with the others. The caller offers seats to idle workers through their mailboxes, and
takes back those that were not picked up in time: it never waits for a worker to arrive.
"""

from __future__ import annotations

import time
from enum import IntEnum

from onnxjit.base.dtypes import INT32, INT64, UINT8
from onnxjit.codegen.llvm import atomics
from onnxjit.codegen.llvm.builder import Address, Builder, Module
from onnxjit.codegen.llvm.values import Pointer, Value
from onnxjit.runtime.abi import SEAT_BYTES, Context, Pool, Status, Worker
from onnxjit.runtime.native import WORKER

LAUNCH, POLL = "onnxjit_launch", "onnxjit_poll"
CELLS = Address(INT64)

# In estimated cycles. Less work than the first does not repay a second thread's cache misses.
_WORK_PER_THREAD = 7_000
_WORK_BETWEEN_POLLS = 4_000_000
_CHUNKS_PER_THREAD = 12
_NANOSECONDS_BETWEEN_SIGNAL_CHECKS = 100_000_000
# A waiting thread offers its core this often, in case there are more threads than cores.
_SPINS_BETWEEN_YIELDS = 256

# A mailbox holds one of these, or the address of an offered seat.
_IDLE, _ASLEEP, _BUSY = range(3)


class Seat(IntEnum):
    """The thread's own memory follows it."""

    CURSOR = 0
    END = 1
    CONTEXT = 2
    KERNEL = 3
    OPERANDS = 4
    CHUNK = 5
    THREADS = 6
    NUMBER = 7
    MAILBOX = 8  # Of the worker that it was offered to, or null.
    DONE = 9


def emit(module: Module) -> None:
    _emit_poll(module)
    _emit_share(module)
    _emit_launch(module)
    _emit_worker(module)


def now(code: Builder) -> Value:
    moment = code.stack(INT64, 2)
    code.call("clock_gettime", INT32, code.constant(time.CLOCK_MONOTONIC, INT32), moment)
    return moment[0] * 1_000_000_000 + moment[1]


def root(context: Pointer) -> Pointer:
    return context[Context.ROOT].as_pointer(INT64)


def is_stopped(context: Pointer) -> Value:
    return atomics.load(root(context) + Context.STATUS).differs(Status.RUNNING)


def _seat(context: Pointer, number: Value | int) -> Pointer:
    return (context[Context.SEATS] + context[Context.SEAT_STRIDE] * number).as_pointer(INT64)


def _run_tasks(
    code: Builder,
    context: Pointer,
    kernel: Value,
    operands: Value,
    span: tuple[Value | int, Value],
    seat: Pointer,
) -> None:
    code.call(
        kernel, None, context, operands.as_pointer(INT64), *span, seat.cast(UINT8) + SEAT_BYTES
    )


def _emit_poll(module: Module) -> None:
    """Now and then the main thread takes the GIL back, so that Ctrl-C can end a long run."""
    with Builder(module, POLL, [CELLS, INT64]) as code:
        context, work = code.arguments
        total = context[Context.WORK_SINCE_POLL] + work
        context[Context.WORK_SINCE_POLL] = total
        state = context[Context.THREAD_STATE]
        with code.when((total < _WORK_BETWEEN_POLLS) | state.equals(0)):
            code.leave()
        context[Context.WORK_SINCE_POLL] = 0
        main = context[Context.POOL].as_pointer(INT64)[Pool.MAIN_THREAD]
        with code.when(code.call("PyThread_get_thread_ident", INT64).differs(main)):
            code.leave()
        moment, last = now(code), context[Context.LAST_POLL]
        with code.when(moment - last > _NANOSECONDS_BETWEEN_SIGNAL_CHECKS):
            context[Context.LAST_POLL] = moment
            with code.when(last.differs(0)):
                code.call("PyEval_RestoreThread", None, state)
                with code.when(code.call("PyErr_CheckSignals", INT32).differs(0)):
                    atomics.store(root(context) + Context.STATUS, Status.INTERRUPTED)
                    root(context)[Context.RAISED] = 1
                context[Context.THREAD_STATE] = code.call("PyEval_SaveThread", INT64)


def _emit_share(module: Module) -> None:
    with Builder(module, "onnxjit_share", [CELLS, INT64]) as code:
        own, chunk_work = code.arguments
        context, threads = own[Seat.CONTEXT].as_pointer(INT64), own[Seat.THREADS]
        kernel, operands, chunk, first = (
            own[field] for field in (Seat.KERNEL, Seat.OPERANDS, Seat.CHUNK, Seat.NUMBER)
        )
        with code.loop(first, first + threads) as number:
            seat = _seat(context, (number < threads).select(number, number - threads))
            end = seat[Seat.END]
            with code.forever() as stop_if:
                stop_if(atomics.load(seat + Seat.CURSOR) >= end)
                stop_if(is_stopped(context))
                begin = atomics.fetch_add(seat + Seat.CURSOR, chunk)
                stop_if(begin >= end)
                _run_tasks(
                    code, context, kernel, operands, (begin, (begin + chunk).at_most(end)), own
                )
                with code.when(first.equals(0)):
                    code.call(POLL, None, context, chunk_work)


def _emit_launch(module: Module) -> None:
    with Builder(module, LAUNCH, [CELLS, INT64, INT64, INT64, INT64]) as code:
        context, kernel, operands, tasks, work = code.arguments
        with code.when(tasks < 1):
            code.leave()
        threads = (
            (work / _WORK_PER_THREAD).at_most(context[Context.THREADS]).at_most(tasks).at_least(1)
        )
        with code.when(threads.equals(1) & (work < _WORK_BETWEEN_POLLS)):
            _run_tasks(code, context, kernel, operands, (0, tasks), _seat(context, 0))
            code.call(POLL, None, context, work)
            code.leave()
        chunks = (threads * _CHUNKS_PER_THREAD).at_least(work / _WORK_BETWEEN_POLLS)
        chunk = (tasks / chunks).at_least(1)
        with code.loop(0, threads) as number:
            seat = _seat(context, number)
            span = (tasks * number / threads, tasks * (number + 1) / threads)
            work_order = (context.address(), kernel, operands, chunk, threads, number)
            fields: tuple[Value | int, ...] = (*span, *work_order, 0, 0)
            for field, value in zip(Seat, fields, strict=True):
                seat[field] = value
        _offer_seats(code, context, threads)
        code.call("onnxjit_share", None, _seat(context, 0), work / tasks * chunk)
        with code.loop(1, threads) as number:
            _await_seat(code, _seat(context, number))


def _offer_seats(code: Builder, context: Pointer, threads: Value) -> None:
    pool = context[Context.POOL].as_pointer(INT64)
    workers, count = pool[Pool.WORKERS], atomics.load(pool + Pool.WORKER_COUNT)
    spin = context[Context.SPIN_NANOSECONDS]
    seated, asked = code.variable(1), code.variable(0)
    with code.forever() as stop_if:
        stop_if((seated.get() >= threads) | (asked.get() >= count))
        worker = (workers + asked.get() * SEAT_BYTES).as_pointer(INT64)
        mailbox, seat = worker + Worker.MAILBOX, _seat(context, seated.get())
        state = atomics.load(mailbox)
        with code.when(state < _BUSY), code.when(atomics.replace(mailbox, state, seat.address())):
            seat[Seat.MAILBOX] = mailbox.address()
            seated.set(seated.get() + 1)
            # Written only if it changes, since the worker is reading this cache line.
            with code.when(atomics.load(worker + Worker.SPIN_NANOSECONDS).differs(spin)):
                atomics.store(worker + Worker.SPIN_NANOSECONDS, spin)
            with code.when(state.equals(_ASLEEP)):
                code.call("PyThread_release_lock", None, worker[Worker.LOCK])
        asked.set(asked.get() + 1)


def _await_seat(code: Builder, seat: Pointer) -> None:
    mailbox = seat[Seat.MAILBOX]
    with code.when(mailbox.differs(0) & atomics.load(seat + Seat.DONE).equals(0)):
        taken = ~atomics.replace(mailbox.as_pointer(INT64), seat.address(), _IDLE)
        spins = code.variable(0)
        with code.when(taken), code.forever() as stop_if:
            stop_if(atomics.load(seat + Seat.DONE).differs(0))
            spins.set(spins.get() + 1)
            _pause(code)
            with code.when((spins.get() % _SPINS_BETWEEN_YIELDS).equals(0)):
                code.call("sched_yield", INT32)


def _pause(code: Builder) -> None:
    if code.target.is_x86:
        code.call("llvm.x86.sse2.pause", None)
    else:
        code.call("llvm.aarch64.hint", None, code.constant(1, INT32))


def _emit_worker(module: Module) -> None:
    with Builder(module, WORKER, [CELLS]) as code:
        [worker] = code.arguments
        mailbox = worker + Worker.MAILBOX
        spins, idle_since = code.variable(0), code.variable(0)
        with code.forever():
            offer = atomics.load(mailbox)
            with code.when(offer > _BUSY), code.when(atomics.replace(mailbox, offer, _BUSY)):
                seat = offer.as_pointer(INT64)
                code.call("onnxjit_share", None, seat, 0)
                atomics.store(mailbox, _IDLE)
                atomics.store(seat + Seat.DONE, 1)
                spins.set(0)
            _pause(code)
            spins.set(spins.get() + 1)
            with code.when((spins.get() % _SPINS_BETWEEN_YIELDS).equals(0)):
                moment = now(code)
                idle_since.set(
                    spins.get().equals(_SPINS_BETWEEN_YIELDS).select(moment, idle_since.get())
                )
                code.call("sched_yield", INT32)
                tired = moment - idle_since.get() >= atomics.load(worker + Worker.SPIN_NANOSECONDS)
                with code.when(tired), code.when(atomics.replace(mailbox, _IDLE, _ASLEEP)):
                    code.call(
                        "PyThread_acquire_lock", INT32, worker[Worker.LOCK], code.constant(1, INT32)
                    )
                    spins.set(0)

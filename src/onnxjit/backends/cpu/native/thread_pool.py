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
from onnxjit.runtime.abi import WORKER_SLOT_BYTES, CallContext, PoolField, Status, WorkerField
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


class WorkerSlot(IntEnum):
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
    return context[CallContext.ROOT].as_pointer(INT64)


def is_stopped(context: Pointer) -> Value:
    return atomics.load(root(context) + CallContext.STATUS).not_equals(Status.RUNNING)


def _seat(context: Pointer, number: Value | int) -> Pointer:
    return (context[CallContext.SEATS] + context[CallContext.SEAT_STRIDE] * number).as_pointer(
        INT64
    )


def _run_tasks(
    code: Builder,
    context: Pointer,
    kernel: Value,
    operands: Value,
    span: tuple[Value | int, Value],
    seat: Pointer,
) -> None:
    code.call(
        kernel,
        None,
        context,
        operands.as_pointer(INT64),
        *span,
        seat.cast(UINT8) + WORKER_SLOT_BYTES,
    )


def _emit_poll(module: Module) -> None:
    """Now and then the main thread takes the GIL back, so that Ctrl-C can end a long run."""
    with Builder(module, POLL, [CELLS, INT64]) as code:
        context, work = code.arguments
        total = context[CallContext.WORK_SINCE_POLL] + work
        context[CallContext.WORK_SINCE_POLL] = total
        state = context[CallContext.THREAD_STATE]
        with code.if_then((total < _WORK_BETWEEN_POLLS) | state.equals(0)):
            code.ret()
        context[CallContext.WORK_SINCE_POLL] = 0
        main = context[CallContext.POOL].as_pointer(INT64)[PoolField.MAIN_THREAD]
        with code.if_then(code.call("PyThread_get_thread_ident", INT64).not_equals(main)):
            code.ret()
        moment, last = now(code), context[CallContext.LAST_POLL]
        with code.if_then(moment - last > _NANOSECONDS_BETWEEN_SIGNAL_CHECKS):
            context[CallContext.LAST_POLL] = moment
            with code.if_then(last.not_equals(0)):
                code.call("PyEval_RestoreThread", None, state)
                with code.if_then(code.call("PyErr_CheckSignals", INT32).not_equals(0)):
                    atomics.store(root(context) + CallContext.STATUS, Status.INTERRUPTED)
                    root(context)[CallContext.RAISED] = 1
                context[CallContext.THREAD_STATE] = code.call("PyEval_SaveThread", INT64)


def _emit_share(module: Module) -> None:
    with Builder(module, "onnxjit_share", [CELLS, INT64]) as code:
        own, chunk_work = code.arguments
        context, threads = own[WorkerSlot.CONTEXT].as_pointer(INT64), own[WorkerSlot.THREADS]
        kernel, operands, chunk, first = (
            own[field]
            for field in (
                WorkerSlot.KERNEL,
                WorkerSlot.OPERANDS,
                WorkerSlot.CHUNK,
                WorkerSlot.NUMBER,
            )
        )
        with code.loop(first, first + threads) as number:
            seat = _seat(context, (number < threads).select(number, number - threads))
            end = seat[WorkerSlot.END]
            with code.while_true() as stop_if:
                stop_if(atomics.load(seat + WorkerSlot.CURSOR) >= end)
                stop_if(is_stopped(context))
                begin = atomics.fetch_add(seat + WorkerSlot.CURSOR, chunk)
                stop_if(begin >= end)
                _run_tasks(code, context, kernel, operands, (begin, (begin + chunk).min(end)), own)
                with code.if_then(first.equals(0)):
                    code.call(POLL, None, context, chunk_work)


def _emit_launch(module: Module) -> None:
    with Builder(module, LAUNCH, [CELLS, INT64, INT64, INT64, INT64]) as code:
        context, kernel, operands, tasks, work = code.arguments
        with code.if_then(tasks < 1):
            code.ret()
        threads = (work / _WORK_PER_THREAD).min(context[CallContext.THREADS]).min(tasks).max(1)
        with code.if_then(threads.equals(1) & (work < _WORK_BETWEEN_POLLS)):
            _run_tasks(code, context, kernel, operands, (0, tasks), _seat(context, 0))
            code.call(POLL, None, context, work)
            code.ret()
        chunks = (threads * _CHUNKS_PER_THREAD).max(work / _WORK_BETWEEN_POLLS)
        chunk = (tasks / chunks).max(1)
        with code.loop(0, threads) as number:
            seat = _seat(context, number)
            span = (tasks * number / threads, tasks * (number + 1) / threads)
            work_order = (context.address(), kernel, operands, chunk, threads, number)
            fields: tuple[Value | int, ...] = (*span, *work_order, 0, 0)
            for field, value in zip(WorkerSlot, fields, strict=True):
                seat[field] = value
        _offer_seats(code, context, threads)
        code.call("onnxjit_share", None, _seat(context, 0), work / tasks * chunk)
        with code.loop(1, threads) as number:
            _await_seat(code, _seat(context, number))


def _offer_seats(code: Builder, context: Pointer, threads: Value) -> None:
    pool = context[CallContext.POOL].as_pointer(INT64)
    workers, count = pool[PoolField.WORKERS], atomics.load(pool + PoolField.WORKER_COUNT)
    spin = context[CallContext.SPIN_NANOSECONDS]
    seated, asked = code.variable(1), code.variable(0)
    with code.while_true() as stop_if:
        stop_if((seated.get() >= threads) | (asked.get() >= count))
        worker = (workers + asked.get() * WORKER_SLOT_BYTES).as_pointer(INT64)
        mailbox, seat = worker + WorkerField.MAILBOX, _seat(context, seated.get())
        state = atomics.load(mailbox)
        with (
            code.if_then(state < _BUSY),
            code.if_then(atomics.replace(mailbox, state, seat.address())),
        ):
            seat[WorkerSlot.MAILBOX] = mailbox.address()
            seated.set(seated.get() + 1)
            # Written only if it changes, since the worker is reading this cache line.
            with code.if_then(atomics.load(worker + WorkerField.SPIN_NANOSECONDS).not_equals(spin)):
                atomics.store(worker + WorkerField.SPIN_NANOSECONDS, spin)
            with code.if_then(state.equals(_ASLEEP)):
                code.call("PyThread_release_lock", None, worker[WorkerField.LOCK])
        asked.set(asked.get() + 1)


def _await_seat(code: Builder, seat: Pointer) -> None:
    mailbox = seat[WorkerSlot.MAILBOX]
    with code.if_then(mailbox.not_equals(0) & atomics.load(seat + WorkerSlot.DONE).equals(0)):
        taken = ~atomics.replace(mailbox.as_pointer(INT64), seat.address(), _IDLE)
        spins = code.variable(0)
        with code.if_then(taken), code.while_true() as stop_if:
            stop_if(atomics.load(seat + WorkerSlot.DONE).not_equals(0))
            spins.set(spins.get() + 1)
            _pause(code)
            with code.if_then((spins.get() % _SPINS_BETWEEN_YIELDS).equals(0)):
                code.call("sched_yield", INT32)


def _pause(code: Builder) -> None:
    if code.target.is_x86:
        code.call("llvm.x86.sse2.pause", None)
    else:
        code.call("llvm.aarch64.hint", None, code.constant(1, INT32))


def _emit_worker(module: Module) -> None:
    with Builder(module, WORKER, [CELLS]) as code:
        [worker] = code.arguments
        mailbox = worker + WorkerField.MAILBOX
        spins, idle_since = code.variable(0), code.variable(0)
        with code.while_true():
            offer = atomics.load(mailbox)
            with code.if_then(offer > _BUSY), code.if_then(atomics.replace(mailbox, offer, _BUSY)):
                seat = offer.as_pointer(INT64)
                code.call("onnxjit_share", None, seat, 0)
                atomics.store(mailbox, _IDLE)
                atomics.store(seat + WorkerSlot.DONE, 1)
                spins.set(0)
            _pause(code)
            spins.set(spins.get() + 1)
            with code.if_then((spins.get() % _SPINS_BETWEEN_YIELDS).equals(0)):
                moment = now(code)
                idle_since.set(
                    spins.get().equals(_SPINS_BETWEEN_YIELDS).select(moment, idle_since.get())
                )
                code.call("sched_yield", INT32)
                tired = moment - idle_since.get() >= atomics.load(
                    worker + WorkerField.SPIN_NANOSECONDS
                )
                with code.if_then(tired), code.if_then(atomics.replace(mailbox, _IDLE, _ASLEEP)):
                    code.call(
                        "PyThread_acquire_lock",
                        INT32,
                        worker[WorkerField.LOCK],
                        code.constant(1, INT32),
                    )
                    spins.set(0)

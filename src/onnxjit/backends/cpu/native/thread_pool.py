"""Generated code that starts workers, and shares a kernel's tasks among threads.

Each thread of a launch has a worker slot, with a range of the tasks. It works through its own
range, and then helps with the others. The caller offers slots to idle workers through their
mailboxes, and takes back those that were not picked up in time: it never waits for one to arrive.
"""

from __future__ import annotations

from enum import IntEnum

from onnxjit.backends.cpu.native import system, workspace
from onnxjit.backends.cpu.native.workspace import STRUCT, worker_slot_of
from onnxjit.base.dtypes import INT64, UINT8
from onnxjit.codegen.isa.spin import pause
from onnxjit.codegen.llvm import atomics
from onnxjit.codegen.llvm.builder import Address, Builder, Module
from onnxjit.codegen.llvm.values import Pointer, Value
from onnxjit.runtime import abi
from onnxjit.runtime.abi import CallContext, PoolField, Status, WorkerField

LAUNCH, POLL = "onnxjit_launch", "onnxjit_poll"
_TAKE_TASKS, _WORKER = "onnxjit_take_tasks", "onnxjit_worker"
# The context, the operands, the first task, the end of the tasks, and the thread's own memory.
KERNEL_PARAMETERS = (STRUCT, STRUCT, INT64, INT64, Address(UINT8))

# In estimated cycles. Where tasks allow, no chunk is longer, so that a stopped call ends soon.
_WORK_BETWEEN_POLLS = 4_000_000
_NANOSECONDS_BETWEEN_POLLS = 100_000_000

# A mailbox holds one of these, or the address of an offered worker slot.
_IDLE, _ASLEEP, _BUSY = range(3)


class WorkerSlot(IntEnum):
    """The thread's own memory follows it."""

    NEXT_TASK = 0
    END_TASK = 1
    CONTEXT = 2
    KERNEL = 3
    OPERANDS = 4
    CHUNK_TASKS = 5
    THREADS = 6
    NUMBER = 7
    MAILBOX = 8  # Of the worker that it was offered to, or null.
    DONE = 9


def emit(module: Module) -> None:
    _emit_poll(module)
    _emit_take_tasks(module)
    _emit_launch(module)
    _emit_worker(module)
    _emit_start_workers(module)


def _worker_of(workers: Value, number: Value) -> Pointer:
    return (workers + number * abi.WORKER_BYTES).as_pointer(INT64)


def _run_tasks(
    builder: Builder,
    context: Pointer,
    kernel: Value,
    operands: Value,
    tasks: tuple[Value | int, Value],
    slot: Pointer,
) -> None:
    thread_memory = slot.cast(UINT8) + abi.WORKER_SLOT_BYTES
    builder.call(kernel, None, context, operands.as_pointer(INT64), *tasks, thread_memory)


def _emit_poll(module: Module) -> None:
    """Counts finished work, and now and then asks the host whether to stop, as for Ctrl-C."""
    with Builder(module, POLL, [STRUCT, INT64]) as builder:
        context, work = builder.arguments
        total = context[CallContext.WORK_SINCE_POLL] + work
        context[CallContext.WORK_SINCE_POLL] = total
        poll = context[CallContext.POLL]
        with builder.if_then((total < _WORK_BETWEEN_POLLS) | poll.equals(0)):
            builder.ret()
        context[CallContext.WORK_SINCE_POLL] = 0
        moment, last = system.now(builder), context[CallContext.LAST_POLL]
        with builder.if_then(moment - last > _NANOSECONDS_BETWEEN_POLLS):
            context[CallContext.LAST_POLL] = moment
            # The first time only starts the clock, so that a short call never asks.
            with builder.if_then(last.not_equals(0)):
                answer = builder.call(poll, INT64, context[CallContext.POLL_ARGUMENT])
                with builder.if_then(answer.not_equals(0)):
                    atomics.store(workspace.status_of(context), Status.INTERRUPTED)


def _emit_take_tasks(module: Module) -> None:
    """Runs chunks of tasks from a thread's own worker slot, and then from each of the others."""
    with Builder(module, _TAKE_TASKS, [STRUCT, INT64]) as builder:
        own, chunk_work = builder.arguments
        context, threads = own[WorkerSlot.CONTEXT].as_pointer(INT64), own[WorkerSlot.THREADS]
        kernel, operands = own[WorkerSlot.KERNEL], own[WorkerSlot.OPERANDS]
        chunk_tasks, own_number = own[WorkerSlot.CHUNK_TASKS], own[WorkerSlot.NUMBER]
        with builder.loop(own_number, own_number + threads) as number:
            slot = worker_slot_of(context, (number < threads).select(number, number - threads))
            end = slot[WorkerSlot.END_TASK]
            with builder.while_true() as stop_if:
                stop_if(atomics.load(slot + WorkerSlot.NEXT_TASK) >= end)
                stop_if(workspace.is_stopped(context))
                begin = atomics.fetch_add(slot + WorkerSlot.NEXT_TASK, chunk_tasks)
                stop_if(begin >= end)
                chunk = (begin, (begin + chunk_tasks).min(end))
                _run_tasks(builder, context, kernel, operands, chunk, own)
                with builder.if_then(own_number.equals(0)):
                    builder.call(POLL, None, context, chunk_work)


def _emit_launch(module: Module) -> None:
    tuning = module.target.tuning.threads
    with Builder(module, LAUNCH, [STRUCT, INT64, INT64, INT64, INT64]) as builder:
        context, kernel, operands, tasks, work = builder.arguments
        with builder.if_then(tasks < 1):
            builder.ret()
        useful_threads = (work / tuning.min_work_per_thread).min(tasks)
        threads = useful_threads.min(context[CallContext.THREADS]).max(1)
        with builder.if_then(threads.equals(1) & (work < _WORK_BETWEEN_POLLS)):
            _run_tasks(builder, context, kernel, operands, (0, tasks), worker_slot_of(context, 0))
            builder.call(POLL, None, context, work)
            builder.ret()
        chunks = (threads * tuning.chunks_per_thread).max(work / _WORK_BETWEEN_POLLS)
        chunk_tasks = (tasks / chunks).max(1)
        with builder.loop(0, threads) as number:
            slot = worker_slot_of(context, number)
            slot[WorkerSlot.NEXT_TASK] = tasks * number / threads
            slot[WorkerSlot.END_TASK] = tasks * (number + 1) / threads
            slot[WorkerSlot.CONTEXT] = context.address()
            slot[WorkerSlot.KERNEL] = kernel
            slot[WorkerSlot.OPERANDS] = operands
            slot[WorkerSlot.CHUNK_TASKS] = chunk_tasks
            slot[WorkerSlot.THREADS] = threads
            slot[WorkerSlot.NUMBER] = number
            slot[WorkerSlot.MAILBOX] = 0
            slot[WorkerSlot.DONE] = 0
        _offer_slots(builder, context, threads)
        builder.call(_TAKE_TASKS, None, worker_slot_of(context, 0), work / tasks * chunk_tasks)
        with builder.loop(1, threads) as number:
            _await_slot(builder, worker_slot_of(context, number))


def _offer_slots(builder: Builder, context: Pointer, threads: Value) -> None:
    pool = context[CallContext.POOL].as_pointer(INT64)
    workers, worker_count = pool[PoolField.WORKERS], atomics.load(pool + PoolField.WORKER_COUNT)
    spin = context[CallContext.SPIN_NANOSECONDS]
    next_slot, next_worker = builder.variable(1), builder.variable(0)
    with builder.while_true() as stop_if:
        stop_if((next_slot.get() >= threads) | (next_worker.get() >= worker_count))
        worker = _worker_of(workers, next_worker.get())
        mailbox, slot = worker + WorkerField.MAILBOX, worker_slot_of(context, next_slot.get())
        state = atomics.load(mailbox)
        with (
            builder.if_then(state < _BUSY),
            builder.if_then(atomics.replace(mailbox, state, slot.address())),
        ):
            slot[WorkerSlot.MAILBOX] = mailbox.address()
            next_slot.set(next_slot.get() + 1)
            # Written only if it changes, since the worker is reading this cache line.
            worker_spin = worker + WorkerField.SPIN_NANOSECONDS
            with builder.if_then(atomics.load(worker_spin).not_equals(spin)):
                atomics.store(worker_spin, spin)
            with builder.if_then(state.equals(_ASLEEP)):
                system.wake(builder, worker + WorkerField.WAKER)
        next_worker.set(next_worker.get() + 1)


def _await_slot(builder: Builder, slot: Pointer) -> None:
    """Take an offer back, or wait for the worker that has accepted it."""
    tuning = builder.target.tuning.threads
    mailbox, done = slot[WorkerSlot.MAILBOX], slot + WorkerSlot.DONE
    with builder.if_then(mailbox.not_equals(0) & atomics.load(done).equals(0)):
        is_accepted = ~atomics.replace(mailbox.as_pointer(INT64), slot.address(), _IDLE)
        spins = builder.variable(0)
        with builder.if_then(is_accepted), builder.while_true() as stop_if:
            stop_if(atomics.load(done).not_equals(0))
            spins.set(spins.get() + 1)
            pause(builder)
            with builder.if_then((spins.get() % tuning.spins_between_yields).equals(0)):
                system.yield_core(builder)


def _emit_worker(module: Module) -> None:
    """A worker's thread, which never ends."""
    tuning = module.target.tuning.threads
    with Builder(module, _WORKER, [STRUCT], INT64) as builder:
        [worker] = builder.arguments
        mailbox = worker + WorkerField.MAILBOX
        spins, idle_since = builder.variable(0), builder.variable(0)
        with builder.while_true():
            offer = atomics.load(mailbox)
            with (
                builder.if_then(offer > _BUSY),
                builder.if_then(atomics.replace(mailbox, offer, _BUSY)),
            ):
                slot = offer.as_pointer(INT64)
                builder.call(_TAKE_TASKS, None, slot, 0)
                atomics.store(mailbox, _IDLE)
                atomics.store(slot + WorkerSlot.DONE, 1)
                spins.set(0)
            pause(builder)
            spins.set(spins.get() + 1)
            with builder.if_then((spins.get() % tuning.spins_between_yields).equals(0)):
                moment = system.now(builder)
                is_first_yield = spins.get().equals(tuning.spins_between_yields)
                idle_since.set(is_first_yield.select(moment, idle_since.get()))
                system.yield_core(builder)
                spin = atomics.load(worker + WorkerField.SPIN_NANOSECONDS)
                with (
                    builder.if_then(moment - idle_since.get() >= spin),
                    builder.if_then(atomics.replace(mailbox, _IDLE, _ASLEEP)),
                ):
                    system.sleep_while(builder, worker + WorkerField.WAKER, mailbox, _ASLEEP)
                    spins.set(0)


def _emit_start_workers(module: Module) -> None:
    """Callers never wait for a worker, so one that cannot be started only costs time."""
    with Builder(module, abi.START_WORKERS, [STRUCT, INT64]) as builder:
        pool, count = builder.arguments
        with builder.loop(pool[PoolField.WORKER_COUNT], count) as number:
            worker = _worker_of(pool[PoolField.WORKERS], number)
            worker[WorkerField.MAILBOX] = _IDLE
            worker[WorkerField.SPIN_NANOSECONDS] = 0
            with builder.if_then(~system.create_waker(builder, worker + WorkerField.WAKER)):
                builder.ret()
            has_started = system.start_thread(builder, worker + WorkerField.THREAD, _WORKER, worker)
            with builder.if_then(~has_started):
                builder.ret()
            atomics.store(pool + PoolField.WORKER_COUNT, number + 1)

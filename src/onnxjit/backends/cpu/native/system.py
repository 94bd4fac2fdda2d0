"""All that the executor and the thread pool ask of the system: the C library and POSIX threads."""

from __future__ import annotations

import time

from onnxjit.base.dtypes import INT32, INT64, UINT8
from onnxjit.codegen.llvm import atomics
from onnxjit.codegen.llvm.builder import Builder
from onnxjit.codegen.llvm.values import Pointer, Value

# A waker is a mutex followed by a condition variable. Neither is larger than this on any system.
_MUTEX_BYTES = 64


def copy(builder: Builder, destination: Pointer, source: Value, size: Value) -> None:
    """Copy `size` bytes from the address `source`."""
    builder.call("memcpy", INT64, destination, source, size)


def now(builder: Builder) -> Value:
    """In nanoseconds."""
    moment = builder.stack(INT64, 2)
    builder.call("clock_gettime", INT32, builder.constant(time.CLOCK_MONOTONIC, INT32), moment)
    seconds, nanoseconds = moment[0], moment[1]
    return seconds * 1_000_000_000 + nanoseconds


def yield_core(builder: Builder) -> None:
    builder.call("sched_yield", INT32)


def start_thread(builder: Builder, handle: Pointer, function: str, argument: Pointer) -> Value:
    """Start a thread that nobody joins, write its `handle`, and say whether that worked."""
    entry = builder.function_address(function)
    has_started = builder.call("pthread_create", INT32, handle, 0, entry, argument).equals(0)
    with builder.if_then(has_started):
        builder.call("pthread_detach", INT32, handle[0])
    return has_started


def create_waker(builder: Builder, waker: Pointer) -> Value:
    """Says whether that worked."""
    mutex_error = builder.call("pthread_mutex_init", INT32, waker, 0)
    condition_error = builder.call("pthread_cond_init", INT32, _condition(waker), 0)
    return (mutex_error | condition_error).equals(0)


def sleep_while(builder: Builder, waker: Pointer, field: Pointer, value: int) -> None:
    """Sleep as long as `field` holds `value`. Whoever changes it must then call `wake`."""
    builder.call("pthread_mutex_lock", INT32, waker)
    with builder.while_true() as stop_if:
        stop_if(atomics.load(field).not_equals(value))
        builder.call("pthread_cond_wait", INT32, _condition(waker), waker)
    builder.call("pthread_mutex_unlock", INT32, waker)


def wake(builder: Builder, waker: Pointer) -> None:
    # Once the mutex has been free, the sleeper either waits already or will see the change.
    builder.call("pthread_mutex_lock", INT32, waker)
    builder.call("pthread_mutex_unlock", INT32, waker)
    builder.call("pthread_cond_signal", INT32, _condition(waker))


def _condition(waker: Pointer) -> Pointer:
    return waker.cast(UINT8) + _MUTEX_BYTES

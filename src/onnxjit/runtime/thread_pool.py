"""The worker threads. Sessions share them, except that one which pins its workers has its own."""

from __future__ import annotations

import ctypes
import os
import threading
import weakref
from collections.abc import Sequence, Set

import numpy as np

from onnxjit.base import cgroups
from onnxjit.runtime import memory, native
from onnxjit.runtime.abi import WORKER_SLOT_BYTES, PoolField, WorkerField

MAX_THREADS = 1024
# Long enough to bridge the gap between two calls in a loop, short enough to look idle.
_SPIN_NANOSECONDS = 300_000


def available_cores() -> int:
    """The cores that this process may use, by its affinity and its control group's quota."""
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    return int(min(cores, cgroups.core_limit(), MAX_THREADS))


class ThreadPool:
    def __init__(self) -> None:
        self._fields = np.zeros(len(PoolField), np.uint64)
        self._workers = memory.allocate(MAX_THREADS * WORKER_SLOT_BYTES).view(np.uint64)
        self._workers = self._workers.reshape(MAX_THREADS, -1)
        self._fields[PoolField.WORKERS] = memory.address(self._workers)
        self.address = memory.address(self._fields)
        self._entry = 0
        self._affinities: Sequence[Set[int]] = ()
        self._forget_workers()
        native.keep_forever(self)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._restart)

    def _forget_workers(self) -> None:
        self._lock = threading.Lock()
        self._threads: list[int] = []
        self._fields[PoolField.WORKER_COUNT] = 0
        self._fields[PoolField.MAIN_THREAD] = threading.main_thread().ident or 0

    def _restart(self) -> None:
        workers = int(self._fields[PoolField.WORKER_COUNT])
        self._forget_workers()
        self.ensure(workers + 1, self._entry)

    def pin(self, affinities: Sequence[Set[int]]) -> None:
        """Keep each worker, now or once it starts, on its set of processors. Needs Linux."""
        with self._lock:
            self._affinities = affinities
            self._apply_affinities()

    def _apply_affinities(self) -> None:
        for thread, processors in zip(self._threads, self._affinities, strict=False):
            words = max(processors) // 64 + 1
            mask = sum(1 << number for number in processors).to_bytes(8 * words, "little")
            size = ctypes.c_size_t(len(mask))
            ctypes.CDLL(None).pthread_setaffinity_np(ctypes.c_ulong(thread), size, mask)

    def ensure(self, threads: int, entry: int) -> None:
        """Start workers at the address `entry`, until they and a caller make `threads`."""
        pointer = ctypes.c_void_p
        with self._lock:
            self._entry = entry
            for number in range(int(self._fields[PoolField.WORKER_COUNT]), threads - 1):
                # The lock is held while the worker is awake; it sleeps by taking it again.
                lock = native.python_function("PyThread_allocate_lock", pointer)()
                native.python_function(
                    "PyThread_acquire_lock", ctypes.c_int, pointer, ctypes.c_int
                )(lock, 1)
                worker = self._workers[number]
                worker[[WorkerField.MAILBOX, WorkerField.LOCK, WorkerField.SPIN_NANOSECONDS]] = (
                    0,
                    lock,
                    0,
                )
                start = native.python_function(
                    "PyThread_start_new_thread", ctypes.c_long, pointer, pointer
                )
                if (thread := start(entry, memory.address(worker))) == -1:
                    return  # Callers never wait for a worker, so fewer of them only costs time.
                self._fields[PoolField.WORKER_COUNT] = number + 1
                self._threads.append(thread)
                self._apply_affinities()


_SHARED = ThreadPool()
# Workers never end, so a pinned pool waits for the next session that needs as many.
_pinned: list[tuple[ThreadPool, int]] = []  # Each with its count of workers.
_unused: dict[int, list[ThreadPool]] = {}


class Workers:
    """Which workers help a session's runs, and how long they then look for more before sleeping."""

    def __init__(
        self, spin_nanoseconds: int | None = None, affinities: Sequence[Set[int]] = ()
    ) -> None:
        self.spin_nanoseconds = _SPIN_NANOSECONDS if spin_nanoseconds is None else spin_nanoseconds
        self.pool = _SHARED
        if affinities:
            unused = _unused.setdefault(len(affinities), [])
            try:
                self.pool = unused.pop()
            except IndexError:
                self.pool = ThreadPool()
                _pinned.append((self.pool, len(affinities)))
            weakref.finalize(self, unused.append, self.pool)
            self.pool.pin(affinities)


def start_workers(threads: int, entry: int) -> None:
    """At the address `entry`: those of every pinned pool, and enough shared ones for `threads`."""
    _SHARED.ensure(threads, entry)
    for pool, workers in _pinned:
        pool.ensure(workers + 1, entry)

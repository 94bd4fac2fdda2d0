"""The worker threads. Sessions share them, except that one which pins its workers has its own."""

from __future__ import annotations

import ctypes
import os
import threading
import weakref
from collections.abc import Callable, Sequence, Set

import numpy as np

from onnxjit.base import cgroups
from onnxjit.runtime import memory, native
from onnxjit.runtime.abi import WORKER_BYTES, PoolField, WorkerField

MAX_THREADS = 1024
# Long enough to bridge the gap between two calls in a loop, short enough to look idle.
_SPIN_NANOSECONDS = 300_000

# The executor's `onnxjit_start_workers`, which takes the address of a pool and a count.
StartWorkers = Callable[[int, int], None]


def available_cores() -> int:
    """The cores that this process may use, by its affinity and its control group's quota."""
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    return int(min(cores, cgroups.core_limit(), MAX_THREADS))


class ThreadPool:
    def __init__(self) -> None:
        self._fields = np.zeros(len(PoolField), np.uint64)
        self._workers = memory.allocate(MAX_THREADS * WORKER_BYTES).view(np.uint64)
        self._workers = self._workers.reshape(MAX_THREADS, -1)
        self._fields[PoolField.WORKERS] = memory.address(self._workers)
        self.address = memory.address(self._fields)
        self._start: StartWorkers | None = None
        self._affinities: Sequence[Set[int]] = ()
        self._lock = threading.Lock()
        native.keep_forever(self)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._restart)

    @property
    def worker_count(self) -> int:
        return int(self._fields[PoolField.WORKER_COUNT])

    def _restart(self) -> None:
        """A forked child has none of its parent's threads."""
        count = self.worker_count
        self._lock = threading.Lock()
        self._fields[PoolField.WORKER_COUNT] = 0
        if self._start:
            self.grow(count, self._start)

    def pin(self, affinities: Sequence[Set[int]]) -> None:
        """Keep each worker, now or once it starts, on its set of processors. Needs Linux."""
        with self._lock:
            self._affinities = affinities
            self._apply_affinities()

    def _apply_affinities(self) -> None:
        threads = self._workers[: self.worker_count, WorkerField.THREAD].tolist()
        for thread, processors in zip(threads, self._affinities, strict=False):
            words = max(processors) // 64 + 1
            mask = sum(1 << number for number in processors).to_bytes(8 * words, "little")
            size = ctypes.c_size_t(len(mask))
            ctypes.CDLL(None).pthread_setaffinity_np(ctypes.c_ulong(thread), size, mask)

    def grow(self, count: int, start: StartWorkers) -> None:
        """Start workers until there are `count`, or the system refuses."""
        with self._lock:
            self._start = start
            if self.worker_count < count:
                start(self.address, count)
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


def start_workers(threads: int, start: StartWorkers) -> None:
    """Those of every pinned pool, and enough shared ones to make `threads` with the caller."""
    _SHARED.grow(threads - 1, start)
    for pool, count in _pinned:
        pool.grow(count, start)

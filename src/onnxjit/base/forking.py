"""Makes a fork wait until no other thread is in the middle of something that the child needs.

Only the forking thread lives on in the child. Whatever lock another thread held, of ours, of LLVM
or of a module being imported, would stay taken there for ever.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

# For sections of a few instructions. Re-entrant, since a signal handler may start another.
FORK_LOCK = threading.RLock()

_held_across: list[threading.RLock] = [FORK_LOCK]
_changed = threading.Condition()
_inside: list[int] = []  # Threads, once for each level of `postponed`.
_forking: list[int] = []


def hold_across(lock: threading.RLock) -> None:
    """Have every fork take `lock`, whose holders wait for nothing else."""
    with _changed:
        _held_across.append(lock)


@contextmanager
def postponed() -> Iterator[None]:
    """Hold back forks of other threads. Any number may be inside. Enter before taking a lock."""
    thread = threading.get_ident()
    try:
        with _changed:
            _changed.wait_for(lambda: not _forking or thread in _inside or thread in _forking)
            _inside.append(thread)
        yield
    finally:
        with _changed:
            if thread in _inside:
                _inside.remove(thread)
            _changed.notify_all()


def _before() -> None:
    _changed.acquire()
    _forking.append(threading.get_ident())
    try:
        _changed.wait_for(lambda: set(_inside) <= set(_forking))
    finally:
        # Python forks even if Ctrl-C ends the wait.
        for lock in _held_across:
            lock.acquire()


def _after() -> None:
    for lock in _held_across:
        lock.release()
    _forking.remove(threading.get_ident())
    _changed.notify_all()
    _changed.release()


def _after_in_child() -> None:
    _after()
    _forking.clear()
    _inside[:] = [thread for thread in _inside if thread == threading.get_ident()]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_parent=_after, after_in_child=_after_in_child)

"""Times calls, for the commands and for every benchmark. All times are in seconds."""

from __future__ import annotations

import threading
from array import array
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter
from typing import TypeVar

__all__ = ["mean_time", "take_turns", "time_calls"]

Key = TypeVar("Key")
Measured = TypeVar("Measured")


def time_calls(
    call: Callable[[], object], seconds: float = 0, *, min_calls: int = 1, callers: int = 1
) -> array[float]:
    """Repeat `call` for `seconds` on each of `callers` threads, and return every duration.

    Each thread makes at least `min_calls`. This thread is one of them, so that Ctrl-C reaches it.
    """
    deadline, stopped = perf_counter() + seconds, threading.Event()

    def repeat() -> array[float]:
        durations = array("d")
        while len(durations) < min_calls or (perf_counter() < deadline and not stopped.is_set()):
            start = perf_counter()
            call()
            durations.append(perf_counter() - start)
        return durations

    with ThreadPoolExecutor(callers) as pool:
        others = [pool.submit(repeat) for _ in range(callers - 1)]
        try:
            own = repeat()
        finally:
            stopped.set()
        return sum((other.result() for other in others), own)


def mean_time(call: Callable[[], object], count: int = 1) -> float:
    """The mean of `count` calls. The clock is read only twice, which suits the shortest calls."""
    start = perf_counter()
    for _ in range(count):
        call()
    return (perf_counter() - start) / count


def take_turns(
    measurements: Mapping[Key, Callable[[], Measured]], min_rounds: int, seconds: float = 0
) -> Iterator[dict[Key, Measured]]:
    """Yield rounds in which each measurement is made once, until both limits are reached.

    So all meet the same load on the machine. Each round starts one further along the list, so
    that none always comes first.
    """
    keys, deadline, rounds = list(measurements), perf_counter() + seconds, 0
    while rounds < min_rounds or perf_counter() < deadline:
        first = rounds % len(keys)
        results = {key: measurements[key]() for key in keys[first:] + keys[:first]}
        yield {key: results[key] for key in keys}
        rounds += 1

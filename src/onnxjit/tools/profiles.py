"""Profiles a model's kernels, and sets their speed against the machine's peak."""

from __future__ import annotations

import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from onnxjit.api.profiling import Event, split_origin
from onnxjit.api.session import InferenceSession

__all__ = ["record", "summarize"]


def record(
    session: InferenceSession,
    feed: Mapping[str, Any],
    runs: int,
    threads: int,
    report_progress: Callable[[str], None],
) -> tuple[list[Event], float]:
    """Run a session that has profiling on, and return the events of those runs.

    Also return the float32 operations per second that `threads` reach on this machine now.
    """
    from onnxjit.backends.cpu.peak import float32_operations  # It loads the compiler.

    earlier = len(session.get_profile())
    peak = float32_operations(threads)
    for number in range(runs):
        report_progress(f"run {number + 1} of {runs}")
        session.run(None, feed)
    # Other work on the machine can only lower a measurement.
    return session.get_profile()[earlier:], max(peak, float32_operations(threads))


def summarize(events: Sequence[Event], peak: float) -> dict[str, Any]:
    """List the kernels in the order of their first launch, each with its median time in a run."""
    runs: list[int] = []
    durations: dict[tuple[Any, ...], Counter[int]] = defaultdict(Counter)
    operations: Counter[tuple[Any, ...]] = Counter()
    for event in events:
        if event.kind == "run":  # It is recorded when it ends.
            runs.append(event.duration)
        else:
            key = event.kind, event.title, event.origins, event.command
            durations[key][len(runs)] += event.duration
            operations[key] += event.operations
    seconds = {key: statistics.median(each.values()) / 1e9 for key, each in durations.items()}
    total = sum(seconds.values()) or 1
    kernels = []
    for key, time in seconds.items():
        kind, title, origins, _ = key
        rate = operations[key] / len(durations[key]) / time if operations[key] and time else None
        nodes = [dict(zip(("name", "operator"), split_origin(x), strict=True)) for x in origins]
        kernels.append(
            {
                "kind": kind,
                "title": split_origin(title)[0],
                "nodes": nodes,
                "seconds": time,
                "share_of_time": time / total,
                "share_of_peak": rate and rate / peak,
            }
        )
    return {
        "runs": len(runs),
        "run_seconds": statistics.median(runs or [0]) / 1e9,
        "peak_operations_per_second": peak,
        "kernels": kernels,
    }

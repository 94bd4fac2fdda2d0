"""Starts a runtime in this process, and reports what that took.

It is run by its path and imports only what NumPy does, so that no runtime gets a head start. The
request comes pickled on stdin, and the result goes pickled to stdout.
"""

from __future__ import annotations

import importlib
import pickle
import sys
import time

import numpy as np  # noqa: F401

# Every runtime lets its workers spin for a moment after a run.
_SETTLING_SECONDS = 0.1


def _peak_memory() -> int | None:
    peak = None
    if sys.platform == "linux":
        # Not `getrusage`, whose peak here is inherited from the parent.
        with open("/proc/self/status") as status:
            _, found, rest = status.read().partition("VmHWM:")
        peak = int(rest.split()[0]) * 1024 if found else None
    elif sys.platform == "darwin":
        import resource

        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak


def _idle_cores(seconds: float) -> float:
    time.sleep(_SETTLING_SECONDS)
    before = time.process_time()
    time.sleep(seconds)
    return (time.process_time() - before) / seconds


def main() -> None:
    name, model, fields, feed, idle_seconds = pickle.load(sys.stdin.buffer)
    start = time.perf_counter()
    runtime = importlib.import_module(name)
    options = runtime.SessionOptions()
    for field, value in fields.items():
        setattr(options, field, value)
    session = runtime.InferenceSession(model, options, ["CPUExecutionProvider"])
    session.run(None, feed)
    result = {"seconds": time.perf_counter() - start, "peak_bytes": _peak_memory()}
    if idle_seconds:
        result["idle_cores"] = _idle_cores(idle_seconds)
    pickle.dump(result, sys.stdout.buffer)


if __name__ == "__main__":
    main()

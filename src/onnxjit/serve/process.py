"""Settings of the whole process that suit a server."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import os
import re
import resource
import sys
from pathlib import Path

from onnxjit.base import cgroups
from onnxjit.runtime.thread_pool import available_cores
from onnxjit.serve.config import Config

# While a thread loads a model, a request waits up to this long each time that it needs the GIL.
_SWITCH_SECONDS = 0.0002
# A few dozen requests in flight pass the collector's usual threshold, and they make no cycles.
_YOUNG_OBJECTS = 10_000
# The cap counts buffers that are only partly touched, so a lower one would refuse fair work.
_MIN_MEMORY = 2 << 30
# What glibc gives a thread where `ulimit -s` is unlimited.
_UNLIMITED_STACK = 2 << 20
# For glibc's `mallopt`. With less, each large body is made of fresh pages, which halves the speed.
_ALLOCATOR_OPTIONS = {-1: 64 << 20, -3: 32 << 20}  # M_TRIM_THRESHOLD and M_MMAP_THRESHOLD.


def tune_process(config: Config) -> None:
    sys.setswitchinterval(_SWITCH_SECONDS)
    # A full collection stops every request, so keep what lasts for ever out of its sight.
    gc.freeze()
    gc.set_threshold(_YOUNG_OBJECTS)
    with contextlib.suppress(ValueError, OSError):
        _, max_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))
    limit = config.max_memory_bytes or max(_available_memory(), _MIN_MEMORY)
    _cap_memory(limit + _untouched_memory(config))
    for option, value in _ALLOCATOR_OPTIONS.items():
        _call_glibc("mallopt", option, value)


def return_memory() -> None:
    gc.collect()
    # glibc keeps freed memory for the process unless it is asked to give it back.
    _call_glibc("malloc_trim", 0)


def _call_glibc(function: str, *arguments: int) -> None:
    with contextlib.suppress(AttributeError):  # Another C library.
        getattr(ctypes.CDLL(None), function)(*arguments)


def _cap_memory(size: int) -> None:
    """Make an allocation fail, where the system would grant it and later kill the process."""
    present, hard = resource.getrlimit(resource.RLIMIT_DATA)
    if present == resource.RLIM_INFINITY or size < present:
        with contextlib.suppress(ValueError, OSError, OverflowError):
            resource.setrlimit(resource.RLIMIT_DATA, (size, hard))


def _available_memory() -> int:
    return int(
        min(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), cgroups.memory_limit())
    )


def _untouched_memory(config: Config) -> int:
    """What the cap counts though it takes no memory, and grows with the machine.

    By now NumPy's OpenBLAS has reserved 40 MiB for each core. Our own threads' stacks come later.
    """
    stack, _ = resource.getrlimit(resource.RLIMIT_STACK)
    threads = available_cores() + config.workers
    untouched = threads * (_UNLIMITED_STACK if stack == resource.RLIM_INFINITY else stack)
    with contextlib.suppress(OSError, KeyError):  # Only Linux tells.
        status = Path("/proc/self/status").read_bytes()
        sizes = dict(re.findall(rb"(\w+):\s+(\d+) kB", status))
        untouched += max(0, int(sizes[b"VmData"]) - int(sizes[b"RssAnon"])) << 10
    return untouched

"""The config entries that choose a session's workers, and a log of those that have no effect."""

from __future__ import annotations

import os
import re
import sys

from onnxjit.api.logs import Severity, log
from onnxjit.api.options import SessionOptions
from onnxjit.base.errors import InvalidArgument, Unsupported
from onnxjit.runtime.thread_pool import Workers

_SPIN_DURATION = "session.intra_op.spin_duration_us"
_AFFINITIES = "session.intra_op_thread_affinities"
CACHE_FROM_MEMORY = "onnxjit.cache_from_memory"
IN_CHILD = "onnxjit.compile_in_child_process"
NO_CACHE = "onnxjit.disable_disk_cache"
NO_FALLBACK = "session.disable_cpu_ep_fallback"
NO_SECOND_COPY = "session.disable_prepacking"
_HONOURED = {
    NO_SECOND_COPY,
    CACHE_FROM_MEMORY,
    IN_CHILD,
    NO_CACHE,
    NO_FALLBACK,
    _AFFINITIES,
    _SPIN_DURATION,
    "session.force_spinning_stop",
    "session.function_expansion_byte_limit",
    "session.function_expansion_node_limit",
    "session.intra_op.allow_spinning",
    "session.model_external_initializers_file_folder_path",
    "session.strict_shape_type_inference",
    "session.use_external_initializer_file_buffers_directly",
}


def log_unused(options: SessionOptions) -> None:
    for key in sorted(options.config.keys() - _HONOURED):
        message = f"the config entry {key!r} has no effect"
        log(Severity.VERBOSE, message, options.log_severity_level, options.logid)


def read_workers(options: SessionOptions) -> Workers:
    entries = options.config
    text = entries.get(_AFFINITIES)
    affinities = _read_affinities(text, options.intra_op_num_threads) if text else ()
    duration = entries.get(_SPIN_DURATION)
    if duration is not None and not (duration.isdecimal() and len(duration) < 10):
        raise InvalidArgument(f"{_SPIN_DURATION} is a count of microseconds, not {duration!r}")
    may_spin = entries.get("session.intra_op.allow_spinning") != "0"
    if entries.is_on("session.force_spinning_stop") or not may_spin:
        return Workers(0, affinities)
    return Workers(None if duration is None else int(duration) * 1000, affinities)


def _read_affinities(text: str, threads: int) -> list[set[int]]:
    """Read one group for each worker, as in "1,2;3-4". onnxruntime counts processors from 1."""
    if sys.platform != "linux":
        raise Unsupported(f"{_AFFINITIES} needs Linux")
    groups = []
    for group in text.split(";"):
        ranges = [_read_processors(span) for span in group.split(",")]
        processors = {number for each in ranges for number in each}
        if not all(ranges) or not processors <= set(range(os.cpu_count() or 1)):
            raise InvalidArgument(
                f"{_AFFINITIES}: {group!r} is no list of processors from 1 to {os.cpu_count()}"
            )
        groups.append(processors)
    if len(groups) != threads - 1:
        raise InvalidArgument(
            f"{_AFFINITIES} has {len(groups)} groups, one for each thread but the caller's, so "
            f"intra_op_num_threads must be {len(groups) + 1}, not {threads}"
        )
    return groups


def _read_processors(span: str) -> range:
    """The processors of "3" or "3-4", counted from 0. It is empty for any other text."""
    found = re.fullmatch("([0-9]{1,5})(?:-([0-9]{1,5}))?", span)
    if found is None:
        return range(0)
    first, last = int(found[1]), int(found[2] or found[1])
    return range(first - 1, last)

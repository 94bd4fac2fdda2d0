"""What this machine offers, for tools: its cores, its speed and its disk cache."""

from __future__ import annotations

from onnxjit.engine.cache.store import DIRECTORY, LIMIT, Cache
from onnxjit.runtime.thread_pool import available_cores

__all__ = ["DIRECTORY", "LIMIT", "Cache", "available_cores", "float32_peak"]


def float32_peak(threads: int) -> float:
    """Multiplications and additions per second, measured now."""
    from onnxjit.backends.cpu import peak

    return peak.float32_operations(threads)

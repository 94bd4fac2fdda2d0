"""The sizes of this processor's caches, as Linux reports them."""

from __future__ import annotations

import itertools
from typing import NamedTuple

from onnxjit.base.interruptions import ignoring

# Always the first core's, so that a processor with two kinds of core gives one answer.
_FOLDER = "/sys/devices/system/cpu/cpu0/cache"


class CacheSizes(NamedTuple):
    """In bytes, for data. The defaults stand in for what the machine does not report."""

    l1_bytes: int = 32 << 10
    l2_bytes: int = 512 << 10
    line_bytes: int = 64


def cache_sizes() -> CacheSizes:
    reported: dict[str, int] = {}
    for number in itertools.count():
        level = _read(number, "level")
        # The caches are listed from the nearest on.
        if level not in ("1", "2"):
            break
        if _read(number, "type") != "Instruction":
            reported[f"l{level}_bytes"] = _whole(_read(number, "size").removesuffix("K")) << 10
            if level == "1":
                reported["line_bytes"] = _whole(_read(number, "coherency_line_size"))
    return CacheSizes(**{name: size for name, size in reported.items() if size})


def _read(number: int, name: str) -> str:
    with ignoring(OSError), open(f"{_FOLDER}/index{number}/{name}", "rb", buffering=0) as stream:
        return stream.read().decode("latin-1").strip()
    return ""


def _whole(text: str) -> int:
    return int(text) if text.isdecimal() else 0

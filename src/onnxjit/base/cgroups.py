"""The limits that Linux control groups, of version 1 or 2, put on this process.

A group is bound by the limits of every group above it, so the least of them counts.
"""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from onnxjit.base.interruptions import ignoring

_PROCESS = Path("/proc/self")


def memory_limit() -> float:
    """In bytes. Infinite if there is none."""
    limits = [math.inf]
    for folder in _folders("memory"):
        limits += _numbers(folder, "memory.max") or _numbers(folder, "memory.limit_in_bytes")
    return min(limits)


def core_limit() -> float:
    """The quota of processor time, rounded up to whole cores. Infinite if there is none."""
    limits = [math.inf]
    for folder in _folders("cpu"):
        version_2 = _numbers(folder, "cpu.max")
        match version_2 or _numbers(folder, "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period] if quota > 0:
                limits.append(math.ceil(quota / period))
    return min(limits)


def _numbers(folder: Path, *names: str) -> list[int]:
    # No such file, or the word "max", means that this group sets no limit.
    with ignoring(OSError, ValueError):
        return [int(word) for name in names for word in (folder / name).read_text().split()]
    return []


def _folders(controller: str) -> Iterator[Path]:
    """Those of this process's group, and of the groups above it that are mounted."""
    groups = {}
    for line in _lines("cgroup"):
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(group)
    for line in _lines("mountinfo"):
        mount, _, system = line.partition(" - ")
        kind, *_, options = system.split(" ")
        if kind in groups and (kind == "cgroup2" or controller in options.split(",")):
            # A container may have only its own part of the tree mounted, from `root` down.
            root, mount_point = map(_unescape, mount.split(" ")[3:5])
            for each in (groups[kind], *groups[kind].parents):
                if each.is_relative_to(root):
                    yield Path(mount_point, each.relative_to(root))


def _lines(name: str) -> list[str]:
    with ignoring(OSError):
        return os.fsdecode((_PROCESS / name).read_bytes()).split("\n")[:-1]
    return []


def _unescape(path: str) -> str:
    """`mountinfo` spells a space or a backslash in octal."""
    return os.fsdecode(os.fsencode(path).decode("unicode_escape").encode("latin-1"))

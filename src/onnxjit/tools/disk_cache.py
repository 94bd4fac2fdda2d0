"""Reports what the disk cache holds, and clears it."""

from __future__ import annotations

from datetime import datetime
from typing import Any

from onnxjit.base.errors import Fail
from onnxjit.engine.cache.store import DIRECTORY, LIMIT, Cache

__all__ = ["clear", "describe"]


def describe() -> dict[str, Any]:
    """Return the cache's "folder", its "limit" in bytes, and its "entries", the latest used first.

    Raises `Fail` if the cache is turned off.
    """
    cache = _open()
    entries = [
        {
            "key": usage.folder.name,
            "bytes": usage.size,
            "last_use": datetime.fromtimestamp(usage.last_use).isoformat(" ", "seconds"),
        }
        for usage in cache.usage()
    ]
    return {"folder": str(cache.root), "limit": cache.limit, "entries": entries}


def clear() -> None:
    """Delete every entry that can be deleted. This is safe while models run."""
    _open().clear()


def _open() -> Cache:
    cache = Cache.from_environment()
    if cache is None:
        raise Fail(f"the cache is turned off: see {DIRECTORY} and {LIMIT}")
    return cache

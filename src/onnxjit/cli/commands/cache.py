"""Show or clear the disk cache of compiled models.

ONNXJIT_CACHE_DIR moves it, and ONNXJIT_CACHE_MEGABYTES bounds it. Clearing it is always safe, even
while models run.
"""

from __future__ import annotations

import argparse
import json
from datetime import datetime
from typing import Any

from onnxjit.cli import CommandError, terminal
from onnxjit.tools.machine import DIRECTORY, LIMIT, Cache

_LISTED = 10


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=("show", "clear"), default="show")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def open_cache() -> Cache:
    cache = Cache.from_environment()
    if cache is None:
        raise CommandError(f"the cache is turned off: see {DIRECTORY} and {LIMIT}")
    return cache


def execute(arguments: argparse.Namespace) -> int:
    cache = open_cache()
    if arguments.action == "clear":
        cache.clear()
    entries = cache.usage()
    size = sum(each.size for each in entries)
    recent: list[dict[str, Any]] = [
        {
            "key": each.folder.name,
            "bytes": each.size,
            "last_use": datetime.fromtimestamp(each.last_use).isoformat(" ", "seconds"),
        }
        for each in entries[:_LISTED]
    ]
    if arguments.json:
        summary = {"entries": len(entries), "bytes": size, "limit": cache.limit, "recent": recent}
        print(json.dumps({"folder": str(cache.root), **summary}))
    else:
        usage = f"{size / 1e6:,.1f} of {cache.limit / 1e6:,.0f} MB"
        print(f"{cache.root}: {len(entries)} entr{'y' if len(entries) == 1 else 'ies'}, {usage}")
        rows = [(x["last_use"], terminal.format_bytes(x["bytes"]), x["key"]) for x in recent]
        terminal.show_table(rows, "<>", indent=2)
    if arguments.action == "clear" and entries:
        raise CommandError("some entries are in use, or cannot be deleted")
    return 0

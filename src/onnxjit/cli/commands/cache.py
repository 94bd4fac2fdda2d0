"""Show or clear the disk cache of compiled models.

ONNXJIT_CACHE_DIR moves it, and ONNXJIT_CACHE_MEGABYTES bounds it. Clearing it is always safe, even
while models run.
"""

from __future__ import annotations

import argparse
import json

from onnxjit.cli import terminal
from onnxjit.cli.errors import CommandError
from onnxjit.tools import disk_cache

_LISTED = 10


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=("show", "clear"), default="show")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def execute(arguments: argparse.Namespace) -> int:
    if arguments.action == "clear":
        disk_cache.clear()
    cache = disk_cache.describe()
    folder, limit, entries = cache["folder"], cache["limit"], cache["entries"]
    size, recent = sum(each["bytes"] for each in entries), entries[:_LISTED]
    if arguments.json:
        summary = {"entries": len(entries), "bytes": size, "limit": limit, "recent": recent}
        print(json.dumps({"folder": folder, **summary}))
    else:
        usage = f"{size / 1e6:,.1f} of {limit / 1e6:,.0f} MB"
        print(f"{folder}: {len(entries)} {'entry' if len(entries) == 1 else 'entries'}, {usage}")
        rows = [(x["last_use"], terminal.format_bytes(x["bytes"]), x["key"]) for x in recent]
        terminal.show_table(rows, "<>", indent=2)
    if arguments.action == "clear" and entries:
        raise CommandError("some entries are in use, or cannot be deleted")
    return 0

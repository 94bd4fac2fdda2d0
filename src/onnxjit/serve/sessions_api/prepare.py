"""Names of models, and the list that `--prepare-model` takes."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any, NamedTuple

MODEL_NAME = re.compile(r"[A-Za-z0-9_-]+")
VERSION_NAME = re.compile(r"[A-Za-z0-9_/-]+")

_GAP = r"[\s,]"
_OPTION = re.compile(r"([A-Za-z0-9_][A-Za-z0-9_.]*+)\s*=\s*([^,\s)]++)")
_ENTRY = re.compile(
    rf"(?P<model>{MODEL_NAME.pattern}):(?P<version>{VERSION_NAME.pattern})"
    rf"(?:\s*\(\s*(?P<options>(?:{_OPTION.pattern}{_GAP}*)+)\))?(?:{_GAP}+|\Z)"
)


class ModelEntry(NamedTuple):
    model: str
    version: str
    option: dict[str, Any]


def entry_for_file(path: str) -> ModelEntry:
    """Serve a file under its own name, as version 1."""
    return ModelEntry("_".join(MODEL_NAME.findall(Path(path).stem)) or "model", "1", {"path": path})


def parse_entries(text: str) -> tuple[ModelEntry, ...]:
    entries = []
    rest = text.strip()
    while rest:
        found = _ENTRY.match(rest)
        if found is None:
            raise ValueError(f"expected model:version or model:version(key=value) at {rest!r}")
        option: dict[str, Any] = {}
        for key, value in _OPTION.findall(found["options"] or ""):
            _assign(option, key, value)
        entries.append(ModelEntry(found["model"], found["version"], option))
        rest = rest[found.end() :]
    return tuple(entries)


def _assign(option: dict[str, Any], key: str, text: str) -> None:
    if key in ("extensions", "ortextensions_path"):
        option["extensions"] = list(dict.fromkeys([*option.get("extensions", ()), text]))
        return
    # The keys of config entries have dots of their own.
    outer, marker, entry = key.partition("config_entries.")
    path = [*f"{outer}config_entries".split("."), entry] if marker else key.split(".")
    *parents, last = path
    for parent in parents:
        if not isinstance(option.get(parent), dict):
            option[parent] = {}
        option = option[parent]
    option[last] = _typed(text)


def _typed(text: str) -> bool | int | str:
    if text in ("true", "false"):
        return text == "true"
    if re.fullmatch(r"-?[0-9]{1,30}", text) and -(1 << 63) <= int(text) < 1 << 63:
        return int(text)
    return text

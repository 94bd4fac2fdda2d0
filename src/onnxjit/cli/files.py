"""Reads and writes values as .npy, .npz, .json and .pb files."""

from __future__ import annotations

import json
import math
import os
import tempfile
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from onnxjit.base.file_replacement import replace
from onnxjit.cli.errors import CommandError
from onnxjit.tools import messages
from onnxjit.tools.plain import plain

SUFFIXES = (".npy", ".npz", ".json", ".pb")


class NamedContent(dict[str, Any]):
    """Values under the names that their file gives them."""


def suffix(path: str) -> str:
    return Path(path).suffix.lower()


def check_suffix(path: str, allowed: Sequence[str] = SUFFIXES) -> None:
    if suffix(path) not in allowed:
        raise CommandError(f"{path}: the name must end in one of {', '.join(allowed)}")


def read(path: str) -> Any:
    check_suffix(path)
    try:
        if suffix(path) == ".json":
            return from_json(Path(path).read_bytes())
        if suffix(path) == ".pb":
            return NamedContent([messages.read_tensor(path)])
        with open(path, "rb") as file:
            # Pickles stay refused, since loading one runs the code in it.
            content = np.load(file, allow_pickle=False)
            return content if isinstance(content, np.ndarray) else NamedContent(content)
    except (ValueError, EOFError, RecursionError, zipfile.BadZipFile, zlib.error) as error:
        is_pickle = "pickle" in str(error)
        reason = "it holds Python objects, or is not a NumPy file" if is_pickle else error
        raise CommandError(f"cannot read {path}: {reason}") from None


def read_named(path: str, names: Sequence[str]) -> dict[str, Any]:
    """Read values by name. One value without a name belongs to the only entry of `names`."""
    content = read(path)
    if isinstance(content, dict) and list(content) not in ([""], ["arr_0"]):
        return content
    if len(names) != 1:
        raise CommandError(f"{path} has no names, and there are several to choose from: {names}")
    return {names[0]: content.popitem()[1] if isinstance(content, dict) else content}


def write(path: str, values: Mapping[str, Any]) -> None:
    if suffix(path) in (".npy", ".pb") and len(values) != 1:
        raise CommandError(f"{path} holds one tensor: --fetch one of {list(values)}, or use .npz")
    for name, value in values.items():
        if suffix(path) != ".json" and not isinstance(value, np.ndarray):
            raise CommandError(f'"{name}" is not a tensor, and only .json can hold it')
    with replacing(path) as draft:
        match suffix(path), list(values.items()):
            case ".json", _:
                draft.write_text(to_json(values) + "\n", encoding="utf-8")
            case ".pb", [(name, array)]:
                draft.write_bytes(messages.serialize_tensor(name, array))
            case ".npy", [(_, array)]:
                with draft.open("wb") as file:
                    np.save(file, plain(array))
            case _, entries:
                # Not `np.savez`, whose own keywords would collide with an output called "file".
                with zipfile.ZipFile(draft, "w") as archive:
                    for name, array in entries:
                        with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                            np.save(member, plain(array))


def check_destinations(paths: Iterable[str | None], sources: Sequence[str]) -> None:
    """Refuse to write over a file that the command reads, or twice to one, under any name."""
    chosen: list[str] = []
    for path in filter(None, paths):
        for source in sources:
            if os.path.isfile(path) and os.path.samefile(path, source):
                raise CommandError(
                    f"writing {path} would destroy {source}, which this command reads; "
                    "choose another name"
                )
        if (real := os.path.realpath(path)) in chosen and not _is_stream(Path(path)):
            raise CommandError(f"{path} is named for two results")
        chosen.append(real)
        _check_writable(path)


def _is_stream(path: Path) -> bool:
    return path.exists() and not (path.is_file() or path.is_dir())


def _check_writable(path: str) -> None:
    target = Path(os.path.realpath(path))
    if _is_stream(Path(path)):
        return
    if target.is_dir():
        raise CommandError(f"cannot write {path}: it is a folder")
    if not target.parent.is_dir():
        raise CommandError(f"cannot write {path}: its folder does not exist")
    # Renaming asks only for the folder's permission, and would pass over the file's own.
    if target.exists() and not os.access(target, os.W_OK):
        raise CommandError(f"cannot write {path}: it is read-only")


@contextmanager
def replacing(path: str) -> Iterator[Path]:
    """Yield a file that takes the place of `path` only once it is complete."""
    _check_writable(path)
    if _is_stream(Path(path)):
        yield Path(path)  # A pipe or a device must stay what it is.
        return
    target = Path(os.path.realpath(path))
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".onnxjit-") as folder:
        yield Path(folder, target.name)
        replace(Path(folder, target.name), target)


def from_json(text: str | bytes) -> Any:
    """A bare NaN or Infinity is read as its string, so an infinite float was too large a number."""
    return json.loads(text, parse_constant=str, object_pairs_hook=_without_repeats)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"the key {json.dumps(key)} is given {count} times")
    return dict(pairs)


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON, in which a number that is not finite is "NaN", "Infinity" or "-Infinity"."""
    return json.dumps(_jsonable(value), indent=indent, allow_nan=False, default=str)


def _jsonable(value: Any) -> Any:
    match value:
        case np.ndarray() | np.generic():
            array = plain(np.asarray(value))
            is_safe = array.dtype.kind in "biuU" or (
                array.dtype.kind == "f" and np.isfinite(array).all()
            )
            return array.tolist() if is_safe else _jsonable(array.tolist())
        case Mapping():
            return {key: _jsonable(each) for key, each in value.items()}
        case list() | tuple():
            return [_jsonable(each) for each in value]
        case complex():
            return _jsonable([value.real, value.imag])
        case float() if not math.isfinite(value):
            return json.dumps(value)
    return value

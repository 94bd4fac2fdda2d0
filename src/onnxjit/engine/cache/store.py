"""The disk cache: a folder for each key, holding records that are never changed once written.

Records appear by rename and carry checksums, so that processes need no lock, and a crash or a bad
disk costs only a compilation. No failure here reaches the user.
"""

from __future__ import annotations

import os
import re
import stat
import time
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from onnxjit.base.dtypes import Array
from onnxjit.base.errors import InvalidArgument
from onnxjit.base.file_mapping import map_file
from onnxjit.base.interruptions import ignoring, let_through
from onnxjit.engine.cache.records import Damaged, RecordReader, RecordWriter, digest
from onnxjit.runtime import memory

DIRECTORY, LIMIT = "ONNXJIT_CACHE_DIR", "ONNXJIT_CACHE_MEGABYTES"
FROM_MEMORY = "ONNXJIT_CACHE_FROM_MEMORY"

_DEFAULT_MEGABYTES = 10_000
_MAX_ENTRIES = 1000
_MAX_RECORDS = 256  # In one entry.
# A process may have only so many mappings, so smaller records are read.
_MIN_MAPPED_BYTES = 1 << 20
# An entry may grow by this much before the whole cache is measured again.
_UNCOUNTED_BYTES = 1 << 20
_UNFINISHED, _ABANDONED_SECONDS = ".part", 3600
_FORMAT = "2"
_KEY = re.compile(f"{_FORMAT}-[0-9a-f]{{32}}")
_OUTDATED_KEY = re.compile("[0-9a-f]{32}")
_OWN_FILE = re.compile(rf"[a-z]+-[0-9a-f]{{32}}|[0-9a-f]{{16}}\{_UNFINISHED}")


@dataclass(frozen=True)
class Usage:
    folder: Path
    size: int
    last_use: float


class Cache:
    def __init__(self, root: Path, limit: int) -> None:
        self.root, self.limit = root, limit

    @staticmethod
    def from_environment() -> Cache | None:
        """None if the cache is turned off."""
        megabytes = os.environ.get(LIMIT) or str(_DEFAULT_MEGABYTES)
        if not re.fullmatch("[0-9]{1,15}", megabytes):
            raise InvalidArgument(f"{LIMIT} must be a whole number, not {megabytes!r}")
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        root = os.environ.get(DIRECTORY, Path(home, "onnxjit") if os.path.isabs(home) else "")
        if root in ("", "off") or not int(megabytes):
            return None
        return Cache(Path(root).expanduser().absolute(), int(megabytes) * 1_000_000)

    def usage(self) -> list[Usage]:
        """The entries, most recently used first. Anything else in the folder is not ours."""
        found = []
        for folder, status in _listing(self.root):
            if _KEY.fullmatch(folder.name) and stat.S_ISDIR(status.st_mode):
                size = sum(each.st_size for _, each in _listing(folder))
                found.append(Usage(folder, size, status.st_mtime))
        return sorted(found, key=lambda each: -each.last_use)

    def make_room(self, size: int, folder: Path) -> int:
        """Evict other entries until `size` more bytes fit in `folder`. Returns the bytes free."""
        entries = self.usage()
        free = self.limit - sum(each.size for each in entries if each.folder == folder)
        if size > free:
            return 0
        others = [each for each in entries if each.folder != folder]
        free -= sum(each.size for each in others)
        while others and (size > free or len(others) >= _MAX_ENTRIES):
            oldest = others.pop()
            _remove(oldest.folder)
            free += oldest.size
        return free

    def remove_outdated(self) -> None:
        """Entries of the first format may hold models that were meant to stay in memory."""
        with ignoring(OSError):
            for name in filter(_OUTDATED_KEY.fullmatch, os.listdir(self.root)):
                if not (self.root / name).is_symlink():
                    _remove(self.root / name)

    def clear(self) -> None:
        self.remove_outdated()
        for each in self.usage():
            _remove(each.folder)


class CacheEntry:
    """The records of one key. What it has opened stays readable, whatever is deleted later."""

    def __init__(self, cache: Cache, identity: str) -> None:
        """`identity` spells out all that the records depend on."""
        self.key = f"{_FORMAT}-{digest(identity.encode())}"
        self._cache, self._folder = cache, cache.root / self.key
        self._records: dict[str, RecordReader] = {}
        self._unchecked: dict[str, list[tuple[Path, Array]]] = defaultdict(list)
        self._blobs: dict[str, Array] = {}
        self._stored: set[str] = set()  # The blobs that are known to be whole on disk.
        self._room = 0
        for path, status in sorted(_listing(self._folder), key=lambda each: each[1].st_mtime_ns):
            with ignoring(OSError):
                if path.suffix != _UNFINISHED:
                    self._open(path)
                elif status.st_mtime < time.time() - _ABANDONED_SECONDS:
                    path.unlink()
        with ignoring(OSError):
            # The file system's own clock is too coarse to order uses in quick succession.
            os.utime(self._folder, ns=(time.time_ns(),) * 2)

    def _open(self, path: Path) -> None:
        try:
            record = self._records[path.name] = RecordReader(_load(path), self._salt(path.name))
        except Damaged:
            path.unlink()
            return
        for name, blob in record.blobs.items():
            self._unchecked[name].append((path, blob))

    def _salt(self, name: str) -> str:
        """A record counts as damaged in another entry, or under the name of another kind."""
        return self.key + name.partition("-")[0]

    def names(self, kind: str) -> list[str]:
        """Oldest first."""
        return [name for name in self._records if name.startswith(f"{kind}-")]

    def read(self, name: str) -> Any:
        """The value of a record, or None if it is damaged."""
        try:
            return self._records[name].value(self._find_blob)
        except Damaged:
            self._discard(self._folder / name)
            return None

    def read_one(self, kind: str) -> Any:
        values = (self.read(name) for name in self.names(kind))
        return next((value for value in values if value is not None), None)

    def _find_blob(self, name: str) -> Array:
        while name not in self._blobs:
            if not self._unchecked[name]:
                raise Damaged
            path, blob = self._unchecked[name].pop(0)
            if digest(blob) == name:
                self._blobs[name] = blob
                self._stored.add(name)
            else:
                self._discard(path)
        return self._blobs[name]

    def _discard(self, path: Path) -> None:
        self._stored.clear()  # Some of them went with the file.
        with ignoring(OSError):
            path.unlink()

    def write(self, kind: str, value: Any) -> bool:
        """Add a record, and say whether that worked."""
        writer = RecordWriter(value, self._stored, self._salt(kind))
        path = self._folder / f"{kind}-{writer.name}"
        unfinished = path.with_name(os.urandom(8).hex() + _UNFINISHED)
        try:
            for folder in (self._cache.root, self._folder):
                folder.mkdir(0o700, parents=True, exist_ok=True)
            if len(os.listdir(self._folder)) >= _MAX_RECORDS:
                return False
            if writer.size > self._room:
                free = self._cache.make_room(writer.size, self._folder)
                self._room = min(free, writer.size + _UNCOUNTED_BYTES)
            if writer.size > self._room:
                return False
            self._room -= writer.size
            with open(unfinished, "xb", opener=partial(os.open, mode=0o600)) as stream:
                stream.writelines(writer.parts())
            unfinished.replace(path)
        except OSError as error:
            let_through(error)
            return False
        finally:
            with ignoring(OSError):
                unfinished.unlink()
        self._stored.update(writer.blobs)
        return True


def _load(path: Path) -> Array:
    # Without blocking, in case it is a pipe.
    flags = getattr(os, "O_NONBLOCK", 0)
    with open(path, "rb", opener=lambda name, mode: os.open(name, mode | flags)) as stream:
        status = os.fstat(stream.fileno())
        if not (stat.S_ISREG(status.st_mode) and _is_private(status)):
            raise Damaged
        if status.st_size >= _MIN_MAPPED_BYTES:
            return map_file(stream.fileno(), status.st_size)
        buffer = memory.allocate(status.st_size)
        return buffer[: stream.readinto(buffer.data)]


def _is_private(status: os.stat_result) -> bool:
    """Records hold machine code, so nobody else but root may have written them."""
    if not hasattr(os, "geteuid"):
        return True
    return status.st_uid in (os.geteuid(), 0) and not status.st_mode & 0o022


def _listing(folder: Path) -> list[tuple[Path, os.stat_result]]:
    """Other processes may be deleting what is listed."""
    found = []
    with ignoring(OSError), os.scandir(folder) as entries:
        for entry in entries:
            with ignoring(OSError):
                found.append((Path(entry.path), entry.stat(follow_symlinks=False)))
    return found


def _remove(folder: Path) -> None:
    for path, _ in _listing(folder):
        if _OWN_FILE.fullmatch(path.name):
            with ignoring(OSError):
                path.unlink()
    with ignoring(OSError):
        folder.rmdir()

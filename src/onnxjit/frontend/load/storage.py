"""Where a model's bytes live: its own file, and the files of its external data.

Weights are read, not mapped: a mapping would let a later change to the file alter the results of a
live session, or crash it. This module does not import `onnx`.
"""

from __future__ import annotations

import io
import ntpath
import os
import re
import stat
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path, PureWindowsPath
from typing import Any, Self

import numpy as np
import xxhash

from onnxjit.base.dtypes import Array
from onnxjit.base.errors import Fail, InvalidProtobuf, NoSuchFile
from onnxjit.frontend.load.file_sniffing import HEAD_BYTES, describe_wrong_file
from onnxjit.runtime import memory

# The location that stands for the model itself. No file can have this name.
INLINE = "\0"
# Small enough to be hashed while it is in the processor's cache.
_CHUNK_BYTES = 1 << 19
_HUB_REPOSITORY = re.compile(r"(models|datasets|spaces|kernels)--.+")
_HUB_SHARED_BLOB = re.compile(r"[0-9a-f]{64}")


class DiskFile:
    def __init__(self, stream: io.BufferedReader) -> None:
        self.stream = stream
        self._version = self._current_version()
        self.size = self._version[0]

    def _current_version(self) -> tuple[int, int]:
        status = os.fstat(self.stream.fileno())
        return status.st_size, status.st_mtime_ns

    def read(self, offset: int, size: int, alignment: int) -> Array:
        data = memory.allocate(size)
        self.stream.seek(offset)
        self.check_unchanged(self.stream.readinto(data.data) == size)
        return data

    def check_unchanged(self, was_whole: bool = True) -> None:
        if not was_whole or self._current_version() != self._version:
            raise Fail(f"{self.stream.name} changed while it was being read")


class MemoryFile:
    def __init__(self, buffer: Any, *, may_borrow: bool) -> None:
        self._data = np.frombuffer(buffer, np.uint8)
        self._may_borrow = may_borrow or isinstance(buffer, bytes)
        self.size = self._data.size

    def read(self, offset: int, size: int, alignment: int) -> Array:
        part = self._data[offset : offset + size]
        if self._may_borrow and memory.address(part) % alignment == 0:
            return part
        data = memory.allocate(size)
        data[:] = part
        return data


class Storage:
    """Opens a model given as a path or as bytes. As a context manager, it closes every file."""

    def __init__(
        self,
        source: str | bytes,
        folder: str | None = None,
        buffers: Mapping[str, Any] | None = None,
        *,
        may_borrow: bool = False,
    ) -> None:
        """`folder` holds the external data, unless `buffers` has a file's contents by its name."""
        self.paths: list[str] = []  # Of the external files that were opened.
        self.locations: list[str] = []  # Of the external data that was read.
        self._opened = ExitStack()
        self._folder = folder
        self._roots = [folder] if folder else []
        self._files: dict[str, DiskFile | MemoryFile] = {
            name: MemoryFile(buffer, may_borrow=may_borrow)
            for name, buffer in (buffers or {}).items()
        }
        if isinstance(source, str):
            self._folder = folder or os.path.dirname(source) or os.curdir
            # A model and its data may both be links into one other folder.
            self._roots = [self._folder, os.path.dirname(_resolve(source))]
        model = self._open_model(source) if isinstance(source, str) else source
        self.stream: io.BufferedIOBase
        if isinstance(model, bytes):
            self.stream, self._files[INLINE] = io.BytesIO(model), MemoryFile(model, may_borrow=True)
        else:
            self.stream, self._files[INLINE] = model.stream, model
        self.size = self._files[INLINE].size

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._opened.close()

    def _open_model(self, path: str) -> DiskFile | bytes:
        try:
            stream = self._opened.enter_context(open(path, "rb"))  # noqa: SIM115
            return DiskFile(stream) if stream.seekable() else stream.read()
        except (FileNotFoundError, NotADirectoryError):
            dangling = " (it is a link whose target is missing)" if os.path.islink(path) else ""
            raise NoSuchFile(f"the file does not exist{dangling}") from None
        except IsADirectoryError:
            raise InvalidProtobuf("this is a folder; name the .onnx file in it") from None
        except OSError as error:
            raise Fail(f"cannot read the file: {error.strerror}") from None

    def read(self, location: str, offset: int, size: int, alignment: int) -> Array:
        """Return `size` bytes, at an address that is a multiple of `alignment`."""
        location = os.path.normpath(location) if location != INLINE else location
        file = self._file(location)
        if location != INLINE and location not in self.locations:
            self.locations.append(location)
        if offset + size > file.size:
            head = file.read(0, min(file.size, HEAD_BYTES), 1).tobytes()
            reason = describe_wrong_file(head) or "it may be cut off, or belong to another model"
            raise Fail(
                f'the external data "{location}" has {file.size:,} bytes, and '
                f"{offset + size:,} are needed: {reason}"
            )
        return file.read(offset, size, alignment)

    def digest(self, location: str) -> str:
        file, hasher = self._file(location), xxhash.xxh3_128()
        for offset in range(0, file.size, _CHUNK_BYTES):
            hasher.update(file.read(offset, min(_CHUNK_BYTES, file.size - offset), 1).data)
        return hasher.hexdigest()

    def check_unchanged(self) -> None:
        for file in self._files.values():
            if isinstance(file, DiskFile):
                file.check_unchanged()

    def _file(self, location: str) -> DiskFile | MemoryFile:
        if location not in self._files:
            self._files[location] = self._open_data(location)
        return self._files[location]

    def _open_data(self, location: str) -> DiskFile:
        if self._folder is None:
            raise Fail(
                f'the weights are in the file "{location}", and a model in memory has no folder: '
                "load it by path, or set session.model_external_initializers_file_folder_path"
            )
        if not is_inside_folder(location):
            raise Fail(f'the external data "{location}" is outside the model\'s folder')
        path = _resolve(os.path.join(self._folder, location))
        is_inside = any(Path(path).is_relative_to(_resolve(root)) for root in self._roots)
        if not (is_inside or _is_hub_blob(Path(path), Path(_resolve(self._folder)))):
            raise Fail(f'the external data "{location}" links outside the model\'s folder')
        try:
            # Checked first, because opening a pipe would wait for ever.
            if not stat.S_ISREG(os.stat(path).st_mode):
                raise Fail(f'the external data "{location}" is not a regular file')
            stream = self._opened.enter_context(open(path, "rb"))  # noqa: SIM115
        except OSError as error:
            raise Fail(f'cannot read the external data "{path}": {error.strerror}') from None
        self.paths.append(os.path.join(self._folder, location))
        return DiskFile(stream)

    def describe_wrong_model(self) -> str | None:
        self.stream.seek(0)
        return describe_wrong_file(self.stream.read(HEAD_BYTES))


def is_inside_folder(location: str) -> bool:
    """Whether a path is relative and stays below its start, by the rules of any system."""
    path = PureWindowsPath(ntpath.normpath(location))
    return not path.anchor and path.parts[:1] != (os.pardir,)


def _is_hub_blob(path: Path, folder: Path) -> bool:
    """Whether `folder` is in a snapshot of huggingface_hub's cache, and `path` is a file's content.

    A snapshot links to its repository's `blobs/ETAG`, which for a Xet file links on to the cache's
    `blobs/HA/HASH`. Both arguments are resolved, so a `blobs` that is itself a link admits nothing.
    """
    for snapshots in folder.parents:
        repository = snapshots.parent
        if snapshots.name == "snapshots" and _HUB_REPOSITORY.fullmatch(repository.name):
            shared = repository.parent / "blobs" / path.name[:2]
            is_shared = path.parent == shared and _HUB_SHARED_BLOB.fullmatch(path.name)
            if is_shared or path.parent == repository / "blobs":
                return True
    return False


def _resolve(path: str) -> str:
    if "\0" in path:
        raise Fail(f"the path {path!r} holds a null character")
    return os.path.realpath(path)

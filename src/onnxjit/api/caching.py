"""Keeps a session's work in the disk cache, and finds it again without parsing the model."""

from __future__ import annotations

import dataclasses
import io
import os
from collections.abc import Iterable

import numpy as np

from onnxjit.api.config import CACHE_FROM_MEMORY, IN_CHILD, NO_CACHE, NO_SECOND_COPY
from onnxjit.api.options import SessionOptions
from onnxjit.base.errors import OnnxJitError
from onnxjit.base.interruptions import ignoring
from onnxjit.base.settings import Settings
from onnxjit.base.signature import Signature
from onnxjit.engine.cache import environment
from onnxjit.engine.cache.records import digest
from onnxjit.engine.cache.store import FROM_MEMORY, Cache, CacheEntry
from onnxjit.engine.segments import HostCall, Outline, Segment
from onnxjit.frontend.extensions import Extensions
from onnxjit.frontend.load.graph import Model
from onnxjit.frontend.load.storage import INLINE, Storage

# The config entries that affect no plan.
_IGNORED_ENTRIES = {CACHE_FROM_MEMORY, IN_CHILD, NO_SECOND_COPY}
_SHARED_MEMORY = "/dev/shm"


class CachedModel:
    """The entry of one model under one set of options.

    The names of a model's data files are known only from parsing it. So they are kept in an
    index entry, and their contents give the key of the entry that holds the plans.

    Weights that are not on a disk already may be secret, and any record can reveal them, machine
    code included. So a session that has such weights only reads, unless the user allows more.
    """

    def __init__(
        self, disk: Cache, storage: Storage, options: SessionOptions, choices: str
    ) -> None:
        self._disk, self._options = disk, options
        self._digests = {INLINE: storage.digest(INLINE)}
        identity = f"{environment.describe()}{choices}{self._digests[INLINE]}"
        self._entry = self._index_entry = CacheEntry(disk, identity)
        self._locations: list[str] = self._index_entry.read_one("files") or []
        with ignoring(OnnxJitError):  # Reading the model reports it better.
            self._include_data_files(storage, self._locations)
        self._is_writable = _may_write(storage, options)

    @staticmethod
    def open(
        storage: Storage, options: SessionOptions, settings: Settings, extensions: Extensions
    ) -> CachedModel | None:
        disk = Cache.from_environment()
        # These ask for what only a real compilation makes, or for decisions that no key can name.
        is_bypassed = os.environ.get("ONNXJIT_DUMP") or options.optimized_model_filepath
        if disk is None or is_bypassed or extensions.providers or options.config.is_on(NO_CACHE):
            return None
        disk.remove_outdated()
        if environment.describe() is None:
            return None
        return CachedModel(disk, storage, options, _describe(options, settings, extensions))

    @property
    def key(self) -> str:
        return self._entry.key

    def _include_data_files(self, storage: Storage, locations: list[str]) -> None:
        if locations:
            self._digests |= {location: storage.digest(location) for location in locations}
            self._entry = CacheEntry(self._disk, f"{self._index_entry.key}{self._digests!a}")

    def describes(self, storage: Storage) -> bool:
        return all(storage.digest(name) == known for name, known in self._digests.items())

    def read_head(self) -> tuple[Signature, Outline] | None:
        return self._entry.read_one("head")

    def read_segments(self) -> list[Segment]:
        return [*filter(None, map(self._entry.read, self._entry.names("segment")))]

    def read_model(self) -> Model | None:
        """Planning more needs the model, whose own files may have changed since the load."""
        return self._entry.read_one("model")

    def confirm(self, storage: Storage) -> None:
        """Call this after reading the model, so that the key covers just the files it used."""
        self._is_writable = _may_write(storage, self._options)
        if not self._is_writable:
            return
        if storage.locations != self._locations:
            self._index_entry.write("files", storage.locations)
        if storage.locations != self._locations or self._entry is self._index_entry:
            self._include_data_files(storage, storage.locations)
        storage.check_unchanged()

    def write(
        self, model: Model, signature: Signature, outline: Outline, segments: Iterable[Segment]
    ) -> bool:
        if not (self._is_writable and self._entry.write("model", model)):
            return False
        for segment in segments:
            self.write_segment(segment)
        # Last, since it is what makes a start warm.
        return self._entry.write("head", (signature, outline))

    def write_segment(self, segment: Segment) -> None:
        if not self._is_writable:
            return
        if isinstance(segment, HostCall) and segment.function:
            if segment.recipe is None:
                return
            segment = dataclasses.replace(segment, function=None)
        self._entry.write("segment", segment)


def _may_write(storage: Storage, options: SessionOptions) -> bool:
    if options.config.get(CACHE_FROM_MEMORY, os.environ.get(FROM_MEMORY)) == "1":
        return True
    # Storage holds bytes, and what came through a pipe, in a `BytesIO`.
    if options.initializers or options.data_files or isinstance(storage.stream, io.BytesIO):
        return False
    return _is_on_disk(storage.stream.fileno()) and all(map(_is_on_disk, storage.paths))


def _is_on_disk(file: int | str) -> bool:
    """A file without a name, such as a memfd, or in shared memory, is meant to leave no trace."""
    try:
        status = os.stat(file)
    except FileNotFoundError:
        return False
    is_shared = os.path.ismount(_SHARED_MEMORY) and os.stat(_SHARED_MEMORY).st_dev == status.st_dev
    return status.st_nlink > 0 and not is_shared


def _describe(options: SessionOptions, settings: Settings, extensions: Extensions) -> str:
    def describe_array(value: object) -> object:
        array = np.asarray(value)
        data = ascii(array.tolist()).encode() if array.dtype.hasobject else array.tobytes()
        return str(array.dtype), array.shape, digest(data)

    return ascii(
        [
            settings,
            sorted(item for item in options.config.items() if item[0] not in _IGNORED_ENTRIES),
            sorted(options.sizes_by_name.items()),
            sorted(options.sizes_by_denotation.items()),
            list(options.extra_outputs),
            sorted((name, describe_array(x)) for name, x in options.initializers.items()),
            # A model that calls one of these is not cached, but their names say which ones do.
            [(each.domain, each.name, each.since, each.until) for each in extensions.operators],
            os.environ.get("ONNXJIT_TARGET"),
        ]
    )

"""A format for plans and models that runs no code when it is read: JSON, and then raw blobs.

A blob is named by its digest, so a record can leave out those that its reader already has.
"""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import json
import struct
from collections.abc import Callable, Container, Iterator
from typing import Any

import numpy as np
import xxhash

from onnxjit.base import dtypes, errors, settings, signature
from onnxjit.base.dtypes import STRING, Array, DType
from onnxjit.engine import segments
from onnxjit.frontend.load import graph
from onnxjit.frontend.trace import hints
from onnxjit.runtime import abi, memory, plan
from onnxjit.runtime.abi import ALIGNMENT

# The digest of the text, and its length.
_HEAD = struct.Struct("<16sQ")
_PLAIN = frozenset([type(None), bool, int, float, str])
# Numbers are slow to spell out, and that holds the GIL. A forest has millions.
_LONG_LIST = 1024
# Only these can be made from a record.
_CLASSES: dict[str, Any] = {
    f"{module.__name__}.{name}": value
    for module in (abi, errors, hints, graph, plan, settings, signature, segments)
    for name, value in vars(module).items()
    if isinstance(value, type) and value.__module__ == module.__name__
}
_NAMES = {value: name for name, value in _CLASSES.items()}


class Damaged(Exception):
    """A record is not as it was written, or a blob that it needs is gone."""


def digest(data: Any) -> str:
    return xxhash.xxh3_128_hexdigest(data)


class RecordWriter:
    """Encodes `value`. A record can be read only with the `salt` that it was written with."""

    def __init__(self, value: Any, known: Container[str] = (), salt: str = "") -> None:
        self.blobs: dict[str, Array] = {}
        self._known = known
        encoded = self._encode(value)
        index = json.dumps({name: blob.size for name, blob in self.blobs.items()})
        # On two lines, so that the index can be read without the rest.
        text = f"{index}\n{json.dumps(encoded, separators=(',', ':'))}".encode()
        self.name = digest(salt.encode() + text)
        self._head = _HEAD.pack(bytes.fromhex(self.name), len(text)) + text
        self.size = sum(map(len, self.parts()))

    def parts(self) -> Iterator[Any]:
        for part in (self._head, *(blob.data for blob in self.blobs.values())):
            yield part
            yield bytes(_padded(len(part)) - len(part))

    def _blob(self, array: Array) -> str:
        blob = memory.as_bytes(array)
        name = digest(blob)
        if name not in self._known:
            self.blobs[name] = blob
        return name

    def _encode_all(self, values: Any) -> Any:
        values = list(values)
        kinds = set(map(type, values))
        if len(values) >= _LONG_LIST and kinds in ({float}, {int}):
            with contextlib.suppress(OverflowError):
                numbers = np.array(values, np.float64 if float in kinds else np.int64)
                return {"numbers": [self._encode(numbers)]}
        return values if kinds <= _PLAIN else [*map(self._encode, values)]

    def _encode(self, value: Any) -> Any:
        """Whatever JSON lacks becomes an object with one key, which names its kind."""
        if type(value) in _PLAIN:
            return value
        match value:
            case list():
                return self._encode_all(value)
            case tuple():
                return {"tuple": self._encode_all(value)}
            case dict():
                return {"dict": [self._encode_all(value), self._encode_all(value.values())]}
            case range():
                return {"range": [value.start, value.stop, value.step]}
            case bytes():
                return {"bytes": [self._blob(np.frombuffer(value, np.uint8))]}
            case np.ndarray() if value.dtype.kind in "OU":
                return {"strings": [value.shape, value.ravel().tolist()]}
            case np.ndarray():
                number = dtypes.from_numpy(value.dtype).number
                return {"array": [self._blob(value), number, value.shape]}
            case np.generic():
                return value.item()
            case DType():
                return {"dtype": [value.number]}
            case type():
                return {"class": [_NAMES[value]]}
            case enum.Enum():
                return {_NAMES[type(value)]: [value.value]}
        fields = (getattr(value, field.name) for field in dataclasses.fields(value))
        return {_NAMES[type(value)]: self._encode_all(fields)}


class RecordReader:
    """Reads from `buffer`, which starts on a cache line. The blobs are views, not yet checked."""

    def __init__(self, buffer: Array, salt: str = "") -> None:
        if buffer.size < _HEAD.size:
            raise Damaged
        name, length = _HEAD.unpack_from(buffer.data)
        text = buffer[_HEAD.size :][: min(length, buffer.size)].tobytes()
        if digest(salt.encode() + text) != name.hex():
            raise Damaged
        index, self._text = text.split(b"\n")
        self.blobs: dict[str, Array] = {}
        offset = _padded(_HEAD.size + length)
        for blob, size in json.loads(index).items():
            self.blobs[blob] = buffer[offset : offset + size]
            offset += _padded(size)
        if offset != buffer.size:
            raise Damaged

    def value(self, find_blob: Callable[[str], Array]) -> Any:
        def decode(entry: dict[str, list[Any]]) -> Any:
            [(kind, parts)] = entry.items()
            match kind:
                case "tuple":
                    return tuple(parts)
                case "dict":
                    return dict(zip(*parts, strict=True))
                case "numbers":
                    return parts[0].tolist()
                case "range":
                    return range(*parts)
                case "bytes":
                    return find_blob(*parts).tobytes()
                case "strings":
                    return np.array(parts[1], STRING.numpy).reshape(parts[0])
                case "array":
                    name, number, shape = parts
                    return find_blob(name).view(dtypes.from_number(number).numpy).reshape(shape)
                case "dtype":
                    return dtypes.from_number(*parts)
                case "class":
                    return _CLASSES[parts[0]]
            made = _CLASSES[kind]
            if issubclass(made, enum.Enum):
                return made(*parts)
            names = (field.name for field in dataclasses.fields(made))
            return made(**dict(zip(names, parts, strict=True)))

        return json.loads(self._text, object_hook=decode)


def _padded(size: int) -> int:
    """Every part starts on a cache line, and has a spare one after it for wide loads."""
    return size + -size % ALIGNMENT + ALIGNMENT

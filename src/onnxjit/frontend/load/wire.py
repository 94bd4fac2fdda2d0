"""Takes the weights out of a serialised model before protobuf sees it.

Parsing would copy every weight into protobuf's arena, and reading it out would copy it again. So
each large tensor is rewritten as external data that points back into the model's own file. What
is left is small enough to parse, and to hand to shape inference.
"""

from __future__ import annotations

import io
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from onnx import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    SparseTensorProto,
    TensorProto,
)

from onnxjit.base.errors import InvalidProtobuf
from onnxjit.frontend.load.storage import INLINE

# Smaller messages stay as they are: shape inference reads the values of small tensors.
_MIN_EXTERNAL_BYTES = 4096
# An attribute or tensor with more fields than this is a long list, which protobuf reads faster.
_MAX_FIELDS = 256
_MAX_DEPTH = 100  # Protobuf's own limit.

_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}

_HOLDERS = (ModelProto, GraphProto, FunctionProto, NodeProto, AttributeProto, SparseTensorProto)
_BY_DESCRIPTOR = {kind.DESCRIPTOR: kind for kind in (*_HOLDERS, TensorProto)}
# For each message, the numbers and types of the fields that may lead to a tensor.
_CHILDREN: dict[type, dict[int, type]] = {
    holder: {
        field.number: _BY_DESCRIPTOR[field.message_type]
        for field in holder.DESCRIPTOR.fields
        if field.message_type in _BY_DESCRIPTOR
    }
    for holder in _HOLDERS
}


class _WireField(NamedTuple):
    number: int
    start: int
    body: int  # Where the content of a length-delimited field starts; else `end`.
    end: int


def externalize_weights(stream: io.BufferedIOBase, size: int) -> bytes:
    return _Scanner(stream, size).externalize(ModelProto, 0, size, 0)


class _Scanner:
    def __init__(self, stream: io.BufferedIOBase, size: int) -> None:
        self._stream = stream
        self._size = size

    def externalize(self, kind: type, start: int, end: int, depth: int) -> bytes:
        """The message between `start` and `end`, with its large tensors as external data."""
        if depth > _MAX_DEPTH:
            raise InvalidProtobuf("its graphs are nested too deeply")
        fields = self._fields(start, end)
        if kind in (AttributeProto, TensorProto):
            listed = list(islice(fields, _MAX_FIELDS))
            if listed[-1].end < end:
                return self._read(start, end)
            if kind is TensorProto:
                return self._externalize_tensor(listed, start, end)
            fields = iter(listed)
        parts, copied = [], start
        for field in fields:
            child = _CHILDREN[kind].get(field.number)
            if child and field.end - field.body >= _MIN_EXTERNAL_BYTES:
                body = self.externalize(child, field.body, field.end, depth + 1)
                header = _varint(field.number << 3 | _LENGTH_DELIMITED) + _varint(len(body))
                parts += [self._read(copied, field.start), header, body]
                copied = field.end
        return b"".join([*parts, self._read(copied, end)])

    def _externalize_tensor(self, fields: list[_WireField], start: int, end: int) -> bytes:
        # Packed floats, which older exporters write, have the same bytes as raw data.
        raw, floats = TensorProto.RAW_DATA_FIELD_NUMBER, TensorProto.FLOAT_DATA_FIELD_NUMBER
        payloads = [field for field in fields if field.number in (raw, floats)]
        if len(payloads) != 1 or payloads[0].end - payloads[0].body < _MIN_EXTERNAL_BYTES:
            return self._read(start, end)
        [payload] = payloads
        tensor = TensorProto.FromString(
            self._read(start, payload.start) + self._read(payload.end, end)
        )
        if tensor.data_location or (payload.number == floats and tensor.data_type != tensor.FLOAT):
            return self._read(start, end)
        point_to(tensor, INLINE, payload.body, payload.end - payload.body)
        return tensor.SerializeToString()

    def _fields(self, position: int, end: int) -> Iterator[_WireField]:
        while position < end:
            self._stream.seek(position)
            number, encoding = divmod(self._read_varint(), 8)
            if number == 0 or encoding not in (_VARINT, _LENGTH_DELIMITED, *_FIXED_BYTES):
                raise InvalidProtobuf(f"byte {position:,} does not start a protobuf field")
            value = 0 if encoding in _FIXED_BYTES else self._read_varint()
            body = self._stream.tell() + _FIXED_BYTES.get(encoding, 0)
            field_end = body + value if encoding == _LENGTH_DELIMITED else body
            if field_end > end == self._size:
                raise InvalidProtobuf(
                    f"it seems to be cut off, with {self._size:,} of at least {field_end:,} bytes"
                )
            if field_end > end:
                raise InvalidProtobuf(f"the field at byte {position:,} is damaged")
            yield _WireField(number, position, body, field_end)
            position = field_end

    def _read_varint(self) -> int:
        value = 0
        for shift in range(0, 70, 7):
            if not (byte := self._stream.read(1)):
                raise InvalidProtobuf(f"it seems to be cut off after {self._size:,} bytes")
            value |= (byte[0] & 0x7F) << shift
            if byte[0] < 0x80:
                return value
        raise InvalidProtobuf(f"the number before byte {self._stream.tell():,} is damaged")

    def _read(self, start: int, end: int) -> bytes:
        self._stream.seek(start)
        return self._stream.read(end - start)


def point_to(tensor: TensorProto, location: str, offset: int, length: int) -> None:
    tensor.data_location = TensorProto.EXTERNAL
    del tensor.external_data[:]
    for key, value in (("location", location), ("offset", offset), ("length", length)):
        tensor.external_data.add(key=key, value=str(value))


def _varint(value: int) -> bytes:
    groups = bytearray()
    while value >= 0x80:
        groups.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*groups, value])

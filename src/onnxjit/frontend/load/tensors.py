"""Turns tensor messages into arrays, in which each value takes whole bytes."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager

import numpy as np
from google.protobuf.message import DecodeError
from onnx import SparseTensorProto, TensorProto, helper

from onnxjit.base import dtypes
from onnxjit.base.dtypes import Array, DType, Kind
from onnxjit.base.errors import (
    Fail,
    InvalidArgument,
    InvalidGraph,
    InvalidProtobuf,
    Unsupported,
    error_context,
)
from onnxjit.frontend.load.storage import INLINE, Storage
from onnxjit.runtime.values import in_native_form

_MAX_AXES = 64  # NumPy's limit.
_FIELD_TYPES = {
    "float_data": np.float32,
    "double_data": np.float64,
    "int32_data": np.int32,
    "int64_data": np.int64,
    "uint64_data": np.uint64,
}


class TensorReader:
    def __init__(self, storage: Storage, supplied: Mapping[str, Array] | None = None) -> None:
        """`supplied` holds arrays to use in place of the initializers of those names."""
        self.storage = storage
        self.supplied = supplied or {}

    def read_initializer(self, proto: TensorProto) -> Array:
        if proto.name not in self.supplied:
            return self.read(proto)
        array = self.supplied[proto.name]
        dtype = dtypes.from_number(proto.data_type)
        if (dtypes.from_numpy(array.dtype), array.shape) != (dtype, tuple(proto.dims)):
            raise InvalidArgument(
                f'the initializer "{proto.name}" is {dtype}{list(proto.dims)}, and '
                f"{array.dtype}{list(array.shape)} was supplied"
            )
        # Copied, because a weight is read again whenever a new plan is compiled.
        return in_native_form(array.copy())

    def read(self, proto: TensorProto) -> Array:
        with _tensor_context(proto.name):
            if not proto.data_type:
                raise InvalidGraph("it has no element type")
            if proto.HasField("segment"):
                raise Unsupported("tensors in segments are not implemented")
            dtype, shape = dtypes.from_number(proto.data_type), _checked_shape(proto.dims)
            if dtype is dtypes.STRING:
                values = _read_strings(proto)
            elif proto.data_location == TensorProto.EXTERNAL or proto.HasField("raw_data"):
                values = _decode(self.read_bytes(proto), dtype, math.prod(shape))
            else:
                values = _read_typed_field(proto, dtype)
            _check_amount(values.size, math.prod(shape), "values", proto)
            return values.reshape(shape)

    def read_bytes(self, proto: TensorProto) -> Array:
        """The raw or external data, as the file packs it."""
        dtype = dtypes.from_number(proto.data_type)
        size = _packed_size(proto, dtype)
        if proto.data_location != TensorProto.EXTERNAL:
            data = np.frombuffer(proto.raw_data, np.uint8)
            _check_amount(data.size, size, "bytes", proto)
            return data
        entries = {entry.key: entry.value for entry in proto.external_data}
        location = entries.get("location")
        if not location or not isinstance(location, str):
            raise Fail("its external data has no location")
        offset, length = (_read_count(entries, key) for key in ("offset", "length"))
        if length or location == INLINE:
            _check_amount(length, size, "bytes", proto)
        return self.storage.read(location, offset, size, dtype.itemsize)

    def read_sparse(self, proto: SparseTensorProto) -> Array:
        values, indices = self.read(proto.values), self.read(proto.indices)
        with _tensor_context(proto.values.name):
            shape = _checked_shape(proto.dims)
            # An index is either a position in the flattened tensor, or a row of coordinates.
            sizes = shape if indices.ndim == 2 else (math.prod(shape),)
            expected = (values.size, len(shape)) if indices.ndim == 2 else (values.size,)
            if values.ndim != 1 or indices.shape != expected or indices.dtype.kind != "i":
                raise InvalidGraph(
                    f"indices of {indices.dtype}{list(indices.shape)} do not fit values of the "
                    f"shape {list(values.shape)} in a sparse tensor of the shape {list(shape)}"
                )
            coordinates = indices.reshape(values.size, len(sizes))
            dense = np.zeros(sizes, values.dtype)
            if ((coordinates < 0) | (coordinates >= np.array(sizes))).any():
                raise InvalidGraph(f"a sparse index is outside the shape {list(shape)}")
            if values.dtype == object:
                dense.fill("")
            dense[tuple(coordinates.T)] = values
            return dense.reshape(shape)


def read_tensor_file(storage: Storage) -> tuple[str, Array]:
    storage.stream.seek(0)
    try:
        proto = TensorProto.FromString(storage.stream.read())
    except DecodeError:
        raise InvalidProtobuf("this is not a serialised TensorProto") from None
    return proto.name, TensorReader(storage).read(proto)


def _tensor_context(name: str) -> AbstractContextManager[None]:
    return error_context(f'tensor "{name}"' if name else "tensor")


def _checked_shape(sizes: Sequence[int]) -> tuple[int, ...]:
    shape = tuple(sizes)
    if len(shape) > _MAX_AXES:
        raise Unsupported(f"it has {len(shape)} axes, and at most {_MAX_AXES} are supported")
    if min(shape, default=0) < 0 or math.prod(filter(None, shape)) >= 1 << 58:
        raise InvalidGraph(f"no tensor can have the shape {list(shape)}")
    return shape


def _packed_size(proto: TensorProto, dtype: DType) -> int:
    return (math.prod(proto.dims) * dtype.bits + 7) // 8


def _check_amount(found: int, needed: int, unit: str, proto: TensorProto) -> None:
    if found != needed:
        described = f"{dtypes.from_number(proto.data_type)}{list(proto.dims)}"
        raise InvalidGraph(f"{described} takes {needed:,} {unit}, and the model has {found:,}")


def _read_count(entries: Mapping[str, str], key: str) -> int:
    text = entries.get(key) or "0"
    if not (isinstance(text, str) and text.isascii() and text.isdigit() and len(text) < 20):
        raise Fail(f"the {key} of its external data is {text!r}, not a count of bytes")
    return int(text)


def _read_strings(proto: TensorProto) -> Array:
    try:
        return np.array([text.decode() for text in proto.string_data], object)
    except UnicodeDecodeError as error:
        raise InvalidGraph(f"the string {error.object[:40]!r} is not UTF-8") from None


def _read_typed_field(proto: TensorProto, dtype: DType) -> Array:
    field = helper.tensor_dtype_to_field(dtype.number)
    values = np.array(getattr(proto, field), _FIELD_TYPES[field])
    if dtype.kind is Kind.BOOL:
        return values != 0
    if dtype.kind is Kind.COMPLEX:
        _check_amount(values.size, 2 * math.prod(proto.dims), "parts", proto)
    if values.dtype.kind == "f":
        return values.view(dtype.numpy)
    # An integer field holds bit patterns: several to a byte where that fills the byte exactly.
    patterns = values.astype(f"u{dtype.itemsize}")
    if dtype.bits in (2, 4):
        _check_amount(patterns.size, _packed_size(proto, dtype), "bytes", proto)
        return _decode(patterns, dtype, math.prod(proto.dims))
    return (patterns & ((1 << dtype.bits) - 1)).view(dtype.numpy)


def _decode(data: Array, dtype: DType, count: int) -> Array:
    if dtype.kind is Kind.BOOL:
        return data != 0  # Generated code relies on a true byte being 1.
    return (_unpack(data, dtype.bits)[:count] if dtype.bits < 8 else data).view(dtype.numpy)


def _unpack(data: Array, bits: int) -> Array:
    """Split a stream of bits, least significant first, into one byte for each value."""
    group = math.lcm(bits, 8) // 8
    if data.size % group:
        data = np.pad(data, (0, -data.size % group))
    rows = data.reshape(-1, group)
    values = np.empty((len(rows), group * 8 // bits), np.uint8)
    for column in range(values.shape[1]):
        byte, shift = divmod(column * bits, 8)
        part = rows[:, byte] >> shift
        if shift + bits > 8:
            part |= rows[:, byte + 1] << (8 - shift)
        values[:, column] = part & ((1 << bits) - 1)
    return values.reshape(-1)

"""Writes replies as JSON: compact, with sorted keys, and null for NaN and the infinities."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import orjson

from onnxjit.base import dtypes
from onnxjit.base.dtypes import Array, Kind
from onnxjit.serve.errors import RequestError

_OPTIONS = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_SORT_KEYS
# The encoder holds the GIL, so larger arrays are written in chunks of this many elements.
_CHUNK_ELEMENTS = 1 << 15
# Below this many elements, Python objects are the quicker way.
_MAX_LISTED_ELEMENTS = 16
_PLAIN_TYPES = frozenset(map(np.dtype, "fdbhilBHIL?"))


def dumps(document: Any) -> bytes:
    return orjson.dumps(document, option=_OPTIONS)


def dump_error(error: RequestError) -> bytes:
    return dumps({"error": describe(error), "error_type": error.error_type})


def describe(error: Exception) -> str:
    """The message of `error`, without the lone surrogates that UTF-8 cannot carry."""
    return str(error).encode(errors="backslashreplace").decode()


def encodable(value: Any) -> Any:
    """Prepare an output of a model for `dumps`."""
    if isinstance(value, np.ndarray):
        if 0 < value.size <= _MAX_LISTED_ELEMENTS and value.dtype in _PLAIN_TYPES:
            return value.tolist()
        return _encodable_array(value)
    if isinstance(value, list):
        return [encodable(element) for element in value]
    if isinstance(value, dict):
        return {str(key): encodable(element) for key, element in value.items()}
    return value


def _encodable_array(array: Array) -> Any:
    if array.size > _CHUNK_ELEMENTS:
        rows_per_chunk = _CHUNK_ELEMENTS // (array.size // len(array))
        if rows_per_chunk == 0:
            return [_encodable_array(row) for row in array]
        chunks = (
            _encodable_array(array[at : at + rows_per_chunk])
            for at in range(0, len(array), rows_per_chunk)
        )
        return orjson.Fragment(b"[%b]" % b",".join([dumps(chunk)[1:-1] for chunk in chunks]))
    dtype = dtypes.from_numpy(array.dtype)
    if dtype.kind is Kind.COMPLEX:
        pair = np.frompyfunc(lambda number: {"imag": number.imag, "real": number.real}, 1, 1)
        return np.asarray(pair(array.astype(object)), object).tolist()
    if dtype.is_float:
        # Clients get the exact value, and not the shortest text that rounds to it.
        with np.errstate(invalid="ignore"):
            array = array.astype(np.float64, order="C", copy=False)
    elif dtype.is_narrow:
        array = array.astype(np.int8)
    if dtype.kind is Kind.STRING or array.ndim == 0:
        return array.tolist()
    return orjson.Fragment(dumps(np.ascontiguousarray(array)))


def output_bytes(value: Any) -> int:
    """The bytes of the tensors in an output. An empty row counts as an element."""
    if isinstance(value, np.ndarray):
        return value.nbytes or value.itemsize * math.prod(value.shape[: value.shape.index(0)])
    if isinstance(value, list | dict):
        return sum(map(output_bytes, value.values() if isinstance(value, dict) else value))
    return 8

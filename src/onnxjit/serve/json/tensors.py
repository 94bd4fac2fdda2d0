"""Turns the values of a parsed request into what a model takes."""

from __future__ import annotations

import contextvars
import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from onnxjit import ValueType
from onnxjit.base import dtypes
from onnxjit.base.dtypes import BOOL, STRING, Array, DType
from onnxjit.serve.errors import BadRequest, LegacyClientError, brief

_ARRAY_TYPES = (list, np.ndarray)
_NUMBER_TYPES = frozenset([int, float, bool])
_LEAF_TYPES = {dtype: _NUMBER_TYPES for dtype in dtypes.ALL if dtype.is_float or dtype.is_integer}
_LEAF_TYPES |= {BOOL: frozenset([bool]), STRING: frozenset([str])}
_WIDE_FLOATS = frozenset([dtypes.FLOAT32, dtypes.FLOAT64])
_OBJECT = np.dtype(object)
_JSON_NAMES = {bool: "true or false", str: "a string", dict: "an object", type(None): "null"}
# NumPy keeps these settings in the context. Copying one is much quicker than making them anew.
with np.errstate(over="raise", invalid="ignore"):
    _RAISE_ON_OVERFLOW = contextvars.copy_context()


def decode_inputs(
    data: Any, inputs: Mapping[str, ValueType], overridable: Mapping[str, ValueType]
) -> dict[str, Any]:
    """Read the inputs of the sessions API, whose shapes follow from their nesting."""
    return _RAISE_ON_OVERFLOW.copy().run(_decode_inputs, data, inputs, overridable)


def _decode_inputs(
    data: Any, inputs: Mapping[str, ValueType], overridable: Mapping[str, ValueType]
) -> dict[str, Any]:
    if type(data) is not dict:
        raise BadRequest("Top-level JSON dataset is not object")
    feed = {}
    for name, declared in inputs.items():
        decode = _decode_tensor if declared.kind == "tensor" else _decode
        feed[name] = decode(name, data.get(name), declared)
    for name, declared in overridable.items():
        if name in data:
            feed[name] = _decode(name, data[name], declared)
    return feed


def _decode(name: str, value: Any, declared: ValueType) -> Any:
    if declared.kind == "tensor":
        return _decode_tensor(name, value, declared)
    element = declared.element
    if element is None:
        raise BadRequest(f"Not supported type: {declared}")
    if declared.kind == "optional":
        return None if value is None else _decode(name, value, element)
    if declared.kind == "map":
        return _decode_map(name, value, declared.dtype, element)
    if type(value) not in _ARRAY_TYPES:
        raise BadRequest(f"Input {name} is not array")
    # The elements of a sequence need not have the declared shape.
    element = ValueType(element.kind, element.dtype, None, element.element)
    elements = value.tolist() if type(value) is np.ndarray and value.ndim == 1 else value
    return [_decode(name, each, element) for each in elements]


def _decode_map(name: str, value: Any, keys: DType | None, element: ValueType) -> dict[Any, Any]:
    if type(value) is not dict:
        raise BadRequest(f"Input {name} is not object")
    scalar = ValueType("tensor", element.dtype, ())
    values = [_decode_tensor(name, each, scalar).item() for each in value.values()]
    if keys is STRING:
        return dict(zip(value, values, strict=True))
    for key in value:
        if not re.fullmatch(r"-?[0-9]{1,19}", key):
            raise BadRequest(f"Input {name} has the key {brief(key)}, which is not an integer")
    return dict(zip(map(int, value), values, strict=True))


def _decode_tensor(name: str, value: Any, declared: ValueType) -> Array:
    shape, dtype = declared.shape, declared.dtype
    if dtype is None:
        raise BadRequest(f"Not supported type: {declared}")
    if type(value) not in _ARRAY_TYPES and (shape or value is None or type(value) is dict):
        raise BadRequest(f"Input {name} is not array")
    array = _to_array(name, value, dtype)
    if shape is None or array.ndim == len(shape):
        return array
    return array.reshape(_fit_rank(name, array.shape, shape, dtype))


def _fit_rank(
    name: str, found: tuple[int, ...], declared: tuple[int | str | None, ...], dtype: DType
) -> tuple[int, ...]:
    rank, count = len(declared), math.prod(found)
    if len(found) > rank and math.prod(found[:rank]) == count:
        return found[:rank]
    if len(found) < rank and count == 0:
        # Nothing can be nested in an empty array, so the declared sizes stand.
        return (*found, *(size if type(size) is int else 0 for size in declared[len(found) :]))
    if len(found) < rank <= 2 * len(found) + 1:
        fixed = [size for size in declared if type(size) is int]
        if dtype is BOOL and len(found) == 1 and len(fixed) >= rank - 1 and all(fixed):
            free = count // math.prod(fixed)
            filled = tuple(size if type(size) is int else free for size in declared)
            if math.prod(filled) == count:
                return filled
        return (*found, *(1,) * (rank - len(found)))
    raise BadRequest(f"Input {name} has tensor rank {len(found)} but the model expects rank {rank}")


def decode_elements(name: str, value: Any, dtype: DType) -> Array:
    """Read evenly nested JSON arrays, or numbers of a wider type, as `dtype`."""
    return _RAISE_ON_OVERFLOW.copy().run(_to_array, name, value, dtype)


def _to_array(name: str, value: Any, dtype: DType) -> Array:
    allowed = _LEAF_TYPES.get(dtype)
    if allowed is None:
        raise BadRequest(f"Not supported type: {dtype.server_name}")
    if type(value) is np.ndarray and allowed is _NUMBER_TYPES:
        return _cast(name, value, dtype)
    try:
        leaves = np.array(value, _OBJECT)
    except ValueError:
        raise _ragged(name) from None
    # `flat` is the quickest iterator, and takes no more than 32 axes.
    if not allowed.issuperset(map(type, leaves.ravel().flat)):
        raise _wrong_leaf(name, leaves.ravel().tolist(), allowed)
    return _cast(name, leaves, dtype) if allowed is _NUMBER_TYPES else leaves.astype(dtype.numpy)


def _ragged(name: str) -> BadRequest:
    return BadRequest(f"Input {name} is ragged: arrays at one depth must have one length")


def _wrong_leaf(name: str, leaves: list[Any], allowed: frozenset[type]) -> Exception:
    if any(type(leaf) is list for leaf in leaves):
        return _ragged(name)
    leaf = next(leaf for leaf in leaves if type(leaf) not in allowed)
    wanted = "a number" if float in allowed else _JSON_NAMES[next(iter(allowed))]
    found = _JSON_NAMES.get(type(leaf), "a number")
    shown = "" if leaf is None else f" ({brief(leaf)})"
    return LegacyClientError(f"Input {name} holds {found}{shown} where it needs {wanted}")


def _cast(name: str, numbers: Array, dtype: DType) -> Array:
    """Convert numbers of any type, Python's included. Overflow must be set to raise."""
    if dtype in _WIDE_FLOATS:
        try:
            return numbers.astype(dtype.numpy, copy=False)
        except FloatingPointError:
            pass  # The slower way finds the value.
    if dtype.is_integer:
        wrong = (numbers < dtype.lowest) | (numbers > dtype.highest)
        if not np.any(wrong):
            result = numbers.astype(np.int8 if dtype.is_narrow else dtype.numpy)
            wrong = result != numbers
            if not np.any(wrong):
                return result.astype(dtype.numpy, copy=False)
    else:
        result, wrong = _round(numbers.astype(np.float64), dtype)
        if not np.any(wrong):
            return result
    value = numbers.ravel()[np.flatnonzero(wrong)[:1]].tolist()[0]
    raise BadRequest(f"Input {name} holds {value}, which does not fit {dtype.server_name}")


@np.errstate(over="ignore", invalid="ignore")
def _round(numbers: Array, dtype: DType) -> tuple[Array, Array]:
    """Round by way of float32. Also tell which values are out of range."""
    result = numbers.astype(np.float32).astype(dtype.numpy)
    wrong = ~np.isfinite(result)
    if dtype.bits < 8:
        # These types have no infinity, and saturate.
        wrong = np.abs(numbers) > float(np.float32(1e30).astype(dtype.numpy))
    return result, wrong

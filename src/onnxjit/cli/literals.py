"""Gives a JSON value the type of an input, where NumPy would change it without a word."""

from __future__ import annotations

import json
import math
from typing import Any

import numpy as np

from onnxjit.base.dtypes import STRING, Array, DType
from onnxjit.base.signature import ValueType
from onnxjit.cli import scalars
from onnxjit.tools.scoring import narrowed

_EXACT_FLOATS = 2**53


def typed(value: Any, declared: ValueType) -> Any:
    """Raises a ValueError for an element that does not fit. The API judges the structure."""
    dtype, element = declared.dtype, declared.element
    if isinstance(value, np.ndarray):
        return value
    match declared.kind, value:
        case "tensor", _ if dtype:
            return _tensor(value, dtype)
        case "optional", _ if element and value is not None:
            return typed(value, element)
        case "seq", list() if element:
            return [typed(each, element) for each in value]
        case "map", [dict() as only]:
            return typed(only, declared)
        case "map", dict() if dtype and element and element.dtype:
            keys = _tensor(list(value), dtype).tolist()
            if len(set(keys)) < len(keys):
                raise ValueError(f"two of the keys {list(value)} are the same number")
            entries = _tensor(list(value.values()), element.dtype).tolist()
            return dict(zip(keys, entries, strict=True))
    return value


def _tensor(value: Any, dtype: DType) -> Array:
    nested = np.array(value, object)
    elements = [_element(each, dtype) for each in nested.ravel()]
    if not dtype.is_float:
        return np.array(elements, dtype.numpy).reshape(nested.shape)
    return narrowed(np.array(elements, np.float64), dtype.numpy).reshape(nested.shape)


def _element(value: Any, dtype: DType) -> Any:
    if isinstance(value, list):
        raise ValueError("its lists differ in length")
    if value is None or isinstance(value, dict):
        raise ValueError(f"it holds {value}")
    if dtype is STRING:
        # The spelling of any other value is lost by now: 1.10 would become "1.1".
        if type(value) not in (str, int):
            raise ValueError(f"it holds {json.dumps(value)}; put text in double quotes")
        return str(value)
    if isinstance(value, str):
        return scalars.parse(value, dtype)
    if math.isinf(value):
        raise ValueError(f"it holds a number that is too large for {dtype}")
    if dtype.numpy.kind == "c" or dtype.is_float:
        return value
    if value != int(value) or not dtype.lowest <= value <= dtype.highest:
        raise ValueError(f"it holds {value}")
    if isinstance(value, float) and abs(value) >= _EXACT_FLOATS:
        raise ValueError(f"{value} has lost digits; write it without a point or an exponent")
    return int(value)

"""Translates type names such as `tensor(float)`."""

import importlib
from typing import Any

from onnxjit.base import dtypes

_BY_NAME = {dtype.tensor_type: dtype for dtype in dtypes.ALL}


def _look_up(ort_type: str) -> dtypes.DType:
    if ort_type not in _BY_NAME:
        raise ValueError(f"{ort_type} is not a type of tensor")
    return _BY_NAME[ort_type]


class TypeHelper:
    @staticmethod
    def ort_type_to_onnx_type(ort_type: str) -> int:
        return _look_up(ort_type).number

    @staticmethod
    def ort_type_to_numpy_type(ort_type: str) -> Any:
        return _look_up(ort_type).numpy.type

    @staticmethod
    def ort_type_to_torch_type(ort_type: str) -> Any:
        found = getattr(importlib.import_module("torch"), _look_up(ort_type).numpy_name, None)
        if found is None:
            raise ValueError(f"torch has no type for {ort_type}")
        return found

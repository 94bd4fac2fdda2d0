"""Tensors as protobuf messages, the form in which ONNX keeps test data."""

from __future__ import annotations

from onnxjit.base.dtypes import Array
from onnxjit.base.errors import OnnxJitError
from onnxjit.frontend.load.storage import Storage

__all__ = ["read_tensor", "serialize_tensor"]


def read_tensor(path: str) -> tuple[str, Array]:
    """Return the tensor's name, which may be empty, and its values."""
    from onnxjit.frontend.load import tensors

    try:
        with Storage(path) as storage:
            return tensors.read_tensor_file(storage)
    except OnnxJitError as error:
        raise error.within(path) from None


def serialize_tensor(name: str, array: Array) -> bytes:
    """The contents of a .pb file that holds `array` under `name`."""
    from onnxjit.frontend.load import writer

    return writer.serialize_tensor(name, array)

"""DLPack, for memory on the host and on a GPU.

NumPy makes and consumes the capsules, with deleters that are safe on any thread. It handles only
host memory, so a GPU's tensor is relabelled on the way, and NumPy's array of it is never read.
"""

from __future__ import annotations

import contextlib
import ctypes
from typing import Any

import numpy as np

from onnxjit.base import dtypes
from onnxjit.base.dtypes import Array
from onnxjit.base.errors import InvalidArgument
from onnxjit.runtime import memory
from onnxjit.runtime.devices import DeviceArray
from onnxjit.runtime.native import python_function

HOST, CUDA = 1, 2
_UNSIGNED, _BFLOAT = 1, 4
_LEGACY_DEFAULT_STREAM = 1
# In a versioned tensor, the version, the manager, the deleter and the flags come first.
_HEADER_BYTES = {b"dltensor": 0, b"dltensor_versioned": 32}
_FLAGS_OFFSET, _READ_ONLY = 24, 1
_NUMPY_HAS_VERSIONS = np.lib.NumpyVersion(np.__version__) >= "2.1.0"
_name_of = python_function("PyCapsule_GetName", ctypes.c_char_p, ctypes.py_object)
_pointer_of = python_function(
    "PyCapsule_GetPointer", ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p
)


class Head(ctypes.Structure):
    """The first fields of a DLTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
    )


def _unused_name(capsule: Any) -> bytes:
    name = _name_of(capsule) if type(capsule).__name__ == "PyCapsule" else None
    if name not in _HEADER_BYTES:
        raise InvalidArgument(f"expected a DLPack capsule that is unused, and got {capsule!r:.80}")
    return name


def head(capsule: Any) -> Head:
    name = _unused_name(capsule)
    return Head.from_address(_pointer_of(capsule, name) + _HEADER_BYTES[name])


class Capsule:
    """Gives a bare capsule the protocol that NumPy asks for."""

    def __init__(self, capsule: Any) -> None:
        self._capsule = capsule

    def __dlpack__(self, **keywords: Any) -> Any:
        return self._capsule


def is_on_gpu(data: Any) -> bool:
    if hasattr(data, "__dlpack_device__"):
        return data.__dlpack_device__()[0] == CUDA
    return not hasattr(data, "__dlpack__") and head(data).device_type == CUDA


class _Writable:
    """Shows NumPy the memory at an address, which stays valid while `owner` lives."""

    def __init__(self, owner: Any, address: int, dtype: Any, strides: Any = None) -> None:
        self.owner = owner
        self.__array_interface__ = {
            "version": 3,
            "data": (address, False),
            "shape": owner.shape,
            "strides": strides,
            "typestr": dtype.str,
        }


def _capsule_of(producer: Any, max_version: Any) -> Any:
    """Any consumer must take a capsule without a version, which is all that NumPy 2.0 knows."""
    if max_version and _NUMPY_HAS_VERSIONS:
        with contextlib.suppress(TypeError):  # The protocol's sign of an older producer.
            return producer.__dlpack__(max_version=max_version)
    return producer.__dlpack__()


def consume_on_host(data: Any) -> Array:
    """Writable unless the producer forbids it. NumPy alone makes many such arrays read-only."""
    capsule = _capsule_of(data, (1, 0)) if hasattr(data, "__dlpack__") else data
    header_bytes = _HEADER_BYTES[name := _unused_name(capsule)]
    flags = ctypes.c_uint64.from_address(_pointer_of(capsule, name) + _FLAGS_OFFSET)
    is_read_only = header_bytes and flags.value & _READ_ONLY
    view = np.from_dlpack(Capsule(capsule))
    if is_read_only or view.flags.writeable:
        return view
    return np.asarray(_Writable(view, memory.address(view), view.dtype, view.strides))


def export(
    array: DeviceArray, *, max_version: Any = None, dl_device: Any = None, copy: Any = None
) -> Any:
    if dl_device is not None and dl_device[0] == HOST and copy is not False:
        return _capsule_of(array.to_host(), max_version)
    if copy or (dl_device is not None and tuple(dl_device) != (CUDA, array.device_id)):
        raise BufferError(f"{array} can be shared where it is, or copied to the host")
    is_bfloat = array.dtype.name == dtypes.BFLOAT16.numpy_name
    if not is_bfloat and array.dtype.isbuiltin != 1:
        raise BufferError(f"{array} cannot be shared through DLPack, because of its type")
    disguise = _Writable(array, array.address, np.dtype(np.uint16) if is_bfloat else array.dtype)
    capsule = _capsule_of(np.asarray(disguise), max_version)
    tensor = head(capsule)
    tensor.device_type, tensor.device_id = CUDA, array.device_id
    if is_bfloat:
        tensor.code = _BFLOAT
    return capsule


def consume(data: Any) -> tuple[int, int, tuple[int, ...], Any, object]:
    """The device, address, shape and type of a tensor on a GPU, and what keeps it alive."""
    # The producer orders its work before that stream, and every use of ours waits for it.
    capsule = (
        data.__dlpack__(stream=_LEGACY_DEFAULT_STREAM) if hasattr(data, "__dlpack__") else data
    )
    tensor = head(capsule)
    device_id, code = tensor.device_id, tensor.code
    is_bfloat = (code, tensor.bits) == (_BFLOAT, 16)
    tensor.device_type, tensor.code = HOST, _UNSIGNED if is_bfloat else code
    try:
        # No variable holds the array: a traceback that printed it would read it.
        address, is_dense, shape, dtype, owner = _unwrap(np.from_dlpack(Capsule(capsule)))
    finally:
        tensor.device_type, tensor.code = CUDA, code
    if not is_dense:
        raise InvalidArgument("a tensor on a GPU must be contiguous, in row-major order")
    dtype = dtypes.BFLOAT16 if is_bfloat else dtypes.from_numpy(dtype)
    return device_id, address, shape, dtype.numpy, owner


def _unwrap(view: Any) -> tuple[int, bool, tuple[int, ...], Any, object]:
    return memory.address(view), view.flags.c_contiguous, view.shape, view.dtype, view.base

"""A value that stays where it is between runs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from onnxjit.base import dtypes
from onnxjit.base.dtypes import Array, DType
from onnxjit.base.errors import InvalidArgument, Unsupported
from onnxjit.runtime import memory
from onnxjit.runtime.devices import DeviceArray, on_host
from onnxjit.runtime.values import in_native_form

if TYPE_CHECKING:
    from onnxjit.backends.cuda.device.arrays import CudaArray


class OrtValue:
    """Wraps an array, on the host or on a GPU. An output may also be a list, a dict or None.

    The methods that describe a tensor raise `RuntimeError` for those other values.
    """

    def __init__(self, value: Any) -> None:
        """Wrap `value` as it is. The class methods make tensors from other sources."""
        self.value = value

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Array, /, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        """Share a C-contiguous array's memory on "cpu". Any other array, or device, gets a copy.

        `device_id` chooses the GPU for "cuda". `vendor_id` has no effect.
        """
        if not isinstance(numpy_obj, np.ndarray):
            raise RuntimeError(f"expected a NumPy array, and got {type(numpy_obj).__name__}")
        dtype = dtypes.from_numpy(numpy_obj.dtype)
        if not is_cuda(device_type):
            return cls(np.asarray(numpy_obj, order="C"))
        array = cuda_array().zeros(device_id, numpy_obj.shape, dtype.numpy)
        array.copy_from(in_native_form(numpy_obj))
        return cls(array)

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, /, onnx_element_type: int) -> OrtValue:
        """Read the bits of `data` as another type of the same width, such as bfloat16."""
        dtype = dtypes.from_number(onnx_element_type)
        if dtype.bits != data.itemsize * 8 or dtypes.STRING.numpy in (dtype.numpy, data.dtype):
            raise InvalidArgument(f"an array of {data.dtype} cannot be read as {dtype}")
        return cls(np.asarray(data, order="C").view(dtype.numpy))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: Any,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> OrtValue:
        """Allocate zeros on "cpu" or "cuda".

        `element_type` is a NumPy type or an ONNX type number, other than that of strings.
        """
        dtype = numeric_type(element_type).numpy
        if is_cuda(device_type):
            return cls(cuda_array().zeros(device_id, shape, dtype))
        return cls(np.zeros(shape, dtype))

    @classmethod
    def from_dlpack(cls, data: Any, /, is_bool_tensor: bool = False) -> OrtValue:
        """Share the memory of a DLPack capsule, or of an object with `__dlpack__`.

        With `is_bool_tensor`, its bytes are read as truth values.
        """
        from onnxjit.backends.cuda.device import dlpack

        if dlpack.is_on_gpu(data):
            return cls(cuda_array().from_dlpack(data, is_bool=is_bool_tensor))
        array = dlpack.consume_on_host(data)
        return cls.ortvalue_from_numpy(array.view(bool) if is_bool_tensor else array)

    def __dlpack__(self, **keywords: Any) -> Any:
        return self._tensor().__dlpack__(**keywords)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._tensor().__dlpack_device__()

    def to_dlpack(self) -> Any:
        """Return a DLPack capsule that shares the tensor's memory."""
        return self.__dlpack__()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False and isinstance(self.value, DeviceArray):
            raise ValueError("a value on a GPU can reach NumPy only as a copy")
        return np.array(self.numpy(), dtype, copy=copy)

    def numpy(self) -> Array:
        """The array itself, or a copy of one that is on a GPU."""
        return on_host(self._tensor())

    def _tensor(self) -> Any:
        if not self.is_tensor():
            raise RuntimeError(f"this value is a {type(self.value).__name__}, not a tensor")
        return self.value

    def shape(self) -> list[int]:
        """The size of each of the tensor's axes."""
        return list(self._tensor().shape)

    def element_type(self) -> int:
        """The ONNX number of the tensor's element type, as in `onnx.TensorProto.FLOAT`."""
        return dtypes.from_numpy(self._tensor().dtype).number

    def data_type(self) -> str:
        """Such as `tensor(float)`, or `seq(tensor(float))` for a list that is not empty."""
        if self.is_tensor_sequence() and self.value:
            return f"seq({OrtValue(self.value[0]).data_type()})"
        return dtypes.from_numpy(self._tensor().dtype).tensor_type

    def data_ptr(self) -> int:
        """The address of the tensor's first element, on its own device."""
        tensor = self._tensor()
        return tensor.address if isinstance(tensor, DeviceArray) else memory.address(tensor)

    def tensor_size_in_bytes(self) -> int:
        """The bytes that the tensor's elements occupy."""
        return self._tensor().nbytes

    def device_name(self) -> str:
        """Where the value lies: "cpu" or "cuda"."""
        return "cuda" if isinstance(self.value, DeviceArray) else "cpu"

    def has_value(self) -> bool:
        """False for an empty optional, and for a bound output that no run has made yet."""
        return self.value is not None

    def is_tensor(self) -> bool:
        """Whether it holds an array, on the host or on a GPU."""
        return isinstance(self.value, np.ndarray | DeviceArray)

    def is_sparse_tensor(self) -> bool:
        """Always False: every tensor is dense."""
        return False

    def is_tensor_sequence(self) -> bool:
        """Whether it holds a list of arrays, which may be empty."""
        return isinstance(self.value, list) and all(isinstance(x, np.ndarray) for x in self.value)

    def update_inplace(self, data: Array | OrtValue) -> None:
        """Overwrite the elements from any device, keeping the address and the shape.

        Raises `RuntimeError` unless `data` has the same element type and as many elements.
        """
        target = self._tensor()
        source = data._tensor() if isinstance(data, OrtValue) else np.asarray(data)
        if (source.dtype, source.size) != (target.dtype, target.size):
            raise RuntimeError(
                f"cannot copy {source.dtype}{list(source.shape)} into {target.dtype}{self.shape()}"
            )
        if isinstance(target, DeviceArray):
            target.copy_from(source)
        else:
            target[...] = on_host(source).reshape(target.shape)


def is_cuda(device_type: str) -> bool:
    if device_type.lower() not in ("cpu", "cuda", "gpu"):
        raise Unsupported(f'values live on "cpu" or "cuda", and "{device_type}" was asked for')
    return device_type.lower() != "cpu"


def cuda_array() -> type[CudaArray]:
    from onnxjit.backends.cuda.device.arrays import CudaArray

    return CudaArray


def numeric_type(element_type: Any) -> DType:
    """The element type that a NumPy type or an ONNX type number names."""
    is_number = isinstance(element_type, int)
    dtype = (
        dtypes.from_number(element_type) if is_number else dtypes.from_numpy(np.dtype(element_type))
    )
    if dtype is dtypes.STRING:
        raise RuntimeError("strings cannot live in a raw buffer")
    return dtype

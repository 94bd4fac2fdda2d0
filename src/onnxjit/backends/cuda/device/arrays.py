"""Tensors in a GPU's memory. Each copy follows the default stream's work, and is waited for."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxjit.backends.cuda.device import dlpack, driver
from onnxjit.backends.cuda.device.driver import DEFAULT_STREAM, Device
from onnxjit.backends.cuda.device.memory import MemoryPool
from onnxjit.base.dtypes import Array
from onnxjit.base.errors import EPFail, InvalidArgument
from onnxjit.runtime import memory
from onnxjit.runtime.devices import DeviceArray


class CudaArray(DeviceArray):
    def __init__(
        self, device: Device, address: int, shape: Sequence[int], dtype: Any, owner: object = None
    ) -> None:
        """The memory stays valid while `owner` lives."""
        self._device, self.device_id, self._owner = device, device.number, owner
        self.address, self.shape, self.dtype = address, tuple(shape), dtype

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)} on GPU {self.device_id}"

    @staticmethod
    def empty(
        pool: MemoryPool, shape: Sequence[int], dtype: Any, *, may_grow: bool = False
    ) -> CudaArray:
        with pool.device:
            block = pool.allocate(math.prod(shape) * dtype.itemsize, may_grow=may_grow)
        return CudaArray(pool.device, block.address, shape, dtype, block)

    @staticmethod
    def zeros(device_id: int, shape: Sequence[int], dtype: Any) -> CudaArray:
        """In memory of its own, which goes back to the driver with it."""
        if dtype.hasobject:
            raise InvalidArgument("strings cannot live on a GPU")
        shape = [*map(operator.index, shape)]
        if min(shape, default=0) < 0:
            raise InvalidArgument(f"no tensor can have the shape {shape}")
        array = CudaArray.empty(MemoryPool(driver.device(device_id)), shape, dtype)
        array._transfer("cuMemsetD8Async", array.address, 0)
        return array

    @staticmethod
    def at(
        device_id: int, address: int, shape: Sequence[int], dtype: Any, owner: object = None
    ) -> CudaArray:
        """Memory that another library has allocated."""
        array = CudaArray(driver.device(device_id), address, shape, dtype, owner)
        if array.size and _device_of(address, array._device) != device_id:
            raise InvalidArgument(
                f"the address {address:#x} is not in the memory of GPU {device_id}"
            )
        return array

    @staticmethod
    def from_dlpack(data: Any, *, is_bool: bool = False) -> CudaArray:
        array = CudaArray.at(*dlpack.consume(data))
        if is_bool:
            if array.dtype.itemsize != 1:
                raise InvalidArgument(f"{array} cannot be read as bool")
            array.dtype = np.dtype(bool)
        return array

    def __dlpack__(self, *, stream: Any = None, **keywords: Any) -> Any:
        """No work of ours is ever pending, so the consumer's `stream` need not wait."""
        return dlpack.export(self, **keywords)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA, self.device_id

    def synchronize(self) -> None:
        self._device.synchronize()

    def to_host(self) -> Array:
        array = np.empty(self.shape, self.dtype)
        self._transfer("cuMemcpyDtoHAsync", memory.address(array), self.address)
        return array

    def copy_from(self, source: Array | DeviceArray) -> None:
        assert (source.dtype, source.size) == (self.dtype, self.size)
        if isinstance(source, DeviceArray):
            if source.device_id == self.device_id and not self.overlaps(source):
                self._transfer("cuMemcpyDtoDAsync", self.address, source.address)
                return
            source = source.to_host()
        source = np.asarray(source, order="C")
        self._transfer("cuMemcpyHtoDAsync", self.address, memory.address(source))

    def _transfer(self, function: str, target: int, source: int) -> None:
        if self.size:
            with self._device:
                driver.call(function, target, source, self.nbytes, DEFAULT_STREAM)
                driver.call("cuStreamSynchronize", DEFAULT_STREAM)


def _device_of(address: int, device: Device) -> int | None:
    attribute = driver.api().CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    with device:
        try:
            return int(driver.call("cuPointerGetAttribute", attribute, address))
        except EPFail:
            return None

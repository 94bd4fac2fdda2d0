"""Tensors in a GPU's memory, as the engine and the API see them without loading a back end."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from onnxjit.base.dtypes import Array


class DeviceArray:
    """Dense and row-major. It is no `ABC`, since each run makes many `isinstance` tests."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    device_id: int
    address: int

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def overlaps(self, other: object) -> bool:
        if not isinstance(other, DeviceArray):
            return False
        ends = (self.address + self.nbytes, other.address + other.nbytes)
        return max(self.address, other.address) < min(ends)

    def to_host(self) -> Array:
        """A copy."""
        raise NotImplementedError

    def copy_from(self, source: Array | DeviceArray) -> None:
        """Overwrite the elements with as many of the same type."""
        raise NotImplementedError

    def synchronize(self) -> None:
        """Wait for all work on its device, whoever has started it."""
        raise NotImplementedError

    def __dlpack__(self, **keywords: Any) -> Any:
        raise NotImplementedError

    def __dlpack_device__(self) -> tuple[int, int]:
        raise NotImplementedError


# Where a result should go. A segment that cannot write into the given array makes a new one.
Destination = Literal["host", "device"] | DeviceArray


def on_host(value: Any) -> Any:
    return value.to_host() if isinstance(value, DeviceArray) else value


class DeviceValues(dict[Any, Any]):
    """The values of a run that uses a GPU. One stays there until a host segment reads it."""

    def __init__(self, values: Mapping[Any, Any], destinations: Mapping[int, Destination]) -> None:
        super().__init__(values)
        self.destinations = destinations
        self._copies: dict[Any, tuple[DeviceArray, Array]] = {}

    def __getitem__(self, slot: Any) -> Any:
        value = super().__getitem__(slot)
        if not isinstance(value, DeviceArray):
            return value
        if self._copies.get(slot, (None,))[0] is not value:
            self._copies[slot] = value, value.to_host()
        return self._copies[slot][1]

    def __delitem__(self, slot: Any) -> None:
        super().__delitem__(slot)
        self._copies.pop(slot, None)

    def get(self, slot: Any, default: Any = None) -> Any:
        return self[slot] if slot in self else default  # noqa: SIM401

"""The CUDA driver, through NVIDIA's `cuda-bindings`. Handles and addresses are plain ints."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

from onnxjit.base.errors import EPFail, InvalidArgument

# The stream that PyTorch and CuPy use unless they are told otherwise.
DEFAULT_STREAM = 1
_OLDEST_DRIVER, _OLDEST_GPU = 12, (7, 5)


class Unavailable(EPFail):
    """This machine lacks a package, a library, the driver or a GPU."""


class NotInstalled(Unavailable):
    """The `cuda` extra is missing."""


class OutOfMemory(EPFail):
    pass


def api() -> Any:
    """The module of the driver's functions."""
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise NotInstalled(
            "NVIDIA's Python packages are not installed: `pip install onnxjit[cuda13]`, or "
            "`[cuda12]` for a driver older than 580"
        ) from error
    return driver


@cache
def _function(name: str) -> Callable[..., Any]:
    return getattr(api(), name)


def call(name: str, *arguments: Any) -> Any:
    """Returns the function's first result, if it has one."""
    status, *results = _function(name)(*arguments)
    if not status:
        return results[0] if results else None
    if status.name == "CUDA_ERROR_OUT_OF_MEMORY":
        raise OutOfMemory(f"out of GPU memory in {name}")
    raise EPFail(f"{name} failed with {status.name}")


def count_devices() -> int:
    """Start the driver. Raises `Unavailable` unless there is a GPU."""
    try:
        call("cuInit", 0)
    except NotInstalled:
        raise
    except EPFail as error:
        raise Unavailable(f"the NVIDIA driver has no GPU to offer: {error.detail}") from None
    except RuntimeError as error:
        raise Unavailable(f"no NVIDIA driver was found: {error}") from None
    major, _ = version()
    if major < _OLDEST_DRIVER:
        raise Unavailable(f"the NVIDIA driver is for CUDA {major}, and 12 is the oldest")
    return call("cuDeviceGetCount")


def version() -> tuple[int, int]:
    """The newest CUDA that the driver supports."""
    return split_version(call("cuDriverGetVersion"))


def split_version(number: int) -> tuple[int, int]:
    """NVIDIA writes 12.8 as 12080."""
    return number // 1000, number % 1000 // 10


def usable_capability(number: int) -> tuple[int, int]:
    """The compute capability of a GPU. Raises `Unavailable` if that is too low."""
    handle, attributes = call("cuDeviceGet", number), api().CUdevice_attribute
    major, minor = (
        call("cuDeviceGetAttribute", attribute, handle)
        for attribute in (
            attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
            attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
        )
    )
    if (major, minor) < _OLDEST_GPU:
        raise Unavailable(
            f"GPU {number} has compute capability {major}.{minor}, and 7.5 is the oldest"
        )
    return major, minor


class _Capturing(threading.local):
    # While this thread captures a graph: the releases that must wait until it has finished.
    waiting: list[Callable[[], None]] | None = None


_capturing = _Capturing()


class Device:
    """One GPU, in the context that all libraries of a process share. `with` makes that current."""

    def __init__(self, number: int) -> None:
        count = count_devices()
        if not 0 <= number < count:
            raise InvalidArgument(
                f"there is no GPU with the device_id {number}: the driver shows {count}, "
                "numbered from 0"
            )
        self.number, self._process = number, os.getpid()
        self.capability = usable_capability(number)
        self._context = call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", number))
        # Waiting for the whole device, as cuDNN's search may, would spoil a capture.
        self.undisturbed = threading.Lock()

    def __enter__(self) -> None:
        if os.getpid() != self._process:
            raise EPFail("CUDA cannot be used after a fork: start processes with 'spawn'")
        call("cuCtxPushCurrent", self._context)

    def __exit__(self, *_: object) -> None:
        call("cuCtxPopCurrent")

    def synchronize(self) -> None:
        """Wait for every stream."""
        with self, self.undisturbed:
            call("cuCtxSynchronize")

    def when_dropped(self, owner: object, release: Callable[..., object], *arguments: Any) -> None:
        """Release something with its owner. What is left at exit goes with the process."""
        weakref.finalize(owner, self.release, release, *arguments).atexit = False

    def release(self, function: Callable[..., object], *arguments: Any) -> None:
        """The garbage collector may call this at any point."""
        if _capturing.waiting is not None:
            _capturing.waiting.append(lambda: self.release(function, *arguments))
            return
        # After a fork or a fault there is nothing to give back, and nobody to tell.
        with suppress(EPFail), self:
            function(*arguments)

    @contextmanager
    def capturing(self) -> Iterator[None]:
        with self.undisturbed:
            _capturing.waiting = waiting = list[Callable[[], None]]()
            try:
                yield
            finally:
                _capturing.waiting = None
                for release in waiting:
                    release()


@cache
def device(number: int) -> Device:
    return Device(number)

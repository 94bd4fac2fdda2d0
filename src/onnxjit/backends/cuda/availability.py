"""Whether this machine can run the provider. It loads no compiler, and takes no GPU memory."""

from __future__ import annotations

from onnxjit.backends.cuda.device import driver
from onnxjit.backends.cuda.device.driver import Unavailable
from onnxjit.backends.cuda.libraries.cublas import CUBLAS
from onnxjit.backends.cuda.libraries.cudnn import CUDNN
from onnxjit.backends.cuda.libraries.loading import Library


def unavailable_reason() -> Unavailable | None:
    try:
        _require_gpu()
        for library in (CUBLAS, CUDNN):
            library.load()
            _require_driver_for(library)
    except Unavailable as error:
        return error
    return None


def _require_driver_for(library: Library) -> None:
    """A library loads with any driver, but runs only on one of its major version or a later one."""
    (needed, _), (major, minor) = library.cuda_version(), driver.version()
    if needed > major:
        raise Unavailable(
            f"this lib{library.name} is for CUDA {needed}, and the NVIDIA driver supports only "
            f"{major}.{minor}: update the driver, or replace the libraries with those of "
            f"onnxjit[cuda{major}]"
        )


def _require_gpu() -> None:
    count = driver.count_devices()
    for number in range(count):
        try:
            driver.usable_capability(number)
            return
        except Unavailable:
            if number == count - 1:
                raise
    raise Unavailable("the NVIDIA driver has no GPU to offer")

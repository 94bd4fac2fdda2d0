"""CUDAExecutionProvider."""

from __future__ import annotations

import dataclasses

from onnxjit.backends.cuda.compiler import Compiler
from onnxjit.backends.cuda.device import driver
from onnxjit.backends.cuda.device.stream import Stream
from onnxjit.backends.cuda.execution import Executable
from onnxjit.backends.cuda.lowering import unsupported_reason
from onnxjit.backends.cuda.options import Options
from onnxjit.base.errors import Fail
from onnxjit.frontend.extensions import CUDA, DeviceProvider
from onnxjit.ir.region import Region
from onnxjit.ir.tensor import Tensor


class CudaProvider(DeviceProvider):
    """One for each session."""

    name = CUDA

    def __init__(
        self, options: Options, *, optimize: bool, deterministic: bool, strict: str | None
    ) -> None:
        """`strict` names the setting that forbids falling back on the CPU, if one does."""
        self._strict = strict
        if deterministic and options.cudnn_conv_algo_search == "EXHAUSTIVE":
            # Timings differ between processes, and so would the algorithm.
            options = dataclasses.replace(options, cudnn_conv_algo_search="HEURISTIC")
        self._stream = Stream(driver.device(options.device_id), options)
        self._compiler = Compiler(self._stream, optimize=optimize, deterministic=deterministic)

    def unsupported_reason(self, tensor: Tensor) -> str | None:
        reason = unsupported_reason(tensor)
        if reason and self._strict:
            raise Fail(f"{self._strict} is set, and {CUDA} cannot run this node: {reason}")
        return reason

    def wait_for_caller(self) -> None:
        """Each use of device memory waits for the default stream by itself."""
        if stream := self._stream.options.user_compute_stream:
            with self._stream.device:
                driver.call("cuStreamSynchronize", stream)

    def synchronize(self) -> None:
        self._stream.device.synchronize()

    def compile(self, region: Region) -> Executable:
        return Executable(self._compiler.compile(region), self._stream)

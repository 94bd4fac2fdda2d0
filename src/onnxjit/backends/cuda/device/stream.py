"""A session's stream, and all that belongs to it: library handles, scratch memory and graphs."""

from __future__ import annotations

import ctypes
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import cached_property

import numpy as np

from onnxjit.backends.cuda.device import driver
from onnxjit.backends.cuda.device.driver import Device
from onnxjit.backends.cuda.device.memory import DeviceBlock, MemoryPool
from onnxjit.backends.cuda.device.modules import GpuFunction
from onnxjit.backends.cuda.kernels.phase import BLOCK
from onnxjit.backends.cuda.libraries.cublas import Cublas
from onnxjit.backends.cuda.libraries.cudnn import Cudnn
from onnxjit.backends.cuda.options import Options
from onnxjit.base.dtypes import Array
from onnxjit.base.errors import EPFail
from onnxjit.runtime import memory

_NON_BLOCKING = 1
_MAX_GRAPHS = 64


class Staging:
    """Page-locked host memory, which a graph can copy to and from."""

    def __init__(self, device: Device, size: int) -> None:
        self.address = int(driver.call("cuMemHostAlloc", size, 0))
        device.when_dropped(self, driver.call, "cuMemFreeHost", self.address)
        self.bytes = np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(self.address))


class CudaGraph:
    def __init__(self, device: Device, stream: int, enqueue: Callable[[], None]) -> None:
        # In this mode, other threads may go on allocating.
        mode = driver.api().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        with device.capturing():
            driver.call("cuStreamBeginCapture", stream, mode)
            try:
                enqueue()
            finally:
                graph = int(driver.call("cuStreamEndCapture", stream))
                device.when_dropped(self, driver.call, "cuGraphDestroy", graph)
        self.handle = int(driver.call("cuGraphInstantiate", graph, 0))
        device.when_dropped(self, driver.call, "cuGraphExecDestroy", self.handle)


class Stream:
    """Serves one call at a time: hold `lock`, with the device current."""

    def __init__(self, device: Device, options: Options) -> None:
        self.device, self.options, self.lock = device, options, threading.Lock()
        doubles = options.arena_extend_strategy == "kNextPowerOfTwo"
        self.pool = MemoryPool(device, options.gpu_mem_limit, doubles=doubles)
        with device:
            self.handle = int(driver.call("cuStreamCreate", _NON_BLOCKING))
        device.when_dropped(self, driver.call, "cuStreamDestroy", self.handle)
        self._blocks: dict[str, DeviceBlock] = {}
        self._staging: Staging | None = None
        # None for work that has run once. Most shapes of a dynamic model never come again.
        self._graphs: OrderedDict[Hashable, CudaGraph | None] = OrderedDict()

    @cached_property
    def cublas(self) -> Cublas:
        return Cublas(self.handle, self.pool, self.options)

    @cached_property
    def cudnn(self) -> Cudnn:
        return Cudnn(self.handle, self.device, self.options)

    # Memory that grows with the calls. Graphs hold its addresses, and are dropped when it moves.

    def arena(self, size: int) -> DeviceBlock:
        return self._reserve("arena", size)

    def workspace(self, size: int) -> DeviceBlock:
        return self._reserve("workspace", size)

    def _reserve(self, purpose: str, size: int) -> DeviceBlock:
        if purpose not in self._blocks or self._blocks[purpose].size < size:
            self.wait()
            self._graphs.clear()
            self._blocks.pop(purpose, None)
            self._blocks[purpose] = self.pool.allocate(size, may_grow=True)
        return self._blocks[purpose]

    def staging(self, size: int) -> Staging:
        if self._staging is None or self._staging.bytes.size < size:
            self._graphs.clear()
            self._staging = Staging(self.device, 2 * size)
        return self._staging

    # Work on the stream

    def launch(self, function: GpuFunction, blocks: int, arguments: tuple[int, ...]) -> None:
        parameters = arguments, (ctypes.c_int64,) * len(arguments)
        grid, block, shared_bytes = (blocks, 1, 1), (BLOCK, 1, 1), 0
        driver.call(
            "cuLaunchKernel",
            function.handle,
            *grid,
            *block,
            shared_bytes,
            self.handle,
            parameters,
            0,
        )

    def clear(self, address: int, size: int) -> None:
        driver.call("cuMemsetD8Async", address, 0, size, self.handle)

    def upload(self, address: int, source: Array) -> None:
        driver.call(
            "cuMemcpyHtoDAsync", address, memory.address(source), source.nbytes, self.handle
        )

    def download(self, target: Array, address: int) -> None:
        driver.call(
            "cuMemcpyDtoHAsync", memory.address(target), address, target.nbytes, self.handle
        )

    def wait(self) -> None:
        driver.call("cuStreamSynchronize", self.handle)

    def replay(self, key: Hashable, enqueue: Callable[[], None]) -> None:
        """Enqueue work that is the same whenever `key` is, as a graph from the second time on.

        The first time lets the libraries allocate and search, which they cannot do in a capture.
        """
        graphs = self._graphs
        if key in graphs and graphs[key] is None:
            # Another library can spoil a capture, by waiting for the whole device.
            with suppress(EPFail):
                graphs[key] = CudaGraph(self.device, self.handle, enqueue)
        if graph := graphs.get(key):
            driver.call("cuGraphLaunch", graph.handle, self.handle)
        else:
            enqueue()
            graphs[key] = None
        graphs.move_to_end(key)
        if len(graphs) > _MAX_GRAPHS:
            graphs.popitem(last=False)

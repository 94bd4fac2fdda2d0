"""Stands in for `cuda.bindings.driver`, and is as strict as the driver's documentation allows.

Work on a stream is done only when something waits for it, and new memory is full of NaN.
"""

import bisect
import ctypes
import itertools
import threading
from collections import Counter, defaultdict
from dataclasses import dataclass, field

import numpy as np
from cuda.bindings import driver as bindings

from onnxjit.runtime import memory
from tests.cuda.emulator.threads import HEAP_BYTES, MAX_THREADS, WARP

RESULT = bindings.CUresult
LEGACY_STREAM = 1
_PAGE = 4096
_WITHOUT_CONTEXT = ("cuInit", "cuDriver", "cuDevice", "cuCtxPush")
# What a thread may do while it captures.
_CAPTURED = ("cuCtx", "cuLaunchKernel", "cuMemcpy", "cuMemset", "cuStreamEndCapture")


class Refused(Exception):
    """Becomes the status of a call."""


@dataclass
class Stream:
    pending: list = field(default_factory=list)
    captured: list | None = None
    is_spoilt: bool = False


class _Thread(threading.local):
    def __init__(self):
        self.contexts, self.capturing = [], None


class Driver:
    def __init__(self, processor, sources):
        """`sources` gives the LLVM IR that each piece of PTX came from."""
        self.device_count, self.capability, self.version = 2, (8, 0), 13_000
        self.library_versions = {"cublas": 13_000, "cudnn": 13_000}  # Of CUDA.
        self.capacity, self.spoils_captures = HEAP_BYTES // 2, False
        self.calls, self.mistakes, self.first_arguments = Counter(), [], {}
        self.allocations = {}  # By address: the size and the device.
        self.objects = {}  # What each live handle stands for.
        self._processor, self._sources = processor, sources
        self._base, self._top = memory.address(processor.heap), _PAGE
        self._starts, self._freed, self._pinned = [], defaultdict(list), {}
        self._streams = {LEGACY_STREAM: Stream()}
        self._handles, self._thread, self.lock = itertools.count(1000), _Thread(), threading.RLock()

    def __getattr__(self, name):
        if not name.startswith("cu"):
            return getattr(bindings, name)
        function = getattr(self, f"_{name}")

        def call(*arguments):
            with self.lock:
                self.calls[name] += 1
                self.first_arguments.setdefault(name, arguments)
                try:
                    self.admit(name)
                    result = function(*arguments)
                except Refused as error:
                    return error.args[0], None
                except Exception as error:
                    self.mistakes.append(error)  # The provider may have nobody to tell.
                    raise
            return RESULT.CUDA_SUCCESS, *(() if result is None else (result,))

        return call

    def admit(self, name, is_captured=False):
        assert self._thread.contexts or name.startswith(_WITHOUT_CONTEXT), f"{name}: no context"
        is_captured |= name.startswith(_CAPTURED)
        assert is_captured or not self._thread.capturing, f"{name} would spoil a capture"

    def create(self, value):
        handle = next(self._handles)
        self.objects[handle] = value
        return handle

    # Memory

    def find(self, address):
        """The start of the live allocation that holds an address."""
        start = (
            self._starts[max(0, bisect.bisect(self._starts, address) - 1)] if self._starts else 0
        )
        size, _ = self.allocations.get(start, (0, None))
        return start if start <= address < start + size else None

    def bytes_at(self, address, size, *, valid=False):
        start = self.find(address)
        assert start, f"{address:#x} is not device memory"
        assert address + size <= start + self.allocations[start][0], "past the allocation's end"
        offset = address - self._base
        return (self._processor.valid if valid else self._processor.heap)[offset : offset + size]

    def _cuMemAlloc(self, size):
        assert size > 0
        if size > self._cuMemGetInfo():
            raise Refused(RESULT.CUDA_ERROR_OUT_OF_MEMORY)
        pages = 1 << (size + _PAGE - 1).bit_length()
        if self._freed[pages]:
            address = self._freed[pages].pop()
        else:
            address, self._top = self._base + self._top, self._top + pages
            assert self._top < HEAP_BYTES
            self._starts.append(address)
        self.allocations[address] = size, self._thread.contexts[-1]
        self.bytes_at(address, size)[:] = 0xFF
        return bindings.CUdeviceptr(address)

    def _cuMemFree(self, address):
        size, _ = self.allocations[address]
        self.bytes_at(address, size, valid=True)[:] = 0
        del self.allocations[address]
        self._freed[1 << (size + _PAGE - 1).bit_length()].append(address)

    def _cuMemGetInfo(self):
        return self.capacity - sum(size for size, _ in self.allocations.values())

    def _cuMemHostAlloc(self, size, flags):
        array = np.full(size, 0xFF, np.uint8)
        self._pinned[memory.address(array)] = self.objects[memory.address(array)] = array
        return memory.address(array)

    def _cuMemFreeHost(self, address):
        del self._pinned[address], self.objects[address]

    def _cuPointerGetAttribute(self, attribute, address):
        assert attribute == bindings.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        if not self.find(address):
            raise Refused(RESULT.CUDA_ERROR_INVALID_VALUE)
        return self.allocations[self.find(address)][1]

    def _host_bytes(self, address, size, stream):
        """Returns whether they are page-locked, and a function that gives them."""
        assert not 0 <= address - self._base < HEAP_BYTES, "device memory is taken for the host's"

        def is_pinned():
            return any(a <= address <= a + x.size - size for a, x in self._pinned.items())

        was_pinned = is_pinned()
        assert was_pinned or self._streams[stream].captured is None, "a graph holds pageable memory"

        def view():
            assert is_pinned() == was_pinned, "the page-locked memory is gone"
            return np.frombuffer((ctypes.c_char * size).from_address(address), np.uint8)

        return was_pinned, view

    def _cuMemcpyHtoDAsync(self, target, source, size, stream):
        is_pinned, view = self._host_bytes(source, size, stream)
        # Pageable memory is staged at once, and reaches the device later.
        staged = None if is_pinned else view().copy()
        self.put(
            stream, lambda: np.copyto(self.bytes_at(target, size), view() if is_pinned else staged)
        )

    def _cuMemcpyDtoHAsync(self, target, source, size, stream):
        _, view = self._host_bytes(target, size, stream)
        self.put(stream, lambda: np.copyto(view(), self.bytes_at(source, size)))

    def _cuMemcpyDtoDAsync(self, target, source, size, stream):
        assert abs(target - source) >= size, "the two ranges overlap"
        self.put(stream, lambda: np.copyto(*(self.bytes_at(a, size) for a in (target, source))))

    def _cuMemsetD8Async(self, target, byte, size, stream):
        self.put(stream, lambda: self.bytes_at(target, size).fill(byte))

    # Devices and contexts

    def _cuInit(self, flags):
        if not self.device_count:
            raise Refused(RESULT.CUDA_ERROR_NO_DEVICE)

    def _cuDriverGetVersion(self):
        return self.version

    def _cuDeviceGetCount(self):
        return self.device_count

    def _cuDeviceGet(self, number):
        assert 0 <= number < self.device_count
        return bindings.CUdevice(number)

    def _cuDeviceGetAttribute(self, attribute, device):
        return self.capability[["MAJOR", "MINOR"].index(attribute.name.rpartition("_")[2])]

    def _cuDevicePrimaryCtxRetain(self, device):
        return bindings.CUcontext(100 + int(device))

    def _cuCtxPushCurrent(self, context):
        self._thread.contexts.append(int(context) - 100)

    def _cuCtxPopCurrent(self):
        return bindings.CUcontext(100 + self._thread.contexts.pop())

    # Streams and graphs

    def put(self, stream, work):
        queue = self._streams[stream]
        if queue.is_spoilt:
            raise Refused(RESULT.CUDA_ERROR_STREAM_CAPTURE_INVALIDATED)
        (queue.pending if queue.captured is None else queue.captured).append(work)

    def _cuStreamCreate(self, flags):
        assert flags == bindings.CUstream_flags.CU_STREAM_NON_BLOCKING
        handle = self.create("stream")
        self._streams[handle] = Stream()
        return bindings.CUstream(handle)

    def _cuStreamDestroy(self, stream):
        assert not self._streams.pop(stream).pending
        del self.objects[stream]

    def _cuStreamSynchronize(self, stream):
        queue = self._streams[stream]
        pending, queue.pending = queue.pending, []
        for work in pending:
            work()

    def _cuCtxSynchronize(self):
        assert all(each.captured is None for each in self._streams.values()), "it spoils a capture"
        for stream in list(self._streams):
            self._cuStreamSynchronize(stream)

    def _cuStreamBeginCapture(self, stream, mode):
        assert mode == bindings.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        self._thread.capturing = queue = self._streams[stream]
        queue.captured, queue.is_spoilt = [], self.spoils_captures

    def _cuStreamEndCapture(self, stream):
        queue = self._streams[stream]
        assert self._thread.capturing is queue
        captured, is_spoilt = queue.captured, queue.is_spoilt
        self._thread.capturing, queue.captured, queue.is_spoilt = None, None, False
        if is_spoilt:
            raise Refused(RESULT.CUDA_ERROR_STREAM_CAPTURE_INVALIDATED)
        return bindings.CUgraph(self.create(captured))

    def _cuGraphInstantiate(self, graph, flags):
        return bindings.CUgraphExec(self.create(tuple(self.objects[graph])))

    def _cuGraphLaunch(self, executable, stream):
        assert isinstance(self.objects[executable], tuple)
        self._streams[stream].pending += self.objects[executable]

    def _cuGraphDestroy(self, handle):
        del self.objects[handle]

    _cuGraphExecDestroy = _cuModuleUnload = _cuGraphDestroy

    # Kernels

    def _cuModuleLoadData(self, image):
        assert image.endswith(b"\0")
        return bindings.CUmodule(self.create((image[:-1].decode(), self._thread.contexts[-1])))

    def _cuModuleGetFunction(self, module, name):
        assert f".entry {name.decode()}(" in self.objects[module][0]
        return bindings.CUfunction(module)

    def _cuLaunchKernel(
        self, function, x, y, z, width, height, depth, shared, stream, given, extra
    ):
        assert 0 < x < 1 << 31 and 0 < width <= MAX_THREADS and not width % WARP
        assert (y, z, height, depth, shared, extra) == (1, 1, 1, 1, 0, 0)
        code, device = self.objects[function]
        assert device == self._thread.contexts[-1] and f".maxntid {width}" in code
        compiled, (arguments, kinds) = self._processor.compile(self._sources[code]), given
        assert [ctypes.sizeof(kind) for kind in kinds] == [8] * len(compiled[1])

        def run():
            assert function in self.objects, "the module is gone"
            for address, is_address in zip(arguments, compiled[1], strict=True):
                assert not is_address or self.allocations[self.find(address)][1] == device
            self._processor.run(compiled, x, width, arguments)

        self.put(stream, run)

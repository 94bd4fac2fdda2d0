"""A session's GPU memory: counted against its limit, and kept for reuse."""

from __future__ import annotations

import threading
import weakref
from collections import defaultdict, deque

from onnxjit.backends.cuda.device import driver
from onnxjit.backends.cuda.device.driver import Device, OutOfMemory

ALIGNMENT = 256
# Unused blocks may add up to this, or to as much as is in use.
_SPARE_BYTES = 64 << 20


def aligned(size: int) -> int:
    """Even an empty buffer has an address of its own."""
    return max(1, -(-size // ALIGNMENT)) * ALIGNMENT


class DeviceBlock:
    def __init__(self, address: int, size: int) -> None:
        self.address, self.size = address, size


class MemoryPool:
    """A block may outlive its pool. Call `allocate` with the device current."""

    def __init__(self, device: Device, limit: int = 1 << 64, *, doubles: bool = False) -> None:
        self.device, self.limit, self._doubles = device, limit, doubles
        self.held = 0  # Bytes taken from the driver, in use or not.
        self._unused: dict[int, list[int]] = defaultdict(list)
        # The garbage collector adds to this at any point, so it needs no lock.
        self._returned: deque[tuple[int, int]] = deque()
        self._lock = threading.Lock()
        device.when_dropped(self, _free_all, self._unused, self._returned)

    def allocate(self, size: int, *, may_grow: bool = False) -> DeviceBlock:
        """`may_grow` says that the next block for this purpose could be a little larger."""
        size = aligned(size)
        if may_grow and self._doubles:
            try:
                return self._allocate(1 << (size - 1).bit_length())
            except OutOfMemory:
                pass
        return self._allocate(size)

    def _allocate(self, size: int) -> DeviceBlock:
        with self._lock:
            while self._returned:
                address, returned_size = self._returned.pop()
                self._unused[returned_size].append(address)
            if self._unused.get(size):
                # Whoever had it through DLPack may have left work behind.
                driver.call("cuStreamSynchronize", driver.DEFAULT_STREAM)
                address = self._unused[size].pop()
            else:
                address = self._take(size)
        block = DeviceBlock(address, size)
        finalizer = weakref.finalize(
            block, _give_back, weakref.ref(self), self.device, address, size
        )
        finalizer.atexit = False
        return block

    def _take(self, size: int) -> int:
        unused = sum(each * len(addresses) for each, addresses in self._unused.items())
        if self.held + size > self.limit or unused > max(_SPARE_BYTES, self.held - unused):
            self._trim()
        needs = f"out of memory on GPU {self.device.number}: {size:,} more bytes are needed"
        if self.held + size > self.limit:
            raise OutOfMemory(f"{needs} beside {self.held:,}, and gpu_mem_limit is {self.limit:,}")
        for is_last in (False, True):
            try:
                address = int(driver.call("cuMemAlloc", size))
                break
            except OutOfMemory:
                self._trim()
                if is_last:
                    free = driver.call("cuMemGetInfo")
                    raise OutOfMemory(f"{needs}, and {free:,} are free") from None
        self.held += size
        return address

    def _trim(self) -> None:
        self.held -= sum(size * len(addresses) for size, addresses in self._unused.items())
        _free_all(self._unused, deque())


def _give_back(owner: weakref.ref[MemoryPool], device: Device, address: int, size: int) -> None:
    if pool := owner():
        pool._returned.append((address, size))
    else:
        device.release(driver.call, "cuMemFree", address)


def _free_all(unused: dict[int, list[int]], returned: deque[tuple[int, int]]) -> None:
    addresses = [*(a for each in unused.values() for a in each), *(a for a, _ in returned)]
    unused.clear()
    for address in addresses:
        driver.call("cuMemFree", address)

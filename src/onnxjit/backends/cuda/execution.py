"""Runs a plan: lays out a call's memory, moves its inputs and results, and reports its checks."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from onnxjit.backends.cuda.device import driver
from onnxjit.backends.cuda.device.arrays import CudaArray
from onnxjit.backends.cuda.device.memory import aligned
from onnxjit.backends.cuda.device.stream import Stream
from onnxjit.backends.cuda.plan import STATUS, STATUS_FIELDS, ZERO, CallState, Plan, Port, bind
from onnxjit.base.errors import Fail
from onnxjit.ir import dims
from onnxjit.ir.dims import Dim, Symbol
from onnxjit.runtime.abi import MAX_SIZE
from onnxjit.runtime.devices import Destination, DeviceArray

# Arrays up to this size travel together through page-locked memory, inside the graph. A larger
# one is faster without that copy on the host.
_SMALL_BYTES = 256 << 10
_VECTOR_BYTES = 16
_MAX_BOUND_PLANS = 64
_MAX_LAUNCHES_IN_A_GRAPH = 10_000


class _BoundPlan:
    """A plan with the sizes of a call, and with each input and result on the host or the device.

    The arena holds the small inputs, the status, the small results, and then all else. The
    staging memory mirrors the first three, so that each way takes one copy.
    """

    def __init__(self, plan: Plan, sizes: Mapping[Symbol, int], on_host: Sequence[bool]) -> None:
        @cache
        def size(dim: Dim) -> int:
            return dims.hint(dims.substitute(dim, sizes))

        if max(map(size, plan.sizes), default=0) > MAX_SIZE:
            raise Fail("these inputs need a tensor that is too large to address")
        self.command = bind(plan.commands, size)
        self.shapes = [tuple(map(size, port.shape)) for port in plan.outputs]
        self.offsets: dict[int, int] = {}
        self.end = 0

        def bytes_of(port: Port) -> int:
            return math.prod(map(size, port.shape)) * port.dtype.itemsize

        ports = zip([*plan.inputs, *plan.outputs], on_host, strict=True)
        # The bytes of each array that travels between the host and the device, by slot.
        moved = {
            port.slot: bytes_of(port)
            for port, is_on_host in ports
            if is_on_host and port.slot is not None
        }
        self.small = {slot for slot, count in moved.items() if count <= _SMALL_BYTES}
        inputs = {port.slot for port in plan.inputs}
        self._place({slot: moved[slot] for slot in moved if slot in self.small and slot in inputs})
        self._place({STATUS: 8 * STATUS_FIELDS})
        self.upload_end = self.end
        self._place({slot: moved[slot] for slot in moved if slot in self.small - inputs})
        self.download_end = self.end
        self._place({slot: moved[slot] for slot in moved if slot not in self.small})
        self._place({slot: max(map(size, needs)) for slot, needs in plan.scratch.items()})
        has_status = bool(plan.failures) or self.command.launches == math.inf
        self.uploads = has_status or not self.small.isdisjoint(inputs)
        self.downloads = has_status or bool(self.small - inputs)

    def _place(self, sizes: Mapping[int, int]) -> None:
        for slot, size in sizes.items():
            self.offsets[slot] = self.end
            self.end += aligned(size)


class Executable:
    def __init__(self, plan: Plan, stream: Stream) -> None:
        self.plan, self._stream = plan, stream
        self._bound_plans: dict[tuple[Any, ...], _BoundPlan] = {}

    def __call__(
        self,
        arrays: Sequence[Any],
        sizes: Mapping[Symbol, int],
        destinations: Sequence[Destination] | None = None,
        check_running: Callable[[], None] = lambda: None,
    ) -> list[Any]:
        """The work has finished when this returns, so the caller may use any stream next."""
        stream, plan = self._stream, self.plan
        destinations = destinations or ["host"] * len(plan.outputs)
        with stream.device, stream.lock:
            check_running()
            on_host = [not isinstance(x, DeviceArray) for x in arrays]
            on_host += [each == "host" for each in destinations]
            if not all(on_host):
                driver.call("cuStreamSynchronize", driver.DEFAULT_STREAM)
            arrays = [*map(self._usable, arrays)]
            bound = self._bound_plan(sizes, on_host)
            results = [*map(self._result, plan.outputs, bound.shapes, destinations)]
            self._run(bound, arrays, results, check_running)
        return results

    def _bound_plan(self, sizes: Mapping[Symbol, int], on_host: Sequence[bool]) -> _BoundPlan:
        key = (*sizes.values(), *on_host)
        bound = self._bound_plans.pop(key, None) or _BoundPlan(self.plan, sizes, on_host)
        self._bound_plans[key] = bound
        if len(self._bound_plans) > _MAX_BOUND_PLANS:
            del self._bound_plans[next(iter(self._bound_plans))]
        return bound

    def _can_address(self, array: DeviceArray) -> bool:
        return array.device_id == self._stream.device.number and not array.address % _VECTOR_BYTES

    def _usable(self, array: Any) -> Any:
        if not isinstance(array, DeviceArray):
            return np.asarray(array, order="C")
        if self._can_address(array):
            return array
        copy = CudaArray.empty(self._stream.pool, array.shape, array.dtype)
        copy.copy_from(array)
        return copy

    def _result(self, port: Port, shape: tuple[int, ...], destination: Destination) -> Any:
        dtype = port.dtype.numpy
        if destination == "host":
            return np.empty(shape, dtype)
        if (
            isinstance(destination, DeviceArray)
            and (destination.dtype, destination.shape) == (dtype, shape)
            and self._can_address(destination)
        ):
            return destination
        return CudaArray.empty(self._stream.pool, shape, dtype, may_grow=True)

    def _run(
        self, bound: _BoundPlan, arrays: list[Any], results: list[Any], check: Callable[[], None]
    ) -> None:
        stream, plan, offsets = self._stream, self.plan, bound.offsets
        arena, staged = stream.arena(bound.end).address, stream.staging(bound.download_end).bytes
        inputs = _filled(plan.inputs, arrays)
        outputs = _filled(plan.outputs, results)
        resident = {
            slot: x.address for slot, x in (*inputs, *outputs) if isinstance(x, DeviceArray)
        }
        status = offsets[STATUS]

        def in_staging(slot: int, like: Any) -> Any:
            return np.ndarray(like.shape, like.dtype, staged, offsets[slot])

        def enqueue() -> None:
            # An empty buffer has no place, and gets an address that is harmless to read.
            table = [arena] * plan.slot_count
            placed = {slot: arena + offset for slot, offset in offsets.items()}
            constants = {slot: block.address for slot, block in plan.constants.items()}
            for slot, address in {ZERO: 0, **placed, **constants, **resident}.items():
                table[slot] = address
            if bound.uploads:
                stream.upload(arena, staged[: bound.upload_end])
            bound.command.enqueue(CallState(stream, table, check))
            if bound.downloads:
                first = status if bound.uploads else bound.upload_end
                stream.download(staged[first : bound.download_end], arena + first)

        report = staged[status : status + 8 * STATUS_FIELDS].view(np.int64)
        report[:] = 0
        try:
            for slot, x in inputs:
                if slot in bound.small:
                    in_staging(slot, x)[...] = x
                elif slot not in resident:
                    stream.upload(arena + offsets[slot], x)
            if (
                stream.options.enable_cuda_graph
                and bound.command.launches <= _MAX_LAUNCHES_IN_A_GRAPH
            ):
                stream.replay((bound, *resident.values()), enqueue)
            else:
                enqueue()
            for slot, y in outputs:
                if slot not in bound.small and slot not in resident:
                    stream.download(y, arena + offsets[slot])
        finally:
            stream.wait()
        failed, value, limit = report.tolist()
        if failed:
            raise plan.failures[failed - 1].found(value, limit)
        for slot, y in outputs:
            if slot in bound.small:
                y[...] = in_staging(slot, y)


def _filled(ports: Sequence[Port], arrays: Sequence[Any]) -> list[tuple[int, Any]]:
    """The arrays with elements that kernels use, each after its slot."""
    pairs = zip(ports, arrays, strict=True)
    return [(port.slot, x) for port, x in pairs if port.slot is not None and x.size]

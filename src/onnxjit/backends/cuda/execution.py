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
from onnxjit.backends.cuda.plan import STATUS, STATUS_CELLS, ZERO, Call, Plan, Port, bind
from onnxjit.base.errors import Fail
from onnxjit.ir import dims
from onnxjit.ir.dims import Dim, Symbol
from onnxjit.runtime.abi import MAX_SIZE
from onnxjit.runtime.devices import Destination, DeviceArray

# Arrays up to this size travel together through page-locked memory, inside the graph. A larger
# one is faster without that copy on the host.
_SMALL_BYTES = 256 << 10
_VECTOR_BYTES = 16
_MAX_LAYOUTS = 64
_MAX_LAUNCHES_IN_A_GRAPH = 10_000


class _Layout:
    """A plan for one set of sizes, and of places for its inputs and results.

    The arena holds the small inputs, the status, the small results, and then all else. The
    staging memory mirrors the first three, so that each way takes one copy.
    """

    def __init__(self, plan: Plan, sizes: Mapping[Symbol, int], on_host: Sequence[bool]) -> None:
        @cache
        def size(dim: Dim) -> int:
            return dims.hint(dims.substitute(dim, sizes))

        if max(map(size, plan.sizes), default=0) > MAX_SIZE:
            raise Fail("these inputs need a tensor that is too large to address")
        self.command = bind(plan.steps, size)
        self.shapes = [tuple(map(size, port.shape)) for port in plan.outputs]
        self.offsets: dict[int, int] = {}
        self.end = 0

        def bytes_of(port: Port) -> int:
            return math.prod(map(size, port.shape)) * port.dtype.itemsize

        ports = zip([*plan.inputs, *plan.outputs], on_host, strict=True)
        moved = {p.cell: bytes_of(p) for p, is_moved in ports if is_moved and p.cell is not None}
        self.small = {cell for cell, count in moved.items() if count <= _SMALL_BYTES}
        inputs = {port.cell for port in plan.inputs}
        self._place({cell: moved[cell] for cell in moved if cell in self.small and cell in inputs})
        self._place({STATUS: 8 * STATUS_CELLS})
        self.upload_end = self.end
        self._place({cell: moved[cell] for cell in moved if cell in self.small - inputs})
        self.download_end = self.end
        self._place({cell: moved[cell] for cell in moved if cell not in self.small})
        self._place({cell: max(map(size, needs)) for cell, needs in plan.scratch.items()})
        has_status = bool(plan.failures) or self.command.launches == math.inf
        self.uploads = has_status or not self.small.isdisjoint(inputs)
        self.downloads = has_status or bool(self.small - inputs)

    def _place(self, sizes: Mapping[int, int]) -> None:
        for cell, size in sizes.items():
            self.offsets[cell] = self.end
            self.end += aligned(size)


class Executable:
    def __init__(self, plan: Plan, lane: Stream) -> None:
        self.plan, self._lane = plan, lane
        self._layouts: dict[tuple[Any, ...], _Layout] = {}

    def __call__(
        self,
        arrays: Sequence[Any],
        sizes: Mapping[Symbol, int],
        destinations: Sequence[Destination] | None = None,
        check_running: Callable[[], None] = lambda: None,
    ) -> list[Any]:
        """The work has finished when this returns, so the caller may use any stream next."""
        lane, plan = self._lane, self.plan
        destinations = destinations or ["host"] * len(plan.outputs)
        with lane.device, lane.lock:
            check_running()
            on_host = [not isinstance(x, DeviceArray) for x in arrays]
            on_host += [each == "host" for each in destinations]
            if not all(on_host):
                driver.call("cuStreamSynchronize", driver.DEFAULT_STREAM)
            arrays = [*map(self._usable, arrays)]
            layout = self._layout(sizes, on_host)
            results = [*map(self._result, plan.outputs, layout.shapes, destinations)]
            self._run(layout, arrays, results, check_running)
        return results

    def _layout(self, sizes: Mapping[Symbol, int], on_host: Sequence[bool]) -> _Layout:
        key = (*sizes.values(), *on_host)
        layout = self._layouts.pop(key, None) or _Layout(self.plan, sizes, on_host)
        self._layouts[key] = layout
        if len(self._layouts) > _MAX_LAYOUTS:
            del self._layouts[next(iter(self._layouts))]
        return layout

    def _can_address(self, array: DeviceArray) -> bool:
        return array.device_id == self._lane.device.number and not array.address % _VECTOR_BYTES

    def _usable(self, array: Any) -> Any:
        if not isinstance(array, DeviceArray):
            return np.asarray(array, order="C")
        if self._can_address(array):
            return array
        copy = CudaArray.empty(self._lane.pool, array.shape, array.dtype)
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
        return CudaArray.empty(self._lane.pool, shape, dtype, may_grow=True)

    def _run(
        self, layout: _Layout, arrays: list[Any], results: list[Any], check: Callable[[], None]
    ) -> None:
        lane, plan, offsets = self._lane, self.plan, layout.offsets
        arena, staged = lane.arena(layout.end).address, lane.staging(layout.download_end).bytes
        inputs = _filled(plan.inputs, arrays)
        outputs = _filled(plan.outputs, results)
        resident = {c: x.address for c, x in (*inputs, *outputs) if isinstance(x, DeviceArray)}
        status = offsets[STATUS]

        def in_staging(cell: int, like: Any) -> Any:
            return np.ndarray(like.shape, like.dtype, staged, offsets[cell])

        def enqueue() -> None:
            # An empty buffer has no place, and gets an address that is harmless to read.
            frame = [arena] * plan.cells
            placed = {cell: arena + offset for cell, offset in offsets.items()}
            constants = {cell: block.address for cell, block in plan.constants.items()}
            for cell, address in {ZERO: 0, **placed, **constants, **resident}.items():
                frame[cell] = address
            if layout.uploads:
                lane.upload(arena, staged[: layout.upload_end])
            layout.command.enqueue(Call(lane, frame, check))
            if layout.downloads:
                first = status if layout.uploads else layout.upload_end
                lane.download(staged[first : layout.download_end], arena + first)

        report = staged[status : status + 8 * STATUS_CELLS].view(np.int64)
        report[:] = 0
        try:
            for cell, x in inputs:
                if cell in layout.small:
                    in_staging(cell, x)[...] = x
                elif cell not in resident:
                    lane.upload(arena + offsets[cell], x)
            if (
                lane.options.enable_cuda_graph
                and layout.command.launches <= _MAX_LAUNCHES_IN_A_GRAPH
            ):
                lane.replay((layout, *resident.values()), enqueue)
            else:
                enqueue()
            for cell, y in outputs:
                if cell not in layout.small and cell not in resident:
                    lane.download(y, arena + offsets[cell])
        finally:
            lane.wait()
        failed, value, limit = report.tolist()
        if failed:
            raise plan.failures[failed - 1].found(value, limit)
        for cell, y in outputs:
            if cell in layout.small:
                y[...] = in_staging(cell, y)


def _filled(ports: Sequence[Port], arrays: Sequence[Any]) -> list[tuple[int, Any]]:
    pairs = zip(ports, arrays, strict=True)
    return [(port.cell, x) for port, x in pairs if port.cell is not None and x.size]

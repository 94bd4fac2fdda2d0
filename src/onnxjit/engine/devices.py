"""Runs a region on a GPU, whose inputs and results may stay there."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping
from typing import Any

import numpy as np

from onnxjit.engine.segment_functions import SegmentFunction, SlotValues
from onnxjit.engine.segments import DeviceRegion
from onnxjit.ir.analysis.shape_values import MAX_ELEMENTS
from onnxjit.ir.dims import Symbol
from onnxjit.runtime.devices import Destination, DeviceArray, DeviceValues
from onnxjit.runtime.workspace import Workspace

_MAX_SHAPES = 256


def link_device(segment: DeviceRegion, exported: Container[int | None]) -> SegmentFunction:
    """Results in the `exported` slots go to the caller, on the host unless they are bound."""
    region, outputs = segment.region, segment.outputs
    nodes = tuple(dict.fromkeys(node.origin for node in region.nodes))
    # Guards on elements are tested on the host.
    is_read = [each.exact is not None or each.elements is not None for each in region.inputs]
    inputs = list(zip(segment.inputs, is_read, strict=True))
    usual: list[Destination] = ["host" if slot in exported else "device" for slot in outputs]
    on_host: list[Destination] = ["host"] * len(outputs)
    matches: dict[tuple[Any, ...], dict[Symbol, int] | None] = {}
    # Reads a value without bringing it to the host.
    in_place: Callable[[SlotValues, int | None], Any] = dict.__getitem__

    def run(values: SlotValues, workspace: Workspace) -> int | None:
        arrays = [values[slot] if read else in_place(values, slot) for slot, read in inputs]
        if not all(isinstance(x, np.ndarray | DeviceArray) for x in arrays):
            return None
        pairs = zip(arrays, is_read, strict=True)
        key = tuple(
            (x.dtype, x.shape, read and x.size <= MAX_ELEMENTS and x.tobytes()) for x, read in pairs
        )
        try:
            sizes = matches[key]
        except KeyError:
            if len(matches) >= _MAX_SHAPES:
                matches.clear()
            sizes = matches[key] = region.match(arrays)
        if sizes is None:
            return None
        destinations = on_host
        if isinstance(values, DeviceValues):
            asked: Mapping[Any, Destination] = values.destinations
            destinations = [asked.get(*pair) for pair in zip(outputs, usual, strict=True)]
        arguments = (arrays, sizes, destinations, workspace.check_running)
        results = workspace.call_host(segment.origin, segment.function, arguments, nodes)
        values.update(zip(outputs, results, strict=True))
        for slot in segment.dead:
            del values[slot]
        return segment.next_pc

    return run

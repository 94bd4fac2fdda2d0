"""Runs a region on a provider other than the CPU's: checks the guards first, the results after."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxjit.base.dtypes import Array
from onnxjit.base.errors import EPFail, OnnxJitError
from onnxjit.engine.segments import HostFunction
from onnxjit.frontend.extensions import Provider
from onnxjit.ir import Dim, dims
from onnxjit.ir.dims import Symbol
from onnxjit.ir.region import ELEMENT_LIMIT, Region
from onnxjit.runtime.devices import DeviceArray

_TENSORS: Any = (np.ndarray, DeviceArray)
_RELATIONS = {">=": operator.ge, "==": operator.eq, "!=": operator.ne}


def compile_for_provider(provider: Provider, region: Region) -> HostFunction:
    try:
        run = provider.compile(region)
    except OnnxJitError:
        raise
    except Exception as error:
        raise EPFail(f"{provider.name} cannot compile its part of the model: {error!r}") from error

    def call(*arrays: Any) -> Sequence[Array] | None:
        sizes = match_sizes(region, arrays)
        if sizes is None:
            return None
        results = run(arrays, sizes)
        wanted = [
            (x.dtype.numpy, tuple(dims.substitute(size, sizes) for size in x.shape))
            for x in region.outputs
        ]
        found = [(result.dtype, result.shape) for result in results]
        if found != wanted:
            raise EPFail(f"expected results of {wanted}, and got {found}")
        return results

    return call


def match_sizes(region: Region, arrays: Sequence[Any]) -> dict[Symbol, int] | None:
    """The values of the region's symbols, or None if it is not right for these inputs."""
    pairs: list[tuple[Dim, int]] = []
    for expected, array in zip(region.inputs, arrays, strict=True):
        if not isinstance(array, _TENSORS) or array.dtype != expected.tensor.dtype.numpy:
            return None
        if array.ndim != len(expected.sizes):
            return None
        if expected.exact is not None and expected.exact.tobytes() != array.tobytes():
            return None
        pairs += zip(expected.sizes, array.shape, strict=True)
        if expected.elements is not None:
            elements = [*zip(expected.elements, map(int, array.flat), strict=False)]
            if any(dims.symbols(dim) and abs(value) >= ELEMENT_LIMIT for dim, value in elements):
                return None
            pairs += elements
    sizes: dict[Symbol, int] = {}
    for dim, value in pairs:
        for symbol in dims.symbols(dim):
            sizes.setdefault(symbol, value if symbol.bounds[0] < 0 else abs(value))
        if dims.substitute(dim, sizes) != value:
            return None
    holds = (_RELATIONS[relation](dims.substitute(x, sizes), 0) for x, relation in region.guards)
    return sizes if all(holds) else None

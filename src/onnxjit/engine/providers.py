"""Runs a region on a provider other than the CPU's: checks the guards first, the results after."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from onnxjit.base.dtypes import Array
from onnxjit.base.errors import EPFail, OnnxJitError
from onnxjit.engine.segments import HostFunction
from onnxjit.frontend.extensions import Provider
from onnxjit.ir import dims
from onnxjit.ir.region import Region


def compile_for_provider(provider: Provider, region: Region) -> HostFunction:
    try:
        run = provider.compile(region)
    except OnnxJitError:
        raise
    except Exception as error:
        raise EPFail(f"{provider.name} cannot compile its part of the model: {error!r}") from error

    def call(*arrays: Any) -> Sequence[Array] | None:
        sizes = region.match(arrays)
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

"""Computes the constants that kernels read, once for all plans of a session."""

from __future__ import annotations

from collections.abc import Sequence
from weakref import WeakValueDictionary

import numpy as np

from onnxjit.base.dtypes import Array
from onnxjit.ir import dims
from onnxjit.ir.evaluator import evaluate
from onnxjit.ir.primitives import leaves, views
from onnxjit.ir.tensor import Tensor
from onnxjit.runtime import memory
from onnxjit.runtime.abi import ALIGNMENT


class Constants:
    def __init__(self) -> None:
        # An entry lasts while a plan holds its bytes. Until then it keeps its tensor interned, so
        # that a later trace finds the same object.
        self._bytes: WeakValueDictionary[Tensor, Array] = WeakValueDictionary()

    def arrays(self, tensors: Sequence[Tensor]) -> list[Array]:
        """Row-major bytes. New ones lie in one block in this order, which is the order of use."""
        found: dict[Tensor, Array] = {}
        sizes: dict[Tensor, int] = {}
        for tensor in tensors:
            if tensor.op is leaves.CONSTANT and _is_usable(array := tensor.attrs["data"].array):
                found[tensor] = memory.as_bytes(array)
            elif (known := self._bytes.get(tensor)) is not None:
                found[tensor] = known
            else:
                sizes[tensor] = dims.hint(tensor.size) * tensor.dtype.itemsize
        padded_sizes = [-(-size // ALIGNMENT) * ALIGNMENT for size in sizes.values()]
        block, start = memory.allocate(sum(padded_sizes)), 0
        for (tensor, size), padded_size in zip(sizes.items(), padded_sizes, strict=True):
            data = found[tensor] = self._bytes[tensor] = block[start : start + size]
            array = data.view(tensor.dtype.numpy).reshape(views.hints(tensor.shape))
            np.copyto(array, evaluate([tensor])[0])
            start += padded_size
        return [found[tensor] for tensor in tensors]


def _is_usable(array: Array) -> bool:
    """A small one is worth a copy, since a vector that straddles two cache lines loads slowly."""
    return array.flags.c_contiguous and array.flags.aligned and array.nbytes > 1 << 18

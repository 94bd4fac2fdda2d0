"""Writing elements at computed positions: the converse of `reindex`."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from onnxjit.base.dtypes import INT64, Array
from onnxjit.base.errors import Fail, InvalidGraph, Unsupported
from onnxjit.ir.dims import Dim
from onnxjit.ir.primitives import leaves
from onnxjit.ir.primitives.views import can_supply
from onnxjit.ir.tensor import Primitive, Role, Tensor, node


def _evaluate_scatter(tensor: Tensor, x: Array, updates: Array, *positions: Array) -> Array:
    result, given, combine = np.array(x, order="C"), iter(positions), tensor.attrs["combine"]
    if not updates.size:
        return result
    offsets = np.zeros(updates.shape, np.int64)
    for entry, size in zip(tensor.attrs["target"], x.shape, strict=True):
        if entry is None:
            offsets = offsets * size + np.clip(next(given), 0, size - 1)
        else:
            offsets = offsets * size + leaves.index_grid(entry, updates.shape)
    if combine is None:
        result.reshape(-1)[offsets.ravel()] = updates.ravel()
    else:
        getattr(np, combine).at(result.reshape(-1), offsets.ravel(), updates.ravel())
    return result


# Its inputs are the data, the updates, and the positions for each None in `target`.
SCATTER = Primitive("scatter", Role.ANCHOR, _evaluate_scatter, takes_epilogue=False)


def scatter(
    x: Tensor,
    updates: Tensor,
    function: Callable[..., Sequence[Dim | Tensor]],
    combine: str | None = None,
) -> Tensor:
    """A copy of `x` in which each `updates[index]` is written at `function(*index)`.

    The entries are those of `reindex`, over the shape of `updates`. Updates apply in row-major
    order. Each replaces what is there, or joins it by "add", "multiply", "maximum" or "minimum".
    """
    if updates.dtype is not x.dtype:
        raise InvalidGraph(f"{x} and the updates {updates} must have the same element type")
    if combine not in (None, "add", "multiply", "maximum", "minimum"):
        raise Unsupported(f"cannot combine updates by {combine!r}")
    if combine and not x.dtype.has_arithmetic:
        raise Unsupported(f"{combine} is not defined on {x.dtype}")
    entries = function(*leaves.axis_indices(updates.shape))
    for axis, entry in enumerate(entries):
        if isinstance(entry, Tensor) and not can_supply(x.shape[axis], updates.size):
            raise Fail(f"cannot write elements to the empty axis {axis} of {x}")
    positions = [e.cast(INT64).broadcast(updates.shape) for e in entries if isinstance(e, Tensor)]
    target = tuple(None if isinstance(entry, Tensor) else entry for entry in entries)
    return node(SCATTER, [x, updates, *positions], x.dtype, x.shape, target=target, combine=combine)

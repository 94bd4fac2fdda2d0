"""Computes only one position of an axis where the graph reads no other.

A classifier reads the first token of the last layer, and a decoder the last one. The row-wise
operations before such a slice then run on one row for each sequence.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from onnxjit import ir
from onnxjit.ir import Tensor, dims
from onnxjit.ir.dims import Dim
from onnxjit.ir.primitives import casts, elementwise, linalg, reductions, views
from onnxjit.ir.tensor import Role, node, topological
from onnxjit.passes.dump import Dump
from onnxjit.passes.rewrite.engine import rebuild


@dataclass(frozen=True)
class _Slice:
    """Of the elements in row-major order as [outer, length, inner], those at [:, position, :]."""

    outer: Dim
    length: Dim
    inner: Dim
    position: Dim

    def take(self, x: Tensor) -> Tensor:
        shape, grouped = (self.outer, self.inner), x.reshape((self.outer, self.length, self.inner))
        return ir.reindex(grouped, shape, lambda i, j: (i, self.position, j))


def push_slices_down(roots: Sequence[Tensor], dump: Dump) -> list[Tensor]:
    order = topological(roots, lambda x: x.foldable)
    # What is read of each tensor; None is all of it.
    demands: dict[Tensor, _Slice | None] = dict.fromkeys(roots)
    narrowed: dict[Tensor, list[_Slice | None]] = {}
    for tensor in reversed(order):
        demand = demands.setdefault(tensor, None)
        passed = None if demand is None or tensor.foldable else _pass_down(tensor, demand)
        if passed is not None:
            narrowed[tensor] = passed
        for x, wanted in zip(
            tensor.inputs, passed or [_slice_of(tensor)] * len(tensor.inputs), strict=True
        ):
            demands[x] = wanted if demands.get(x, wanted) == wanted else None
    if not any(tensor.op is linalg.MATMUL for tensor in narrowed):
        return list(roots)
    done: dict[Tensor, Tensor] = {}

    def read(x: Tensor, demand: _Slice | None) -> Tensor:
        return done[x] if demand is None or x in narrowed else demand.take(done[x])

    for tensor in order:
        if tensor.foldable:
            done[tensor] = tensor
        elif tensor in narrowed and (demand := demands[tensor]):
            inputs = [read(*pair) for pair in zip(tensor.inputs, narrowed[tensor], strict=True)]
            done[tensor] = _narrow(tensor, inputs).reshape((demand.outer, demand.inner))
            dump.note_rewrite("push_slices_down", tensor)
        elif tensor.inputs and tensor.inputs[0] in narrowed:
            [x], axis = tensor.inputs, _sliced_axis(tensor)
            source = [0 if a == axis else entry for a, entry in enumerate(tensor.attrs["source"])]
            shape = [1 if a == axis else size for a, size in enumerate(x.shape)]
            done[tensor] = views.view(done[x].reshape(shape), tensor.shape, source)
        else:
            done[tensor] = rebuild(tensor, [done[x] for x in tensor.inputs])
        dump.origins.replace(tensor, done[tensor])
    return [done[root] for root in roots]


def _sliced_axis(tensor: Tensor) -> int | None:
    if tensor.op is views.VIEW and not tensor.foldable and tensor.size != 0:
        for axis, (entry, size) in enumerate(
            zip(tensor.attrs["source"], tensor.inputs[0].shape, strict=True)
        ):
            if size != 1 and all(symbol.scope is not None for symbol in dims.symbols(entry)):
                return axis
    return None


def _slice_of(tensor: Tensor) -> _Slice | None:
    axis = _sliced_axis(tensor)
    if axis is None:
        return None
    shape = tensor.inputs[0].shape
    outer, inner = dims.product(shape[:axis]), dims.product(shape[axis + 1 :])
    return _Slice(outer, shape[axis], inner, tensor.attrs["source"][axis])


def _row_length(tensor: Tensor) -> Dim | None:
    """How many neighbouring elements are computed together, if the rest are independent."""
    op = tensor.op
    if op in (reductions.NORMALIZE, reductions.SOFTMAX):
        axes = tensor.attrs["axes"]
        is_trailing = axes and axes == tuple(range(axes[0], tensor.rank))
        return dims.product(tensor.shape[axes[0] :]) if is_trailing else None
    if op is linalg.MATMUL:
        return tensor.shape[-1] if tensor.rank == 2 else None
    is_reshape = op is views.RESHAPE or (op is views.VIEW and _only_adds_axes(tensor))
    return 1 if is_reshape or op is casts.CAST or op in elementwise.BY_NAME.values() else None


def _only_adds_axes(view: Tensor) -> bool:
    [x] = view.inputs
    return x.size == view.size and x.reshape(view.shape) is view


def _pass_down(tensor: Tensor, demand: _Slice) -> list[_Slice | None] | None:
    """What each input must supply for `demand`, or None if `tensor` has to be computed whole."""
    length = _row_length(tensor)
    if not isinstance(length, int) or length == 0 or demand.inner % length != 0:
        return None
    if tensor.op is linalg.MATMUL:
        return [replace(demand, inner=demand.inner // length * tensor.inputs[0].shape[-1]), None]
    return [demand] * len(tensor.inputs)


def _narrow(tensor: Tensor, inputs: Sequence[Tensor]) -> Tensor:
    x = inputs[0]
    if tensor.op in (views.RESHAPE, views.VIEW):
        return x
    if tensor.op.role is not Role.ANCHOR:
        return node(tensor.op, inputs, tensor.dtype, x.shape)
    length = tensor.inputs[0].shape[-1] if tensor.op is linalg.MATMUL else _row_length(tensor)
    assert length is not None
    rows = x.reshape((x.shape[0] * (x.shape[1] // length), length))
    if tensor.op is linalg.MATMUL:
        return rows @ inputs[1]
    return node(tensor.op, [rows], tensor.dtype, rows.shape, **{**tensor.attrs, "axes": (1,)})

"""Lays operands out for the kernels.

Packing is ordinary IR, so it folds for weights and becomes a kernel otherwise.
"""

from __future__ import annotations

from onnxjit import ir
from onnxjit.backends.cpu.template import LoweringContext
from onnxjit.ir import Tensor, dims
from onnxjit.ir.indexing import fresh_index, strides
from onnxjit.ir.primitives import views


def addressable(x: Tensor, axes: int, context: LoweringContext, *, dense: bool = False) -> Tensor:
    """`x`, or a copy of it, whose last `axes` have fixed strides; the very last of 1 if `dense`."""
    index = fresh_index(x.shape)
    found = strides(context.layouts.offset(x, index), index[-axes:])
    is_literal = views.uniform_value(x) is not None
    if found is not None and not is_literal and (not dense or found[-1] == 1 or x.shape[-1] == 1):
        return x
    repeated = views.repeated_axes(x) - {x.rank - 1}
    return views.store(views.first_along(x, repeated)).broadcast(x.shape)


def pad_to_multiple(x: Tensor, axis: int, multiple: int) -> Tensor:
    """Append zeros along `axis`."""
    widths: list[tuple[ir.Dim, ir.Dim]] = [(0, 0)] * x.rank
    widths[axis] = (0, dims.round_up(x.shape[axis], multiple) - x.shape[axis])
    return ir.pad(x, widths)


def pack_panels(right: Tensor, width: int, item_rank: int = 0) -> Tensor:
    """[*batch, K, N, *item] as [*batch, panels, K, width, *item], padded with zeros.

    The last `item_rank` axes hold what must stay together, such as the bytes of a word.
    """
    batch_rank = right.rank - 2 - item_rank
    batch, (k, n, *item) = right.shape[:batch_rank], right.shape[batch_rank:]
    packed_shape = (dims.ceildiv(n, width), k, width, *item)

    def source_index(*index: ir.Dim) -> tuple[ir.Dim, ...]:
        panel, k_index, column, *within_item = index[batch_rank:]
        return (*index[:batch_rank], k_index, panel * width + column, *within_item)

    # A matrix that the batch shares is packed once.
    distinct = views.first_along(right, views.repeated_axes(right) & set(range(batch_rank)))
    padded = pad_to_multiple(distinct, batch_rank + 1, width)
    packed = ir.reindex(padded, (*distinct.shape[:batch_rank], *packed_shape), source_index)
    return views.store(packed).broadcast((*batch, *packed_shape))

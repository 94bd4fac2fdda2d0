"""Matrix products, and the convolutions that are products over a view.

The right side is packed into panels as wide as a tile. Packing is ordinary IR, so it folds for
weights and becomes a kernel otherwise. The left side is read in place.
"""

from __future__ import annotations

from dataclasses import replace

from onnxjit import ir
from onnxjit.backends.cpu.gemm.conditioning import MAX_SEQUENTIAL_TERMS
from onnxjit.backends.cpu.gemm.micro_kernel import MicroKernelType
from onnxjit.backends.cpu.gemm.narrow_weights import narrowed
from onnxjit.backends.cpu.template import LoweringContext
from onnxjit.ir import Tensor, dims
from onnxjit.ir.dims import Dim
from onnxjit.ir.primitives import linalg, views
from onnxjit.ir.tensor import Primitive, Role, node
from onnxjit.passes.rewrite.engine import Outcome, rule
from onnxjit.passes.schedule.layout import fresh_index, strides, typical

# [*batch, *rows, *depth] times [*batch, depth, columns] gives [*batch, *rows, columns].
# Rules choose an arithmetic for it, and make a PRODUCT of it.
GEMM = Primitive("contraction", Role.ANCHOR)
# The same, with the right side as [*batch, panels, depth, width].
PACKED_GEMM = Primitive("product", Role.ANCHOR, in_memory=(0, 1))


def gemm(left: Tensor, right: Tensor, depth_rank: int = 1) -> Tensor:
    shape = (*left.shape[:-depth_rank], right.shape[-1])
    if right.shape[-2] == 0 or 0 in shape:
        return ir.full(shape, 0, left.dtype)
    return node(GEMM, [left, right], left.dtype, shape, depth_rank=depth_rank)


@rule(linalg.MATMUL)
def contract_matmul(tensor: Tensor, machine: LoweringContext) -> Outcome:
    return gemm(tensor.inputs[0], tensor.inputs[1])


@rule(GEMM)
def multiply_plainly(tensor: Tensor, machine: LoweringContext) -> Outcome:
    left, right = tensor.inputs
    return packed_gemm(left, right, machine, depth_rank=tensor.attrs["depth_rank"])


def packed_gemm(
    left: Tensor,
    right: Tensor,
    machine: LoweringContext,
    *,
    depth_rank: int = 1,
    arithmetic: MicroKernelType | None = None,
    max_sequential_terms: int = MAX_SEQUENTIAL_TERMS,
) -> Tensor:
    """Multiply [*batch, *rows, *depth] by [*batch, depth, columns]."""
    arithmetic = arithmetic or MicroKernelType(left.dtype, left.dtype, left.dtype)
    if (narrow := narrowed(right, dims.product(left.shape[:-depth_rank]), machine)) is not right:
        right, arithmetic = narrow, replace(arithmetic, right=narrow.dtype)
    columns, lanes = right.shape[-1], machine.target.lanes(arithmetic.total)
    width = lanes * arithmetic.best_vectors(typical(columns), machine.target)
    left = addressable(left, depth_rank, machine)
    shape = (*left.shape[:-depth_rank], columns)
    attrs = {
        "depth_rank": depth_rank,
        "arithmetic": arithmetic,
        "max_sequential_terms": max_sequential_terms,
        "threads": machine.settings.threads,
    }
    return node(PACKED_GEMM, [left, pack(right, width)], arithmetic.total, shape, **attrs)


def addressable(x: Tensor, axes: int, machine: LoweringContext, *, dense: bool = False) -> Tensor:
    """`x`, or a copy of it, whose last `axes` have fixed strides; the very last of 1 if `dense`."""
    index = fresh_index(x.shape)
    found = strides(machine.layouts.offset(x, index), index[-axes:])
    is_literal = views.uniform_value(x) is not None
    if found is not None and not is_literal and (not dense or found[-1] == 1 or x.shape[-1] == 1):
        return x
    repeated = views.repeated_axes(x) - {x.rank - 1}
    return views.store(views.first_along(x, repeated)).broadcast(x.shape)


def pack(right: Tensor, width: int) -> Tensor:
    """[*batch, depth, columns] as [*batch, panels, depth, width], padded with zeros."""
    *batch, depth, columns = right.shape
    panels = dims.ceildiv(columns, width)
    right = views.first_along(right, views.repeated_axes(right) & set(range(len(batch))))
    padded = ir.pad(right, [*[(0, 0)] * (right.rank - 1), (0, panels * width - columns)])
    shape = (*right.shape[:-2], panels, depth, width)
    packed = ir.reindex(padded, shape, lambda *i: (*i[:-3], i[-2], i[-3] * width + i[-1]))
    return views.store(packed).broadcast((*batch, *shape[-3:]))


def part(total: Dim, size: Dim, start: Dim) -> Dim:
    """The length of the piece at `start`, when `total` is cut into pieces of `size`."""
    return (
        size if isinstance(size, int) and total % size == 0 else dims.minimum(size, total - start)
    )

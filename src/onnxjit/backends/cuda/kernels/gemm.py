"""Hands GEMMs of floats to cuBLAS, which reads most views where they lie."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from onnxjit.backends.cuda.kernels.template import (
    KernelWriter,
    LibraryCall,
    LoweringContext,
    template,
)
from onnxjit.backends.cuda.libraries.cublas import GemmProblem, Matrices
from onnxjit.base.dtypes import BFLOAT16, FLOAT16, FLOAT32
from onnxjit.codegen.loops.expressions import Access
from onnxjit.ir import dims
from onnxjit.ir.dims import Dim, Shape
from onnxjit.ir.indexing import fresh_index, strides, symbols_of
from onnxjit.ir.primitives import casts, linalg, views
from onnxjit.ir.tensor import Primitive, Role, Tensor, node, topological
from onnxjit.passes.dump import Dump
from onnxjit.passes.rewrite.engine import Outcome, RuleSet, rule
from onnxjit.passes.schedule.layout import Layouts
from onnxjit.passes.schedule.schedule import is_immediate

# Like `MATMUL`. Its operands may have 16 bits where its result has 32.
GEMM = Primitive("gemm", Role.ANCHOR, in_memory=(0, 1), takes_epilogue=False)


def join_siblings(roots: Sequence[Tensor], dump: Dump) -> list[Tensor]:
    """GEMMs of one input with several weights, as for queries, keys and values, become one.

    At a small batch each of them would leave most of the GPU idle.
    """
    by_input: dict[Tensor, list[Tensor]] = defaultdict(list)  # The weights that multiply each.
    for x in topological(roots, lambda x: x.foldable):
        if x.op is linalg.MATMUL and x.rank == 2 and x.inputs[1].foldable and not x.foldable:
            by_input[x.inputs[0]].append(x.inputs[1])
    uses = Counter(weights for group in by_input.values() for weights in group)
    families = ([each for each in group if uses[each] == 1] for group in by_input.values())
    siblings = {each: family for family in families if len(family) > 1 for each in family}
    joining = RuleSet(take_columns_of_joint_product)
    return joining.apply(roots, dump, siblings) if siblings else list(roots)


@rule(linalg.MATMUL)
def take_columns_of_joint_product(
    tensor: Tensor, siblings: Mapping[Tensor, list[Tensor]]
) -> Outcome:
    x, weights = tensor.inputs
    if weights not in siblings:
        return None
    family = siblings[weights]
    narrow = [y for y in map(_before_widening, family) if y is not None]
    is_narrow = len(narrow) == len(family) and len({y.dtype for y in narrow}) == 1
    joint = views.concat(narrow if is_narrow else family, 1).cast(x.dtype)
    if not joint.foldable or joint in siblings:
        return None
    start = sum(each.shape[1] for each in family[: family.index(weights)])
    return (x @ joint).slice(1, start, weights.shape[1])


@rule(linalg.MATMUL)
def multiply_with_cublas(tensor: Tensor, context: LoweringContext) -> Outcome:
    a, b = tensor.inputs
    if not tensor.dtype.is_float:
        return (a.unsqueeze(-1) * b.unsqueeze(-3)).sum(-2)
    narrow_a, narrow_b = _before_widening(a), _before_widening(b)
    if narrow_a is not None and narrow_b is not None and narrow_a.dtype is narrow_b.dtype:
        a, b = narrow_a, narrow_b
    return node(
        GEMM, [_as_matrices(x, context.layouts) for x in (a, b)], tensor.dtype, tensor.shape
    )


def _before_widening(x: Tensor) -> Tensor | None:
    """The same numbers in 16 bits, whose products are exact in float32."""
    if x.op is views.VIEW or x.op is views.RESHAPE:
        inner = _before_widening(x.inputs[0])
        return None if inner is None else x.with_inputs([inner])
    if x.op is casts.CAST and x.dtype is FLOAT32 and x.inputs[0].dtype in (FLOAT16, BFLOAT16):
        return x.inputs[0]
    return None


def _as_matrices(x: Tensor, layouts: Layouts) -> Tensor:
    index = fresh_index(x.shape)
    offset = layouts.offset(x, index)
    if not is_immediate(views.base(x)) and _describe(offset, index, x.shape):
        return x
    axis_strides = strides(offset, index)
    # A copy that keeps the inner axis reads and writes neighbours.
    return (
        views.store(x.transposed).transposed
        if axis_strides and axis_strides[-2] == 1
        else views.store(x)
    )


def _describe(offset: Dim, index: Sequence[Dim], shape: Shape) -> Matrices | None:
    """How cuBLAS finds the elements at `offset`, if it can."""
    axis_strides, own = strides(offset, index), symbols_of(index)
    # A loop's counter has no scope, and changes between calls.
    if axis_strides is None or any(s.scope is None and s not in own for s in dims.symbols(offset)):
        return None
    # cuBLAS takes one stride for the whole batch, so its axes must join into one.
    batch = [pair for pair in zip(shape[:-2], axis_strides, strict=False) if pair[0] != 1]
    if any(far != near * size for (_, far), (size, near) in itertools.pairwise(batch)):
        return None
    stride = batch[-1][1] if batch else 0
    rows, columns = zip(shape[-2:], axis_strides[-2:], strict=True)
    for is_transposed, outer, inner in ((False, rows, columns), (True, columns, rows)):
        (count, pitch), (length, inner_stride) = outer, inner
        pitch = length if count == 1 else pitch
        fits = (length == 1 or inner_stride == 1) and dims.known_at_most(length, pitch)
        if fits and dims.bounds(stride)[0] >= 0:
            return Matrices(is_transposed, pitch, stride)
    return None


@template(GEMM)
def write_gemm(writer: KernelWriter) -> None:
    anchor, layouts, operands = writer.anchor, [], []
    for x in anchor.inputs:
        index = fresh_index(x.shape)
        access = writer.read(x, index)
        assert isinstance(access, Access)
        layout = _describe(access.offset, index, x.shape)
        assert layout is not None
        layouts.append(layout)
        first = dims.substitute(access.offset, dict.fromkeys(symbols_of(index), 0))
        operands.append((access.buffer, first))
    *batch, m, n = anchor.shape
    left = anchor.inputs[0]
    problem = GemmProblem(left.dtype, dims.product(batch), m, n, left.shape[-1], *layouts)
    writer.launches.append(LibraryCall(problem, tuple(operands)))

"""Templates for what works along axes: reductions and pools, softmax, norms, scans and ranking."""

from __future__ import annotations

from onnxjit.backends.cuda.kernels.reduce_loops import MANY_REDUCTIONS, ReductionLoops
from onnxjit.backends.cuda.kernels.template import KernelWriter, LoweringContext, template
from onnxjit.base import dtypes
from onnxjit.base.dtypes import INT64
from onnxjit.codegen.llvm.values import Value
from onnxjit.codegen.loops.emitter import ExprEmitter
from onnxjit.codegen.loops.expressions import Index
from onnxjit.codegen.loops.reductions import FORMULAS, SCANS, may_regroup, reduction_exprs
from onnxjit.codegen.math.sort_keys import find_extreme, position_type, sort_key
from onnxjit.ir import dims
from onnxjit.ir.indexing import fresh_index
from onnxjit.ir.primitives import leaves, reductions, views
from onnxjit.ir.primitives.scans import SCAN
from onnxjit.ir.primitives.sorting import ARG_REDUCE, TOP_K
from onnxjit.ir.tensor import Tensor, node
from onnxjit.passes.rewrite.engine import Outcome, rule

# The elements in a part of a long reduction: where they are neighbours, and where they are not.
_CONTIGUOUS_PART, _STRIDED_PART = 2048, 128
_MIN_PARTS, _MAX_PARTS = 8, 4096
# One block takes too long over a longer reduction.
_MAX_LENGTH_IN_A_BLOCK = 1 << 16
# `top_k` passes over its axis twice for each element that it chooses.
MAX_CHOSEN = 1024


@rule(reductions.REDUCE)
def reduce_in_parts(tensor: Tensor, context: LoweringContext) -> Outcome:
    """A block cannot wait for another, so reductions that are long and few take two kernels."""
    [x], axes, combine = tensor.inputs, tensor.attrs["axes"], tensor.attrs["combine"]
    order = [axis for axis in context.layouts.order(x) if x.shape[axis] != 1]
    length = dims.product(x.shape[axis] for axis in axes)
    unit = _CONTIGUOUS_PART if order and order[-1] in axes else _STRIDED_PART
    if "is_staged" in tensor.attrs or dims.known_at_most(length, unit * _MIN_PARTS):
        return None
    if dims.known_at_most(MANY_REDUCTIONS, tensor.size) and isinstance(length, int):
        return None
    kept = [axis for axis in range(x.rank) if axis not in axes]
    combined = sorted(axes, key=context.layouts.order(x).index)
    x = x.permute([*kept, *combined]).reshape((*tensor.shape, length))
    parts = dims.minimum(dims.maximum(length // unit, 1), _MAX_PARTS)
    share = dims.ceildiv(length, parts)
    if parts * share != length:
        filler = leaves.full(
            (*tensor.shape, parts * share), reductions.identity(combine, x.dtype), x.dtype
        )
        x = node(views.PAD, [x, filler], x.dtype, filler.shape, before=(0,) * x.rank)
    x = views.reindex(x, (*tensor.shape, parts, share), lambda *i: (*i[:-2], i[-2] * share + i[-1]))
    for _ in range(2):
        attrs = {"combine": combine, "axes": (x.rank - 1,), "is_staged": True}
        x = node(reductions.REDUCE, [x], x.dtype, x.shape[:-1], **attrs)
    return x


@rule(reductions.SOFTMAX, reductions.LOG_SOFTMAX, reductions.NORMALIZE)
def expand_long_reductions(tensor: Tensor, context: LoweringContext) -> Outcome:
    """Plain reductions can spread their elements over the whole GPU."""
    assert tensor.op.expand is not None
    length = dims.product(tensor.shape[axis] for axis in tensor.attrs["axes"])
    return tensor.op.expand(tensor) if dims.hint(length) > _MAX_LENGTH_IN_A_BLOCK else None


@template(*FORMULAS)
def write_reduction(writer: KernelWriter) -> None:
    anchor, axes = writer.anchor, writer.anchor.attrs["axes"]
    index, element, result = reduction_exprs(writer, axes)
    with writer.phase() as phase:
        loops = ReductionLoops(phase, [element, result.value, result.destination], index, axes)
        FORMULAS[anchor.op](loops, anchor, element, result)


@template(SCAN)
def write_scan(writer: KernelWriter) -> None:
    anchor, axes = writer.anchor, [writer.anchor.attrs["axis"]]
    combine, identity = SCANS[anchor.attrs["combine"]]
    index, element, result = reduction_exprs(writer, axes)
    roots = [element, result.value, result.destination]
    with writer.phase() as phase:
        loops = ReductionLoops(
            phase, roots, index, axes, in_order=True, alone=not may_regroup(anchor)
        )
        before = phase.variable(identity, anchor.dtype)
        for position in loops.elements(next(loops.each())):
            # Each exchange joins two groups of threads. A thread keeps the total of its group, and
            # the running total up to its own element.
            running = total = position.is_own.select(position.value(element), identity)
            for bit in loops.bits:
                other, is_later = phase.exchange(total, bit), (phase.thread & bit).not_equals(0)
                running = is_later.select(combine(other, running), running)
                total = combine(is_later.select(other, total), is_later.select(total, other))
            position.write(result, combine(before.get(), running))
            before.set(combine(before.get(), total))


@template(ARG_REDUCE)
def write_arg_reduce(writer: KernelWriter) -> None:
    axes = [writer.anchor.attrs["axis"]]
    index, element, result = reduction_exprs(writer, axes)
    axis_index = Index(INT64, index[axes[0]])
    with writer.phase() as phase:
        roots = [element, axis_index, result.value, result.destination]
        loops = ReductionLoops(phase, roots, index, axes)
        find_extreme(loops, writer.anchor, element, axis_index, result)


@template(TOP_K)
def write_top_k(writer: KernelWriter) -> None:
    """Each round finds the best of the elements that rank after the last one chosen."""
    anchor = writer.anchor
    [x], axis = anchor.inputs, anchor.attrs["axis"]
    index, count = fresh_index(x.shape), anchor.shape[axis]
    element, axis_index = writer.read(x, index), Index(INT64, index[axis])
    key_type = dtypes.integer(max(32, x.dtype.bits), signed=True)
    counter = position_type(x.shape[axis])
    with writer.phase() as phase:
        [rank] = fresh_index([count], "rank")
        result = writer.result((*index[:axis], rank, *index[axis + 1 :]))
        roots = [element, axis_index, result.value, result.destination]
        loops = ReductionLoops(phase, roots, index, [axis])
        reduction = next(loops.each())
        chosen_key, chosen = phase.variable(key_type.highest, key_type), phase.variable(-1, counter)
        with phase.repeat(count) as number:
            last_key, last = chosen_key.get(), chosen.get()

            def rate(at: ExprEmitter) -> tuple[Value, Value, Value]:
                """An element's key, its index, and whether it ranks after the last one chosen."""
                key = sort_key(at.value(element), key_type)
                where = at.value(axis_index).convert(counter)
                key = key if anchor.attrs["largest"] else ~key
                return key, where, (key < last_key) | (key.equals(last_key) & (where > last))

            def candidate_key(at: ExprEmitter) -> Value:
                key, _, is_candidate = rate(at)
                return is_candidate.select(key, key_type.lowest)

            best = loops.fold(reduction, "maximum", key_type, candidate_key)

            def candidate_index(at: ExprEmitter) -> Value:
                key, where, is_candidate = rate(at)
                return (is_candidate & key.equals(best)).select(where, counter.highest)

            found = loops.fold(reduction, "minimum", counter, candidate_index)
            chosen_key.set(best)
            chosen.set(found)
            position = loops.result_emitter(reduction)
            position.index.update(dict.fromkeys(dims.symbols(rank), number))
            position.write(result, found.convert(INT64))

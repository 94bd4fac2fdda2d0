"""Templates for what works along rows: reductions and pools, softmax, norms, scans and ranking."""

from __future__ import annotations

from onnxjit.backends.cuda.kernels.reduce_loops import MANY_ROWS, ReductionLoops
from onnxjit.backends.cuda.kernels.template import KernelWriter, LoweringContext, template
from onnxjit.base import dtypes
from onnxjit.base.dtypes import INT64
from onnxjit.codegen.llvm.values import Value
from onnxjit.codegen.loops.emitter import ExprEmitter
from onnxjit.codegen.loops.expressions import Index
from onnxjit.codegen.loops.reductions import FORMULAS, SCANS, may_regroup, reduction_exprs
from onnxjit.codegen.math.sort_keys import find_extreme, position_type, sort_key
from onnxjit.ir import dims
from onnxjit.ir.primitives import leaves, reductions, views
from onnxjit.ir.primitives.scans import SCAN
from onnxjit.ir.primitives.sorting import ARG_REDUCE, TOP_K
from onnxjit.ir.tensor import Tensor, node
from onnxjit.passes.rewrite.engine import Outcome, rule
from onnxjit.passes.schedule.layout import fresh_index

# The elements in a part of a long reduction: where they are neighbours, and where they are not.
_PART_OF_A_ROW, _PART_OF_A_COLUMN = 2048, 128
_MIN_PARTS, _MAX_PARTS = 8, 4096
# One block takes too long over a longer row.
_LONGEST_ROW = 1 << 16
# `top_k` passes over a row twice for each element that it chooses.
MAX_CHOSEN = 1024


@rule(reductions.REDUCE)
def reduce_in_parts(tensor: Tensor, machine: LoweringContext) -> Outcome:
    """A block cannot wait for another, so a long row with few neighbours takes two kernels."""
    [x], axes, combine = tensor.inputs, tensor.attrs["axes"], tensor.attrs["combine"]
    order = [axis for axis in machine.layouts.order(x) if x.shape[axis] != 1]
    length = dims.product(x.shape[axis] for axis in axes)
    unit = _PART_OF_A_ROW if order and order[-1] in axes else _PART_OF_A_COLUMN
    if "is_staged" in tensor.attrs or dims.known_at_most(length, unit * _MIN_PARTS):
        return None
    if dims.known_at_most(MANY_ROWS, tensor.size) and isinstance(length, int):
        return None
    kept = [axis for axis in range(x.rank) if axis not in axes]
    combined = sorted(axes, key=machine.layouts.order(x).index)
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
def expand_long_rows(tensor: Tensor, machine: LoweringContext) -> Outcome:
    """Plain reductions can spread a row over the whole GPU."""
    assert tensor.op.expand is not None
    length = dims.product(tensor.shape[axis] for axis in tensor.attrs["axes"])
    return tensor.op.expand(tensor) if dims.hint(length) > _LONGEST_ROW else None


@template(*FORMULAS)
def write_rows(writer: KernelWriter) -> None:
    anchor, axes = writer.anchor, writer.anchor.attrs["axes"]
    index, element, result = reduction_exprs(writer, axes)
    with writer.phase() as phase:
        rows = ReductionLoops(phase, [element, result.value, result.place], index, axes)
        FORMULAS[anchor.op](rows, anchor, element, result)


@template(SCAN)
def write_scan(writer: KernelWriter) -> None:
    anchor, axes = writer.anchor, [writer.anchor.attrs["axis"]]
    combine, identity = SCANS[anchor.attrs["combine"]]
    index, element, result = reduction_exprs(writer, axes)
    roots = [element, result.value, result.place]
    with writer.phase() as phase:
        rows = ReductionLoops(
            phase, roots, index, axes, in_order=True, alone=not may_regroup(anchor)
        )
        before = phase.variable(identity, anchor.dtype)
        for seat in rows.elements(next(rows.each())):
            # Groups of members double. Each knows its group's total, and its own running one.
            running = total = seat.is_own.select(seat.value(element), identity)
            for bit in rows.bits:
                other, is_later = phase.exchange(total, bit), (phase.thread & bit).not_equals(0)
                running = is_later.select(combine(other, running), running)
                total = combine(is_later.select(other, total), is_later.select(total, other))
            seat.write(result, combine(before.get(), running))
            before.set(combine(before.get(), total))


@template(ARG_REDUCE)
def write_arg_reduce(writer: KernelWriter) -> None:
    axes = [writer.anchor.attrs["axis"]]
    index, element, result = reduction_exprs(writer, axes)
    place = Index(INT64, index[axes[0]])
    with writer.phase() as phase:
        rows = ReductionLoops(phase, [element, place, result.value, result.place], index, axes)
        find_extreme(rows, writer.anchor, element, place, result)


@template(TOP_K)
def write_top_k(writer: KernelWriter) -> None:
    """Each round finds the best of the elements that rank after the last one chosen."""
    anchor = writer.anchor
    [x], axis = anchor.inputs, anchor.attrs["axis"]
    index, count = fresh_index(x.shape), anchor.shape[axis]
    element, place = writer.read(x, index), Index(INT64, index[axis])
    key_type = dtypes.integer(max(32, x.dtype.bits), signed=True)
    counter = position_type(x.shape[axis])
    with writer.phase() as phase:
        [rank] = fresh_index([count], "rank")
        result = writer.result((*index[:axis], rank, *index[axis + 1 :]))
        rows = ReductionLoops(phase, [element, place, result.value, result.place], index, [axis])
        row = next(rows.each())
        chosen_key, chosen = phase.variable(key_type.highest, key_type), phase.variable(-1, counter)
        with phase.repeat(count) as number:
            last_key, last = chosen_key.get(), chosen.get()

            def rate(at: ExprEmitter) -> tuple[Value, Value, Value]:
                key, where = sort_key(at.value(element), key_type), at.value(place).convert(counter)
                key = key if anchor.attrs["largest"] else ~key
                return key, where, (key < last_key) | (key.equals(last_key) & (where > last))

            def open_key(at: ExprEmitter) -> Value:
                key, _, is_open = rate(at)
                return is_open.select(key, key_type.lowest)

            best = rows.fold(row, "maximum", key_type, open_key)

            def open_place(at: ExprEmitter) -> Value:
                key, where, is_open = rate(at)
                return (is_open & key.equals(best)).select(where, counter.highest)

            found = rows.fold(row, "minimum", counter, open_place)
            chosen_key.set(best)
            chosen.set(found)
            seat = rows.result_position(row)
            seat.index.update(dict.fromkeys(dims.symbols(rank), number))
            seat.write(result, found.convert(INT64))

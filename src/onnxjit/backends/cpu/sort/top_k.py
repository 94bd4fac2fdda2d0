"""Templates that find the positions of the largest or smallest elements."""

from __future__ import annotations

from onnxjit.backends.cpu.reduce.loops import ReductionLoops
from onnxjit.backends.cpu.sort.running_top_k import RunningTopK, choose_running_top_k
from onnxjit.backends.cpu.template import KernelWriter, template
from onnxjit.base import dtypes
from onnxjit.base.dtypes import BOOL, INT64
from onnxjit.codegen.llvm.shuffles import mask_bits
from onnxjit.codegen.llvm.values import Value
from onnxjit.codegen.loops.emitter import ExprEmitter, vector_chunks
from onnxjit.codegen.loops.expressions import Index
from onnxjit.codegen.loops.reductions import reduction_exprs
from onnxjit.codegen.math.sort_keys import find_extreme, position_type, sort_key
from onnxjit.ir import dims
from onnxjit.ir.dims import Dim
from onnxjit.ir.indexing import fresh_index, symbols_of
from onnxjit.ir.primitives.sorting import ARG_REDUCE, TOP_K


@template(ARG_REDUCE)
def write_arg_reduce(writer: KernelWriter) -> None:
    axis = writer.anchor.attrs["axis"]
    index, element, result = reduction_exprs(writer, [axis])
    position = Index(INT64, index[axis])
    with writer.phase() as phase:
        reducer = ReductionLoops(
            phase, [element, position, result.value, result.destination], index, [axis], light=True
        )
        find_extreme(reducer, writer.anchor, element, position, result)


@template(TOP_K)
def write_top_k(writer: KernelWriter) -> None:
    """Pass over the elements in vectors, and stop only for those that beat the k-th so far."""
    anchor = writer.anchor
    [x], axis = anchor.inputs, anchor.attrs["axis"]
    length, count = x.shape[axis], anchor.shape[axis]
    index = fresh_index(x.shape)
    others = symbols_of(index[:axis] + index[axis + 1 :])
    [rank] = fresh_index([count], "rank")
    element = writer.read(x, index)
    result = writer.result((*index[:axis], rank, *index[axis + 1 :]))
    key_type = dtypes.integer(max(32, x.dtype.bits), signed=True)
    lanes = writer.target.lanes(key_type) if length != 1 else 1
    counts = [size for other, size in enumerate(x.shape) if other != axis and size != 1]
    reductions = dims.product(counts)
    with writer.phase() as phase:
        top_k = choose_running_top_k(writer, phase, count, key_type, position_type(length))
        tasks = reductions * dims.minimum(count, 1)
        work = reductions * (length + count * writer.target.tuning.sort.work_per_top_k_result)
        with phase.tasks(tasks, work) as task:
            reduction = ExprEmitter(
                phase, dict(zip(others, phase.split(task, counts), strict=True))
            )
            top_k.clear()
            for chunk in vector_chunks(phase, length, lanes):
                at = reduction.along(next(iter(dims.symbols(index[axis])), None), chunk)
                keys = sort_key(at.value(element).splat(lanes), key_type)
                keys = keys if anchor.attrs["largest"] else ~keys
                _offer(top_k, keys, chunk.start, chunk.mask, count)
            chosen = top_k.finish()
            with phase.repeat(count) as number:
                at = reduction.at(dict.fromkeys(dims.symbols(rank), number))
                at.write(result, chosen[number].convert(INT64))


def _offer(top_k: RunningTopK, keys: Value, start: Dim, mask: Value | None, count: Dim) -> None:
    """Add each lane of `keys` that is above the threshold."""
    builder = keys.builder
    # The first k elements enter even if their key is the lowest there is.
    first = builder.index(dims.minimum(dims.maximum(count - start, 0), keys.lanes))
    bits = mask_bits(keys > top_k.threshold()) | ((builder.constant(1) << first) - 1)
    if mask is not None:
        bits &= mask_bits(mask)
    with builder.if_then(bits.not_equals(0)):
        spilled, remaining = builder.stack(keys.dtype, keys.lanes), builder.variable(bits)
        spilled.store(keys)
        with builder.while_true() as stop_if:
            bits = remaining.get()
            lane = builder.compute("llvm.cttz.i64", INT64, 1, bits, builder.constant(0, BOOL))
            top_k.add(spilled[lane], lane + start)
            remaining.set(bits & (bits - 1))
            stop_if(remaining.get().equals(0))

"""Splits reductions that are too few for the threads into parts, and then combines those."""

from __future__ import annotations

from onnxjit.backends.cpu.reduce.loops import ReductionLoops
from onnxjit.backends.cpu.template import KernelWriter, LoweringContext, template
from onnxjit.ir import dims
from onnxjit.ir.indexing import fresh_index
from onnxjit.ir.primitives import reductions
from onnxjit.ir.tensor import Primitive, Role, Tensor, node
from onnxjit.passes.rewrite.engine import Outcome, rule

_MAX_PARTS = 256

# Like `REDUCE`, with a further last axis. Each element is folded into one entry along it.
PARTIAL_REDUCE = Primitive("partial_reduce", Role.ANCHOR)


@rule(reductions.REDUCE)
def reduce_in_parts(tensor: Tensor, context: LoweringContext) -> Outcome:
    [x], combine = tensor.inputs, tensor.attrs["combine"]
    tuning = context.target.tuning.reductions
    has_few = isinstance(tensor.size, int) and 0 < tensor.size <= tuning.max_results_to_split
    parts = dims.minimum(dims.maximum(x.size // tuning.min_part_elements, 1), _MAX_PARTS)
    if not has_few or parts == 1 or x.op is PARTIAL_REDUCE:
        return None
    partial = node(PARTIAL_REDUCE, [x], x.dtype, (*tensor.shape, parts), **tensor.attrs)
    return reductions.reduce(combine, partial, -1)


@template(PARTIAL_REDUCE)
def write_partial_reduction(writer: KernelWriter) -> None:
    anchor = writer.anchor
    [x], axes, combine = anchor.inputs, anchor.attrs["axes"], anchor.attrs["combine"]
    *index, part = fresh_index((*x.shape, anchor.shape[-1]))
    element = writer.read(x, index)
    result = writer.result([*(entry for a, entry in enumerate(index) if a not in axes), part])
    [symbol], roots = dims.symbols(part), [element, result.value, result.destination]
    with writer.phase() as phase:
        reducer = ReductionLoops(phase, roots, index, axes, light=True, part=symbol)
        for reduction in reducer.each():
            reduced = reducer.fold(reduction, combine, x.dtype, lambda at: at.value(element))
            reducer.result_emitter(reduction).write(result, reduced)

"""The template for running totals."""

from __future__ import annotations

from onnxjit.backends.cpu.reduce.loops import ReductionLoops
from onnxjit.backends.cpu.template import KernelWriter, template
from onnxjit.codegen.llvm.shuffles import shift_up
from onnxjit.codegen.llvm.values import Value
from onnxjit.codegen.loops.reductions import SCANS, Combine, may_regroup
from onnxjit.ir.indexing import fresh_index
from onnxjit.ir.primitives.scans import SCAN


@template(SCAN)
def write_scan(writer: KernelWriter) -> None:
    anchor = writer.anchor
    combine, identity = SCANS[anchor.attrs["combine"]]
    index = fresh_index(anchor.shape)
    element, result = writer.read(anchor.inputs[0], index), writer.result(index)
    with writer.phase() as phase:
        roots, axes = [element, result.value, result.destination], [anchor.attrs["axis"]]
        reducer = ReductionLoops(
            phase, roots, index, axes, in_order=True, in_vectors=may_regroup(anchor), light=True
        )
        lanes = reducer.loops.lanes
        for reduction in reducer.each(passes=2):
            accumulator = phase.variable(phase.constant(identity, anchor.dtype, lanes))
            for emitter in reducer.elements(reduction):
                values = emitter.value(element).splat(lanes)
                if reducer.along_reduction and lanes > 1:
                    if emitter.mask is not None:
                        values = emitter.mask.select(values, identity)
                    values = _scan_lanes(values, combine, identity)
                    totals = combine(accumulator.get(), values)
                    # The same as the last lane of `totals`, without a shuffle in the chain.
                    accumulator.set(combine(accumulator.get(), values.shuffle([lanes - 1] * lanes)))
                else:
                    totals = combine(accumulator.get(), values)
                    accumulator.set(totals)
                emitter.write(result, totals)


def _scan_lanes(values: Value, combine: Combine, identity: float) -> Value:
    reach = 1
    while reach < values.lanes:
        values, reach = combine(shift_up(values, reach, identity), values), 2 * reach
    return values

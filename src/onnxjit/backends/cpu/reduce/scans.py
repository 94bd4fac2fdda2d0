"""The template for running totals."""

from __future__ import annotations

from onnxjit.backends.cpu.reduce.loops import ReductionLoops
from onnxjit.backends.cpu.template import KernelWriter, template
from onnxjit.codegen.llvm.shuffles import shift_up
from onnxjit.codegen.llvm.values import Value
from onnxjit.codegen.loops.reductions import SCANS, Combine, may_regroup
from onnxjit.ir.primitives.scans import SCAN
from onnxjit.passes.schedule.layout import fresh_index


@template(SCAN)
def write_scan(writer: KernelWriter) -> None:
    anchor = writer.anchor
    combine, identity = SCANS[anchor.attrs["combine"]]
    index = fresh_index(anchor.shape)
    element, result = writer.read(anchor.inputs[0], index), writer.result(index)
    with writer.phase() as phase:
        roots, axes = [element, result.value, result.place], [anchor.attrs["axis"]]
        rows = ReductionLoops(
            phase, roots, index, axes, in_order=True, in_vectors=may_regroup(anchor), light=True
        )
        lanes = rows.loops.lanes
        for row in rows.each(passes=2):
            before = phase.variable(phase.constant(identity, anchor.dtype, lanes))
            for position in rows.elements(row):
                values = position.value(element).splat(lanes)
                if rows.along_row and lanes > 1:
                    if position.mask is not None:
                        values = position.mask.select(values, identity)
                    values = _scan_lanes(values, combine, identity)
                    totals = combine(before.get(), values)
                    # The same as the last lane of `totals`, without a shuffle in the chain.
                    before.set(combine(before.get(), values.shuffle([lanes - 1] * lanes)))
                else:
                    totals = combine(before.get(), values)
                    before.set(totals)
                position.write(result, totals)


def _scan_lanes(values: Value, combine: Combine, identity: float) -> Value:
    reach = 1
    while reach < values.lanes:
        values, reach = combine(shift_up(values, reach, identity), values), 2 * reach
    return values

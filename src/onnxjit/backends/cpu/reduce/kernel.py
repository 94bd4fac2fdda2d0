"""The template for reductions, softmax and normalisation."""

from __future__ import annotations

from onnxjit.backends.cpu.reduce.loops import ReductionLoops
from onnxjit.backends.cpu.template import KernelWriter, template
from onnxjit.codegen.loops.reductions import FORMULAS, reduction_exprs
from onnxjit.ir.primitives import reductions


def write_reduction(writer: KernelWriter) -> None:
    anchor, axes = writer.anchor, writer.anchor.attrs["axes"]
    with writer.phase() as phase:
        index, element, result = reduction_exprs(writer, axes)
        roots = [element, result.value, result.destination]
        reducer = ReductionLoops(phase, roots, index, axes, light=anchor.op is reductions.REDUCE)
        FORMULAS[anchor.op](reducer, anchor, element, result)


for _primitive in FORMULAS:
    template(_primitive)(write_reduction)

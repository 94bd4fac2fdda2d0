"""The template for reductions, softmax and normalisation."""

from __future__ import annotations

from onnxjit.backends.cpu.reduce.loops import Rows
from onnxjit.backends.cpu.template import KernelWriter, template
from onnxjit.codegen.loops.reductions import FORMULAS, row_terms
from onnxjit.ir.primitives import reductions


def write_rows(writer: KernelWriter) -> None:
    anchor, axes = writer.anchor, writer.anchor.attrs["axes"]
    with writer.phase() as phase:
        index, element, result = row_terms(writer, axes)
        roots = [element, result.value, result.place]
        rows = Rows(phase, roots, index, axes, light=anchor.op is reductions.REDUCE)
        FORMULAS[anchor.op](rows, anchor, element, result)


for _primitive in FORMULAS:
    template(_primitive)(write_rows)

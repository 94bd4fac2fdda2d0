"""The template for scatters: copy the data, then apply the updates in order."""

from __future__ import annotations

from itertools import takewhile

from onnxjit.backends.cpu.elementwise.kernel import write_elements
from onnxjit.backends.cpu.loops import Loops
from onnxjit.backends.cpu.template import KernelWriter, template
from onnxjit.codegen.loops.expressions import Result
from onnxjit.codegen.loops.loop_nest import LoopNest, extent
from onnxjit.codegen.math import elementwise
from onnxjit.ir import dims
from onnxjit.ir.indexing import fresh_index, symbols_of
from onnxjit.ir.primitives import views
from onnxjit.ir.primitives.scatters import SCATTER


@template(SCATTER)
def write_scatter(writer: KernelWriter) -> None:
    x = writer.anchor.inputs[0]
    index = fresh_index(x.shape)
    write_elements(writer, index, Result(writer.read(x, index), writer.result(index).destination))
    _apply_updates(writer)


def _apply_updates(writer: KernelWriter) -> None:
    anchor = writer.anchor
    updates = anchor.inputs[1]
    index = fresh_index(updates.shape)
    update, destination_index, destination = writer.scattered(anchor, index)

    # Updates that differ on an axis of the destination index never collide, so threads share it.
    axes, row_major = symbols_of(index), views.flatten_index(index, updates.shape)
    independent = list(takewhile(lambda axis: axis.dim in destination_index, axes))
    groups = [(independent, row_major), (axes[len(independent) :], row_major)]
    nest = LoopNest([update, destination], groups)
    shared, ordered = nest.groups
    # Nor may two lanes write one element.
    neighbours = [axis for axis in (shared + ordered)[-1:] if nest.stride(destination, axis) == 1]
    loops = Loops(nest, writer.target.vector_bytes, neighbours)
    with writer.phase() as phase:
        for part in loops.in_parallel(phase, shared, dims.product(map(extent, ordered))):
            for emitter in map(loops.locate, loops.in_order(part, ordered)):
                value = emitter.value(update)
                if combine := anchor.attrs["combine"]:
                    value = elementwise.OPERATIONS[combine](emitter.value(destination), value)
                emitter.store(destination, value)

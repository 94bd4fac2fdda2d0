"""Products with weights that are quantized in blocks, and that stay packed in memory."""

from __future__ import annotations

import numpy as np

from onnxjit import ir
from onnxjit.backends.cpu.gemm.quantized.activations import quantize_activations
from onnxjit.backends.cpu.gemm.quantized.integer_kernel import IntegerKernel
from onnxjit.backends.cpu.gemm.quantized.micro_kernel import (
    VECTORS,
    BlockFormat,
    BlockKernel,
    FloatKernel,
    fetch_start,
)
from onnxjit.backends.cpu.gemm.rules import addressable, part
from onnxjit.backends.cpu.template import KernelWriter, LoweringContext, Phase, template
from onnxjit.base.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32
from onnxjit.codegen.llvm.values import Pointer
from onnxjit.codegen.loops.emitter import ExprEmitter, vector_chunks
from onnxjit.ir import Tensor, dims
from onnxjit.ir.dims import Dim, Symbol
from onnxjit.ir.evaluator import evaluate
from onnxjit.ir.primitives import quantized, views
from onnxjit.ir.tensor import Primitive, Role, node
from onnxjit.passes.rewrite.engine import Outcome, rule
from onnxjit.passes.schedule.layout import fresh_index, strides

_BLOCK_ROWS = 128

# The left side; then words, scales and perhaps zero points, each with [panels, ..., width].
QUANTIZED_GEMM = Primitive("block_product", Role.ANCHOR, in_memory=(0, 1, 2, 3))


@rule(quantized.BLOCK_MATMUL)
def pack_blocks(tensor: Tensor, machine: LoweringContext) -> Outcome:
    left, packed, scales, zero_points = tensor.inputs
    depth, bits = left.shape[1], tensor.attrs["bits"]
    if depth == 0 or tensor.size == 0:
        return ir.full(tensor.shape, 0, FLOAT32)
    block, width = dims.pin(packed.shape[2]) * 8 // bits, VECTORS * machine.target.lanes(FLOAT32)
    rounded, zero = tensor.attrs["int8"], _common_value(zero_points)
    run = min(block, quantized.ROUNDED_RUN) if rounded else block
    scales = _narrowest(scales)
    zeros = zero_points.dtype if zero is None else zero
    form = BlockFormat(bits, block, run, scales.dtype, zeros)
    left = (
        quantize_activations(left, run, bits, zero)
        if rounded
        else addressable(left, 2, machine, dense=True)
    )
    words = packed.reshape((packed.shape[0], depth * bits // 32, 4))
    weights = [words, scales, *([zero_points] if zero is None else [])]
    inputs = [left, *(_in_panels(x, width) for x in weights)]
    return node(QUANTIZED_GEMM, inputs, FLOAT32, tensor.shape, format=form, rounded=rounded)


def _common_value(zero_points: Tensor) -> int | None:
    base = views.base(zero_points)
    if not base.foldable:
        return None
    [values] = evaluate([base])
    first = values.flat[0]
    return int(first) if first in range(256) and (values == first).all() else None


def _narrowest(scales: Tensor) -> Tensor:
    """In 16 bits where that loses nothing, since decoding is bound by the bytes that it reads."""
    for dtype in (BFLOAT16, FLOAT16) if scales.foldable else ():
        exact, narrowed = evaluate([scales, scales.cast(dtype).cast(FLOAT32)])
        if np.array_equal(exact, narrowed):
            return scales.cast(dtype)
    return scales


def _in_panels(x: Tensor, width: int) -> Tensor:
    """[columns, depth, ...] as [panels, depth, width, ...]."""
    columns, *rest = x.shape
    panels = dims.ceildiv(columns, width)
    padded = ir.pad(x, [(0, panels * width - columns), *[(0, 0)] * len(rest)])
    return views.store(padded.reshape((panels, width, *rest)).move_axis(1, 2))


@template(QUANTIZED_GEMM)
class _BlockProduct:
    """A task is one panel for one block of rows."""

    def __init__(self, writer: KernelWriter) -> None:
        self.writer, anchor = writer, writer.anchor
        left, *weights = anchor.inputs
        self.format: BlockFormat = anchor.attrs["format"]
        self.is_rounded: bool = anchor.attrs["rounded"]
        self.rows, self.columns = anchor.shape
        self.panels, blocks, width = weights[1].shape
        self.width, self.runs = dims.hint(width), blocks * (self.format.block // self.format.run)
        self.row = Symbol("row", extent=self.rows)
        self.column = Symbol("column", extent=self.columns)
        self.panel = Symbol("panel", extent=self.panels)
        first = (0, self.row.dim, 0) if self.is_rounded else (self.row.dim, 0)
        self.left = writer.read(left, first)
        index = fresh_index(left.shape[:1])
        offset = writer.read(left, (*index, *[0] * (left.rank - 1))).indices[0]
        [self.left_stride] = strides(offset, index) or [0]
        self.weights = [writer.read(x, (self.panel.dim, *[0] * (x.rank - 1))) for x in weights]
        self.result = writer.result((self.row.dim, self.column.dim))

        with writer.phase() as phase:
            self._emit_tasks(phase)

    def _emit_tasks(self, phase: Phase) -> None:
        blocks = dims.ceildiv(self.rows, _BLOCK_ROWS)
        steps_of_depth = self.runs * self.format.run // (4 if self.is_rounded else 1)
        work = (self.rows + 6) * self.panels * steps_of_depth
        phase.operations = 2 * self.writer.anchor.size * self.runs * self.format.run
        sums, is_first = phase.memory(FLOAT32, _BLOCK_ROWS * self.width), phase.variable(True, BOOL)
        with phase.tasks(blocks * self.panels, work) as task:
            block, panel = phase.split(task, (blocks, self.panels))
            top, at = block * _BLOCK_ROWS, ExprEmitter(phase, {self.panel: panel})
            count = phase.materialize(
                self.rows if blocks == 1 else part(self.rows, _BLOCK_ROWS, top)
            )
            with phase.if_then(is_first.get()):
                fetch_start(*map(at.pointer, self.weights[:2]))
                is_first.set(False)
            self._multiply(phase, at.at({self.row: top}), count, sums)
            with phase.repeat(count) as row:
                in_row = at.at({self.row: phase.materialize(top + row, self.rows)})
                self._write(phase, in_row, panel * self.width, sums + row * self.width)

    def _multiply(self, phase: Phase, at: ExprEmitter, count: Dim, sums: Pointer) -> None:
        words, scales, *zeros = map(at.pointer, self.weights)
        left = at.pointer(self.left), self.left_stride, count
        arguments = (*left, self.runs, sums, words, scales, *(zeros or [words]))
        for fewest, most, kernel in self._kernels():
            with phase.if_then((phase.index(count) >= fewest) & (phase.index(count) <= most)):
                phase.call(self.writer.use(kernel), None, *arguments)

    def _kernels(self) -> list[tuple[int, int, BlockKernel]]:
        """With the fewest and the most rows that each takes."""
        kind = IntegerKernel if self.is_rounded else FloatKernel
        heights = kind.all_heights(self.writer.target)
        if isinstance(self.rows, int):
            rests = [self.rows, *(self.rows % height for height in heights)]
            used = tuple(
                height for height, rest in zip(heights, rests, strict=False) if rest >= height
            )
            return [(1, _BLOCK_ROWS, kind(self.format, used))]
        single, general = (kind(self.format, tuple(each)) for each in ([1], heights))
        return [(1, 1, single), (2, _BLOCK_ROWS, general)]

    def _write(self, phase: Phase, at: ExprEmitter, start: Dim, sums: Pointer) -> None:
        lanes = self.width // VECTORS
        for step in vector_chunks(phase, part(self.columns, self.width, start), lanes):
            at.along(self.column, step, start).write(self.result, (sums + step.start).load(lanes))

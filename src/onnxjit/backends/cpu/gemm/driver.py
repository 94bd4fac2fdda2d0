"""The kernel of a product: its tasks, the addresses of its rows, and its epilogue."""

from __future__ import annotations

from onnxjit.backends.cpu.gemm.k_blocks import k_loops_of
from onnxjit.backends.cpu.gemm.micro_kernel import MicroKernelType
from onnxjit.backends.cpu.gemm.panels import CACHE_LINE, PanelGemm, cut_rows
from onnxjit.backends.cpu.gemm.rules import PACKED_GEMM, part
from onnxjit.backends.cpu.template import KernelWriter, Phase, template
from onnxjit.base.dtypes import INT64, UINT8
from onnxjit.codegen.llvm.values import Pointer
from onnxjit.codegen.loops import expressions
from onnxjit.codegen.loops.emitter import ExprEmitter, vector_chunks
from onnxjit.codegen.loops.expressions import Access
from onnxjit.ir import dims
from onnxjit.ir.dims import Dim, Symbol
from onnxjit.ir.primitives import views
from onnxjit.passes.schedule.layout import fresh_index, typical

_BLOCK_ROWS = 216
# A thread gets rows of its own only if they are this many: with light weights, and with heavy ones.
_MIN_OWN_ROWS, _LIGHT_WEIGHT_BYTES = (16, 48), 1 << 20
_MIN_DEPTH_TO_FETCH = 48


@template(PACKED_GEMM)
class _Product:
    """A task is one panel for one block of rows."""

    def __init__(self, writer: KernelWriter) -> None:
        self.writer, anchor = writer, writer.anchor
        left, packed = anchor.inputs
        self.arithmetic: MicroKernelType = anchor.attrs["arithmetic"]
        *self.batch_shape, self.panels, self.depth, width = packed.shape
        self.width, self.lanes = dims.hint(width), writer.target.lanes(anchor.dtype)
        self.tile_rows = self.arithmetic.most_rows(self.width // self.lanes, writer.target)
        self.block_rows = _BLOCK_ROWS // self.tile_rows * self.tile_rows
        *row_shape, self.columns = anchor.shape[len(self.batch_shape) :]
        self.rows = dims.product(row_shape)

        self.batch = fresh_index(self.batch_shape, "b")
        self.row, self.column = (
            Symbol("row", extent=self.rows),
            Symbol("column", extent=self.columns),
        )
        self.panel = Symbol("panel", extent=self.panels)
        row_index = (*self.batch, *views.split_index(self.row.dim, row_shape))
        depth_shape = left.shape[-anchor.attrs["depth_rank"] :]
        depth_index = fresh_index(depth_shape, "k")
        element = writer.read(left, (*row_index, *depth_index))
        assert isinstance(element, Access)
        self.levels = k_loops_of(element.offset, depth_index, depth_shape)
        self.left = writer.read(left, (*row_index, *[0] * len(depth_shape)))
        self.right = writer.read(packed, (*self.batch, self.panel.dim, 0, 0))
        self.result = writer.result((*row_index, self.column.dim))
        with writer.phase() as self.phase:
            self._emit_tasks(self.phase)

    def _count_blocks(self) -> Dim:
        """Threads that keep to their own rows also keep them in their own caches, from one kernel
        to the next. But each then reads all the weights, which must be worth that."""
        needed = dims.ceildiv(self.rows, self.block_rows)
        threads = self.writer.anchor.attrs["threads"]
        if threads == 1 or dims.product(self.batch_shape) != 1:
            return needed
        weights = typical(self.writer.anchor.inputs[1].size) * self.arithmetic.right.itemsize
        least = _MIN_OWN_ROWS[weights > _LIGHT_WEIGHT_BYTES]
        level = dims.minimum(dims.round_up(needed, threads), self.rows // least)
        return dims.maximum(needed, level)

    def _emit_tasks(self, phase: Phase) -> None:
        blocks, height, heights = cut_rows(
            self.rows, self._count_blocks(), self.tile_rows, self.block_rows
        )
        limit = self.writer.anchor.attrs["max_sequential_terms"]
        product = PanelGemm(
            self.writer, phase, self.arithmetic, self.width, self.levels, heights, limit
        )
        shape = (*self.batch_shape, blocks, self.panels)
        vectors = dims.product(self.batch_shape) * self.panels * (self.width // self.lanes)
        work = vectors * (self.rows + 4) * (self.depth + 8) // 2
        phase.operations = 2 * self.writer.anchor.size * self.depth * self.arithmetic.places
        sums = phase.memory(self.arithmetic.total, self.block_rows * self.width)
        lefts = phase.memory(INT64, self.block_rows)
        with phase.tasks(dims.product(shape), work) as task:
            *batch, block, panel = phase.split(task, shape)
            at = ExprEmitter.of(phase, (*self.batch, self.panel.dim), (*batch, panel))
            first = phase.materialize(block * height)
            count = self.rows if blocks == 1 else part(self.rows, height, first)
            count = phase.materialize(dims.maximum(0, count))
            with phase.repeat(count) as row:
                lefts[row] = self._in_row(at, first + row).pointer(self.left).address()
            hooks = (
                lambda _, top, rows: self._fetch_operands(at, first + top, rows, panel),
                lambda sums, top, rows: self._emit_epilogue(at, sums, first + top, rows, panel),
            )
            product.emit(lefts, count, at.pointer(self.right), sums, hooks=hooks)

    def _in_row(self, at: ExprEmitter, row: Dim) -> ExprEmitter:
        return at.at({self.row: self.phase.materialize(row, self.rows)})

    def _fetch_operands(self, at: ExprEmitter, top: Dim, rows: Dim, panel: Dim) -> None:
        """A residual is read in short pieces, which the processor does not foresee."""
        operands = [
            term
            for term in expressions.walk([self.result.value])
            if isinstance(term, Access)
            and not term.conditions
            and dims.coefficient(term.offset, self.column) == 1
            and self.row in dims.symbols(term.offset)
            and not any(isinstance(s, expressions.Lookup) for s in dims.symbols(term.offset))
        ]
        if operands and typical(self.depth) >= _MIN_DEPTH_TO_FETCH:
            with self.phase.repeat(rows) as row:
                start = self._in_row(at, top + row).at({self.column: panel * self.width})
                for term in operands:
                    for offset in range(0, self.width * term.dtype.itemsize, CACHE_LINE):
                        (start.pointer(term).cast(UINT8) + offset).prefetch()

    def _emit_epilogue(
        self, at: ExprEmitter, sums: Pointer, top: Dim, rows: Dim, panel: Dim
    ) -> None:
        phase, start = self.phase, panel * self.width
        count = part(self.columns, self.width, start)
        with phase.repeat(rows) as row:
            in_row = self._in_row(at, top + row)
            for step in vector_chunks(phase, count, self.lanes):
                total = (sums + (row * self.width + step.start)).load(self.lanes)
                in_row.along(self.column, step, start).write(self.result, total)

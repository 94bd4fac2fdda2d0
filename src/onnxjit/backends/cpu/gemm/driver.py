"""What the kernels of all GEMMs share: their tasks and their epilogue.

A task is one panel for one block of rows. How those are multiplied is up to each template.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from onnxjit.backends.cpu.gemm.blocking import RowBlocks, block_length
from onnxjit.backends.cpu.template import KernelWriter, Phase
from onnxjit.base.dtypes import UINT8
from onnxjit.codegen.llvm.values import Pointer
from onnxjit.codegen.loops import expressions
from onnxjit.codegen.loops.emitter import ExprEmitter, vector_chunks
from onnxjit.codegen.loops.expressions import Access, Expr
from onnxjit.ir import Tensor, dims
from onnxjit.ir.dims import Dim, Symbol
from onnxjit.ir.indexing import fresh_index
from onnxjit.ir.primitives import views
from onnxjit.passes.analysis.size_estimates import typical


class GemmDriver:
    """For an anchor of the shape [*batch, *M, N]."""

    def __init__(self, writer: KernelWriter, batch_rank: int, width: int, k: Dim) -> None:
        """`width` is that of a panel. `k` only says how long a task takes."""
        self.writer, self.width, self.k = writer, width, k
        self.batch_shape = writer.anchor.shape[:batch_rank]
        *row_shape, self.n = writer.anchor.shape[batch_rank:]
        self.m = dims.product(row_shape)
        self.panels = dims.ceildiv(self.n, width)
        self.lanes = writer.target.lanes(writer.anchor.dtype)

        self.batch = fresh_index(self.batch_shape, "b")
        self.row = Symbol("row", extent=self.m)
        self.column = Symbol("column", extent=self.n)
        self.panel = Symbol("panel", extent=self.panels)
        # The index of a row in [*batch, *M].
        self.row_index = (*self.batch, *views.split_index(self.row.dim, row_shape))
        self.result = writer.result((*self.row_index, self.column.dim))

    def panel_start(self, packed: Tensor) -> Expr:
        """The first element of a task's panel, in a tensor of [*batch, panels, ...]."""
        inner_rank = packed.rank - len(self.batch) - 1
        return self.writer.read(packed, (*self.batch, self.panel.dim, *[0] * inner_rank))

    @contextmanager
    def tasks(self, phase: Phase, blocks: RowBlocks, work: Dim) -> Iterator[GemmTask]:
        """Loop over a thread's share of the tasks, which take `work` cycles in all."""
        counts = (*self.batch_shape, blocks.count, self.panels)
        with phase.tasks(dims.product(counts), work) as number:
            *batch, block, panel = phase.split(number, counts)
            emitter = ExprEmitter.of(phase, (*self.batch, self.panel.dim), (*batch, panel))
            first_row = phase.materialize(block * blocks.height)
            rows = self.m if blocks.count == 1 else block_length(self.m, blocks.height, first_row)
            rows = phase.materialize(dims.maximum(0, rows))
            yield GemmTask(self, phase, emitter, first_row, rows, panel * self.width)


@dataclass(frozen=True)
class GemmTask:
    """In its methods, rows count from the task's first."""

    driver: GemmDriver
    phase: Phase
    emitter: ExprEmitter  # It knows the batch index and the panel.
    first_row: Dim
    rows: Dim
    first_column: Dim

    def at_row(self, row: Dim) -> ExprEmitter:
        driver = self.driver
        return self.emitter.at({driver.row: self.phase.materialize(self.first_row + row, driver.m)})

    def write(self, results: Pointer, top: Dim, rows: Dim) -> None:
        """Put `rows` rows from `top` on through the epilogue. `results` starts with the first."""
        driver, lanes = self.driver, self.driver.lanes
        columns = block_length(driver.n, driver.width, self.first_column)
        with self.phase.repeat(rows) as row:
            at_row = self.at_row(top + row)
            for chunk in vector_chunks(self.phase, columns, lanes):
                value = (results + (row * driver.width + chunk.start)).load(lanes)
                at_row.along(driver.column, chunk, self.first_column).write(driver.result, value)

    def prefetch_operands(self, top: Dim, rows: Dim) -> None:
        """The epilogue reads a residual in short stretches, which no processor foresees."""
        driver, tuning = self.driver, self.phase.target.tuning
        operands = [x for x in expressions.walk([driver.result.value]) if self._is_like_result(x)]
        if not operands or typical(driver.k) < tuning.gemm.min_k_to_prefetch_epilogue:
            return
        with self.phase.repeat(rows) as row:
            start = self.at_row(top + row).at({driver.column: self.first_column})
            for operand in operands:
                row_bytes = driver.width * operand.dtype.itemsize
                for offset in range(0, row_bytes, tuning.cache_line_bytes):
                    (start.pointer(operand).cast(UINT8) + offset).prefetch()

    def _is_like_result(self, operand: Expr) -> bool:
        """Whether it is a plain read that differs by row and is dense along the columns."""
        if not isinstance(operand, Access) or operand.conditions:
            return False
        symbols = dims.symbols(operand.offset)
        return (
            dims.coefficient(operand.offset, self.driver.column) == 1
            and self.driver.row in symbols
            and not any(isinstance(symbol, expressions.Lookup) for symbol in symbols)
        )

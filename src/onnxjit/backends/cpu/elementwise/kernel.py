"""The schedule of kernels without an anchor: plain loops, or tiles where a read is transposed."""

from __future__ import annotations

from collections.abc import Sequence

from onnxjit.backends.cpu.elementwise.transposition import Transposition
from onnxjit.backends.cpu.loops import Loops
from onnxjit.backends.cpu.template import KernelWriter, LoweringContext, template
from onnxjit.codegen.llvm.values import Pointer
from onnxjit.codegen.loops.emitter import ExprEmitter, vector_chunks
from onnxjit.codegen.loops.expressions import Access, Lookup, Result
from onnxjit.codegen.loops.loop_nest import LoopNest, extent
from onnxjit.codegen.loops.strided import SHORT_STRIDES
from onnxjit.ir import dims
from onnxjit.ir.dims import Dim, Symbol
from onnxjit.ir.indexing import fresh_index, symbols_of
from onnxjit.ir.primitives import views
from onnxjit.ir.tensor import Tensor, node
from onnxjit.passes.analysis.size_estimates import typical
from onnxjit.passes.rewrite.engine import Outcome, rule


@rule(views.PAD)
def pad_short_axes_together(tensor: Tensor, context: LoweringContext) -> Outcome:
    """Join short axes, such as colours, to the padded one before them, to fill the vectors."""
    x, filler = tensor.inputs
    axis = max(a for a in range(x.rank) if x.shape[a] != tensor.shape[a])
    inner_size = dims.product(x.shape[axis + 1 :])
    is_row_major = context.layouts.order(x) == tuple(range(x.rank))
    min_square = context.target.tuning.loops.min_square
    if not (isinstance(inner_size, int) and 1 < inner_size < min_square and is_row_major):
        return None
    before = (*tensor.attrs["before"][:axis], tensor.attrs["before"][axis] * inner_size)
    shape = (*tensor.shape[:axis], tensor.shape[axis] * inner_size)
    inputs = [x.reshape((*x.shape[:axis], x.shape[axis] * inner_size)), filler.reshape(shape)]
    return node(views.PAD, inputs, x.dtype, shape, before=before).reshape(tensor.shape)


@template(None)
def write_loops(writer: KernelWriter) -> None:
    index = fresh_index(writer.kernel.value.shape)
    write_elements(writer, index, writer.result(index))


def write_elements(writer: KernelWriter, index: Sequence[Dim], result: Result) -> None:
    """Add a phase that writes `result` at every value of a `fresh_index`."""
    nest = LoopNest(
        [result.value, result.destination], [(symbols_of(index), result.destination.offset)]
    )
    [axes] = nest.groups
    for axis in axes[:-1]:
        side = min(typical(extent(axis)), typical(extent(axes[-1])))
        if side < writer.target.tuning.loops.min_square:
            continue
        if reads := _transposed_reads(nest, result.destination, axis, axes[-1]):
            _Tiles(writer, nest, axis, reads).emit(result)
            return
    loops = Loops(nest, writer.target.vector_bytes)
    with writer.phase() as phase:
        for emitter in loops.in_parallel(phase, axes):
            loops.locate(emitter).write(result)


def _transposed_reads(
    nest: LoopNest, destination: Access, rows: Symbol, columns: Symbol
) -> list[Access]:
    """The reads that are contiguous along `rows`, while `destination` is so along `columns`."""
    if nest.stride(destination, columns) != 1 or not _is_fixed(nest.stride(destination, rows)):
        return []
    return [
        expr
        for expr in nest.exprs
        if isinstance(expr, Access)
        and not expr.conditions
        and expr.dtype.itemsize <= 8
        and not any(isinstance(symbol, Lookup) for symbol in dims.symbols(expr.offset))
        and nest.stride(expr, rows) == 1
        and _is_fixed(stride := nest.stride(expr, columns))
        and stride not in (0, 1, *SHORT_STRIDES)
    ]


def _is_fixed(stride: Dim | None) -> bool:
    return stride is not None and all(symbol.extent is None for symbol in dims.symbols(stride))


class _Tiles:
    """Each task transposes a tile of some reads into its own memory, and loops over that.

    The last tile along an axis also takes the remainder, so it may be almost twice as long.
    """

    def __init__(
        self, writer: KernelWriter, nest: LoopNest, rows: Symbol, reads: list[Access]
    ) -> None:
        self.writer, self.nest, self.reads, self.phase = writer, nest, reads, writer.phase()
        [self.axes] = nest.groups
        self.rows, self.columns = rows, self.axes[-1]
        self.loops = Loops(nest, writer.target.vector_bytes, [self.columns])
        self.tuning = writer.target.tuning.loops
        tile = {rows: self.tuning.tile_rows, self.columns: self.tuning.tile_columns}
        self.blocks = dict.fromkeys(self.axes, 1) | tile

    def emit(self, result: Result) -> None:
        counts = [_count_blocks(extent(axis), block) for axis, block in self.blocks.items()]
        work = dims.product(map(extent, self.axes)) * (4 + self.nest.operations) // 16
        with self.phase as phase, phase.tasks(dims.product(counts), work) as task:
            numbers = dict(zip(self.axes, phase.split(task, counts), strict=True))
            corner = ExprEmitter(phase, {a: numbers[a] * block for a, block in self.blocks.items()})
            height, width = (self._length(corner, axis) for axis in (self.rows, self.columns))
            if [result.value] == self.reads:
                destination = self.loops.locate(corner).pointer(result.destination)
                pitch = self._stride(result.destination, self.rows)
                self._transpose(self.reads[0], corner, destination, pitch, height, width)
            else:
                self._compute(result, corner, height, width)

    def _length(self, corner: ExprEmitter, axis: Symbol) -> Dim:
        size, block = extent(axis), self.blocks[axis]
        if size % block == 0 or _count_blocks(size, block) == 1:
            return block if size % block == 0 else size
        remaining = self.phase.index(size - corner.index[axis])
        return self.phase.as_dim((remaining < 2 * block).select(remaining, block), 2 * block)

    def _stride(self, access: Access, axis: Symbol) -> Dim:
        stride = self.nest.stride(access, axis)
        assert stride is not None
        return stride

    def _transpose(
        self,
        read: Access,
        corner: ExprEmitter,
        destination: Pointer,
        pitch: Dim,
        height: Dim,
        width: Dim,
    ) -> None:
        sides = [size for size in (height, width) if isinstance(size, int)]
        side = min(self.tuning.max_square, self.writer.target.lanes(read.dtype), *sides)
        power_of_two = 1 << (side.bit_length() - 1)
        routine = self.writer.use(Transposition(read.dtype.itemsize, power_of_two))
        source, stride = self.loops.locate(corner).pointer(read), self._stride(read, self.columns)
        self.phase.call(routine, None, source, stride, destination, pitch, width, height)

    def _compute(self, result: Result, corner: ExprEmitter, height: Dim, width: Dim) -> None:
        # A pitch that is no power of two spreads the rows over the sets of the cache.
        phase, pitch = self.phase, 2 * self.tuning.tile_columns + self.tuning.max_square
        tile_size = 2 * self.tuning.tile_rows * pitch
        tiles = {read: phase.memory(read.dtype, tile_size) for read in self.reads}
        for read, tile in tiles.items():
            self._transpose(read, corner, tile, pitch, height, width)
        with phase.repeat(height) as row:
            start = corner.at({self.rows: corner.index[self.rows] + row})
            for chunk in vector_chunks(phase, width, self.loops.lanes):
                at = self.loops.locate(start.along(self.columns, chunk, start.index[self.columns]))
                for read, tile in tiles.items():
                    pointer = tile + (row * pitch + chunk.start)
                    at.supply(read, pointer.load(chunk.lanes, chunk.mask))
                at.write(result)


def _count_blocks(size: Dim, block: int) -> Dim:
    return dims.maximum(size // block, dims.minimum(size, 1))

"""The transforms of Winograd's convolution: as kernels of their own, or around the GEMMs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from onnxjit.backends.cpu.conv.winograd import (
    PLAIN,
    WINOGRAD_BLOCKWISE,
    WINOGRAD_INPUT,
    WINOGRAD_OUTPUT,
)
from onnxjit.backends.cpu.conv.winograd_guard import MAX_SEQUENTIAL_CHANNELS, TileGuard
from onnxjit.backends.cpu.conv.winograd_transforms import (
    TAPS,
    transform_input_line,
    transform_output_line,
    transform_tile,
)
from onnxjit.backends.cpu.gemm.blocking import RowBlocks, block_length, cut_rows
from onnxjit.backends.cpu.gemm.conditioning import MAX_SEQUENTIAL_TERMS
from onnxjit.backends.cpu.gemm.k_blocks import KLoop
from onnxjit.backends.cpu.gemm.micro_kernel import call_micro_kernel
from onnxjit.backends.cpu.gemm.panels import PanelGemm
from onnxjit.backends.cpu.template import KernelWriter, Phase, template
from onnxjit.base.dtypes import FLOAT32, INT64
from onnxjit.codegen.llvm.builder import Address, Builder, Module
from onnxjit.codegen.llvm.values import Pointer, Value
from onnxjit.codegen.loops.emitter import ExprEmitter, VectorChunk, vector_chunks
from onnxjit.codegen.loops.expressions import TARGET, Access
from onnxjit.ir import Tensor, dims
from onnxjit.ir.dims import Dim, Symbol
from onnxjit.ir.indexing import fresh_index
from onnxjit.ir.primitives import views


@dataclass(frozen=True)
class _InputTransform:
    """Transforms one tile, and returns 1 if it passes the guard."""

    side: int
    channels: int
    point_stride: int

    @property
    def name(self) -> str:
        return f"winograd_input_{self.side}_{self.channels}_{self.point_stride}"

    def emit(self, module: Module) -> None:
        parameters = (Address(INT64), Address(FLOAT32), Address(FLOAT32), INT64, INT64)
        with Builder(module, self.name, parameters, INT64) as builder:
            addresses, guard_table, transformed, rows, columns = builder.arguments
            guard, span = TileGuard(builder, self.side, self.channels, guard_table), self.side + 2
            for chunk in vector_chunks(builder, self.channels, builder.target.lanes(FLOAT32)):
                pixels = [
                    (addresses[n].as_pointer(FLOAT32) + chunk.start).load(chunk.lanes, chunk.mask)
                    for n in range(span**2)
                ]
                tile = [pixels[start : start + span] for start in range(0, span**2, span)]
                guard.add(tile, chunk)
                for j, column in enumerate(transform_tile(transform_input_line, tile)):
                    for i, value in enumerate(column):
                        offset = (i * span + j) * self.point_stride
                        (transformed + (offset + chunk.start)).store(value)
            with builder.if_then(guard.passes(rows, columns)):
                builder.ret(1)
            self._pass_if_blank(builder, addresses)

    def _pass_if_blank(self, builder: Builder, addresses: Pointer) -> None:
        """Zeros stay zeros under any method."""
        with builder.repeat((self.side + 2) ** 2) as pixel:
            for chunk in vector_chunks(builder, self.channels, builder.target.lanes(FLOAT32)):
                start = addresses[pixel].as_pointer(FLOAT32) + chunk.start
                with builder.if_then(start.load(chunk.lanes, chunk.mask).not_equals(0).any()):
                    builder.ret(0)
        builder.ret(1)


def _start(writer: KernelWriter, phase: Phase, x: Tensor) -> Pointer:
    return ExprEmitter(phase).pointer(writer.read(x, (0,) * x.rank))


def _locate_pixels(writer: KernelWriter, phase: Phase, tile: Sequence[Dim]) -> Pointer:
    """The addresses of a tile's pixels, row by row. Those of the padding point at zeros."""
    x, attrs = writer.anchor.inputs[0], writer.anchor.attrs
    image, *corner = tile
    span = attrs["side"] + 2
    addresses = phase.stack(INT64, span**2)
    zeros = phase.blank(FLOAT32, dims.hint(x.shape[-1])).address()
    with phase.repeat(span) as row:
        for column in range(span):
            starts = zip(corner, (row, column), attrs["before"], strict=True)
            index = [start * attrs["side"] + offset - before for start, offset, before in starts]
            inside = tuple(zip(index, x.shape[1:3], strict=True))
            pixel, emitter = writer.read(x, (image, *index, 0), inside), ExprEmitter(phase)
            assert isinstance(pixel, Access)
            address = emitter.pointer(replace(pixel, conditions=())).address()
            addresses[row * span + column] = emitter.inside(inside).select(address, zeros)
    return addresses


def _transform_input(
    writer: KernelWriter, phase: Phase, tile: Sequence[Dim], destination: Pointer, point_stride: int
) -> Value:
    """Write whole vectors of channels for each point. Gives 1 if the tile passes the guard."""
    x, guard_table, *_ = writer.anchor.inputs
    attrs = writer.anchor.attrs
    routine = _InputTransform(attrs["side"], dims.hint(x.shape[-1]), point_stride)
    inside = (size - n * attrs["side"] for size, n in zip(attrs["size"], tile[1:], strict=True))
    pixels, table = _locate_pixels(writer, phase, tile), _start(writer, phase, guard_table)
    return phase.call(writer.use(routine), INT64, pixels, table, destination, *inside)


@template(WINOGRAD_INPUT)
def write_input_transform(writer: KernelWriter) -> None:
    *tiles, length = writer.anchor.shape
    lanes, points = writer.target.lanes(FLOAT32), (writer.anchor.attrs["side"] + 2) ** 2
    work = writer.anchor.size * 5 // lanes
    flag_offset = dims.hint(length) - lanes
    with writer.phase() as phase, phase.tasks(dims.product(tiles), work) as task:
        row = phase.buffer(TARGET) + task * length
        tile = phase.split(task, tiles)
        passes = _transform_input(writer, phase, tile, row, flag_offset // points)
        (row + flag_offset).store(passes.convert(FLOAT32).splat(lanes))


@template(WINOGRAD_OUTPUT)
def write_output_transform(writer: KernelWriter) -> None:
    _, products, passed, _ = writer.anchor.inputs
    tiles, lanes = passed.shape, writer.target.lanes(FLOAT32)
    work = products.size * 5 // lanes
    with writer.phase() as phase, phase.tasks(dims.product(tiles), work) as task:
        output = _OutputTransform(writer, phase)
        tile, emitter = phase.split(task, tiles), ExprEmitter(phase)
        passes = emitter.value(writer.read(passed, tile)).not_equals(0)
        row = emitter.pointer(writer.read(products, (*tile, 0, 0)))
        with phase.repeat(output.panels) as panel:

            def load(point: int, chunk: VectorChunk) -> Value:
                offset = point * products.shape[-1] + panel * output.width + chunk.start
                return (row + offset).load(lanes, chunk.mask)

            output.write(tile, panel, passes, load)


@template(WINOGRAD_BLOCKWISE)
def write_blockwise(writer: KernelWriter) -> None:
    """A task is a block of tiles. Its memory holds, for each point, a row for each tile."""
    anchor, lanes = writer.anchor, writer.target.lanes(FLOAT32)
    packed = anchor.inputs[2]
    panels, points, channels, width = views.hints(packed.shape)
    batch, *size, features = anchor.shape
    grid = (batch, *(dims.ceildiv(length, anchor.attrs["side"]) for length in size))
    tiles = dims.product(grid)
    max_tiles, blocks = _cut_tiles(writer, tiles, points * channels * FLOAT32.itemsize)
    row_length = -(-channels // lanes) * lanes
    # From one point to the next. One vector more keeps them out of each other's sets in the cache.
    input_stride = max_tiles * row_length + lanes
    product_stride = max_tiles * width + lanes
    work = tiles * points * (channels * features // 2 + 5 * (row_length + width)) // lanes

    with writer.phase() as phase:
        phase.operations = 2 * tiles * points * channels * features
        k_loops = [KLoop(channels, 1)]
        gemm = PanelGemm(
            writer, phase, PLAIN, width, k_loops, blocks.heights, MAX_SEQUENTIAL_CHANNELS
        )
        transformed = phase.memory(FLOAT32, points * input_stride)
        products = phase.memory(FLOAT32, points * product_stride)
        row_addresses, passed = phase.memory(INT64, max_tiles), phase.memory(INT64, max_tiles)
        weights, output = _start(writer, phase, packed), _OutputTransform(writer, phase)
        with phase.tasks(blocks.count, work) as block:
            first = phase.materialize(block * blocks.height)
            count = phase.materialize(dims.maximum(0, block_length(tiles, blocks.height, first)))
            passed_count = phase.variable(0)
            with phase.repeat(count) as number:
                row = transformed + number * row_length
                row_addresses[number] = row.address()
                tile = phase.split(first + number, grid)
                passed[number] = passes = _transform_input(writer, phase, tile, row, input_stride)
                passed_count.set(passed_count.get() + passes)
            with phase.repeat(panels) as panel:
                with phase.if_then(passed_count.get() > 0), phase.repeat(points) as point:
                    right = weights + (panel * points + point) * channels * width
                    own = products + point * product_stride
                    gemm.emit(row_addresses, count, right, own, left_offset=point * input_stride)
                with phase.repeat(count) as number:

                    def load(point: int, chunk: VectorChunk) -> Value:
                        offset = point * product_stride + number * width + chunk.start
                        return (products + offset).load(lanes)

                    tile = phase.split(first + number, grid)
                    output.write(tile, panel, passed[number].not_equals(0), load)


def _cut_tiles(writer: KernelWriter, tiles: Dim, tile_bytes: int) -> tuple[int, RowBlocks]:
    """The most tiles in a block, and the blocks. Threads get equally many, unless tiny."""
    tuning = writer.target.tuning
    block_bytes = min(tuning.gemm.max_winograd_block_bytes, tuning.l2_bytes * 3 // 5)
    min_tiles = tuning.gemm.min_winograd_block_tiles
    max_tiles = min(tuning.gemm.max_winograd_block_tiles, max(min_tiles, block_bytes // tile_bytes))
    needed = dims.ceildiv(tiles, max_tiles)
    per_thread = dims.round_up(needed, writer.anchor.attrs["threads"])
    balanced = dims.minimum(per_thread, tiles * 2 // min_tiles)
    return max_tiles, cut_rows(tiles, dims.maximum(needed, balanced), 1, max_tiles)


class _OutputTransform:
    """Computes a tile's results for one panel of features, and writes them through the epilogue."""

    def __init__(self, writer: KernelWriter, phase: Phase) -> None:
        self.writer, self.phase, anchor = writer, phase, writer.anchor
        self.side, self.lanes = anchor.attrs["side"], writer.target.lanes(FLOAT32)
        self.plain_weights = anchor.inputs[-1]
        self.panels, _, self.width = views.hints(self.plain_weights.shape)
        self.results = phase.stack(FLOAT32, self.side**2 * self.width)

    def _result_at(self, row: Dim, column: Dim) -> Pointer:
        return self.results + (row * self.side + column) * self.width

    def write(
        self,
        tile: Sequence[Dim],
        panel: Dim,
        passes: Value,
        load: Callable[[int, VectorChunk], Value],
    ) -> None:
        """`load` gives the products of one point, for a vector of the panel's features."""
        phase, side, span = self.phase, self.side, self.side + 2
        shape = self.writer.anchor.shape
        _, height, width, features = shape
        feature, pixel = Symbol("feature", extent=features), fresh_index(shape[:-1])
        count = block_length(features, self.width, panel * self.width)
        with phase.if_then(passes):
            for chunk in vector_chunks(phase, count, self.lanes):
                products = [[load(i * span + j, chunk) for j in range(span)] for i in range(span)]
                for j, values in enumerate(transform_tile(transform_output_line, products)):
                    for i, value in enumerate(values):
                        (self._result_at(i, j) + chunk.start).store(value)
        with phase.if_then(~passes):
            self._convolve_directly(tile, panel)
        result = self.writer.result((*pixel, feature.dim))
        top, left = tile[1] * side, tile[2] * side
        with (
            phase.repeat(block_length(height, side, top)) as row,
            phase.repeat(block_length(width, side, left)) as column,
        ):
            emitter = ExprEmitter.of(phase, pixel, (tile[0], top + row, left + column))
            for chunk in vector_chunks(phase, count, self.lanes):
                value = (self._result_at(row, column) + chunk.start).load(self.lanes)
                emitter.along(feature, chunk, panel * self.width).write(result, value)

    def _convolve_directly(self, tile: Sequence[Dim], panel: Dim) -> None:
        """For each tap, a row of results is a GEMM of neighbouring pixels with the panel."""
        writer, phase, side = self.writer, self.phase, self.side
        channels, pixels = writer.anchor.inputs[0].shape[-1], _locate_pixels(writer, phase, tile)
        counts = (TAPS, TAPS, dims.ceildiv(channels, MAX_SEQUENTIAL_TERMS))
        with phase.repeat(dims.product(counts)) as number, phase.repeat(side) as row:
            down, across, k_block = phase.split(number, counts)
            first = k_block * MAX_SEQUENTIAL_TERMS
            index = (panel, (down * TAPS + across) * channels + first, 0)
            weights = ExprEmitter(phase).pointer(writer.read(self.plain_weights, index))
            call_micro_kernel(
                writer,
                PLAIN,
                row_addresses=pixels + ((row + down) * (side + 2) + across),
                left_offset=first,
                rows=side,
                k_loops=[KLoop(block_length(channels, MAX_SEQUENTIAL_TERMS, first), 1)],
                right=(weights, self.width),
                vectors=self.width // self.lanes,
                results=(self._result_at(row, 0), self.width),
                accumulate=number,
            )

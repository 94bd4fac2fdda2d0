"""The transforms of Winograd's convolution: as kernels of their own, or around the products."""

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
from onnxjit.backends.cpu.gemm.conditioning import MAX_SEQUENTIAL_TERMS
from onnxjit.backends.cpu.gemm.micro_kernel import KLoop, multiply
from onnxjit.backends.cpu.gemm.panels import PanelGemm, cut_rows
from onnxjit.backends.cpu.gemm.rules import part
from onnxjit.backends.cpu.template import KernelWriter, Phase, template
from onnxjit.base.dtypes import FLOAT32, INT64
from onnxjit.codegen.llvm.builder import Address, Builder, Module
from onnxjit.codegen.llvm.values import Pointer, Value
from onnxjit.codegen.loops.emitter import ExprEmitter, VectorChunk, vector_chunks
from onnxjit.codegen.loops.expressions import TARGET, Access
from onnxjit.ir import Tensor, dims
from onnxjit.ir.dims import Dim, Symbol
from onnxjit.ir.primitives import views
from onnxjit.passes.schedule.layout import fresh_index

# A block's transformed tiles stay in the second-level cache. But a few must share the weights.
_BLOCK_BYTES, _MIN_BLOCK_TILES, _MAX_BLOCK_TILES = 300 << 10, 26, 54


@dataclass(frozen=True)
class _InputTransform:
    """Transforms one tile, and returns 1 if it passes the guard."""

    side: int
    channels: int
    place_stride: int

    @property
    def name(self) -> str:
        return f"winograd_input_{self.side}_{self.channels}_{self.place_stride}"

    def emit(self, module: Module) -> None:
        parameters = (Address(INT64), Address(FLOAT32), Address(FLOAT32), INT64, INT64)
        with Builder(module, self.name, parameters, INT64) as code:
            addresses, guard_table, transformed, rows, columns = code.arguments
            guard, span = TileGuard(code, self.side, self.channels, guard_table), self.side + 2
            for step in vector_chunks(code, self.channels, code.target.lanes(FLOAT32)):
                pixels = [
                    (addresses[n].as_pointer(FLOAT32) + step.start).load(step.lanes, step.mask)
                    for n in range(span**2)
                ]
                tile = [pixels[start : start + span] for start in range(0, span**2, span)]
                guard.add(tile, step)
                for j, column in enumerate(transform_tile(transform_input_line, tile)):
                    for i, value in enumerate(column):
                        place = (i * span + j) * self.place_stride
                        (transformed + (place + step.start)).store(value)
            with code.if_then(guard.passes(rows, columns)):
                code.ret(1)
            self._pass_if_blank(code, addresses)

    def _pass_if_blank(self, code: Builder, addresses: Pointer) -> None:
        """Zeros stay zeros under any method."""
        with code.repeat((self.side + 2) ** 2) as pixel:
            for step in vector_chunks(code, self.channels, code.target.lanes(FLOAT32)):
                start = addresses[pixel].as_pointer(FLOAT32) + step.start
                with code.if_then(start.load(step.lanes, step.mask).not_equals(0).any()):
                    code.ret(0)
        code.ret(1)


def _start(writer: KernelWriter, phase: Phase, x: Tensor) -> Pointer:
    return ExprEmitter(phase).pointer(writer.read(x, (0,) * x.rank))


def _locate_pixels(writer: KernelWriter, phase: Phase, tile: Sequence[Dim]) -> Pointer:
    """The addresses of a tile's pixels, row by row. Those of the padding point at zeros."""
    x, attrs, (image, *corner) = writer.anchor.inputs[0], writer.anchor.attrs, tile
    span = attrs["side"] + 2
    addresses = phase.stack(INT64, span**2)
    zeros = phase.blank(FLOAT32, dims.hint(x.shape[-1])).address()
    with phase.repeat(span) as row:
        for column in range(span):
            starts = zip(corner, (row, column), attrs["before"], strict=True)
            place = [start * attrs["side"] + offset - before for start, offset, before in starts]
            inside = tuple(zip(place, x.shape[1:3], strict=True))
            pixel, at = writer.read(x, (image, *place, 0), inside), ExprEmitter(phase)
            assert isinstance(pixel, Access)
            address = at.pointer(replace(pixel, conditions=())).address()
            addresses[row * span + column] = at.inside(inside).select(address, zeros)
    return addresses


def _spread_tile(
    writer: KernelWriter, phase: Phase, tile: Sequence[Dim], target: Pointer, place_stride: int
) -> Value:
    """Write whole vectors of channels for each place. Gives 1 if the tile passes the guard."""
    (x, guard_table, *_), attrs = writer.anchor.inputs, writer.anchor.attrs
    routine = _InputTransform(attrs["side"], dims.hint(x.shape[-1]), place_stride)
    inside = (size - n * attrs["side"] for size, n in zip(attrs["size"], tile[1:], strict=True))
    pixels, table = _locate_pixels(writer, phase, tile), _start(writer, phase, guard_table)
    return phase.call(writer.use(routine), INT64, pixels, table, target, *inside)


@template(WINOGRAD_INPUT)
def write_spread(writer: KernelWriter) -> None:
    *tiles, length = writer.anchor.shape
    lanes, places = writer.target.lanes(FLOAT32), (writer.anchor.attrs["side"] + 2) ** 2
    work, last = writer.anchor.size * 5 // lanes, dims.hint(length) - lanes
    with writer.phase() as phase, phase.tasks(dims.product(tiles), work) as task:
        row = phase.buffer(TARGET) + task * length
        passes = _spread_tile(writer, phase, phase.split(task, tiles), row, last // places)
        (row + last).store(passes.convert(FLOAT32).splat(lanes))


@template(WINOGRAD_OUTPUT)
def write_collect(writer: KernelWriter) -> None:
    _, products, verdicts, _ = writer.anchor.inputs
    tiles, lanes = verdicts.shape, writer.target.lanes(FLOAT32)
    work = products.size * 5 // lanes
    with writer.phase() as phase, phase.tasks(dims.product(tiles), work) as task:
        results, tile, at = _Results(writer, phase), phase.split(task, tiles), ExprEmitter(phase)
        passes = at.value(writer.read(verdicts, tile)).not_equals(0)
        row = at.pointer(writer.read(products, (*tile, 0, 0)))
        with phase.repeat(results.panels) as panel:

            def load(place: int, step: VectorChunk) -> Value:
                offset = place * products.shape[-1] + panel * results.width + step.start
                return (row + offset).load(lanes, step.mask)

            results.write(tile, panel, passes, load)


@template(WINOGRAD_BLOCKWISE)
class _Blockwise:
    """A task is a block of tiles. Its memory holds, for each place, a row for each tile."""

    def __init__(self, writer: KernelWriter) -> None:
        self.writer, anchor = writer, writer.anchor
        self.packed, self.lanes = anchor.inputs[2], writer.target.lanes(FLOAT32)
        self.panels, self.places, self.channels, self.width = views.hints(self.packed.shape)
        batch, *pixels, self.features = anchor.shape
        self.grid = (batch, *(dims.ceildiv(size, anchor.attrs["side"]) for size in pixels))
        fitting = _BLOCK_BYTES // (self.places * self.channels * 4)
        self.most = min(_MAX_BLOCK_TILES, max(_MIN_BLOCK_TILES, fitting))
        self.row = -(-self.channels // self.lanes) * self.lanes
        # One vector more keeps the places out of each other's sets in the cache.
        self.spread_stride, self.sums_stride = (
            self.most * n + self.lanes for n in (self.row, self.width)
        )
        with writer.phase() as self.phase:
            self._emit_tasks(self.phase)

    def _emit_tasks(self, phase: Phase) -> None:
        writer = self.writer
        tiles, threads = dims.product(self.grid), writer.anchor.attrs["threads"]
        needed = dims.ceildiv(tiles, self.most)
        level = dims.minimum(dims.round_up(needed, threads), tiles * 2 // _MIN_BLOCK_TILES)
        blocks, height, heights = cut_rows(tiles, dims.maximum(needed, level), 1, self.most)
        depth = [KLoop(self.channels, 1)]
        product = PanelGemm(
            writer, phase, PLAIN, self.width, depth, heights, MAX_SEQUENTIAL_CHANNELS
        )
        spread = phase.memory(FLOAT32, self.places * self.spread_stride)
        sums = phase.memory(FLOAT32, self.places * self.sums_stride)
        lefts, verdicts = phase.memory(INT64, self.most), phase.memory(INT64, self.most)
        phase.operations = 2 * tiles * self.places * self.channels * self.features
        work = (
            tiles
            * self.places
            * (self.channels * self.features // 2 + 5 * (self.row + self.width))
            // self.lanes
        )
        weights, results = _start(writer, phase, self.packed), _Results(writer, phase)
        with phase.tasks(blocks, work) as block:
            first = phase.materialize(block * height)
            count = phase.materialize(dims.maximum(0, part(tiles, height, first)))
            passed = phase.variable(0)
            with phase.repeat(count) as number:
                lefts[number] = (row := spread + number * self.row).address()
                tile = phase.split(first + number, self.grid)
                verdicts[number] = passes = _spread_tile(
                    writer, phase, tile, row, self.spread_stride
                )
                passed.set(passed.get() + passes)
            with phase.repeat(self.panels) as panel:
                with phase.if_then(passed.get() > 0), phase.repeat(self.places) as place:
                    right = weights + (panel * self.places + place) * self.channels * self.width
                    own, shift = sums + place * self.sums_stride, place * self.spread_stride
                    product.emit(lefts, count, right, own, shift=shift)
                with phase.repeat(count) as number:

                    def load(place: int, step: VectorChunk) -> Value:
                        offset = place * self.sums_stride + number * self.width + step.start
                        return (sums + offset).load(self.lanes)

                    tile = phase.split(first + number, self.grid)
                    results.write(tile, panel, verdicts[number].not_equals(0), load)


class _Results:
    """Computes a tile's results for one panel of features, and writes them through the epilogue."""

    def __init__(self, writer: KernelWriter, phase: Phase) -> None:
        self.writer, self.phase, anchor = writer, phase, writer.anchor
        self.side, self.lanes = anchor.attrs["side"], writer.target.lanes(FLOAT32)
        self.plain_weights = anchor.inputs[-1]
        self.panels, _, self.width = views.hints(self.plain_weights.shape)
        self.results = phase.stack(FLOAT32, self.side**2 * self.width)

    def _slot(self, row: Dim, column: Dim) -> Pointer:
        return self.results + (row * self.side + column) * self.width

    def write(
        self,
        tile: Sequence[Dim],
        panel: Dim,
        passes: Value,
        load: Callable[[int, VectorChunk], Value],
    ) -> None:
        """`load` gives the products of one place, for a vector of the panel's features."""
        phase, side, span = self.phase, self.side, self.side + 2
        _, height, width, features = shape = self.writer.anchor.shape
        feature, pixel = Symbol("feature", extent=features), fresh_index(shape[:-1])
        count = part(features, self.width, panel * self.width)
        with phase.if_then(passes):
            for step in vector_chunks(phase, count, self.lanes):
                products = [[load(i * span + j, step) for j in range(span)] for i in range(span)]
                for j, values in enumerate(transform_tile(transform_output_line, products)):
                    for i, value in enumerate(values):
                        (self._slot(i, j) + step.start).store(value)
        with phase.if_then(~passes):
            self._convolve_directly(tile, panel)
        result = self.writer.result((*pixel, feature.dim))
        top, left = tile[1] * side, tile[2] * side
        with (
            phase.repeat(part(height, side, top)) as row,
            phase.repeat(part(width, side, left)) as column,
        ):
            at = ExprEmitter.of(phase, pixel, (tile[0], top + row, left + column))
            for step in vector_chunks(phase, count, self.lanes):
                value = (self._slot(row, column) + step.start).load(self.lanes)
                at.along(feature, step, panel * self.width).write(result, value)

    def _convolve_directly(self, tile: Sequence[Dim], panel: Dim) -> None:
        """For each tap, a row of results is the product of neighbouring pixels with the panel."""
        writer, phase, side = self.writer, self.phase, self.side
        channels, pixels = writer.anchor.inputs[0].shape[-1], _locate_pixels(writer, phase, tile)
        counts = (TAPS, TAPS, dims.ceildiv(channels, MAX_SEQUENTIAL_TERMS))
        with phase.repeat(dims.product(counts)) as number, phase.repeat(side) as row:
            down, across, piece = phase.split(number, counts)
            first = piece * MAX_SEQUENTIAL_TERMS
            index = (panel, (down * TAPS + across) * channels + first, 0)
            weights = ExprEmitter(phase).pointer(writer.read(self.plain_weights, index))
            multiply(
                writer,
                PLAIN,
                lefts=pixels + ((row + down) * (side + 2) + across),
                shift=first,
                rows=side,
                levels=[KLoop(part(channels, MAX_SEQUENTIAL_TERMS, first), 1)],
                right=(weights, self.width),
                vectors=self.width // self.lanes,
                tile=(self._slot(row, 0), self.width),
                resume=number,
            )

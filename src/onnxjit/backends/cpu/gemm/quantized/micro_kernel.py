"""The innermost loops of a product with block weights, which they unpack in registers.

A lane holds one column's word: 32 bits of codes that are neighbours along the depth.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce

from onnxjit.base.dtypes import FLOAT32, INT32, INT64, UINT8, UINT32, DType
from onnxjit.codegen.isa.target import Target
from onnxjit.codegen.llvm.builder import Address, Builder, Module, Variable
from onnxjit.codegen.llvm.values import Pointer, Value
from onnxjit.codegen.math import casts
from onnxjit.ir.dims import Dim

VECTORS = 2
LINE = 64
# How far ahead the weights are fetched: enough to cover the latency of memory.
_AHEAD_BYTES = 8192


@dataclass(frozen=True)
class BlockFormat:
    """How the weights are laid out."""

    bits: int
    block: int
    run: int  # How many places of the depth are summed before they are scaled.
    scales: DType
    zero_points: DType | int  # Their type, or the one value of them all.

    @property
    def codes_per_word(self) -> int:
        return 32 // self.bits

    @property
    def unit(self) -> float:
        """What a code of 1 counts as until it is scaled. A power of two about as small as real
        scales are, so that a run's sum overflows no sooner than one of dequantized weights."""
        return 2.0 ** -(self.bits + 4)


class WeightGroup:
    """One run of a panel. Each method gives a value for each vector of the panel's width."""

    def __init__(self, form: BlockFormat, number: Value, panel: list[Pointer]) -> None:
        self.form, self.number, self.code = form, number, number.builder
        self.lanes = self.code.target.lanes(FLOAT32)
        words, scales, zeros = panel
        width = VECTORS * self.lanes
        self._length = form.run // form.codes_per_word * width
        block = (number >> (form.block // form.run).bit_length() - 1) * width
        self._words = words + number * self._length
        self._scales, self._zeros = scales + block, zeros + block

    def fetch_ahead(self) -> None:
        for start in range(0, self._length * 4, LINE):
            (self._words.cast(UINT8) + (_AHEAD_BYTES + start)).prefetch()
        (self._scales + 32 * VECTORS * self.lanes).prefetch()

    def _load(self, pointer: Pointer) -> list[Value]:
        return [(pointer + vector * self.lanes).load(self.lanes) for vector in range(VECTORS)]

    def field(self, word: Dim, place: int, mask: int) -> list[Value]:
        loaded = self._load(self._words + word * (VECTORS * self.lanes))
        return [(x >> place * self.form.bits & mask).bitcast(INT32) for x in loaded]

    def centered(self, word: Dim, place: int) -> list[Value]:
        """Codes less their zero points, as floats in the format's unit."""
        mask, unit = (1 << self.form.bits) - 1, self.form.unit
        zeros = [zero * unit for zero in self.zero_points(FLOAT32)]
        if self.form.zero_points is FLOAT32:
            codes = [x.convert(FLOAT32) for x in self.field(word, place, mask)]
            return [x.fma(unit, -zero) for x, zero in zip(codes, zeros, strict=True)]
        # Where it lies, a code is the whole part of a float with the right exponent.
        half, shift = divmod(place * self.form.bits, 16)
        power = self.code.constant(unit * (1 << 23 - shift), FLOAT32)
        loaded = self._load(self._words + word * (VECTORS * self.lanes))
        codes = [x >> 16 * half & mask << shift | power.bitcast(UINT32) for x in loaded]
        return [x.bitcast(FLOAT32) - (zero + power) for x, zero in zip(codes, zeros, strict=True)]

    def scales(self) -> list[Value]:
        return [_cast(x, FLOAT32) for x in self._load(self._scales)]

    def zero_points(self, dtype: DType) -> list[Value]:
        if isinstance(self.form.zero_points, int):
            return [self.code.constant(self.form.zero_points, dtype, self.lanes)] * VECTORS
        return [_cast(x, dtype) for x in self._load(self._zeros)]


def fetch_start(words: Pointer, scales: Pointer) -> None:
    """What `fetch_ahead` would have fetched, had this thread taken the panel before."""
    for pointer, size in ((words, _AHEAD_BYTES), (scales, _AHEAD_BYTES // 4)):
        with pointer.raw.builder.loop(0, size, LINE) as start:
            (pointer.cast(UINT8) + start).prefetch()


def _cast(x: Value, dtype: DType) -> Value:
    return x if x.dtype is dtype else casts.cast(x, dtype)


@dataclass(frozen=True)
class BlockKernel:
    """Writes some rows times a panel to a tile of floats. It takes the rows in groups."""

    format: BlockFormat
    heights: tuple[int, ...]  # Of the groups, tallest first. They add up to any count that occurs.

    @staticmethod
    def all_heights(target: Target) -> list[int]:
        raise NotImplementedError

    @property
    def name(self) -> str:
        parts = [type(self).__name__, *vars(self.format).values(), *self.heights]
        return "_".join(map(str, parts))

    def emit(self, module: Module) -> None:
        form = self.format
        zero_type = form.zero_points if isinstance(form.zero_points, DType) else UINT8
        weights = [Address(dtype, constant=True) for dtype in (UINT32, form.scales, zero_type)]
        parameters: list[DType | Address] = [Address(INT32), INT64, INT64, INT64]
        with Builder(module, self.name, [*parameters, Address(FLOAT32), *weights]) as code:
            code.align_spills()
            left, stride, rows, runs, tile, *panel = code.arguments
            lanes = code.target.lanes(FLOAT32)
            with code.loop(0, rows * (VECTORS * lanes), VECTORS * lanes) as place:
                for vector in range(VECTORS):
                    (tile + place + vector * lanes).store(code.constant(0, FLOAT32, lanes))
            self.multiply(left, stride, rows, runs, tile, panel)

    def multiply(
        self,
        left: Pointer,
        stride: Value,
        rows: Value,
        runs: Value,
        tile: Pointer,
        panel: list[Pointer],
    ) -> None:
        raise NotImplementedError

    def groups(self, rows: Value) -> Iterator[tuple[Value, int]]:
        """Loop over the rows, giving the first row and the height of each group."""
        code, start = rows.builder, rows.like(0)
        for height in self.heights:
            stop = rows - (rows - start) % height
            with code.loop(start, stop, height) as top:
                yield top, height
            start = stop


def accumulate(tile: Pointer, row: int, vector: int, total: Value, scale: Value) -> None:
    place = tile + (row * VECTORS + vector) * total.lanes
    place.store(total.fma(scale, place.load(total.lanes)))


@dataclass(frozen=True)
class FloatKernel(BlockKernel):
    """The left side is floats, and `stride` leads from one row to the next."""

    @staticmethod
    def all_heights(target: Target) -> list[int]:
        return [height for height in (8, 4, 2, 1) if height <= target.registers // 4]

    def multiply(
        self,
        left: Pointer,
        stride: Value,
        rows: Value,
        runs: Value,
        tile: Pointer,
        panel: list[Pointer],
    ) -> None:
        for top, height in self.groups(rows):
            with rows.builder.loop(0, runs) as number:
                run = WeightGroup(self.format, number, panel)
                run.fetch_ahead()
                first = left.cast(FLOAT32) + top * stride
                lefts = [first + stride * row + number * self.format.run for row in range(height)]
                self._multiply_run(lefts, run, tile + top * (VECTORS * run.lanes))

    def _multiply_run(self, lefts: list[Pointer], run: WeightGroup, tile: Pointer) -> None:
        form, start = self.format, run.code.constant(0, FLOAT32, run.lanes)
        # A few rows take turns among several sums, so as not to wait for each addition.
        turns = max(1, run.code.target.registers // 8 // len(lefts))
        sums = [[[Variable(start) for _ in range(VECTORS)] for _ in range(turns)] for _ in lefts]
        for word in run.code.unrolled(form.run // form.codes_per_word, 4 // len(lefts)):
            for place in range(form.codes_per_word):
                weights = run.centered(word, place)
                for left, totals in zip(lefts, sums, strict=True):
                    element = left[word * form.codes_per_word + place]
                    for weight, total in zip(weights, totals[place % turns], strict=True):
                        total.set(weight.fma(element, total.get()))
        for vector, scale in enumerate(run.scales()):
            for row, totals in enumerate(sums):
                whole = reduce(Value.__add__, (each[vector].get() for each in totals))
                accumulate(tile, row, vector, whole, scale * (1 / form.unit))

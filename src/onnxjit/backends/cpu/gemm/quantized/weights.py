"""The layout of a panel of block-quantized weights, and their unpacking in registers.

A lane holds one column's word: 32 bits of quantized values that are neighbours along K.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from onnxjit.base.dtypes import FLOAT32, INT32, UINT8, UINT32, DType
from onnxjit.codegen.llvm.values import Pointer, Value
from onnxjit.codegen.math import casts
from onnxjit.ir.dims import Dim

VECTORS = 2  # The width of a panel.
_PREFETCHED_SCALE_BLOCKS = 32
_MANTISSA_BITS = 23


@dataclass(frozen=True)
class BlockFormat:
    bits: int
    block_size: int
    group_size: int
    scales: DType
    zero_points: DType | int  # Their type, or the one value of them all.

    @property
    def values_per_word(self) -> int:
        return 32 // self.bits

    @property
    def words_per_group(self) -> int:
        return self.group_size // self.values_per_word

    @property
    def groups_per_block(self) -> int:
        return self.block_size // self.group_size

    @property
    def max_value(self) -> int:
        return (1 << self.bits) - 1

    @property
    def unit(self) -> float:
        """What a quantized 1 counts as until it is scaled. A power of two about as small as real
        scales are, so that a group's sum overflows no sooner than one of dequantized weights."""
        return 2.0 ** -(self.bits + 4)


class Panel(NamedTuple):
    words: Pointer
    scales: Pointer
    zero_points: Pointer


class WeightGroup:
    """One group of a panel. Each method gives a value for each vector of the panel's width."""

    def __init__(self, block_format: BlockFormat, number: Value, panel: Panel) -> None:
        self.format, self.builder = block_format, number.builder
        self.lanes = self.builder.target.lanes(FLOAT32)
        self.width = VECTORS * self.lanes
        self._word_count = block_format.words_per_group * self.width
        block = number >> (block_format.groups_per_block.bit_length() - 1)
        block_start = block * self.width
        self._words = panel.words + number * self._word_count
        self._scales = panel.scales + block_start
        self._zero_points = panel.zero_points + block_start

    def prefetch_ahead(self) -> None:
        tuning = self.builder.target.tuning
        for start in range(0, self._word_count * UINT32.itemsize, tuning.cache_line_bytes):
            (self._words.cast(UINT8) + (tuning.gemm.quantized_prefetch_bytes + start)).prefetch()
        (self._scales + _PREFETCHED_SCALE_BLOCKS * self.width).prefetch()

    def _load(self, pointer: Pointer) -> list[Value]:
        return [(pointer + vector * self.lanes).load(self.lanes) for vector in range(VECTORS)]

    def field(self, word: Dim, position: int, mask: int) -> list[Value]:
        """The bits of `mask`, once a word's value at `position` is shifted to the bottom."""
        words = self._load(self._words + word * self.width)
        shift = position * self.format.bits
        return [((x >> shift) & mask).bitcast(INT32) for x in words]

    def centered(self, word: Dim, position: int) -> list[Value]:
        """Quantized values less their zero points, as floats in the format's unit."""
        mask, unit = self.format.max_value, self.format.unit
        zeros = [zero * unit for zero in self.zero_points(FLOAT32)]
        if self.format.zero_points is FLOAT32:
            values = [x.convert(FLOAT32) for x in self.field(word, position, mask)]
            return [x.fma(unit, -zero) for x, zero in zip(values, zeros, strict=True)]
        # A value needs no conversion. Left where it lies in its half of the word, and put into the
        # mantissa of the right power of two, it gives the float `power + value * unit`.
        half, shift = divmod(position * self.format.bits, 16)
        power = self.builder.constant(unit * (1 << (_MANTISSA_BITS - shift)), FLOAT32)

        def as_mantissa(words: Value) -> Value:
            in_place = (words >> (16 * half)) & (mask << shift)
            return in_place | power.bitcast(UINT32)

        floats = [as_mantissa(x) for x in self._load(self._words + word * self.width)]
        return [x.bitcast(FLOAT32) - (zero + power) for x, zero in zip(floats, zeros, strict=True)]

    def scales(self) -> list[Value]:
        return [_cast(x, FLOAT32) for x in self._load(self._scales)]

    def zero_points(self, dtype: DType) -> list[Value]:
        if isinstance(self.format.zero_points, int):
            return [self.builder.constant(self.format.zero_points, dtype, self.lanes)] * VECTORS
        return [_cast(x, dtype) for x in self._load(self._zero_points)]


def prefetch_panel_start(words: Pointer, scales: Pointer) -> None:
    """What `prefetch_ahead` would have prefetched, had this thread taken the panel before."""
    builder = words.raw.builder
    tuning = builder.target.tuning
    ahead = tuning.gemm.quantized_prefetch_bytes
    for pointer, size in ((words, ahead), (scales, ahead // 4)):
        with builder.loop(0, size, tuning.cache_line_bytes) as start:
            (pointer.cast(UINT8) + start).prefetch()


def _cast(x: Value, dtype: DType) -> Value:
    return x if x.dtype is dtype else casts.cast(x, dtype)

"""Multiplies quantized activations by block-quantized weights, exactly, in integers.

A group of weights is unpacked once and stays in registers while all rows pass. Where additions have
pipelines of their own, the values go through the identity of `gemm.paired`, whose sums fit bytes.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce
from operator import add

from onnxjit.backends.cpu.gemm.quantized.activations import (
    ONES,
    PAIR_BIAS,
    ROUNDER,
    SIGNS,
    GroupField,
    can_pair,
    group_words,
)
from onnxjit.backends.cpu.gemm.quantized.micro_kernel import QuantizedMicroKernel, add_scaled
from onnxjit.backends.cpu.gemm.quantized.weights import VECTORS, Panel, WeightGroup
from onnxjit.base.dtypes import FLOAT32, INT8, INT16, INT32
from onnxjit.codegen.isa import dot
from onnxjit.codegen.isa.target import Target
from onnxjit.codegen.llvm.values import Pointer, Value


@dataclass(frozen=True)
class IntegerKernel(QuantizedMicroKernel):
    """`stride` leads from one group of a row of the left side to the next."""

    @staticmethod
    def all_heights(target: Target) -> list[int]:
        return [2, 1]

    def multiply(
        self,
        left: Pointer,
        stride: Value,
        rows: Value,
        groups: Value,
        results: Pointer,
        panel: Panel,
    ) -> None:
        builder, row_words = rows.builder, group_words(self.format.group_size)
        # For a single row, pairing costs more to prepare than it saves.
        is_paired = self.heights[0] > 1 and can_pair(self.format.bits, builder.target)
        with builder.loop(0, groups) as number:
            group = WeightGroup(self.format, number, panel)
            group.prefetch_ahead()
            weights = _UnpackedGroup(group, is_paired)
            first = left + number * stride
            for top, height in self.tiles(rows):
                lefts = [first + top * row_words + row * row_words for row in range(height)]
                weights.multiply(lefts, results + top * group.width)


class _UnpackedGroup:
    """A group of weights with a byte for each. Lists have an entry for each vector of the panel."""

    def __init__(self, group: WeightGroup, is_paired: bool) -> None:
        block_format, self.lanes, self.is_paired = group.format, group.lanes, is_paired
        self.max_value = block_format.max_value
        self.words = [
            group.field(word, plane, self.max_value * ONES)
            for word in range(block_format.words_per_group)
            for plane in range(8 // block_format.bits)
        ]
        column_sums = [
            self._sum([word[vector] for word in self.words]) for vector in range(VECTORS)
        ]
        # For each column, the sum of the products of the weights that are paired.
        pair_sums = [group.builder.constant(-PAIR_BIAS * is_paired, INT32, group.lanes)] * VECTORS
        if is_paired:
            for even in range(0, len(self.words), 2):
                # A signed activation plus such a weight is an unsigned byte.
                odd_word = self.words[even + 1] = [x | SIGNS for x in self.words[even + 1]]
                pair_sums = list(map(dot.byte_dot, pair_sums, odd_word, self.words[even]))
        # Two int16 for the left side's FACTORS to multiply. Where the zero points need none of
        # them, the second subtracts the sums of pairs at no further cost.
        has_common_zero = isinstance(block_format.zero_points, int)
        highs = pair_sums if has_common_zero else group.zero_points(INT32)
        self.corrections = [
            (low | (high << 16)).bitcast(INT16)
            for low, high in zip(column_sums, highs, strict=True)
        ]
        self.pair_sums_to_subtract = pair_sums if is_paired and not has_common_zero else None
        # Without its last two bits, a scale times ROUNDER is exact.
        self.scales = [(x.as_bits() & -4).bitcast(FLOAT32) for x in group.scales()]
        self.scaled_rounders = [x * -ROUNDER for x in self.scales]

    def _sum(self, words: list[Value]) -> Value:
        """Of each column's values. So many words are first added as bytes as cannot overflow."""
        together = max(1, 127 // self.max_value)
        accumulator = dot.ByteSum(words[0].like(0), together * self.max_value)
        for start in range(0, len(words), together):
            accumulator.add(reduce(add, words[start : start + together]), words[0].like(ONES))
        return accumulator.total()

    def multiply(self, lefts: list[Pointer], results: Pointer) -> None:
        metadata = len(self.words)  # Where that starts in a group of the left side.
        accumulators = [self._new_accumulators(left + metadata) for left in lefts]
        for number in range(0, len(self.words), 2 if self.is_paired else 1):
            weights = self.words[number]
            for left, row_accumulators in zip(lefts, accumulators, strict=True):
                a0 = left[number].splat(self.lanes)
                if self.is_paired:
                    a1, following = left[number + 1].splat(self.lanes), self.words[number + 1]
                    for b0, b1, accumulator in zip(
                        weights, following, row_accumulators, strict=True
                    ):
                        accumulator.add(_add_bytes(a0, b1), _add_bytes(a1, b0))
                else:
                    for b0, accumulator in zip(weights, row_accumulators, strict=True):
                        accumulator.add(b0, a0)
        for row, (left, row_accumulators) in enumerate(zip(lefts, accumulators, strict=True)):
            scale = left.cast(FLOAT32)[metadata + GroupField.SCALE]
            for vector, accumulator in enumerate(row_accumulators):
                add_scaled(results, row, vector, self._scaled(accumulator.total(), vector), scale)

    def _scaled(self, accumulator: Value, vector: int) -> Value:
        """An accumulator holds the bits of the float `ROUNDER + sum`."""
        biased, scale = accumulator.bitcast(FLOAT32), self.scales[vector]
        if accumulator.builder.target.has_fma:
            return biased.fma(scale, self.scaled_rounders[vector])
        return (biased - ROUNDER) * scale

    def _new_accumulators(self, metadata: Pointer) -> list[dot.ByteSum]:
        """They start with the corrections for both sides' zero points, and for pairing."""
        factors = metadata[int(GroupField.FACTORS)].splat(self.lanes).bitcast(INT16)
        start = metadata[int(GroupField.PAIRED_START if self.is_paired else GroupField.START)]
        starts = [start] * VECTORS
        if self.pair_sums_to_subtract:
            starts = [start - pair_sum for pair_sum in self.pair_sums_to_subtract]
        return [
            dot.ByteSum(each + dot.pair_dot(factors, correction, wide=True), self.max_value)
            for each, correction in zip(starts, self.corrections, strict=True)
        ]


def _add_bytes(a: Value, b: Value) -> Value:
    return a.bitcast(INT8) + b.bitcast(INT8)

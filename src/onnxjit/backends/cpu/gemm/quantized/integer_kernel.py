"""Multiplies rounded runs by block weights, exactly, in integers.

A run of weights is unpacked once and stays in registers while all rows pass. Where adders have
pipelines of their own, the codes go through the identity of paired products, whose sums fit bytes.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce

from onnxjit.backends.cpu.gemm.quantized.activations import (
    ONES,
    PAIR_BIAS,
    ROUNDER,
    SIGNS,
    GroupField,
    can_pair,
    group_words,
)
from onnxjit.backends.cpu.gemm.quantized.micro_kernel import (
    VECTORS,
    BlockKernel,
    WeightGroup,
    accumulate,
)
from onnxjit.base.dtypes import FLOAT32, INT8, INT16, INT32
from onnxjit.codegen.isa import dot
from onnxjit.codegen.isa.target import Target
from onnxjit.codegen.llvm.values import Pointer, Value


@dataclass(frozen=True)
class IntegerKernel(BlockKernel):
    """The left side is rounded runs, and `stride` leads from one run of a row to the next."""

    @staticmethod
    def all_heights(target: Target) -> list[int]:
        return [2, 1]

    def multiply(
        self,
        left: Pointer,
        stride: Value,
        rows: Value,
        runs: Value,
        tile: Pointer,
        panel: list[Pointer],
    ) -> None:
        form, code, words = self.format, rows.builder, group_words(self.format.run)
        # For a single row, pairing costs more to prepare than it saves.
        paired = self.heights[0] > 1 and can_pair(form.bits, code.target)
        with code.loop(0, runs) as number:
            run = WeightGroup(form, number, panel)
            run.fetch_ahead()
            weights, first = _Weights(run, paired), left + number * stride
            for top, height in self.groups(rows):
                lefts = [first + top * words + row * words for row in range(height)]
                weights.multiply(lefts, tile + top * (VECTORS * run.lanes))


class _Weights:
    """A run, unpacked. Lists have an entry for each vector of the panel's width."""

    def __init__(self, run: WeightGroup, paired: bool) -> None:
        form, self.lanes, self.paired = run.form, run.lanes, paired
        self.largest = (1 << form.bits) - 1
        self.words = [
            run.field(word, plane, self.largest * ONES)
            for word in range(form.run // form.codes_per_word)
            for plane in range(8 // form.bits)
        ]
        sums = [self._sum([each[vector] for each in self.words]) for vector in range(VECTORS)]
        pairs = [run.code.constant(-PAIR_BIAS * paired, INT32, run.lanes)] * VECTORS
        for number in range(0, len(self.words), 2) if paired else ():
            # Adding this to a signed code gives an unsigned one.
            self.words[number + 1] = [x | SIGNS for x in self.words[number + 1]]
            pairs = list(map(dot.byte_dot, pairs, self.words[number + 1], self.words[number]))
        # What the left side's FACTORS multiply, and what remains to be subtracted.
        is_uniform = isinstance(form.zero_points, int)
        seconds = pairs if is_uniform else run.zero_points(INT32)
        self.terms = [(a | b << 16).bitcast(INT16) for a, b in zip(sums, seconds, strict=True)]
        self.pairs = pairs if paired and not is_uniform else None
        # Without its last two bits, a scale times ROUNDER is exact.
        self.scales = [(x.as_bits() & -4).bitcast(FLOAT32) for x in run.scales()]
        self.excess = [x * -ROUNDER for x in self.scales]

    def _sum(self, words: list[Value]) -> Value:
        """Of each column's codes."""
        together = max(1, 127 // self.largest)
        total = dot.ByteSum(words[0].like(0), together * self.largest)
        for start in range(0, len(words), together):
            total.add(reduce(Value.__add__, words[start : start + together]), words[0].like(ONES))
        return total.total()

    def multiply(self, lefts: list[Pointer], tile: Pointer) -> None:
        notes = len(self.words)
        sums = [self._start(left + notes) for left in lefts]
        for number in range(0, notes, 1 + self.paired):
            weights = self.words[number]
            for left, totals in zip(lefts, sums, strict=True):
                four = left[number].splat(self.lanes)
                if self.paired:
                    following = left[number + 1].splat(self.lanes)
                    for b0, b1, total in zip(weights, self.words[number + 1], totals, strict=True):
                        total.add(_add_bytes(four, b1), _add_bytes(following, b0))
                else:
                    for b0, total in zip(weights, totals, strict=True):
                        total.add(b0, four)
        for row, (left, totals) in enumerate(zip(lefts, sums, strict=True)):
            step = left.cast(FLOAT32)[notes + GroupField.STEP]
            for vector, total in enumerate(totals):
                accumulate(tile, row, vector, self._scaled(total.total(), vector), step)

    def _scaled(self, total: Value, vector: int) -> Value:
        real, scale = total.bitcast(FLOAT32), self.scales[vector]
        if total.builder.target.has_fma:
            return real.fma(scale, self.excess[vector])
        return (real - ROUNDER) * scale

    def _start(self, notes: Pointer) -> list[dot.ByteSum]:
        factors = notes[int(GroupField.FACTORS)].splat(self.lanes).bitcast(INT16)
        first = notes[int(GroupField.PAIRED_START if self.paired else GroupField.START)]
        starts = [first - x for x in self.pairs] if self.pairs else [first] * VECTORS
        return [
            dot.ByteSum(start + dot.pair_dot(factors, terms, wide=True), self.largest)
            for start, terms in zip(starts, self.terms, strict=True)
        ]


def _add_bytes(a: Value, b: Value) -> Value:
    return a.bitcast(INT8) + b.bitcast(INT8)

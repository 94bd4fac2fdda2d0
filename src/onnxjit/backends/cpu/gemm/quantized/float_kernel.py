"""Multiplies float activations by block-quantized weights."""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce
from operator import add

from onnxjit.backends.cpu.gemm.quantized.micro_kernel import QuantizedMicroKernel, add_scaled
from onnxjit.backends.cpu.gemm.quantized.weights import VECTORS, Panel, WeightGroup
from onnxjit.base.dtypes import FLOAT32
from onnxjit.codegen.isa.target import Target
from onnxjit.codegen.llvm.builder import Variable
from onnxjit.codegen.llvm.values import Pointer, Value


@dataclass(frozen=True)
class FloatKernel(QuantizedMicroKernel):
    """`stride` leads from one row of the left side to the next."""

    @staticmethod
    def all_heights(target: Target) -> list[int]:
        return [height for height in (8, 4, 2, 1) if height <= target.registers // 4]

    def multiply(
        self,
        left: Pointer,
        stride: Value,
        rows: Value,
        groups: Value,
        results: Pointer,
        panel: Panel,
    ) -> None:
        group_size = self.format.group_size
        for top, height in self.tiles(rows):
            with rows.builder.loop(0, groups) as number:
                group = WeightGroup(self.format, number, panel)
                group.prefetch_ahead()
                first = left.cast(FLOAT32) + top * stride
                lefts = [first + stride * row + number * group_size for row in range(height)]
                self._multiply_group(lefts, group, results + top * group.width)

    def _multiply_group(self, lefts: list[Pointer], group: WeightGroup, results: Pointer) -> None:
        builder, per_word = group.builder, self.format.values_per_word
        zero = builder.constant(0, FLOAT32, group.lanes)
        # A low tile takes turns among several accumulators, so as not to wait for each addition.
        turns = max(1, builder.target.registers // 8 // len(lefts))
        # By row, then by turn, then by vector.
        accumulators = [
            [[Variable(zero) for _ in range(VECTORS)] for _ in range(turns)] for _ in lefts
        ]
        for word in builder.unrolled(self.format.words_per_group, 4 // len(lefts)):
            for position in range(per_word):
                weights = group.centered(word, position)
                for left, by_turn in zip(lefts, accumulators, strict=True):
                    element = left[word * per_word + position]
                    for weight, accumulator in zip(weights, by_turn[position % turns], strict=True):
                        accumulator.set(weight.fma(element, accumulator.get()))
        for vector, scale in enumerate(group.scales()):
            for row, by_turn in enumerate(accumulators):
                group_sum = reduce(add, (turn[vector].get() for turn in by_turn))
                add_scaled(results, row, vector, group_sum, scale * (1 / self.format.unit))

"""What the micro-kernels for block-quantized weights share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

from onnxjit.backends.cpu.gemm.quantized.weights import VECTORS, BlockFormat, Panel
from onnxjit.base.dtypes import FLOAT32, INT32, INT64, UINT8, UINT32, DType
from onnxjit.codegen.isa.target import Target
from onnxjit.codegen.llvm.builder import Address, Builder, Module
from onnxjit.codegen.llvm.values import Pointer, Value


@dataclass(frozen=True)
class QuantizedMicroKernel(ABC):
    """Writes a whole block of rows times a panel, so that tiles can share the unpacked weights."""

    format: BlockFormat
    heights: tuple[int, ...]  # Of the tiles, tallest first. They add up to any count that occurs.

    @staticmethod
    @abstractmethod
    def all_heights(target: Target) -> list[int]:
        """Tallest first. Each divides the one before, and the last is 1."""

    @abstractmethod
    def multiply(
        self,
        left: Pointer,
        stride: Value,
        rows: Value,
        groups: Value,
        results: Pointer,
        panel: Panel,
    ) -> None:
        """Add to `results`, which start as zeros."""

    @property
    def name(self) -> str:
        parts = [type(self).__name__, *vars(self.format).values(), *self.heights]
        return "_".join(map(str, parts))

    def emit(self, module: Module) -> None:
        zero_points = self.format.zero_points
        zero_type = zero_points if isinstance(zero_points, DType) else UINT8
        parameters: list[DType | Address] = [
            *(Address(INT32), INT64, INT64, INT64, Address(FLOAT32)),
            *(Address(dtype, constant=True) for dtype in (UINT32, self.format.scales, zero_type)),
        ]
        with Builder(module, self.name, parameters) as builder:
            builder.align_spills()
            left, stride, rows, groups, results, *panel = builder.arguments
            lanes = builder.target.lanes(FLOAT32)
            width = VECTORS * lanes
            with builder.loop(0, rows * width, width) as start:
                for vector in range(VECTORS):
                    (results + start + vector * lanes).store(builder.constant(0, FLOAT32, lanes))
            self.multiply(left, stride, rows, groups, results, Panel(*panel))

    def tiles(self, rows: Value) -> Iterator[tuple[Value, int]]:
        """Loop over the rows, giving the first row and the height of each tile."""
        start = rows.like(0)
        for height in self.heights:
            stop = rows - (rows - start) % height
            with rows.builder.loop(start, stop, height) as top:
                yield top, height
            start = stop


def add_scaled(results: Pointer, row: int, vector: int, group_sum: Value, scale: Value) -> None:
    pointer = results + (row * VECTORS + vector) * group_sum.lanes
    pointer.store(group_sum.fma(scale, pointer.load(group_sum.lanes)))

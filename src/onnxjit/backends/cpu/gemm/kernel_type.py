"""All that depends on the instruction that multiplies: packing, tile shape and inner loop."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from onnxjit.backends.cpu.gemm.narrow_weights import narrowed
from onnxjit.backends.cpu.gemm.packing import pack_panels
from onnxjit.backends.cpu.gemm.tile import Accumulators, Tile
from onnxjit.backends.cpu.template import LoweringContext
from onnxjit.base.dtypes import DType
from onnxjit.codegen.isa.target import Target
from onnxjit.codegen.llvm.values import Pointer, Value
from onnxjit.codegen.math import casts
from onnxjit.ir import Tensor, dims
from onnxjit.ir.dims import Dim
from onnxjit.passes.analysis.size_estimates import typical


@dataclass(frozen=True)
class MicroKernelType:
    """A family of micro-kernels. This one broadcasts an element of each row and uses multiply-adds.

    Another is a frozen dataclass that overrides what differs, and that a rule gives to
    `packed_gemm`. Its class name and its fields name its compiled code.
    """

    # The types of the packed operands, and of the results.
    left: DType
    right: DType
    accumulator: DType
    # How many rows of a panel one step reads.
    k_unroll: ClassVar[int] = 1
    # Tiles start at multiples of this row, for a left side that interleaves so many rows. It must
    # divide `max_rows`. The last tile may still have any height.
    row_multiple: ClassVar[int] = 1

    @property
    def k_per_element(self) -> int:
        """How many values along K one element of a panel holds."""
        return 1

    # Packing

    def pack(
        self, left: Tensor, right: Tensor, k_rank: int, context: LoweringContext
    ) -> tuple[Tensor, Tensor]:
        """Lay out [*batch, *M, *K], whose K has `k_rank` axes, and [*batch, K, N].

        The left side becomes [*batch, *M, *steps]: a view of the first element that each step
        reads, with fixed strides along the steps. The right side becomes [*batch, panels,
        steps * k_unroll, width], in memory. Within a step, elements may lie in any order.
        """
        right = narrowed(right, dims.product(left.shape[:-k_rank]), context)
        return left, pack_panels(right, self.panel_width(right.shape[-1], context.target))

    # The shape of a tile

    def panel_width(self, n: Dim, target: Target) -> int:
        return target.lanes(self.accumulator) * self.best_vectors(typical(n), target)

    def best_vectors(self, n: int, target: Target) -> int:
        """The width of tile, in vectors, that wastes least on padding, loads and latency."""

        def cost(vectors: int) -> float:
            rows = self.max_rows(vectors, target)
            padded_vectors = -(-n // (vectors * target.lanes(self.accumulator))) * vectors
            accumulators = rows * vectors
            loads = 0.5 * (rows + vectors) / accumulators
            latency = 0.2 * (accumulators < target.tuning.gemm.min_accumulators)
            # A near tie goes to the widest tile, whose micro-kernels other GEMMs have compiled.
            reuse = 0.04 * (vectors == 4)
            return padded_vectors * (1 + (loads + latency - reuse))

        return min((4, 3, 2, 1), key=cost)

    def max_rows(self, vectors: int, target: Target) -> int:
        """The height of the tallest tile that is `vectors` wide."""
        available = target.registers - self.operand_registers(vectors, target)
        return max(1, min(target.tuning.gemm.max_tile_rows, available // vectors))

    def operand_registers(self, vectors: int, target: Target) -> int:
        """Those that hold no accumulator: for a row of the panel, for an element of the left side
        and, without multiply-adds, for a product."""
        return vectors + 1 + (not target.has_fma)

    # The inner loop, from the whole down to one instruction

    def emit_tile(self, tile: Tile) -> None:
        accumulators = tile.new_accumulators()
        with tile.k_steps() as (lefts, right):
            self.step(lefts, right, accumulators)
        tile.store(accumulators)

    def step(self, lefts: Sequence[Pointer], right: Pointer, accumulators: Accumulators) -> None:
        lanes, vectors = accumulators[0][0].lanes, len(accumulators[0])
        columns = [self.load_right(right + vector * lanes, lanes) for vector in range(vectors)]
        for left, row in zip(lefts, accumulators, strict=True):
            element = self.load_left(left, lanes)
            for column, accumulator in zip(columns, row, strict=True):
                accumulator.set(self.multiply_add(element, column, accumulator.get()))

    def load_left(self, pointer: Pointer, lanes: int) -> Value:
        return pointer.load().splat(lanes)

    def load_right(self, pointer: Pointer, lanes: int) -> Value:
        value = pointer.load(lanes)
        return casts.cast(value, self.accumulator) if value.dtype.is_narrow else value

    def multiply_add(self, left: Value, right: Value, accumulator: Value) -> Value:
        return left.fma(right, accumulator)

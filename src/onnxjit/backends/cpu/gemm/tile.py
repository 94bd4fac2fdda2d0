"""What a micro-kernel's inner loop is given: its operands, its loop over K and its results."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import chain

from onnxjit.codegen.llvm.builder import Builder, Variable
from onnxjit.codegen.llvm.values import Pointer, Value

Accumulators = Sequence[Sequence[Variable]]  # By row, then by vector.


@dataclass(frozen=True)
class Tile:
    """One call of a micro-kernel: a few rows times a K block of a panel, which is not empty.

    Strides and offsets count elements, except that of the prefetches, which counts bytes.
    """

    builder: Builder
    vectors: int  # The width.
    lefts: Sequence[Pointer]  # The start of each row.
    left_offset: Value  # Where the K block starts in every row.
    k_counts: Sequence[Value]  # Of each loop over K, outermost first.
    k_strides: Sequence[Value]  # In the left side.
    right: Pointer
    right_stride: Value
    k_unroll: int  # The rows of the panel that one step reads.
    results: Pointer
    results_stride: Value
    accumulate: Value  # Not 0 if `results` holds those of earlier K blocks.
    prefetch: Pointer
    prefetch_stride: Value
    prefetches: int  # In each step.

    def new_accumulators(self) -> Accumulators:
        """Zeros, for each row and vector."""
        dtype = self.results.dtype
        zero = self.builder.constant(0, dtype, self.builder.target.lanes(dtype))
        return [[self.builder.variable(zero) for _ in range(self.vectors)] for _ in self.lefts]

    @contextmanager
    def k_steps(self) -> Iterator[tuple[list[Pointer], Pointer]]:
        """Loop over K, giving each step's address in every row and in the panel."""
        with ExitStack() as loops:
            offset, step = self.left_offset, self.builder.constant(0)
            for count, stride in zip(self.k_counts, self.k_strides, strict=True):
                counter = loops.enter_context(self.builder.loop(0, count, runs=True))
                offset = offset + counter * stride
                step = step * count + counter
            for line in range(self.prefetches):
                first_line = self.prefetch + step * self.prefetches * self.prefetch_stride
                (first_line + self.prefetch_stride * line).prefetch()
            panel_row = step * self.k_unroll
            yield [left + offset for left in self.lefts], self.right + panel_row * self.right_stride

    def store(self, accumulators: Accumulators, row_mask: Sequence[Value] | None = None) -> None:
        """Write the results of all rows, or of those that `row_mask` selects.

        Earlier results are added last, so that the rounding of a long K grows only by blocks.
        """
        destinations = [
            [
                (accumulator, self.results + self.results_stride * row + vector * accumulator.lanes)
                for vector, accumulator in enumerate(row_accumulators)
            ]
            for row, row_accumulators in enumerate(accumulators)
        ]
        with self.builder.if_then(self.accumulate.not_equals(0)):
            for accumulator, pointer in chain(*destinations):
                accumulator.set(accumulator.get() + pointer.load(accumulator.lanes))
        for row, row_destinations in enumerate(destinations):
            with self.builder.if_then(row_mask[row]) if row_mask else nullcontext():
                for accumulator, pointer in row_destinations:
                    pointer.store(accumulator.get())

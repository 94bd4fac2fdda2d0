"""A micro-kernel as a function that kernels share, and the call to it."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import reduce

from onnxjit.backends.cpu.gemm.k_blocks import KLoop
from onnxjit.backends.cpu.gemm.kernel_type import MicroKernelType
from onnxjit.backends.cpu.gemm.tile import Tile
from onnxjit.backends.cpu.template import KernelWriter
from onnxjit.base.dtypes import INT64, UINT8, DType
from onnxjit.codegen.llvm.builder import Address, Builder, Module
from onnxjit.codegen.llvm.values import Number, Pointer, Value
from onnxjit.ir import dims
from onnxjit.ir.dims import Dim


@dataclass(frozen=True)
class MicroKernel:
    """Multiplies `rows` rows, each at an address of its own, by a panel of `vectors` vectors."""

    kernel_type: MicroKernelType
    rows: int
    vectors: int
    k_loops: int
    is_dense: bool  # Whether the innermost loop reads the left side without gaps.
    prefetches: int  # In each step.

    @property
    def name(self) -> str:
        kind = [type(self.kernel_type).__name__, *vars(self.kernel_type).values()]
        shape = [self.rows, self.vectors, self.k_loops, int(self.is_dense), self.prefetches]
        return "_".join(map(str, ["multiply", *kind, *shape]))

    def emit(self, module: Module) -> None:
        kind = self.kernel_type
        parameters: list[DType | Address] = [
            *(Address(INT64, constant=True), INT64),
            *(Address(kind.right, constant=True), INT64),
            *(Address(kind.accumulator), INT64, INT64),
            *(Address(UINT8), INT64),
            *[INT64] * (2 * self.k_loops),
        ]
        with Builder(module, self.name, parameters) as builder:
            row_addresses, left_offset, right, right_stride, *rest = builder.arguments
            results, results_stride, accumulate, prefetch, prefetch_stride, *loops = rest
            k_counts, k_strides = loops[::2], loops[1::2]
            if self.is_dense:
                k_strides[-1] = builder.constant(kind.k_unroll)
            # An empty K returns here. A way around the loops would cost registers inside them.
            with builder.if_then(reduce(Value.min, k_counts) < 1):
                with builder.if_then(accumulate.equals(0)):
                    self._clear(builder, results, results_stride)
                builder.ret()
            lefts = [
                row_addresses[row].as_pointer(kind.left, constant=True) for row in range(self.rows)
            ]
            tile = Tile(
                builder=builder,
                vectors=self.vectors,
                lefts=lefts,
                left_offset=left_offset,
                k_counts=k_counts,
                k_strides=k_strides,
                right=right,
                right_stride=right_stride,
                k_unroll=kind.k_unroll,
                results=results,
                results_stride=results_stride,
                accumulate=accumulate,
                prefetch=prefetch,
                prefetch_stride=prefetch_stride,
                prefetches=self.prefetches,
            )
            kind.emit_tile(tile)

    def _clear(self, builder: Builder, results: Pointer, stride: Value) -> None:
        lanes = builder.target.lanes(results.dtype)
        zero = builder.constant(0, results.dtype, lanes)
        with builder.loop(0, self.rows) as row:
            for vector in range(self.vectors):
                (results + stride * row + vector * lanes).store(zero)


def call_micro_kernel(
    writer: KernelWriter,
    kernel_type: MicroKernelType,
    *,
    row_addresses: Pointer,
    left_offset: Dim = 0,
    rows: Dim,
    prefetches: Dim = 0,
    variants: Collection[tuple[int, int]] = (),
    k_loops: Sequence[KLoop],
    right: tuple[Pointer, Dim],
    vectors: int,
    results: tuple[Pointer, Dim],
    accumulate: Number = 0,
    prefetch: tuple[Pointer, Number] | None = None,
) -> None:
    """Write `rows` rows times a panel to `results`, or add to them if `accumulate` is not 0.

    `right`, `results` and `prefetch` come with their strides; `Tile` describes the arguments. If
    `rows` or `prefetches` is symbolic, the pair must be among the `variants`, which are compiled.
    """
    builder = results[0].raw.builder
    is_dense = k_loops[-1].stride == kernel_type.k_unroll
    prefetch = prefetch or (right[0], 0)
    loops = [number for loop in k_loops for number in (loop.count, loop.stride)]
    chosen = builder.constant(0)
    for height, lines in sorted(variants) or [(dims.hint(rows), dims.hint(prefetches))]:
        routine = MicroKernel(kernel_type, height, vectors, len(k_loops), is_dense, lines)
        matches = builder.index(rows).equals(height) & builder.index(prefetches).equals(lines)
        chosen = matches.select(builder.function_address(writer.use(routine)), chosen)
    left = row_addresses, left_offset
    builder.call(chosen, None, *left, *right, *results, accumulate, *prefetch, *loops)


def address_table(pointers: Sequence[Pointer]) -> Pointer:
    table = pointers[0].raw.builder.stack(INT64, len(pointers))
    for row, pointer in enumerate(pointers):
        table[row] = pointer.address()
    return table

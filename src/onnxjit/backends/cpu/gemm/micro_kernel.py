"""The innermost loop of every matrix product: a tile of sums, held in registers."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import reduce
from itertools import chain
from operator import or_
from typing import ClassVar

from onnxjit.backends.cpu.template import KernelWriter
from onnxjit.base.dtypes import INT64, UINT8, DType
from onnxjit.codegen.isa.target import Target
from onnxjit.codegen.llvm.builder import Address, Builder, Module, Variable
from onnxjit.codegen.llvm.values import Number, Pointer, Value
from onnxjit.codegen.math import casts
from onnxjit.ir import dims
from onnxjit.ir.dims import Dim

# Each row needs an address register.
MAX_ROWS = 8

Accumulators = Sequence[Sequence[Variable]]  # By row, then by vector.


@dataclass(frozen=True)
class Method:
    """One step of the depth, and for each row whether it takes this method. None means all."""

    step: Callable[[Sequence[Pointer], Pointer, Accumulators], None]
    takers: Sequence[Value] | None = None


@dataclass(frozen=True)
class MicroKernelType:
    """How one step of the depth is read and multiplied. Subclass it for packed types."""

    left: DType
    right: DType
    total: DType
    # How many rows of a panel one step reads.
    span: ClassVar[int] = 1

    @property
    def places(self) -> int:
        """How many places of the depth one element of a panel holds."""
        return 1

    def load_left(self, pointer: Pointer, lanes: int) -> Value:
        return pointer.load().splat(lanes)

    def load_right(self, pointer: Pointer, lanes: int) -> Value:
        value = pointer.load(lanes)
        return casts.cast(value, self.total) if value.dtype.is_narrow else value

    def multiply_add(self, left: Value, right: Value, total: Value) -> Value:
        return left.fma(right, total)

    def step(self, lefts: Sequence[Pointer], right: Pointer, sums: Accumulators) -> None:
        lanes = sums[0][0].lanes
        columns = [self.load_right(right + v * lanes, lanes) for v in range(len(sums[0]))]
        for left, totals in zip(lefts, sums, strict=True):
            element = self.load_left(left, lanes)
            for column, total in zip(columns, totals, strict=True):
                total.set(self.multiply_add(element, column, total.get()))

    def methods(self, rows: Sequence[Pointer]) -> list[Method]:
        """The ways to multiply the rows that start at these addresses. One takes each row."""
        return [Method(self.step)]

    def most_rows(self, vectors: int, target: Target) -> int:
        """Beside the sums, registers hold a row of the right side and an element of the left."""
        spare = target.registers - vectors - 1 - (not target.has_fma)
        return max(1, min(MAX_ROWS, spare // vectors))

    def best_vectors(self, columns: int, target: Target) -> int:
        """The width of tile, in vectors, that wastes least on padding, loads and latency."""

        def cost(vectors: int) -> float:
            rows = self.most_rows(vectors, target)
            padded = -(-columns // (vectors * target.lanes(self.total))) * vectors
            sums = rows * vectors
            # A near tie goes to the wider tile, whose micro-kernels other products have compiled.
            overhead = 0.5 * (rows + vectors) / sums + 0.2 * (sums < 10) - 0.04 * (vectors == 4)
            return padded * (1 + overhead)

        return min((4, 3, 2, 1), key=cost)


@dataclass(frozen=True)
class KLoop:
    """One loop of the depth. `stride` counts elements of the left side."""

    count: Dim
    stride: Dim


@dataclass(frozen=True)
class MicroKernel:
    """Multiplies `rows` rows, each at an address of its own, by a panel of `vectors` vectors."""

    arithmetic: MicroKernelType
    rows: int
    vectors: int
    levels: int
    unit_stride: bool
    fetches: int  # Prefetches in each step.

    @property
    def name(self) -> str:
        arithmetic = [type(self.arithmetic).__name__, *vars(self.arithmetic).values()]
        shape = (
            self.rows,
            self.vectors,
            self.levels,
            self.unit_stride,
            self.fetches,
        )
        return "_".join(["multiply", *map(str, arithmetic), *(str(int(n)) for n in shape)])

    def emit(self, module: Module) -> None:
        kind = self.arithmetic
        parameters: list[DType | Address] = [
            *(Address(INT64, constant=True), INT64),
            *(Address(kind.right, constant=True), INT64),
            *(Address(kind.total), INT64, INT64),
            *(Address(UINT8), INT64),
            *[INT64] * (2 * self.levels),
        ]
        with Builder(module, self.name, parameters) as code:
            table, shift, right, right_stride, tile, tile_stride, resume, *rest = code.arguments
            ahead, ahead_stride, *levels = rest
            lanes = code.target.lanes(kind.total)
            zero = code.constant(0, kind.total, lanes)
            # An empty depth leaves here. A way around the loops would cost registers inside them.
            with code.if_then(reduce(Value.min, levels[::2]) < 1):
                with code.if_then(resume.equals(0)), code.loop(0, self.rows) as row:
                    for vector in range(self.vectors):
                        (tile + tile_stride * row + vector * lanes).store(zero)
                code.ret()
            lefts = [table[row].as_pointer(kind.left, constant=True) for row in range(self.rows)]
            for method in kind.methods(lefts):
                with code.if_then(reduce(or_, method.takers)) if method.takers else nullcontext():
                    sums = [[code.variable(zero) for _ in range(self.vectors)] for _ in lefts]
                    panel, prefetched = (right, right_stride), (ahead, ahead_stride)
                    self._emit_depth(code, method, lefts, panel, prefetched, [shift, *levels], sums)
                    _store_sums(code, sums, method.takers, (tile, tile_stride), resume)

    def _emit_depth(
        self,
        code: Builder,
        method: Method,
        lefts: Sequence[Pointer],
        right: tuple[Pointer, Value],
        prefetched: tuple[Pointer, Value],
        arguments: Sequence[Value],
        sums: Accumulators,
    ) -> None:
        kind = self.arithmetic
        (ahead, ahead_stride), (shift, *levels) = prefetched, arguments
        counts, strides = list(levels[::2]), list(levels[1::2])
        if self.unit_stride:
            strides[-1] = code.constant(kind.span)
        with ExitStack() as loops:
            offset, depth = shift, code.constant(0)
            for count, stride in zip(counts, strides, strict=True):
                counter = loops.enter_context(code.loop(0, count, runs=True))
                offset, depth = offset + counter * stride, depth * count + counter
            for line in range(self.fetches):
                (ahead + depth * self.fetches * ahead_stride + ahead_stride * line).prefetch()
            row = depth * kind.span
            method.step([left + offset for left in lefts], right[0] + row * right[1], sums)


def _store_sums(
    code: Builder,
    sums: Accumulators,
    takers: Sequence[Value] | None,
    tile: tuple[Pointer, Value],
    resume: Value,
) -> None:
    """Earlier sums are added last, so that the rounding of a long depth grows only by pieces."""
    places = [
        [(total, tile[0] + tile[1] * row + v * total.lanes) for v, total in enumerate(totals)]
        for row, totals in enumerate(sums)
    ]
    with code.if_then(resume.not_equals(0)):
        for total, place in chain(*places):
            total.set(total.get() + place.load(total.lanes))
    for row, own in enumerate(places):
        with code.if_then(takers[row]) if takers else nullcontext():
            for total, place in own:
                place.store(total.get())


def multiply(
    writer: KernelWriter,
    arithmetic: MicroKernelType,
    *,
    lefts: Pointer,
    shift: Dim = 0,
    rows: Dim,
    fetches: Dim = 0,
    choices: Collection[tuple[int, int]] = (),
    levels: Sequence[KLoop],
    right: tuple[Pointer, Dim],
    vectors: int,
    tile: tuple[Pointer, Dim],
    resume: Number = 0,
    ahead: tuple[Pointer, Number] | None = None,
) -> None:
    """Write `rows` rows times a panel to `tile`, or add to it if `resume` is not 0.

    `lefts` lists the rows' addresses, which move on by `shift` elements. `right` and `tile` come
    with their row strides. Prefetches start at `ahead`, and move on by its stride. If `rows` or
    `fetches` is symbolic, the pair must be among the `choices`.
    """
    code = tile[0].raw.builder
    unit_stride = levels[-1].stride == arithmetic.span
    arguments = (lefts, shift, *right, *tile, resume, *(ahead or (right[0], 0)))
    arguments += tuple(number for level in levels for number in (level.count, level.stride))
    chosen = code.constant(0)
    for height, often in sorted(choices) or [(dims.hint(rows), dims.hint(fetches))]:
        routine = MicroKernel(arithmetic, height, vectors, len(levels), unit_stride, often)
        matches = code.index(rows).equals(height) & code.index(fetches).equals(often)
        chosen = matches.select(code.function_address(writer.use(routine)), chosen)
    code.call(chosen, None, *arguments)


def addresses(pointers: Sequence[Pointer]) -> Pointer:
    table = pointers[0].raw.builder.stack(INT64, len(pointers))
    for row, pointer in enumerate(pointers):
        table[row] = pointer.address()
    return table


@dataclass(frozen=True)
class Tiles:
    """Cuts `rows` into tiles of nearly equal height, since a low tile is slow."""

    rows: Dim
    most: int

    @property
    def count(self) -> Dim:
        return dims.ceildiv(self.rows, self.most)

    @property
    def heights(self) -> Collection[int]:
        if isinstance(self.rows, int):
            return {dims.hint(f(self.rows, self.count)) for f in (dims.floordiv, dims.ceildiv)}
        return range(1, self.most + 1)

    @contextmanager
    def each(self, code: Builder) -> Iterator[tuple[Dim, Dim, Dim]]:
        """Loop over the number, the first row and the height of each tile."""
        count = code.materialize(self.count)
        low = code.materialize(self.rows // count)
        higher = code.materialize(self.rows - low * count)
        with code.repeat(count) as number:
            before = dims.minimum(number, higher)
            height = low + dims.minimum(number + 1, higher) - before
            yield number, code.materialize(number * low + before), code.materialize(height)

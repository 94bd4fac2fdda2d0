"""Emits expressions for one scalar or vector of elements."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import and_

from onnxjit.base.dtypes import BOOL, INT32, INT64, UINT32, UINT64
from onnxjit.codegen.llvm.builder import LANES, Builder
from onnxjit.codegen.llvm.values import Pointer, Value
from onnxjit.codegen.loops import expressions
from onnxjit.codegen.loops.expressions import Access, Conditions, Expr, Lookup, Result
from onnxjit.codegen.loops.strided import SHORT_STRIDES, load_strided, store_strided
from onnxjit.codegen.math import elementwise
from onnxjit.ir import dims
from onnxjit.ir.dims import Dim, Symbol


class KernelBuilder(Builder):
    """What a device supplies to expressions: its buffers, and a way to report a failed check."""

    def buffer(self, number: int) -> Pointer:
        raise NotImplementedError

    def fail(self, check: int, value: Value, limit: Value) -> None:
        raise NotImplementedError


@dataclass(frozen=True)
class VectorChunk:
    """`lanes` elements along an axis, from `start`. Only those in `mask` exist."""

    start: Dim
    lanes: int = 1
    mask: Value | None = None


def vector_chunks(
    builder: Builder, count: Dim, lanes: int, *, peel: bool = False
) -> Iterator[VectorChunk]:
    """Loop over `count` elements in vectors. This may yield twice: for whole ones, and the rest.

    Where masks are cheap, one loop serves both, unless `peel` says that they would cost too much.
    """
    whole, rest = count // lanes, count % lanes
    always_masks = builder.target.has_masks and lanes <= 16 and not peel
    if rest != 0 and not isinstance(count, int) and always_masks:
        with builder.repeat(dims.ceildiv(count, lanes)) as number:
            yield VectorChunk(
                number * lanes, lanes, first_lanes(builder, count - number * lanes, lanes)
            )
        return
    if whole != 0:
        with builder.repeat(whole) as number:
            yield VectorChunk(number * lanes, lanes)
    if isinstance(rest, int):
        if rest:
            yield VectorChunk(whole * lanes, lanes, first_lanes(builder, rest, lanes))
        return
    with builder.if_then(builder.index(rest) > 0):
        yield VectorChunk(whole * lanes, lanes, first_lanes(builder, rest, lanes))


def first_lanes(builder: Builder, count: Dim, lanes: int) -> Value:
    """A mask in which the first `count` lanes are true."""
    if isinstance(count, int):
        return builder.vector([lane < count for lane in range(lanes)], BOOL)
    return builder.vector(range(lanes), INT32) < builder.index(count).min(lanes).convert(INT32)


def _in_order(dim: Dim) -> list[Symbol]:
    """Asking for a symbol's value may emit code, and a set's order differs between processes."""
    return sorted(dims.symbols(dim), key=lambda symbol: symbol.text)


class ExprEmitter:
    """Gives values to the index symbols of expressions. Use it only in the scope that made it."""

    def __init__(
        self,
        builder: KernelBuilder,
        index: Mapping[Symbol, Dim] | None = None,
        lanes: int = 1,
        mask: Value | None = None,
        axes: Mapping[Symbol, Dim] | None = None,
    ) -> None:
        """`axes` gives the expressions' symbols in those of `index`, if they are not the same."""
        self._axes = axes or {}
        self.builder, self.index, self.lanes, self.mask = builder, dict(index or {}), lanes, mask
        self._values: dict[Expr, Value] = {}
        self._looked_up: dict[Symbol, Dim] = {}
        self._given: Value | None = None

    @staticmethod
    def of(builder: KernelBuilder, index: Sequence[Dim], values: Sequence[Dim]) -> ExprEmitter:
        """Give values to the symbols of a `fresh_index`."""
        pairs = zip(index, values, strict=True)
        return ExprEmitter(
            builder, {s: value for entry, value in pairs for s in dims.symbols(entry)}
        )

    def at(self, index: Mapping[Symbol, Dim]) -> ExprEmitter:
        return ExprEmitter(self.builder, {**self.index, **index}, self.lanes, self.mask, self._axes)

    def along(self, axis: Symbol | None, chunk: VectorChunk, first: Dim = 0) -> ExprEmitter:
        """Put `axis` at `first + chunk.start`, with the chunk's lanes running along it."""
        start = first + chunk.start + self.builder.lane_numbers(chunk.lanes)
        index = {**self.index, axis: start} if axis else self.index
        if chunk.lanes == 1:
            return ExprEmitter(self.builder, index, self.lanes, self.mask, self._axes)
        return ExprEmitter(self.builder, index, chunk.lanes, chunk.mask, self._axes)

    def resolve(self, dim: Dim) -> Dim:
        """Express `dim` in symbols that the builder knows."""
        for symbol in _in_order(dim):
            if isinstance(symbol, Lookup) and symbol not in self._looked_up:
                assert symbol.extent is not None
                last = self.builder.index(dims.maximum(symbol.extent - 1, 0)).bitcast(UINT64)
                clamped = self.value(symbol.expr).bitcast(UINT64).min(last).bitcast(INT64)
                self._looked_up[symbol] = self.builder.as_dim(clamped, symbol.extent)
        # Divisions cancel in the axes, but not in lanes that may run past the end of one.
        return dims.substitute(dims.substitute(dim, self._axes), {**self.index, **self._looked_up})

    def value(self, expr: Expr, given: Value | None = None) -> Value:
        """An expression that is the same in all lanes comes out as a scalar."""
        if given is not None and given is not self._given:
            self._given, self._values, self._looked_up = given, {}, {}
        if expr not in self._values:
            self._values[expr] = self._emit(expr)
        return self._values[expr]

    def supply(self, expr: Expr, value: Value) -> None:
        """Give an expression's value, which a template has a better way to get."""
        self._values[expr] = value

    def write(self, result: Result, given: Value | None = None) -> None:
        self.store(result.destination, self.value(result.value, given))

    def store(self, access: Access, value: Value) -> None:
        pointer, stride = self._locate(access, shuffles=self.builder.target.has_masks)
        if stride in SHORT_STRIDES:
            store_strided(pointer, stride, value.splat(self.lanes), self.mask)
        else:
            pointer.store(value.splat(self.lanes), self.mask)

    def pointer(self, expr: Expr) -> Pointer:
        """The address of an element of an operand that is in memory."""
        assert isinstance(expr, Access) and not expr.conditions
        return self.builder.buffer(expr.buffer) + self.resolve(expr.offset)

    def _emit(self, expr: Expr) -> Value:
        builder = self.builder
        match expr:
            case expressions.Literal():
                return builder.constant(expr.number, expr.dtype)
            case expressions.Given():
                assert self._given is not None
                return self._given
            case expressions.Index():
                return builder.index(self.resolve(expr.value))
            case expressions.Access():
                return self._load(expr)
            case expressions.Inside():
                return self.inside(expr.conditions)
            case expressions.Checked():
                return self._check(expr)
        assert isinstance(expr, expressions.Operation)
        return elementwise.emit(expr.op, expr.dtype, [self.value(x) for x in expr.arguments])

    def inside(self, conditions: Conditions) -> Value:
        return reduce(and_, self._tests(conditions) or [self.builder.constant(1, BOOL)])

    def _tests(self, conditions: Conditions) -> list[Value]:
        resolved = [(self.resolve(entry), size) for entry, size in conditions]
        tests = [
            self._is_below(entry, size)
            for entry, size in resolved
            if not dims.known_in_range(entry, size)
        ]
        return sorted(tests, key=lambda test: test.scope_depth)

    def _varying(self, dim: Dim) -> list[Symbol]:
        return [symbol for symbol in _in_order(dim) if self.builder.symbol_value(symbol).lanes > 1]

    def _is_below(self, entry: Dim, size: Dim) -> Value:
        """Whether `0 <= entry < size`. Lanes of 32 bits fill half the registers, where they fit."""
        builder, lane = self.builder, LANES[self.lanes]
        varying = self._varying(entry)
        stride = dims.coefficient(entry, lane) if varying == [lane] else None
        reach = max(map(abs, (*dims.bounds(entry), *dims.bounds(size))))
        if not isinstance(stride, int) or reach > INT32.highest:
            return builder.index(entry).bitcast(UINT64) < builder.index(size).bitcast(UINT64)
        first, end = (builder.value(each, UINT32) for each in (entry - lane.dim * stride, size))
        return first + builder.vector([n * stride for n in range(self.lanes)], UINT32) < end

    def _locate(self, access: Access, *, shuffles: bool = True) -> tuple[Pointer, int | None]:
        """The first lane's address and a short stride, or else an address for each lane."""
        builder, offset = self.builder, self.resolve(access.offset)
        lane = LANES[self.lanes]
        varying = self._varying(offset)
        stride = dims.coefficient(offset, lane) if varying == [lane] else None
        if isinstance(stride, int) and (stride == 1 or (shuffles and stride in SHORT_STRIDES)):
            return builder.buffer(access.buffer) + (offset - lane.dim * stride), stride
        return builder.buffer(access.buffer) + offset, None if varying else 0

    def _load(self, access: Access) -> Value:
        pointer, stride = self._locate(access)
        lanes, tests = 1 if stride == 0 else self.lanes, self._tests(access.conditions)
        if lanes == 1 and (varying := [test for test in tests if test.lanes > 1]):
            # The shared address is valid only if one lane both exists and passes every test.
            needed = reduce(and_, varying if self.mask is None else [*varying, self.mask])
            tests = [*(test for test in tests if test.lanes == 1), needed.any()]
        if pointer.raw.lanes == 1 and (uniform := [test for test in tests if test.lanes == 1]):
            # Padding is read from a block of zeros, which needs neither a mask nor a branch.
            zeros = self.builder.blank(access.dtype, lanes * abs(stride or 1))
            zeros += lanes - 1 if stride == -1 else 0
            raw = reduce(and_, uniform).select(pointer.raw, zeros.raw)
            pointer = Pointer(raw, access.dtype, pointer.constant)
            tests = [test for test in tests if test.lanes > 1]
        if lanes > 1 and self.mask is not None:
            tests.append(self.mask)
        mask = reduce(and_, tests) if tests else None
        if stride in SHORT_STRIDES:
            return load_strided(pointer, stride, lanes, mask)
        return pointer.load(lanes, mask)

    def _check(self, expr: expressions.Checked) -> Value:
        builder, value = self.builder, self.value(expr.value)
        failed = ~self.value(expr.holds) & self.value(expr.active)
        if self.mask is not None:
            failed &= self.mask
        with builder.if_then(failed.any()), builder.repeat(failed.lanes) as lane:
            number = builder.value(failed.lanes - 1 - lane)
            with builder.if_then(failed.lane(number)):
                builder.fail(
                    expr.check, value.lane(number).convert(INT64), builder.index(expr.limit)
                )
        return value

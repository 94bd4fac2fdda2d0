"""Writes one LLVM function with structured control flow.

A computation without side effects is written once, and outside every loop that does not change it.
So templates state things where they are needed, and LLVM's slow optimizer has nothing left to do.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

from llvmlite import ir

from onnxjit.base import llvmlite_private
from onnxjit.base.dtypes import BOOL, INT64, UINT64, DType
from onnxjit.codegen.isa.target import FULL_WIDTH_VECTORS, Target
from onnxjit.codegen.llvm.values import POINTER, Number, Pointer, Value, is_real, llvm_type
from onnxjit.ir import dims
from onnxjit.ir.dims import Atom, Dim, Expression, Symbol

T = TypeVar("T")
LANES = {1 << power: Symbol("lane", extent=1 << power) for power in range(9)}


@dataclass(frozen=True)
class Address:
    """Declares a parameter that is a `Pointer`."""

    dtype: DType
    constant: bool = False


class Module:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.llvm = ir.Module()
        self.llvm.triple = target.triple

    def declare(self, name: str, result: Any, parameters: Sequence[Any]) -> Any:
        if name not in self.llvm.globals:
            ir.Function(self.llvm, ir.FunctionType(result, parameters), name)
        return self.llvm.globals[name]


@dataclass
class _Scope:
    ir_builder: Any  # An IRBuilder at the end of the scope's open block.
    min_depth: int  # No computation is hoisted to a scope above this depth.
    keys: list[Hashable] = field(default_factory=list)


class Variable:
    """A value that changes, such as an accumulator. LLVM keeps it in a register if it can."""

    def __init__(self, initial: Value) -> None:
        self._builder, self.dtype, self.lanes = initial.builder, initial.dtype, initial.lanes
        self._storage = self._builder.stack_slot(initial.llvm.type, 1)
        self.set(initial)

    def get(self) -> Value:
        kind = llvm_type(self.dtype, self.lanes)
        return self._builder.effect(
            self.dtype, self.lanes, lambda ir_builder: ir_builder.load(self._storage, typ=kind)
        )

    def set(self, number: Number) -> None:
        value = self._builder.value(number, self.dtype).splat(self.lanes)
        assert (value.dtype, value.lanes) == (self.dtype, self.lanes)
        self._builder.ir_builder.store(value.llvm, self._storage)


class Builder:
    """Use it in a `with` block, which finishes the function."""

    def __init__(
        self,
        module: Module,
        name: str,
        parameters: Sequence[DType | Address],
        result: DType | None = None,
    ) -> None:
        self.module, self.target, self._result = module, module.target, result
        types = [POINTER if isinstance(p, Address) else llvm_type(p) for p in parameters]
        self.function = module.declare(name, llvm_type(result) if result else ir.VoidType(), types)
        self.function.attributes.add("nounwind")
        llvmlite_private.add_attributes(self.function, FULL_WIDTH_VECTORS)
        self._prologue = ir.IRBuilder(self.function.append_basic_block())
        self._scopes = [_Scope(ir.IRBuilder(self.function.append_basic_block()), 0)]
        self._values: dict[Hashable, Value] = {}
        self._symbols: dict[Symbol, Value] = {}
        self._counters = 0
        self.arguments: list[Any] = []
        for parameter, argument in zip(parameters, self.function.args, strict=True):
            if isinstance(parameter, Address):
                raw = Value(self, argument, INT64, 1, 0)
                self.arguments.append(Pointer(raw, parameter.dtype, parameter.constant))
            else:
                self.arguments.append(Value(self, argument, parameter, 1, 0))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._prologue.branch(self.function.blocks[1])
        if not self.ir_builder.block.is_terminated:
            self.ret(0)

    @property
    def ir_builder(self) -> Any:
        return self._scopes[-1].ir_builder

    def align_spills(self) -> None:
        """Keep spilled vectors from straddling cache lines. It costs an address register."""
        self.function.attributes.alignstack = self.target.vector_bytes

    # Values

    def pure(
        self,
        key: Hashable,
        operands: Sequence[Value],
        dtype: DType,
        lanes: int,
        make: Callable[[Any], Any],
    ) -> Value:
        """Have `make(IRBuilder)` compute something from `operands` alone.

        It is emitted once for each `key`, in the outermost scope that has all the operands.
        """
        key = (key, dtype, lanes, *operands)
        if key not in self._values:
            scope_depth = max(
                self._scopes[-1].min_depth, *(operand.scope_depth for operand in operands)
            )
            scope = self._scopes[scope_depth]
            self._values[key] = Value(self, make(scope.ir_builder), dtype, lanes, scope_depth)
            scope.keys.append(key)
        return self._values[key]

    def effect(self, dtype: DType, lanes: int, make: Callable[[Any], Any]) -> Value:
        """Have `make(IRBuilder)` compute something exactly here."""
        return Value(self, make(self.ir_builder), dtype, lanes, len(self._scopes) - 1)

    def constant(self, number: float, dtype: DType = INT64, lanes: int = 1) -> Value:
        """For a type without arithmetic, `number` is the bit pattern."""
        key = (struct.pack("d", number) if is_real(dtype) else int(number), dtype, lanes)
        if key not in self._values:
            llvm = _literal(number, dtype)
            if lanes > 1:
                llvm = llvmlite_private.splat_constant(llvm, llvm_type(dtype, lanes))
            self._values[key] = Value(self, llvm, dtype, lanes, 0)
            self._values[key].literal = number
        return self._values[key]

    def hidden(self, number: int) -> Value:
        """An int64 whose value LLVM cannot see."""
        value = self.constant(number)
        kind = ir.FunctionType(value.llvm.type, [value.llvm.type])
        return self.pure(
            "hidden",
            (value,),
            INT64,
            1,
            lambda ir_builder: ir_builder.asm(kind, "", "=r,0", [value.llvm], False),
        )

    def vector(self, numbers: Sequence[float], dtype: DType = INT64) -> Value:
        if len(numbers) == 1:
            return self.constant(numbers[0], dtype)
        key = (tuple(map(repr, numbers)), dtype)
        if key not in self._values:
            llvm = ir.Constant(
                llvm_type(dtype, len(numbers)), [_literal(n, dtype) for n in numbers]
            )
            self._values[key] = Value(self, llvm, dtype, len(numbers), 0)
        return self._values[key]

    def value(self, number: Number, dtype: DType = INT64) -> Value:
        """A `Value` stays as it is; anything else takes `dtype`."""
        if isinstance(number, Expression):
            return self.index(number).convert(dtype)
        return number if isinstance(number, Value) else self.constant(number, dtype)

    def alike(self, *numbers: Number) -> list[Value]:
        """Bring operands to one type and one number of lanes."""
        given = [number for number in numbers if isinstance(number, Value)]
        dtype = given[0].dtype if given else INT64
        lanes = max((value.lanes for value in given), default=1)
        assert all(value.dtype is dtype and value.lanes in (1, lanes) for value in given), [
            (value.dtype, value.lanes) for value in given
        ]
        return [self.value(number, dtype).splat(lanes) for number in numbers]

    def variable(self, initial: Number, dtype: DType = INT64) -> Variable:
        return Variable(self.value(initial, dtype))

    def stack_slot(self, kind: Any, count: int) -> Any:
        storage = self._prologue.alloca(kind, count if count > 1 else None)
        storage.type, storage.align = POINTER, self.target.vector_bytes
        return storage

    def stack(self, dtype: DType, count: int) -> Pointer:
        """Uninitialised elements on the stack: a few kilobytes at most."""
        storage = self.stack_slot(ir.IntType(8), max(2, count * dtype.itemsize))
        return Pointer(Value(self, storage, INT64, 1, 0), dtype)

    def blank(self, dtype: DType, count: int) -> Pointer:
        """Zeros that must not be written."""
        name = f"zeros{count * dtype.itemsize}"
        if name not in self.module.llvm.globals:
            kind = ir.ArrayType(ir.IntType(8), count * dtype.itemsize)
            zeros = ir.GlobalVariable(self.module.llvm, kind, name)
            zeros.initializer, zeros.linkage = ir.Constant(kind, None), "private"
            zeros.type, zeros.global_constant, zeros.align = POINTER, True, self.target.vector_bytes
        raw = self._values.setdefault(
            name, Value(self, self.module.llvm.globals[name], INT64, 1, 0)
        )
        return Pointer(raw, dtype, constant=True)

    def in_prologue(self, make: Callable[[], T]) -> T:
        """Have `make` emit straight-line code at the start of the function."""
        scopes, known = self._scopes, self._values
        self._scopes, self._values = scopes[:1], {}
        made = make()
        self._scopes, self._values = scopes, known
        return made

    # Index arithmetic

    def bind(self, symbol: Symbol, value: Value) -> Dim:
        self._symbols[symbol] = value
        return symbol.dim

    def as_dim(self, value: Value, extent: Dim | None = None) -> Dim:
        """Make a `Dim` of an int64 that is not negative, and is below `extent` if that is given."""
        self._counters += 1
        return self.bind(Symbol(f"n{self._counters}", extent=extent), value)

    def materialize(self, dim: Dim, extent: Dim | None = None) -> Dim:
        """Compute `dim`, which is not negative, and stand a symbol in for it."""
        return dim if isinstance(dim, int) else self.as_dim(self.index(dim), extent)

    def split(self, number: Dim, counts: Sequence[Dim]) -> list[Dim]:
        """The digits of `number`, where each is below its count."""
        digits: list[Dim] = []
        for count in reversed(counts[1:]):
            higher = number if count == 1 else self.materialize(number // count)
            digits.insert(0, 0 if count == 1 else self.materialize(number - higher * count, count))
            number = higher
        if counts:
            digits.insert(0, 0 if counts[0] == 1 else self.materialize(number, counts[0]))
        return digits

    def lane_numbers(self, lanes: int) -> Dim:
        """The vector 0, 1, 2... as a `Dim`."""
        return self.bind(LANES[lanes], self.vector(range(lanes))) if lanes > 1 else 0

    def symbol_value(self, symbol: Symbol) -> Value:
        return self._symbols[symbol]

    def index(self, dim: Dim) -> Value:
        """The value of `dim`. Its symbols may be vectors."""
        first, *others = self.index_parts(dim) or [self.constant(0)]
        return sum(others, first)

    def index_parts(self, dim: Dim) -> list[Value]:
        """The monomials of `dim`, those that change least often first.

        The constant comes last, where it is free as part of an address.
        """
        if not isinstance(dim, Expression):
            return [self.constant(dim)] if dim else []
        parts = []
        for monomial, factor in dim.ordered_terms:
            if monomial:
                factors = [self._atom(atom) for atom in monomial]
                if factor != 1:
                    factors.append(self.constant(factor))
                first, *others = sorted(factors, key=_variability)
                for other in others:
                    first *= other
                parts.append(first)
        return [*sorted(parts, key=_variability), *self.index_parts(dim.terms.get((), 0))]

    def _atom(self, atom: Atom) -> Value:
        if isinstance(atom, Symbol):
            return self.symbol_value(atom)
        left, right = self.index(atom.left), self.index(atom.right)
        if atom.function != "floordiv":
            return left.min(right) if atom.function == "minimum" else left.max(right)
        divisor = (right if isinstance(atom.right, int) else right.max(1)).bitcast(UINT64)
        if dims.bounds(atom.left)[0] >= 0:
            return (left.bitcast(UINT64) / divisor).bitcast(INT64)
        # For a negative dividend, floor(a / b) is ~(~a / b).
        sign = left >> 63
        return ((left ^ sign).bitcast(UINT64) / divisor).bitcast(INT64) ^ sign

    # Calls

    def emit_call(self, ir_builder: Any, name: str, result: Any, operands: Sequence[Value]) -> Any:
        arguments = [operand.llvm for operand in operands]
        return ir_builder.call(
            self.module.declare(name, result, [a.type for a in arguments]), arguments
        )

    def function_address(self, name: str) -> Value:
        """A function of this module must have been written first."""
        function = self.module.declare(name, ir.VoidType(), [])
        symbol = self._values.setdefault(("function", name), Value(self, function, INT64, 1, 0))
        return Pointer(symbol, INT64).address()

    def compute(self, name: str, dtype: DType, lanes: int, *operands: Value) -> Value:
        """Call a function that has no side effects, such as an intrinsic by its full name."""
        result = llvm_type(dtype, lanes)
        return self.pure(
            name,
            operands,
            dtype,
            lanes,
            lambda ir_builder: self.emit_call(ir_builder, name, result, operands),
        )

    def call(
        self, function: str | Value, dtype: DType | None, *arguments: Number | Pointer
    ) -> Value:
        """Call a function by name, or at an address. Plain numbers are passed as int64."""
        operands = [a.raw if isinstance(a, Pointer) else self.value(a) for a in arguments]
        result = llvm_type(dtype) if dtype else ir.VoidType()

        def make(ir_builder: Any) -> Any:
            if isinstance(function, str):
                return self.emit_call(ir_builder, function, result, operands)
            kind = ir.FunctionType(result, [operand.llvm.type for operand in operands])
            callee = ir_builder.inttoptr(function.llvm, kind.as_pointer())
            return ir_builder.call(callee, [operand.llvm for operand in operands])

        return self.effect(dtype or INT64, 1, make)

    # Control flow

    @contextmanager
    def _scope(self, block: Any, *, is_loop: bool) -> Iterator[None]:
        # The outer block stays open meanwhile, so that computations can still move into it.
        min_depth = self._scopes[-1].min_depth if is_loop else len(self._scopes)
        self._scopes.append(_Scope(ir.IRBuilder(block), min_depth))
        yield
        for key in self._scopes.pop().keys:
            del self._values[key]

    def _continue_at(self, block: Any) -> None:
        if not self.ir_builder.block.is_terminated:
            self.ir_builder.branch(block)

    @contextmanager
    def if_then(self, condition: Value) -> Iterator[None]:
        """Run the block if a scalar bool is true. Nothing is moved out of it."""
        body, after = self.function.append_basic_block(), self.function.append_basic_block()
        with self._scope(body, is_loop=False):
            yield
            self._continue_at(after)
        self.ir_builder.cbranch(condition.llvm, body, after)
        self.ir_builder.position_at_end(after)

    @contextmanager
    def loop(
        self, start: Number, stop: Number, step: Number = 1, *, runs: bool = False
    ) -> Iterator[Value]:
        """Count up in int64. `runs` promises at least one iteration."""
        first, end, stride = self.alike(start, stop, step)
        body, after = self.function.append_basic_block(), self.function.append_basic_block()
        with self._scope(body, is_loop=True):
            counter = self.effect(INT64, 1, lambda ir_builder: ir_builder.phi(llvm_type(INT64)))
            yield counter
            following = counter + stride
            self.ir_builder.cbranch((following < end).llvm, body, after)
            counter.llvm.add_incoming(following.llvm, self.ir_builder.block)
        counter.llvm.add_incoming(first.llvm, self.ir_builder.block)
        self.ir_builder.cbranch((self.constant(1, BOOL) if runs else first < end).llvm, body, after)
        self.ir_builder.position_at_end(after)

    @contextmanager
    def repeat(self, count: Dim) -> Iterator[Dim]:
        """Count from 0, giving the counter as a `Dim` for index arithmetic."""
        if count == 1:
            yield 0
            return
        with self.loop(0, count) as counter:
            yield self.as_dim(counter, count)

    def unrolled(self, count: Dim, most: int) -> Iterator[Dim]:
        """Like `repeat`, but a fixed count up to `most` is written out."""
        if isinstance(count, int) and count <= most:
            yield from range(count)
            return
        with self.repeat(count) as counter:
            yield counter

    @contextmanager
    def while_true(self) -> Iterator[Callable[[Value], None]]:
        """Loop until the function that this yields is called with a true bool."""
        body, after = self.function.append_basic_block(), self.function.append_basic_block()

        def stop_if(condition: Value) -> None:
            rest = self.function.append_basic_block()
            self.ir_builder.cbranch(condition.llvm, after, rest)
            self.ir_builder.position_at_end(rest)

        with self._scope(body, is_loop=True):
            yield stop_if
            self._continue_at(body)
        self.ir_builder.branch(body)
        self.ir_builder.position_at_end(after)

    def ret(self, result: Number = 0) -> None:
        """Return from the function."""
        if self._result is None:
            self.ir_builder.ret_void()
        else:
            self.ir_builder.ret(self.value(result, self._result).llvm)


def _variability(value: Value) -> tuple[bool, int]:
    """Orders scalars before vectors, and values of outer loops before those of inner ones."""
    return value.lanes > 1, value.scope_depth


def _literal(number: float, dtype: DType) -> Any:
    if is_real(dtype):
        return ir.Constant(llvm_type(dtype), float(number))
    bits = 1 if dtype is BOOL else 8 * dtype.itemsize
    return ir.Constant(llvm_type(dtype), int(number) % (1 << bits))

"""Typed scalars, vectors and pointers, with Python's operators."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypeAlias

from llvmlite import ir

from onnxjit.base import dtypes
from onnxjit.base.dtypes import BOOL, INT32, INT64, UINT8, DType
from onnxjit.ir.dims import Dim, Expression

if TYPE_CHECKING:
    from onnxjit.codegen.llvm.builder import Builder

Number: TypeAlias = "Value | Expression | float"
POINTER = ir.PointerType()


def is_real(dtype: DType) -> bool:
    """Whether LLVM sees a float. Narrow floats and complex numbers are integers of their size."""
    return dtype.is_float and not dtype.is_narrow


def llvm_type(dtype: DType, lanes: int = 1) -> Any:
    if is_real(dtype):
        element = ir.FloatType() if dtype.bits == 32 else ir.DoubleType()
    else:
        element = ir.IntType(1 if dtype is BOOL else 8 * dtype.itemsize)
    return element if lanes == 1 else ir.VectorType(element, lanes)


def mangled(dtype: DType, lanes: int = 1) -> str:
    """The type as it appears in the name of an intrinsic."""
    element = f"f{dtype.bits}" if is_real(dtype) else str(llvm_type(dtype))
    return element if lanes == 1 else f"v{lanes}{element}"


class Value:
    """A scalar, or a vector of `lanes`. Both sides of an operator have one type.

    A number takes the type of the other side, and a scalar is repeated to fit a vector. Operators
    are the bare instructions: an integer divisor must not be 0 nor a shift count too large, even
    in a loop that may not run. `codegen.math.elementwise` has the total versions.
    """

    __slots__ = ("builder", "dtype", "lanes", "literal", "llvm", "scope_depth")
    __array_ufunc__ = None

    def __init__(
        self, builder: Builder, llvm: Any, dtype: DType, lanes: int, scope_depth: int
    ) -> None:
        self.builder, self.llvm, self.dtype, self.lanes = builder, llvm, dtype, lanes
        self.scope_depth = scope_depth  # How deeply the scope that defines it is nested.
        self.literal: float | None = None  # Set if every lane is this constant.

    def __bool__(self) -> bool:
        raise TypeError("a Value is not known while generating code; use `if_then` or `select`")

    def _binary(self, other: Number, real: str, signed: str, unsigned: str = "") -> Value:
        a, b = self.builder.alike(self, other)
        name = real if is_real(a.dtype) else signed if a.dtype.is_signed else unsigned or signed
        return self.builder.pure(
            name,
            (a, b),
            a.dtype,
            a.lanes,
            lambda ir_builder: getattr(ir_builder, name)(a.llvm, b.llvm),
        )

    def _compare(self, other: Number, relation: str) -> Value:
        a, b = self.builder.alike(self, other)
        name = "icmp_signed" if a.dtype.is_signed else "icmp_unsigned"
        if is_real(a.dtype):
            name = "fcmp_unordered" if relation == "!=" else "fcmp_ordered"
        return self.builder.pure(
            relation,
            (a, b),
            BOOL,
            a.lanes,
            lambda ir_builder: getattr(ir_builder, name)(relation, a.llvm, b.llvm),
        )

    def __add__(self, other: Number) -> Value:
        return self._binary(other, "fadd", "add")

    def __sub__(self, other: Number) -> Value:
        return self._binary(other, "fsub", "sub")

    def __mul__(self, other: Number) -> Value:
        return self._binary(other, "fmul", "mul")

    def __truediv__(self, other: Number) -> Value:
        """Integers round toward zero."""
        return self._binary(other, "fdiv", "sdiv", "udiv")

    def __mod__(self, other: Number) -> Value:
        """For integers only, with the sign of the dividend."""
        return self._binary(other, "", "srem", "urem")

    def __and__(self, other: Number) -> Value:
        return self._binary(other, "", "and_")

    def __or__(self, other: Number) -> Value:
        return self._binary(other, "", "or_")

    def __xor__(self, other: Number) -> Value:
        return self._binary(other, "", "xor")

    def __lshift__(self, other: Number) -> Value:
        return self._binary(other, "", "shl")

    def __rshift__(self, other: Number) -> Value:
        return self._binary(other, "", "ashr", "lshr")

    __radd__, __rmul__ = __add__, __mul__

    def __rsub__(self, other: float) -> Value:
        return self.like(other) - self

    def __rtruediv__(self, other: float) -> Value:
        return self.like(other) / self

    def __neg__(self) -> Value:
        if not is_real(self.dtype):
            return 0 - self
        return self.builder.pure(
            "fneg", (self,), self.dtype, self.lanes, lambda ir_builder: ir_builder.fneg(self.llvm)
        )

    def __invert__(self) -> Value:
        return self ^ (1 if self.dtype is BOOL else -1)

    def __abs__(self) -> Value:
        if is_real(self.dtype):
            return self.intrinsic("fabs")
        return (self < 0).select(-self, self) if self.dtype.is_signed else self

    def __lt__(self, other: Number) -> Value:
        return self._compare(other, "<")

    def __le__(self, other: Number) -> Value:
        return self._compare(other, "<=")

    def __gt__(self, other: Number) -> Value:
        return self._compare(other, ">")

    def __ge__(self, other: Number) -> Value:
        return self._compare(other, ">=")

    def equals(self, other: Number) -> Value:
        return self._compare(other, "==")

    def not_equals(self, other: Number) -> Value:
        """True for NaN."""
        return self._compare(other, "!=")

    def like(self, number: Number) -> Value:
        """`number` in this value's type and lanes."""
        return self.builder.alike(self, number)[1]

    def select(self, chosen: Number, otherwise: Number) -> Value:
        """Where this bool is true take `chosen`, and elsewhere `otherwise`."""
        a, b = self.builder.alike(chosen, otherwise)
        a, b = a.splat(self.lanes), b.splat(self.lanes)
        return self.builder.pure(
            "select",
            (self, a, b),
            a.dtype,
            a.lanes,
            lambda ir_builder: ir_builder.select(self.llvm, a.llvm, b.llvm),
        )

    def max(self, other: Number) -> Value:
        """The larger, in one instruction. If either is NaN, this value is kept."""
        return (self < other).select(other, self)

    def min(self, other: Number) -> Value:
        return (self > other).select(other, self)

    def fma(self, factor: Number, addend: Number) -> Value:
        """`self * factor + addend`, rounded once where the target has the instruction."""
        return (
            self.intrinsic("fmuladd", factor, addend)
            if is_real(self.dtype)
            else self * factor + addend
        )

    def intrinsic(self, name: str, *others: Number) -> Value:
        """Call an overloaded LLVM intrinsic, such as "sqrt", whose operands all have this type."""
        operands = self.builder.alike(self, *others)
        lanes = operands[0].lanes
        return self.builder.compute(
            f"llvm.{name}.{mangled(self.dtype, lanes)}", self.dtype, lanes, *operands
        )

    def splat(self, lanes: int) -> Value:
        """Repeat a scalar. A vector stays as it is."""
        if self.lanes > 1 or lanes == 1:
            return self
        if self.literal is not None:
            return self.builder.constant(self.literal, self.dtype, lanes)

        def make(ir_builder: Any) -> Any:
            empty = ir.Constant(llvm_type(self.dtype, lanes), ir.Undefined)
            first = ir_builder.insert_element(empty, self.llvm, ir.Constant(llvm_type(INT32), 0))
            return ir_builder.shuffle_vector(
                first, empty, ir.Constant(llvm_type(INT32, lanes), None)
            )

        return self.builder.pure("splat", (self,), self.dtype, lanes, make)

    def shuffle(self, picks: list[int], other: Value | None = None) -> Value:
        """Pick two or more lanes, from this vector followed by `other`."""
        second = self if other is None else other
        mask = ir.Constant(llvm_type(INT32, len(picks)), picks)
        return self.builder.pure(
            tuple(picks),
            (self, second),
            self.dtype,
            len(picks),
            lambda ir_builder: ir_builder.shuffle_vector(self.llvm, second.llvm, mask),
        )

    def lane(self, number: Value | int) -> Value:
        if self.lanes == 1:
            return self
        index = self.builder.value(number)
        return self.builder.pure(
            "lane",
            (self, index),
            self.dtype,
            1,
            lambda ir_builder: ir_builder.extract_element(self.llvm, index.llvm),
        )

    def any(self) -> Value:
        """Whether this bool is true in some lane."""
        if self.lanes == 1:
            return self
        return self.builder.compute(
            f"llvm.vector.reduce.or.{mangled(BOOL, self.lanes)}", BOOL, 1, self
        )

    def convert(self, dtype: DType) -> Value:
        """Change the type as C does. A float outside an integer type gives no set value."""
        source = self.dtype
        if dtype is BOOL and source is not BOOL:
            return self.not_equals(0)
        if llvm_type(source) == llvm_type(dtype):
            return self.bitcast(dtype)
        if is_real(source) and is_real(dtype):
            name = "fpext" if dtype.bits > source.bits else "fptrunc"
        elif is_real(source):
            name = "fptosi" if dtype.is_signed else "fptoui"
        elif is_real(dtype):
            name = "sitofp" if source.is_signed else "uitofp"
        elif dtype.itemsize < source.itemsize:
            name = "trunc"
        else:
            name = "sext" if source.is_signed else "zext"
        return self._retype(name, dtype, self.lanes)

    def bitcast(self, dtype: DType) -> Value:
        """Read the same bits as `dtype`. A type of another size changes the number of lanes."""
        if dtype is self.dtype:
            return self
        if BOOL in (dtype, self.dtype):
            return self.convert(dtype)
        return self._retype("bitcast", dtype, self.lanes * self.dtype.itemsize // dtype.itemsize)

    def _retype(self, name: str, dtype: DType, lanes: int) -> Value:
        return self.builder.pure(
            name,
            (self,),
            dtype,
            lanes,
            lambda ir_builder: getattr(ir_builder, name)(self.llvm, llvm_type(dtype, lanes)),
        )

    def as_bits(self, *, signed: bool = True) -> Value:
        return self.bitcast(dtypes.integer(8 * self.dtype.itemsize, signed=signed))

    def as_pointer(self, dtype: DType, *, constant: bool = False) -> Pointer:
        """Treat this int64 as an address."""
        made = self.builder.pure(
            "pointer", (self,), INT64, 1, lambda ir_builder: ir_builder.inttoptr(self.llvm, POINTER)
        )
        return Pointer(made, dtype, constant)


class Pointer:
    """The address of elements of `dtype`, or a vector of addresses.

    `constant` promises that the memory does not change while the function runs, so that loads may
    be shared and moved out of loops.
    """

    __slots__ = ("constant", "dtype", "raw")

    def __init__(self, raw: Value, dtype: DType, constant: bool = False) -> None:
        self.raw, self.dtype, self.constant = raw, dtype, constant

    def __add__(self, offset: Value | Dim) -> Pointer:
        """Advance by elements. What a loop does not change of a `Dim` is added outside it."""
        builder, raw = self.raw.builder, self.raw
        for part in [offset] if isinstance(offset, Value) else builder.index_parts(offset):
            raw = self._advance(raw, part.convert(INT64) if part.lanes == 1 else part)
        return Pointer(raw, self.dtype, self.constant)

    def _advance(self, raw: Value, offset: Value) -> Value:
        def make(ir_builder: Any) -> Any:
            result = ir_builder.gep(raw.llvm, [offset.llvm], source_etype=llvm_type(self._stored))
            result.type = POINTER if lanes == 1 else ir.VectorType(POINTER, lanes)
            return result

        lanes = max(raw.lanes, offset.lanes)
        return raw.builder.pure(("advance", self.dtype.itemsize), (raw, offset), INT64, lanes, make)

    @property
    def _stored(self) -> DType:
        return UINT8 if self.dtype is BOOL else self.dtype

    def cast(self, dtype: DType) -> Pointer:
        return Pointer(self.raw, dtype, self.constant)

    def address(self) -> Value:
        raw = self.raw
        return raw.builder.pure(
            "address",
            (raw,),
            INT64,
            1,
            lambda ir_builder: ir_builder.ptrtoint(raw.llvm, llvm_type(INT64)),
        )

    def __getitem__(self, offset: Value | Dim) -> Value:
        return (self + offset).load()

    def __setitem__(self, offset: Value | Dim, value: Number) -> None:
        (self + offset).store(self.raw.builder.value(value, self.dtype))

    def load(self, lanes: int = 1, mask: Value | None = None) -> Value:
        """Read neighbouring elements, or gather through a vector of addresses.

        Lanes that `mask` leaves out touch no memory, and are zero.
        """
        builder, raw, stored = self.raw.builder, self.raw, self._stored
        lanes = max(lanes, raw.lanes)
        if raw.lanes == 1 and mask is None:
            operands: tuple[Value, ...] = (raw,)

            def make(ir_builder: Any) -> Any:
                return ir_builder.load(
                    raw.llvm, typ=llvm_type(stored, lanes), align=self._alignment.literal
                )
        else:
            assert lanes > 1, "guard a scalar load with `if_then`"
            operands = (
                raw,
                self._alignment,
                self._mask(mask, lanes),
                builder.constant(0, stored, lanes),
            )
            name = self._intrinsic("load", "gather", lanes)

            def make(ir_builder: Any) -> Any:
                return builder.emit_call(ir_builder, name, llvm_type(stored, lanes), operands)

        if self.constant:
            return builder.pure("load", operands, stored, lanes, make).convert(self.dtype)
        return builder.effect(stored, lanes, make).convert(self.dtype)

    def store(self, value: Value, mask: Value | None = None) -> None:
        """Write neighbouring elements, or scatter through a vector of addresses."""
        assert value.dtype is self.dtype, f"storing {value.dtype} in {self.dtype}"
        builder, raw = self.raw.builder, self.raw
        value = value.convert(self._stored).splat(raw.lanes)
        if raw.lanes == 1 and mask is None:
            builder.ir_builder.store(value.llvm, raw.llvm, align=self._alignment.literal)
            return
        assert value.lanes > 1, "guard a scalar store with `if_then`"
        mask = self._mask(mask, value.lanes)
        if builder.target.has_masks and not is_real(value.dtype) and value.dtype.itemsize < 8:
            # LLVM 22 joins a truncation to its store. If it then sees a mask of one lane, it
            # writes that lane at its old width, over the neighbours.
            mask &= builder.hidden(1).not_equals(0)
        operands = (value, raw, self._alignment, mask)
        name = self._intrinsic("store", "scatter", value.lanes)
        builder.emit_call(builder.ir_builder, name, ir.VoidType(), operands)

    def prefetch(self, locality: int = 3) -> None:
        """Prefetch the cache line: `locality` 3 is the nearest cache. Any address is safe."""
        builder = self.raw.builder
        options = [builder.constant(number, INT32) for number in (0, locality, 1)]
        builder.call("llvm.prefetch.p0", None, self, *options)

    @property
    def _alignment(self) -> Value:
        return self.raw.builder.constant(1, INT32)

    def _mask(self, mask: Value | None, lanes: int) -> Value:
        return (self.raw.builder.constant(1, BOOL) if mask is None else mask).splat(lanes)

    def _intrinsic(self, contiguous: str, scattered: str, lanes: int) -> str:
        if self.raw.lanes == 1:
            return f"llvm.masked.{contiguous}.{mangled(self._stored, lanes)}.p0"
        return f"llvm.masked.{scattered}.{mangled(self._stored, lanes)}.v{lanes}p0"

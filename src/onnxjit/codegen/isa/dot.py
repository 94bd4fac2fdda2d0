"""Dot products within a 32-bit lane. Those of integers are exact on every target."""

from __future__ import annotations

from onnxjit.base import llvmlite_private
from onnxjit.base.dtypes import INT8, INT16, INT32, UINT16
from onnxjit.codegen.isa.target import Target
from onnxjit.codegen.llvm.values import Value

# By the number of int32 lanes.
_BYTE_PAIRS = {4: "ssse3.pmadd.ub.sw.128", 8: "avx2.pmadd.ub.sw", 16: "avx512.pmaddubs.w.512"}
_WORD_PAIRS = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}
_NEON = "aarch64.neon.{}.v4i32.v16i8"


def has_byte_dot(target: Target) -> bool:
    """Whether `byte_dot` is one instruction, which needs no spare registers."""
    wanted = {64: {"avx512vnni"}, 32: {"avxvnni"}, 16: {"i8mm"}}[target.vector_bytes]
    return wanted <= target.features


def byte_dot(accumulator: Value, unsigned: Value, signed: Value) -> Value:
    """Add to each int32 lane of `accumulator` the four products of that lane's bytes."""
    builder, lanes = accumulator.builder, accumulator.lanes
    if not has_byte_dot(builder.target):
        left, right = unsigned.bitcast(UINT16), signed.bitcast(INT16)
        even = pair_dot((left & 255).bitcast(INT16), right << 8 >> 8)
        return accumulator + (even + pair_dot((left >> 8).bitcast(INT16), right >> 8))
    name = f"x86.avx512.vpdpbusd.{32 * lanes}" if builder.target.is_x86 else _NEON.format("usdot")
    operands = unsigned.bitcast(INT8), signed.bitcast(INT8)
    return builder.compute(f"llvm.{name}", INT32, lanes, accumulator, *operands)


def bfloat_dot(accumulator: Value, left: Value, right: Value) -> Value:
    """Add to each float32 lane of `accumulator` the two products of that lane's bfloat16 halves."""
    builder, lanes = accumulator.builder, accumulator.lanes
    name = llvmlite_private.bfloat16_dot_intrinsic(32 * lanes)
    return builder.compute(name, accumulator.dtype, lanes, accumulator, left, right)


class ByteSum:
    """A sum of `byte_dot`s whose unsigned bytes are at most `largest`.

    Where that is not one instruction, small products are summed in 16 bits for as long as they fit.
    """

    def __init__(self, start: Value, largest: int) -> None:
        self._accumulator, self._largest = start, largest
        self._pairs: Value | None = None
        self._count = 0

    def add(self, unsigned: Value, signed: Value) -> None:
        builder, lanes = self._accumulator.builder, self._accumulator.lanes
        target = builder.target
        # How many pairs of products an int16 can hold.
        max_count = INT16.highest // (2 * 128 * self._largest)
        has_narrow_dot = target.is_x86 or "dotprod" in target.features
        operands = unsigned.bitcast(INT8), signed.bitcast(INT8)
        if has_byte_dot(target) or not max_count or not has_narrow_dot:
            self._accumulator = byte_dot(self._accumulator, unsigned, signed)
        elif target.is_x86:
            # This instruction saturates, but it cannot reach its limit where one pair fits.
            pairs = builder.compute(f"llvm.x86.{_BYTE_PAIRS[lanes]}", INT16, 2 * lanes, *operands)
            self._pairs = pairs if self._pairs is None else self._pairs + pairs
            self._count += 1
            if self._count == max_count:
                self.total()
        else:
            name = f"llvm.{_NEON.format('sdot')}"
            self._accumulator = builder.compute(name, INT32, lanes, self._accumulator, *operands)

    def total(self) -> Value:
        if self._pairs is not None:
            self._accumulator += pair_dot(self._pairs, self._pairs.like(1))
            self._pairs, self._count = None, 0
        return self._accumulator


def pair_dot(left: Value, right: Value, *, wide: bool = False) -> Value:
    """Sum neighbouring products of int16 lanes into int32. Each fits in int16 unless `wide`."""
    builder, lanes = left.builder, left.lanes // 2
    if builder.target.is_x86:
        return builder.compute(f"llvm.x86.{_WORD_PAIRS[lanes]}", INT32, lanes, left, right)
    if wide:
        left, right = left.bitcast(INT32), right.bitcast(INT32)
        return (left << 16 >> 16) * (right << 16 >> 16) + (left >> 16) * (right >> 16)
    return builder.compute("llvm.aarch64.neon.saddlp.v4i32.v8i16", INT32, lanes, left * right)

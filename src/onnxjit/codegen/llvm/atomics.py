"""Operations on int64 words that threads share. Reads acquire, and writes release."""

from __future__ import annotations

from onnxjit.base import llvmlite_private
from onnxjit.base.dtypes import BOOL, INT64
from onnxjit.codegen.llvm.values import Number, Pointer, Value, llvm_type


def load(pointer: Pointer) -> Value:
    return pointer.raw.builder.effect(
        INT64,
        1,
        lambda ir_builder: ir_builder.load_atomic(
            pointer.raw.llvm, "acquire", 8, typ=llvm_type(INT64)
        ),
    )


def store(pointer: Pointer, number: Number) -> None:
    builder = pointer.raw.builder
    value = builder.value(number).llvm
    llvmlite_private.store_atomic(builder.ir_builder, value, pointer.raw.llvm, "release", 8)


def fetch_add(pointer: Pointer, number: Number) -> Value:
    builder = pointer.raw.builder
    value = builder.value(number).llvm
    return builder.effect(
        INT64,
        1,
        lambda ir_builder: ir_builder.atomic_rmw("add", pointer.raw.llvm, value, "acq_rel"),
    )


def replace(pointer: Pointer, expected: Number, number: Number) -> Value:
    """Write `number` if the word holds `expected`, and say whether it did."""
    builder = pointer.raw.builder
    old, new = builder.value(expected).llvm, builder.value(number).llvm
    return builder.effect(
        BOOL,
        1,
        lambda ir_builder: ir_builder.extract_value(
            ir_builder.cmpxchg(pointer.raw.llvm, old, new, "acq_rel", "acquire"), 1
        ),
    )

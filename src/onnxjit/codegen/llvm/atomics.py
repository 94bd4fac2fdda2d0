"""Operations on int64 cells that threads share. Reads acquire, and writes release."""

from __future__ import annotations

from onnxjit.base import llvmlite_private
from onnxjit.base.dtypes import BOOL, INT64
from onnxjit.codegen.llvm.values import Number, Pointer, Value, llvm_type


def load(cell: Pointer) -> Value:
    return cell.raw.builder.effect(
        INT64, 1, lambda code: code.load_atomic(cell.raw.llvm, "acquire", 8, typ=llvm_type(INT64))
    )


def store(cell: Pointer, number: Number) -> None:
    builder = cell.raw.builder
    value = builder.value(number).llvm
    llvmlite_private.store_atomic(builder.code, value, cell.raw.llvm, "release", 8)


def fetch_add(cell: Pointer, number: Number) -> Value:
    builder = cell.raw.builder
    value = builder.value(number).llvm
    return builder.effect(
        INT64, 1, lambda code: code.atomic_rmw("add", cell.raw.llvm, value, "acq_rel")
    )


def replace(cell: Pointer, expected: Number, number: Number) -> Value:
    """Write `number` if the cell holds `expected`, and say whether it did."""
    builder = cell.raw.builder
    old, new = builder.value(expected).llvm, builder.value(number).llvm
    return builder.effect(
        BOOL,
        1,
        lambda code: code.extract_value(
            code.cmpxchg(cell.raw.llvm, old, new, "acq_rel", "acquire"), 1
        ),
    )

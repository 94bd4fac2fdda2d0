"""Work across the lanes of vectors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir

from onnxjit.base.dtypes import INT64
from onnxjit.codegen.llvm.values import Number, Value, llvm_type


def fold_lanes(vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """Combine all lanes into a scalar, by halves."""
    while vector.lanes > 2:
        half = vector.lanes // 2
        vector = combine(vector.shuffle([*range(half)]), vector.shuffle([*range(half, 2 * half)]))
    return combine(vector.lane(0), vector.lane(1)) if vector.lanes == 2 else vector


def _swap_blocks(a: Value, b: Value, block: int) -> tuple[Value, Value]:
    """Exchange the odd blocks of `block` lanes in `a` with the even ones in `b`."""
    low = [lane + a.lanes - block if lane & block else lane for lane in range(a.lanes)]
    return a.shuffle(low, b), a.shuffle([lane + block for lane in low], b)


def transpose(rows: Sequence[Value]) -> list[Value]:
    """Transpose as many vectors as each has lanes, by swapping ever smaller blocks."""
    rows, lanes = list(rows), len(rows)
    block = lanes // 2
    while block:
        for upper in (number for number in range(lanes) if not number & block):
            rows[upper], rows[upper + block] = _swap_blocks(rows[upper], rows[upper + block], block)
        block //= 2
    return rows


def sum_each(rows: Sequence[Value]) -> Value:
    """A vector of the sums of as many vectors as each has lanes."""
    while (half := len(rows) // 2) > 0:
        pairs = (_swap_blocks(rows[number], rows[number + half], half) for number in range(half))
        rows = [low + high for low, high in pairs]
    return rows[0]


def shift_up(vector: Value, count: int, fill: Number) -> Value:
    """Move each element `count` lanes higher, and fill the lanes that this leaves."""
    lanes = vector.lanes
    if count >= lanes:
        return vector.like(fill)
    return vector.like(fill).shuffle([*range(lanes - count, 2 * lanes - count)], vector)


def mask_bits(mask: Value) -> Value:
    """An int64 with one bit for each lane of a bool, the first lane lowest."""
    if mask.lanes == 1:
        return mask.convert(INT64)

    def make(ir_builder: Any) -> Any:
        return ir_builder.zext(
            ir_builder.bitcast(mask.llvm, ir.IntType(mask.lanes)), llvm_type(INT64)
        )

    return mask.builder.pure("mask_bits", (mask,), INT64, 1, make)

"""The arithmetic of the primitives that work along rows. Each device brings its own `Reducer`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from onnxjit.base.dtypes import INT32, DType
from onnxjit.codegen.llvm.values import Value
from onnxjit.codegen.loops import expressions
from onnxjit.codegen.loops.emitter import ExprEmitter
from onnxjit.codegen.loops.expressions import Access, Expr, ExprBuilder, Result
from onnxjit.codegen.math import elementwise, vecmath
from onnxjit.ir import dims
from onnxjit.ir.dims import Dim
from onnxjit.ir.primitives import reductions
from onnxjit.ir.tensor import Primitive, Tensor
from onnxjit.passes.schedule.layout import fresh_index

Reader = Callable[[ExprEmitter], Value]
Combine = Callable[[Value, Value], Value]


class Memory(Protocol):
    def passes(self, reader: Reader) -> tuple[Reader, Reader]:
        """How one pass over a row reads its elements, and how the later ones get them again."""


class Reducer(Protocol):
    length: Dim

    def each(self, passes: int = 1) -> Iterator[ExprEmitter]: ...

    def elements(self, row: ExprEmitter) -> Iterator[ExprEmitter]: ...

    def result_position(self, row: ExprEmitter) -> ExprEmitter: ...

    def fold(
        self,
        row: ExprEmitter,
        combine: str,
        dtype: DType,
        element: Reader,
        function: Combine | None = None,
    ) -> Value:
        """Combine `element` over a row with a primitive, or with a cheaper `function` like it."""

    def keep(self, dtype: DType) -> Memory: ...


def reduction_exprs(
    lowering: ExprBuilder, axes: Sequence[int]
) -> tuple[Sequence[Dim], Expr, Result]:
    """An index of the anchor's operand, the element there, and the result that it goes into."""
    anchor = lowering.kernel.anchor
    assert anchor is not None
    [x] = anchor.inputs
    index = fresh_index(x.shape)
    kept = [entry for axis, entry in enumerate(index) if axis not in axes]
    element = lowering.read(x, index)
    return index, element, lowering.result(index if anchor.rank == x.rank else kept)


def main_offset(element: Expr) -> Dim:
    """The offset of the read that most axes move."""
    accesses = [term for term in expressions.walk([element]) if isinstance(term, Access)]
    return max((a.offset for a in accesses), key=lambda o: len(dims.symbols(o)), default=0)


def _reduce(rows: Reducer, anchor: Tensor, element: Expr, result: Result) -> None:
    for row in rows.each():
        total = rows.fold(row, anchor.attrs["combine"], anchor.dtype, lambda at: at.value(element))
        rows.result_position(row).write(result, total)


def _softmax(rows: Reducer, anchor: Tensor, element: Expr, result: Result) -> None:
    dtype, kept = anchor.dtype, rows.keep(anchor.dtype)
    first, again = kept.passes(lambda at: at.value(element))
    for row in rows.each(passes=8):
        # The maximum may pass over a NaN, since the sum does not.
        top = rows.fold(row, "maximum", dtype, first, Value.max)
        weigh, weight = kept.passes(lambda at: vecmath.exp_not_positive(again(at) - top))
        scale = 1 / rows.fold(row, "add", dtype, weigh)
        for position in rows.elements(row):
            position.write(result, weight(position) * scale)


def _passes(rows: Reducer, element: Expr) -> tuple[Reader, Reader]:
    """What took computing is kept."""
    if isinstance(element, Access):
        return (lambda at: at.value(element),) * 2
    return rows.keep(element.dtype).passes(lambda at: at.value(element))


def _log_softmax(rows: Reducer, anchor: Tensor, element: Expr, result: Result) -> None:
    dtype = anchor.dtype
    first, again = _passes(rows, element)
    for row in rows.each(passes=8):
        top = rows.fold(row, "maximum", dtype, first, Value.max)
        # Terms of exactly 1 are counted apart, as in `reductions.log_sum_exp`.
        ones = rows.fold(row, "add", INT32, lambda at: again(at).equals(top))
        rest = rows.fold(row, "add", dtype, lambda at: _exp_below_one(again(at) - top))
        logarithm = vecmath.log1p(rest + (ones - 1).convert(dtype))
        for position in rows.elements(row):
            position.write(result, again(position) - top - logarithm)


def _exp_below_one(x: Value) -> Value:
    return x.equals(0).select(0, vecmath.exp_not_positive(x))


def _normalize(rows: Reducer, anchor: Tensor, element: Expr, result: Result) -> None:
    dtype, attrs = anchor.dtype, anchor.attrs
    first, again = _passes(rows, element)

    def mean(row: ExprEmitter, function: Reader) -> Value:
        return rows.fold(row, "add", dtype, function) / row.builder.value(rows.length, dtype)

    for row in rows.each(passes=2):
        if attrs["center"]:
            center = mean(row, first)
            variance = mean(row, lambda at: _square(again(at) - center))
        else:
            variance = mean(row, lambda at: _square(first(at)))
        scale = 1 / (variance + attrs["epsilon"]).intrinsic("sqrt")
        for position in rows.elements(row):
            value = again(position) - center if attrs["center"] else again(position)
            position.write(result, value * scale)


def _square(x: Value) -> Value:
    return x * x


FORMULAS: dict[Primitive, Callable[[Reducer, Tensor, Expr, Result], None]] = {
    reductions.REDUCE: _reduce,
    reductions.SOFTMAX: _softmax,
    reductions.LOG_SOFTMAX: _log_softmax,
    reductions.NORMALIZE: _normalize,
}


def _log_add_exp(a: Value, b: Value) -> Value:
    # Equal infinities would give NaN for their distance.
    distance = a.equals(b).select(0, abs(a - b))
    return a.max(b) + vecmath.log1p(vecmath.exp_not_positive(-distance))


# Each with its identity. Unlike 0.0, adding -0.0 keeps the sign of a zero.
SCANS: dict[str, tuple[Combine, float]] = {
    "add": (elementwise.OPERATIONS["add"], -0.0),
    "multiply": (elementwise.OPERATIONS["multiply"], 1),
    "logaddexp": (_log_add_exp, -math.inf),
}


def may_regroup(scan: Tensor) -> bool:
    """Regrouped, a product of floats could overflow where no running total does."""
    return not (scan.attrs["combine"] == "multiply" and scan.dtype.is_float)

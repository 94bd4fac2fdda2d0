"""The arithmetic of the primitives that reduce. Each device brings its own `Reducer`.

A *reduction* is one set of elements that are combined, such as one row of a softmax.
"""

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
from onnxjit.ir.indexing import fresh_index
from onnxjit.ir.primitives import reductions
from onnxjit.ir.tensor import Primitive, Tensor

Reader = Callable[[ExprEmitter], Value]
Combine = Callable[[Value, Value], Value]


class ElementCache(Protocol):
    def passes(self, reader: Reader) -> tuple[Reader, Reader]:
        """How one pass over a reduction reads its elements, and how later ones get them again."""


class Reducer(Protocol):
    length: Dim  # The number of elements in a reduction.

    def each(self, passes: int = 1) -> Iterator[ExprEmitter]:
        """Loop over the reductions. Each costs about as much as `passes` plain sums."""

    def elements(self, reduction: ExprEmitter) -> Iterator[ExprEmitter]:
        """Loop over the elements of one reduction."""

    def result_emitter(self, reduction: ExprEmitter) -> ExprEmitter:
        """The emitter that writes the one result of a reduction."""

    def fold(
        self,
        reduction: ExprEmitter,
        combine: str,
        dtype: DType,
        element: Reader,
        function: Combine | None = None,
    ) -> Value:
        """Combine every `element` with a primitive, or with a cheaper `function` like it."""

    def keep(self, dtype: DType) -> ElementCache: ...


def reduction_exprs(
    expr_builder: ExprBuilder, axes: Sequence[int]
) -> tuple[Sequence[Dim], Expr, Result]:
    """An index of the anchor's operand, the element there, and the result that it goes into."""
    anchor = expr_builder.kernel.anchor
    assert anchor is not None
    [x] = anchor.inputs
    index = fresh_index(x.shape)
    kept = [entry for axis, entry in enumerate(index) if axis not in axes]
    element = expr_builder.read(x, index)
    return index, element, expr_builder.result(index if anchor.rank == x.rank else kept)


def main_offset(element: Expr) -> Dim:
    """The offset of the read that most axes move."""
    accesses = [expr for expr in expressions.walk([element]) if isinstance(expr, Access)]
    return max((a.offset for a in accesses), key=lambda o: len(dims.symbols(o)), default=0)


def _reduce(reducer: Reducer, anchor: Tensor, element: Expr, result: Result) -> None:
    for reduction in reducer.each():
        reduced = reducer.fold(
            reduction, anchor.attrs["combine"], anchor.dtype, lambda at: at.value(element)
        )
        reducer.result_emitter(reduction).write(result, reduced)


def _softmax(reducer: Reducer, anchor: Tensor, element: Expr, result: Result) -> None:
    dtype, kept = anchor.dtype, reducer.keep(anchor.dtype)
    first, again = kept.passes(lambda at: at.value(element))
    for reduction in reducer.each(passes=8):
        # The maximum may pass over a NaN, since the sum does not.
        maximum = reducer.fold(reduction, "maximum", dtype, first, Value.max)
        weigh, weight = kept.passes(lambda at: vecmath.exp_not_positive(again(at) - maximum))
        scale = 1 / reducer.fold(reduction, "add", dtype, weigh)
        for at in reducer.elements(reduction):
            at.write(result, weight(at) * scale)


def _passes(reducer: Reducer, element: Expr) -> tuple[Reader, Reader]:
    """A computed element is cached between passes, and one in memory is read again."""
    if isinstance(element, Access):
        return (lambda at: at.value(element),) * 2
    return reducer.keep(element.dtype).passes(lambda at: at.value(element))


def _log_softmax(reducer: Reducer, anchor: Tensor, element: Expr, result: Result) -> None:
    dtype = anchor.dtype
    first, again = _passes(reducer, element)
    for reduction in reducer.each(passes=8):
        maximum = reducer.fold(reduction, "maximum", dtype, first, Value.max)
        # Terms of exactly 1 are counted apart, as in `reductions.log_sum_exp`.
        ones = reducer.fold(reduction, "add", INT32, lambda at: again(at).equals(maximum))
        rest = reducer.fold(reduction, "add", dtype, lambda at: _exp_below_one(again(at) - maximum))
        logarithm = vecmath.log1p(rest + (ones - 1).convert(dtype))
        for at in reducer.elements(reduction):
            at.write(result, again(at) - maximum - logarithm)


def _exp_below_one(x: Value) -> Value:
    return x.equals(0).select(0, vecmath.exp_not_positive(x))


def _normalize(reducer: Reducer, anchor: Tensor, element: Expr, result: Result) -> None:
    dtype, attrs = anchor.dtype, anchor.attrs
    first, again = _passes(reducer, element)

    def mean(reduction: ExprEmitter, function: Reader) -> Value:
        return reducer.fold(reduction, "add", dtype, function) / reduction.builder.value(
            reducer.length, dtype
        )

    for reduction in reducer.each(passes=2):
        if attrs["center"]:
            center = mean(reduction, first)
            variance = mean(reduction, lambda at: _square(again(at) - center))
        else:
            variance = mean(reduction, lambda at: _square(first(at)))
        scale = 1 / (variance + attrs["epsilon"]).intrinsic("sqrt")
        for at in reducer.elements(reduction):
            value = again(at) - center if attrs["center"] else again(at)
            at.write(result, value * scale)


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

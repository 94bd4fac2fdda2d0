"""How `arg_reduce` and `top_k` order elements, on every device."""

from __future__ import annotations

from onnxjit.base.dtypes import INT32, INT64, DType
from onnxjit.codegen.llvm.values import Value
from onnxjit.codegen.loops.emitter import ExprEmitter
from onnxjit.codegen.loops.expressions import Expr, Result
from onnxjit.codegen.loops.reductions import Reducer
from onnxjit.ir import Tensor, dims
from onnxjit.ir.dims import Dim

# The processor's own minimum and maximum, which pass over a NaN in the new element.
PAST_NAN = {"maximum": Value.max, "minimum": Value.min}


def position_type(length: Dim) -> DType:
    return INT32 if dims.known_at_most(length, int(INT32.highest)) else INT64


def sort_key(x: Value, key_type: DType) -> Value:
    """A signed integer that is ordered as `top_k` orders `x`."""
    if x.dtype.is_float:
        bits = x.as_bits()
        magnitude = bits & key_type.highest
        return x.not_equals(x).select(key_type.highest, (bits < 0).select(-magnitude, magnitude))
    if x.dtype.is_signed or x.dtype.bits < key_type.bits:
        return x.convert(key_type)
    return x.bitcast(key_type) ^ key_type.lowest


def find_extreme(
    reducer: Reducer, anchor: Tensor, element: Expr, position: Expr, result: Result
) -> None:
    """Find the extreme value, and then its `position`. Neither pass waits on a comparison."""
    index_type = position_type(reducer.length)
    combine = "maximum" if anchor.attrs["largest"] else "minimum"
    # The search is for the least of these marks. NaN sets the sign, and so comes before any number.
    sign, flip = index_type.lowest, index_type.highest if anchor.attrs["last"] else 0
    for reduction in reducer.each(passes=3):
        extreme = reducer.fold(
            reduction, combine, element.dtype, lambda at: at.value(element), PAST_NAN[combine]
        )

        def mark(at: ExprEmitter) -> Value:
            value, number = at.value(element), at.value(position).convert(index_type) ^ flip
            if_number = value.equals(extreme).select(number, index_type.highest)
            return value.not_equals(value).select(number | sign, if_number)

        found = (reducer.fold(reduction, "minimum", index_type, mark) & index_type.highest) ^ flip
        reducer.result_emitter(reduction).write(result, found.convert(INT64))

"""The code of each element-wise primitive. `ir.primitives.elementwise` states their meanings."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

from onnxjit.base.dtypes import BOOL, DType
from onnxjit.codegen.llvm.values import Value
from onnxjit.codegen.math import casts, vecmath
from onnxjit.ir.primitives import casts as ir_casts
from onnxjit.ir.tensor import Primitive


def emit(op: Primitive, dtype: DType, operands: Sequence[Value]) -> Value:
    if op is ir_casts.CAST:
        return casts.cast(operands[0], dtype)
    if op is ir_casts.BITCAST:
        return operands[0].bitcast(dtype)
    if op.name != "where" and len({operand.dtype for operand in operands}) == 1:
        operands = operands[0].builder.alike(*operands)
    return (OPERATIONS.get(op.name) or getattr(vecmath, op.name))(*operands)


def _extreme(pick: Callable[[Value, Value], Value]) -> Callable[[Value, Value], Value]:
    def emit_extreme(a: Value, b: Value) -> Value:
        if a.literal is not None:
            a, b = b, a
        # `pick` keeps a NaN on the left; one on the right needs a test of its own.
        if not a.dtype.is_float or (b.literal is not None and b.literal == b.literal):
            return pick(a, b)
        return b.not_equals(b).select(b, pick(a, b))

    return emit_extreme


def _shift(a: Value, count: Value, *, left: bool) -> Value:
    last = a.dtype.bits - 1
    unsigned = count.as_bits(signed=False)
    limited = unsigned.min(last).bitcast(a.dtype)
    if a.dtype.is_signed and not left:
        return a >> limited
    return (unsigned > last).select(0, a << limited if left else a >> limited)


def _rounding(name: str) -> Callable[[Value], Value]:
    return lambda x: x.intrinsic(name) if x.dtype.is_float else x


OPERATIONS: dict[str, Callable[..., Value]] = {
    "add": lambda a, b: a | b if a.dtype is BOOL else a + b,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "minimum": _extreme(Value.min),
    "maximum": _extreme(Value.max),
    "negate": operator.neg,
    "abs": abs,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "shift_left": lambda a, count: _shift(a, count, left=True),
    "shift_right": lambda a, count: _shift(a, count, left=False),
    "equal": Value.equals,
    "less": operator.lt,
    "less_equal": operator.le,
    "where": Value.select,
    "floor": _rounding("floor"),
    "ceil": _rounding("ceil"),
    "round": _rounding("roundeven"),
    "sqrt": lambda x: x.intrinsic("sqrt"),
}

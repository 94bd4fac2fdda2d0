"""Element-wise primitives, each with its meaning in NumPy.

Arithmetic takes bool, the integers of 8 to 64 bits, float32 and float64. Integers wrap, and no
operation traps: dividing an integer by zero gives 0, so guard it with `require` where that matters.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxjit.base.dtypes import BOOL, INT64, STRING, Array, DType
from onnxjit.base.errors import InvalidArgument, InvalidGraph, OnnxJitError, Unsupported
from onnxjit.ir.dims import Dim, hint
from onnxjit.ir.primitives import leaves, views
from onnxjit.ir.tensor import Operand, Primitive, Role, Tensor, node

BY_NAME: dict[str, Primitive] = {}


def _scalar(name: str, function: Callable[..., Any]) -> Primitive:
    BY_NAME[name] = Primitive(name, Role.SCALAR, lambda _, *arrays: function(*arrays))
    return BY_NAME[name]


def _divide(a: Array, b: Array) -> Array:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _power(a: Array, b: Array) -> Array:
    if a.dtype.kind == "f":
        return np.power(a, b)
    return np.where((b < 0) & (np.abs(a) != 1), 0, np.power(a, np.where(b < 0, b & 1, b)))


def _in_double(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    return lambda x: function(x.astype(np.float64))


_erfc = np.vectorize(math.erfc, otypes=[np.float64])


def _sigmoid(x: Array) -> Array:
    return np.exp(np.minimum(x, 0)) / (1 + np.exp(-np.abs(x)))


ADD = _scalar("add", np.add)
SUBTRACT = _scalar("subtract", np.subtract)
MULTIPLY = _scalar("multiply", np.multiply)
DIVIDE = _scalar("divide", _divide)  # Integers round toward zero.
# Exact, with the sign of the dividend.
REMAINDER = _scalar("remainder", np.fmod)
# For integers, a negative power rounds toward zero.
POWER = _scalar("power", _power)
MINIMUM = _scalar("minimum", np.minimum)  # NaN wins, as it does in `maximum`.
MAXIMUM = _scalar("maximum", np.maximum)
NEGATE = _scalar("negate", np.negative)
ABS = _scalar("abs", np.abs)
AND = _scalar("and", np.bitwise_and)
OR = _scalar("or", np.bitwise_or)
XOR = _scalar("xor", np.bitwise_xor)
NOT = _scalar("not", np.invert)
# A count that is negative or too large shifts every bit out.
SHIFT_LEFT = _scalar("shift_left", np.left_shift)
SHIFT_RIGHT = _scalar("shift_right", np.right_shift)
EQUAL = _scalar("equal", np.equal)
LESS = _scalar("less", np.less)
LESS_EQUAL = _scalar("less_equal", np.less_equal)
WHERE = _scalar("where", np.where)
FLOOR = _scalar("floor", np.floor)
CEIL = _scalar("ceil", np.ceil)
ROUND = _scalar("round", np.rint)  # Ties go to the even neighbour.
SQRT = _scalar("sqrt", np.sqrt)
EXP = _scalar("exp", np.exp)
LOG = _scalar("log", np.log)
EXPM1 = _scalar("expm1", np.expm1)
LOG1P = _scalar("log1p", np.log1p)
ATAN = _scalar("atan", np.arctan)
TANH = _scalar("tanh", np.tanh)
SIN = _scalar("sin", np.sin)
COS = _scalar("cos", np.cos)
ERF = _scalar("erf", np.vectorize(math.erf, otypes=[np.float64]))
SIGMOID = _scalar("sigmoid", _in_double(_sigmoid))
GELU = _scalar("gelu", _in_double(lambda x: 0.5 * x * _erfc(-x / math.sqrt(2))))
GELU_TANH = _scalar(
    "gelu_tanh",
    _in_double(lambda x: x * _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x))),
)

COMPARISONS = (EQUAL, LESS, LESS_EQUAL)
BITWISE = frozenset({AND, OR, XOR, NOT, SHIFT_LEFT, SHIFT_RIGHT})
FLOAT_FUNCTIONS = frozenset(
    {SQRT, EXP, LOG, EXPM1, LOG1P, ATAN, TANH, SIN, COS, ERF, SIGMOID, GELU, GELU_TANH}
)
UNARY = FLOAT_FUNCTIONS | {NEGATE, ABS, NOT, FLOOR, CEIL, ROUND}
BINARY = frozenset(BY_NAME.values()) - UNARY - {WHERE}


def is_defined_on(op: Primitive, dtype: DType) -> bool:
    if not dtype.has_arithmetic:
        return op is EQUAL and dtype is STRING
    return op not in (BITWISE if dtype.is_float else FLOAT_FUNCTIONS)


def _of_one_type(operands: tuple[Operand, ...]) -> list[Tensor]:
    dtype = next((x.dtype for x in operands if isinstance(x, Tensor)), INT64)
    tensors = [leaves.as_tensor(operand, dtype) for operand in operands]
    if any(x.dtype is not dtype for x in tensors):
        raise InvalidGraph(f"{' and '.join(map(str, tensors))} must have the same element type")
    return tensors


def _broadcast_together(tensors: list[Tensor]) -> list[Tensor]:
    if all(x.shape == tensors[0].shape for x in tensors):
        return tensors
    shape = views.broadcast_shapes(*(x.shape for x in tensors))
    return [x.broadcast(shape) for x in tensors]


def apply(op: Primitive, *operands: Operand) -> Tensor:
    tensors = _broadcast_together(_of_one_type(operands))
    dtype = tensors[0].dtype
    if not is_defined_on(op, dtype):
        raise Unsupported(f"{op} is not defined on {dtype}")
    return node(op, tensors, BOOL if op in COMPARISONS else dtype, tensors[0].shape)


def apply_named(name: str, *operands: Operand) -> Tensor:
    return apply(BY_NAME[name], *operands)


def remainder(dividend: Operand, divisor: Operand) -> Tensor:
    """The exact remainder, with the sign of `dividend`, as C's `fmod`. An integer by 0 gives 0."""
    return apply(REMAINDER, dividend, divisor)


def power(base: Operand, exponent: Operand) -> Tensor:
    """`base` to the power `exponent`. For integers, a negative power rounds toward zero."""
    return apply(POWER, base, exponent)


def equal(a: Operand, b: Operand) -> Tensor:
    """A bool tensor that says where the elements are equal. NaN equals nothing."""
    return apply(EQUAL, a, b)


def minimum(a: Operand, b: Operand) -> Tensor:
    """The smaller of each pair of elements, or NaN if either is."""
    return apply(MINIMUM, a, b)


def maximum(a: Operand, b: Operand) -> Tensor:
    """The larger of each pair of elements, or NaN if either is."""
    return apply(MAXIMUM, a, b)


def floor(x: Operand) -> Tensor:
    """Round each element down to a whole number, in the same type."""
    return apply(FLOOR, x)


def ceil(x: Operand) -> Tensor:
    """Round each element up to a whole number, in the same type."""
    return apply(CEIL, x)


def round_even(x: Operand) -> Tensor:
    """Round each element to the nearest whole number, and a tie to the even one."""
    return apply(ROUND, x)


def sqrt(x: Operand) -> Tensor:
    """The square root of each float. A negative one gives NaN."""
    return apply(SQRT, x)


def exp(x: Operand) -> Tensor:
    """e to the power of each float."""
    return apply(EXP, x)


def expm1(x: Operand) -> Tensor:
    """`exp(x) - 1` of each float, accurate also near zero."""
    return apply(EXPM1, x)


def log(x: Operand) -> Tensor:
    """The natural logarithm of each float. Zero gives minus infinity, and a negative one NaN."""
    return apply(LOG, x)


def log1p(x: Operand) -> Tensor:
    """`log(1 + x)` of each float, accurate also near zero."""
    return apply(LOG1P, x)


def sin(x: Operand) -> Tensor:
    """The sine of each float, which is in radians."""
    return apply(SIN, x)


def cos(x: Operand) -> Tensor:
    """The cosine of each float, which is in radians."""
    return apply(COS, x)


def atan(x: Operand) -> Tensor:
    """The inverse tangent of each float, in radians from -pi/2 to pi/2."""
    return apply(ATAN, x)


def tanh(x: Operand) -> Tensor:
    """The hyperbolic tangent of each float."""
    return apply(TANH, x)


def erf(x: Operand) -> Tensor:
    """The error function of each float."""
    return apply(ERF, x)


def sigmoid(x: Operand) -> Tensor:
    """`1 / (1 + exp(-x))` of each float, without overflow."""
    return apply(SIGMOID, x)


def gelu(x: Operand) -> Tensor:
    """`x * (1 + erf(x / sqrt(2))) / 2` of each float."""
    return apply(GELU, x)


def gelu_tanh(x: Operand) -> Tensor:
    """`x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x**3))) / 2` of each float."""
    return apply(GELU_TANH, x)


def where(condition: Tensor, chosen: Operand, otherwise: Operand) -> Tensor:
    """`chosen` where the bool `condition` holds, and `otherwise` elsewhere. All three broadcast.

    The choices may have any one type. If neither is a tensor, that is int64.
    """
    if condition.dtype is not BOOL:
        raise InvalidGraph(f"the condition must be bool, not {condition}")
    tensors = _broadcast_together([condition, *_of_one_type((chosen, otherwise))])
    return node(WHERE, tensors, tensors[1].dtype, tensors[1].shape)


def is_nan(x: Tensor) -> Tensor:
    """A bool tensor that says which elements are NaN."""
    return ~equal(x, x)


def clip(x: Tensor, low: Operand, high: Operand) -> Tensor:
    """Limit each element to `[low, high]`. NaN stays NaN, and `high` wins if it is the lower."""
    return minimum(maximum(x, low), high)


@dataclass(frozen=True)
class Check:
    """The error that a run raises when a `require` fails."""

    error: type[OnnxJitError]
    """The class of the exception."""
    message: str
    """Its text. `{value}` stands for an element that failed, and `{limit}` for `require`'s."""

    def failure(self, value: int, limit: int) -> OnnxJitError:
        """The exception for this element and limit."""
        return self.error(self.message.format(value=value, limit=limit))


def _evaluate_require(tensor: Tensor, x: Array, holds: Array) -> Array:
    if not holds.all():
        raise tensor.attrs["check"].failure(x[~holds].flat[0], hint(tensor.attrs["limit"]))
    return x


REQUIRE = Primitive("require", Role.SCALAR, _evaluate_require)


def require(x: Tensor, holds: Tensor, check: Check, limit: Dim = 0) -> Tensor:
    """Pass the integers `x` through, and fail the run with `check` if `holds` is false for one.

    The kernel that finds the failure still finishes, so what uses the result must stay in bounds.
    """
    tensors = _broadcast_together([x, holds])
    return node(REQUIRE, tensors, x.dtype, tensors[0].shape, check=check, limit=limit)


INDEX_IN_RANGE = Check(InvalidArgument, "the index {value} is outside an axis of size {limit}")


def check_index(positions: Tensor, size: Dim) -> Tensor:
    """`positions` as int64, with negative ones counted from the end of an axis of `size`.

    The run raises `InvalidArgument` for one outside `[-size, size)`.
    """
    positions = positions.cast(INT64)
    inside = (positions >= -size) & (positions < size)
    positions = require(positions, inside, INDEX_IN_RANGE, size)
    return where(positions < 0, positions + size, positions)

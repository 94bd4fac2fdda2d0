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

from onnxjit.base.dtypes import BOOL, INT64, STRING, Array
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


ADD: Primitive = _scalar("add", np.add)
SUBTRACT: Primitive = _scalar("subtract", np.subtract)
MULTIPLY: Primitive = _scalar("multiply", np.multiply)
DIVIDE: Primitive = _scalar("divide", _divide)  # Integers round toward zero.
# Exact, with the sign of the dividend.
REMAINDER: Primitive = _scalar("remainder", np.fmod)
# For integers, a negative power rounds toward zero.
POWER: Primitive = _scalar("power", _power)
MINIMUM: Primitive = _scalar("minimum", np.minimum)  # NaN wins, as it does in `maximum`.
MAXIMUM: Primitive = _scalar("maximum", np.maximum)
NEGATE: Primitive = _scalar("negate", np.negative)
ABS: Primitive = _scalar("abs", np.abs)
AND: Primitive = _scalar("and", np.bitwise_and)
OR: Primitive = _scalar("or", np.bitwise_or)
XOR: Primitive = _scalar("xor", np.bitwise_xor)
NOT: Primitive = _scalar("not", np.invert)
# A count that is negative or too large shifts every bit out.
SHIFT_LEFT: Primitive = _scalar("shift_left", np.left_shift)
SHIFT_RIGHT: Primitive = _scalar("shift_right", np.right_shift)
EQUAL: Primitive = _scalar("equal", np.equal)
LESS: Primitive = _scalar("less", np.less)
LESS_EQUAL: Primitive = _scalar("less_equal", np.less_equal)
WHERE: Primitive = _scalar("where", np.where)
FLOOR: Primitive = _scalar("floor", np.floor)
CEIL: Primitive = _scalar("ceil", np.ceil)
ROUND: Primitive = _scalar("round", np.rint)  # Ties go to the even neighbour.
SQRT: Primitive = _scalar("sqrt", np.sqrt)
EXP: Primitive = _scalar("exp", np.exp)
LOG: Primitive = _scalar("log", np.log)
EXPM1 = _scalar("expm1", np.expm1)
LOG1P = _scalar("log1p", np.log1p)
ATAN: Primitive = _scalar("atan", np.arctan)
TANH: Primitive = _scalar("tanh", np.tanh)
SIN: Primitive = _scalar("sin", np.sin)
COS: Primitive = _scalar("cos", np.cos)
ERF: Primitive = _scalar("erf", np.vectorize(math.erf, otypes=[np.float64]))
SIGMOID: Primitive = _scalar("sigmoid", _in_double(_sigmoid))
GELU: Primitive = _scalar("gelu", _in_double(lambda x: 0.5 * x * _erfc(-x / math.sqrt(2))))
GELU_TANH: Primitive = _scalar(
    "gelu_tanh",
    _in_double(lambda x: x * _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x))),
)

COMPARISONS = (EQUAL, LESS, LESS_EQUAL)


def _of_one_type(operands: tuple[Operand, ...]) -> list[Tensor]:
    dtype = next((x.dtype for x in operands if isinstance(x, Tensor)), INT64)
    tensors = [leaves.as_tensor(operand, dtype) for operand in operands]
    if any(x.dtype is not dtype for x in tensors):
        raise InvalidGraph(f"{' and '.join(map(str, tensors))} must have the same element type")
    return tensors


def _broadcast_together(tensors: list[Tensor]) -> list[Tensor]:
    shape = views.broadcast_shapes(*(x.shape for x in tensors))
    return [x.broadcast(shape) for x in tensors]


def apply(op: Primitive, *operands: Operand) -> Tensor:
    tensors = _broadcast_together(_of_one_type(operands))
    dtype = tensors[0].dtype
    if not dtype.has_arithmetic and (op, dtype) != (EQUAL, STRING):
        raise Unsupported(f"{op} is not defined on {dtype}")
    return node(op, tensors, BOOL if op in COMPARISONS else dtype, tensors[0].shape)


def function(op: Primitive) -> Callable[..., Tensor]:
    return lambda *operands: apply(op, *operands)


remainder, power, equal = function(REMAINDER), function(POWER), function(EQUAL)
minimum, maximum = function(MINIMUM), function(MAXIMUM)
floor, ceil, round_even, sqrt = function(FLOOR), function(CEIL), function(ROUND), function(SQRT)
exp, log, tanh, erf = function(EXP), function(LOG), function(TANH), function(ERF)
sin, cos, sigmoid = function(SIN), function(COS), function(SIGMOID)
expm1, log1p, atan = function(EXPM1), function(LOG1P), function(ATAN)
gelu, gelu_tanh = function(GELU), function(GELU_TANH)


def where(condition: Tensor, chosen: Operand, otherwise: Operand) -> Tensor:
    """Select elements of any type. At least one choice should be a tensor, to give the type."""
    if condition.dtype is not BOOL:
        raise InvalidGraph(f"the condition must be bool, not {condition}")
    tensors = _broadcast_together([condition, *_of_one_type((chosen, otherwise))])
    return node(WHERE, tensors, tensors[1].dtype, tensors[1].shape)


def is_nan(x: Tensor) -> Tensor:
    return ~equal(x, x)


def clip(x: Tensor, low: Operand, high: Operand) -> Tensor:
    return minimum(maximum(x, low), high)


@dataclass(frozen=True)
class Check:
    """The error of a failed `require`. The message may mention {value} and {limit}."""

    error: type[OnnxJitError]
    message: str

    def failure(self, value: int, limit: int) -> OnnxJitError:
        return self.error(self.message.format(value=value, limit=limit))


def _evaluate_require(tensor: Tensor, x: Array, holds: Array) -> Array:
    if not holds.all():
        raise tensor.attrs["check"].failure(x[~holds].flat[0], hint(tensor.attrs["limit"]))
    return x


REQUIRE: Primitive = Primitive("require", Role.SCALAR, _evaluate_require)


def require(x: Tensor, holds: Tensor, check: Check, limit: Dim = 0) -> Tensor:
    """Pass the integers `x` through, and fail the run if `holds` is false for one of them.

    The kernel that finds the failure still finishes, so what uses the result must stay in bounds.
    """
    tensors = _broadcast_together([x, holds])
    return node(REQUIRE, tensors, x.dtype, tensors[0].shape, check=check, limit=limit)


INDEX_IN_RANGE = Check(InvalidArgument, "the index {value} is outside an axis of size {limit}")


def check_index(positions: Tensor, size: Dim) -> Tensor:
    """Count negative positions from the end, and fail the run for one outside [-size, size)."""
    positions = positions.cast(INT64)
    inside = (positions >= -size) & (positions < size)
    positions = require(positions, inside, INDEX_IN_RANGE, size)
    return where(positions < 0, positions + size, positions)

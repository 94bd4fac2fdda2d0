"""Element-wise arithmetic, comparisons and logic."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import reduce

import numpy as np

from onnxjit import ir
from onnxjit.base.dtypes import FLOAT32, FLOAT64, INT64, UINT64, Array, Kind
from onnxjit.base.errors import Fail, InvalidArgument, InvalidGraph
from onnxjit.frontend.registry import op
from onnxjit.ir import Check, Tensor
from onnxjit.ir.primitives import casts, views

Unary = Callable[[Tensor], Tensor]
Binary = Callable[[Tensor, Tensor], Tensor]

_NOT_ZERO = Check(InvalidArgument, "integer division by zero")
_MAX_FLOAT32 = float(np.finfo(np.float32).max)


def unary(name: str, since: int = 1) -> Callable[[Unary], Unary]:
    """Define an operator of one input and no attributes.

    `consumed_inputs`, here and wherever opset 1 has it, is a hint about memory with no meaning.
    """

    def register(function: Unary) -> Unary:
        @op(name, since)
        def apply(x: Tensor, *, consumed_inputs: object = None) -> Tensor:
            return function(x)

        return function

    return register


def binary(name: str, since: int = 1) -> Callable[[Binary], Binary]:
    """Define an operator of two inputs. Before opset 7, `axis` lines the second one up."""

    def register(function: Binary) -> Binary:
        @op(name, since)
        def apply(
            a: Tensor,
            b: Tensor,
            *,
            broadcast: int = 0,
            axis: int | None = None,
            consumed_inputs: object = None,
        ) -> Tensor:
            return function(a, line_up(b, a, axis) if broadcast and axis is not None else b)

        return function

    return register


def variadic(name: str, function: Callable[..., Tensor]) -> None:
    @op(name)
    def apply(first: Tensor, *others: Tensor, consumed_inputs: object = None) -> Tensor:
        return function(first, *others)


def line_up(x: Tensor, other: Tensor, axis: int) -> Tensor:
    """Broadcast `x` to `other`, with its first axis at `axis`."""
    trailing = other.rank - other.axis(axis) - x.rank
    if trailing < 0 and x.size != 1:
        raise Fail(f"cannot broadcast {x} to {other} from axis {axis}")
    return x.reshape((*x.shape, *(1,) * trailing)).broadcast(other.shape)


def known_values(x: Tensor) -> Array | None:
    """The values that occur in `x`, if it is a constant."""
    return views.base(x).array() if x.foldable else None


for _name, _since, _function in [
    ("Add", 1, operator.add),
    ("Sub", 1, operator.sub),
    ("Mul", 1, operator.mul),
    ("Equal", 1, ir.equal),
    ("Equal", 19, ir.equal),  # From here on, it has a `host_op` for strings.
    ("Less", 1, operator.lt),
    ("Greater", 1, operator.gt),
    ("LessOrEqual", 12, operator.le),
    ("GreaterOrEqual", 12, operator.ge),
    ("And", 1, operator.and_),
    ("Or", 1, operator.or_),
    ("Xor", 1, operator.xor),
    ("BitwiseAnd", 18, operator.and_),
    ("BitwiseOr", 18, operator.or_),
    ("BitwiseXor", 18, operator.xor),
]:
    binary(_name, _since)(_function)

unary("Neg")(operator.neg)
unary("Abs")(abs)
unary("Not")(operator.invert)
unary("BitwiseNot", 18)(operator.invert)
variadic("Sum", lambda *operands: reduce(operator.add, operands))
variadic("Mean", lambda *operands: reduce(operator.add, operands) / len(operands))
variadic("Min", lambda *operands: reduce(ir.minimum, operands))
variadic("Max", lambda *operands: reduce(ir.maximum, operands))


def _checked_divisor(b: Tensor) -> Tensor:
    if b.dtype.is_float or ((values := known_values(b)) is not None and values.all()):
        return b
    return ir.require(b, ~ir.equal(b, 0), _NOT_ZERO)


@binary("Div")
def divide(a: Tensor, b: Tensor) -> Tensor:
    return a / _checked_divisor(b)


@op("Mod", since=10)
def mod(a: Tensor, b: Tensor, *, version: int, fmod: int = 0) -> Tensor:
    if fmod not in (0, 1):
        raise InvalidGraph(f"fmod must be 0 or 1, not {fmod}")
    if a.dtype.is_float and not fmod and version < 28:
        raise InvalidGraph(f"before opset 28, {a} needs fmod=1")
    rest = ir.remainder(a, _checked_divisor(b))
    if fmod or a.dtype.kind is Kind.UNSIGNED:
        return rest
    if (values := known_values(b)) is not None and (values > 0).all():
        return ir.where(rest < 0, rest + b, abs(rest) if a.dtype.is_float else rest)
    floored = ir.where(ir.where(b < 0, rest > 0, rest < 0), rest + b, rest)
    # A zero takes the divisor's sign too.
    return ir.where(b < 0, -abs(floored), abs(floored)) if a.dtype.is_float else floored


def _root(x: Tensor) -> Tensor:
    """Unlike a square root, a power of one half takes -0 to +0 and -inf to +inf."""
    return ir.where(ir.equal(x, -np.inf), np.inf, abs(ir.sqrt(x)))


_WHOLE_POWERS: dict[float, Unary] = {
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    4: lambda x: (x * x) * (x * x),
}
_FLOAT_POWERS: dict[float, Unary] = {
    **_WHOLE_POWERS,
    -1: lambda x: 1 / x,
    0.5: _root,
    -0.5: lambda x: 1 / _root(x),
}


@binary("Pow")
def power(x: Tensor, exponent: Tensor) -> Tensor:
    values = known_values(exponent)
    special_cases = _FLOAT_POWERS if x.dtype.is_float else _WHOLE_POWERS
    if values is not None and values.size == 1 and values.item() in special_cases:
        result = special_cases[values.item()](x)
        return result.broadcast(ir.broadcast_shapes(x.shape, exponent.shape))
    if x.dtype is exponent.dtype:
        return ir.power(x, exponent)
    if x.dtype is FLOAT32 and exponent.dtype.bits < 32:
        return ir.power(x, exponent.cast(FLOAT32))
    real = ir.power(x.cast(FLOAT64), exponent.cast(FLOAT64)).cast(x.dtype)
    if x.dtype.is_float:
        return real
    # A whole power of an integer is exact, also where float64 could not hold it.
    wide = UINT64 if exponent.dtype is UINT64 else INT64
    whole = ir.power(x.cast(wide), exponent.cast(wide)).cast(x.dtype)
    if exponent.dtype.is_integer:
        return whole
    return ir.where(ir.equal(exponent.cast(INT64).cast(exponent.dtype), exponent), whole, real)


@op("BitShift", since=11)
def bit_shift(x: Tensor, count: Tensor, *, direction: str) -> Tensor:
    if direction not in ("LEFT", "RIGHT"):
        raise InvalidGraph(f'direction must be "LEFT" or "RIGHT", not "{direction}"')
    return x << count if direction == "LEFT" else x >> count


@op("Where", since=9, widen=False)
def where(condition: Tensor, chosen: Tensor, otherwise: Tensor) -> Tensor:
    return ir.where(condition, chosen, otherwise)


@op("Clip")
def clip_to_attributes(
    x: Tensor,
    *,
    min: float = -_MAX_FLOAT32,
    max: float = _MAX_FLOAT32,
    consumed_inputs: object = None,
) -> Tensor:
    return ir.clip(x, min, max)


@op("Clip", since=11)
def clip(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    if low is not None:
        x = ir.maximum(x, low.reshape(()))
    return x if high is None else ir.minimum(x, high.reshape(()))


@unary("Sign", 9)
def sign(x: Tensor) -> Tensor:
    if x.dtype.is_integer:
        return ir.clip(x, -1 if x.dtype.is_signed else 0, 1)
    return ir.where(x > 0, 1, ir.where(x < 0, -1, abs(x)))


@op("IsNaN", since=9)
def is_nan(x: Tensor) -> Tensor:
    return ir.is_nan(x.cast(casts.arithmetic_type(x.dtype)))


@op("IsInf", since=10)
def is_inf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    x = x.cast(casts.arithmetic_type(x.dtype))
    if detect_negative:
        return ir.equal(abs(x), np.inf) if detect_positive else ir.equal(x, -np.inf)
    return ir.equal(x, np.inf if detect_positive else np.nan)

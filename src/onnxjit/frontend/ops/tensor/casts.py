"""Cast, CastLike and BitCast."""

from __future__ import annotations

from decimal import Decimal
from typing import Any

import numpy as np

from onnxjit import ir
from onnxjit.base import dtypes
from onnxjit.base.dtypes import BOOL, FLOAT32, FLOAT64, INT64, STRING, UINT8, Array, DType
from onnxjit.base.errors import InvalidArgument, InvalidGraph
from onnxjit.frontend.registry import UseHost, host_op, op
from onnxjit.ir import Tensor
from onnxjit.ir.primitives import casts

_SPECIAL_TEXTS = {"nan": "NaN", "inf": "INF", "-inf": "-INF"}
_TYPES = {key: dtype for dtype in dtypes.ALL for key in (dtype.number, dtype.name.upper())}


def element_type(to: int | str) -> DType:
    """The type that an attribute gives: by number, or in opset 1 by name."""
    if to not in _TYPES:
        raise InvalidGraph(f"{to!r} is not an element type")
    return _TYPES[to]


@op("Cast", widen=False)
def cast(
    x: Tensor, *, to: int | str, saturate: int = 1, round_mode: casts.RoundMode = "up"
) -> Tensor:
    dtype = element_type(to)
    if round_mode not in casts.ROUND_MODES:
        raise InvalidGraph(f'round_mode must be "up", "down" or "nearest", not "{round_mode}"')
    if dtype is STRING:
        raise UseHost
    return casts.cast(x, dtype, saturate=bool(saturate), round_mode=round_mode)


@op("CastLike", since=15, widen=False)
def cast_like(
    x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: casts.RoundMode = "up"
) -> Tensor:
    return cast(x, to=like.dtype.number, saturate=saturate, round_mode=round_mode)


@host_op("Cast", fresh=True)
def cast_text(
    x: Array, *, to: int | str, saturate: int = 1, round_mode: casts.RoundMode = "up"
) -> Array:
    dtype, source = element_type(to), _type_of(x)
    if dtype is STRING:
        if source is STRING:
            return x.copy()
        numbers = x.astype(UINT8.numpy if source is BOOL else casts.arithmetic_type(source).numpy)
        flat = numbers.ravel()
        texts = _format_floats(flat) if source.is_float else map(repr, flat.tolist())
        return np.fromiter(texts, object, x.size).reshape(x.shape)
    if source is STRING:
        x = _parse_all(x, INT64 if dtype.is_integer else FLOAT64)
        if dtype is FLOAT32:
            with np.errstate(over="ignore"):
                return x.astype(dtype.numpy)
    if x.dtype == dtype.numpy:
        return x.copy()
    numeric = ir.constant(x, key=object())
    return cast(numeric, to=to, saturate=saturate, round_mode=round_mode).array().copy()


@host_op("CastLike", since=15)
def cast_text_like(
    x: Array, like: Array, *, saturate: int = 1, round_mode: casts.RoundMode = "up"
) -> Array:
    return cast_text(x, to=_type_of(like).number, saturate=saturate, round_mode=round_mode)


def _type_of(x: object) -> DType:
    if not isinstance(x, np.ndarray):
        raise InvalidGraph(f"the operator takes tensors, and got a {type(x).__name__}")
    return dtypes.from_numpy(x.dtype)


def _format_floats(numbers: Array) -> list[str]:
    """The shortest plain decimals that read back as the same numbers."""

    def without_exponent(number: Any) -> str:
        text = np.format_float_positional(number, trim="-")
        return _SPECIAL_TEXTS.get(text, text)

    texts = [text.removesuffix(".0") for text in numbers.astype(str).tolist()]
    if "e" in (joined := "".join(texts)) or "n" in joined:
        return [*map(without_exponent, numbers)]
    return texts


def _parse_all(texts: Array, wide: DType) -> Array:
    try:
        return texts.astype(wide.numpy)
    except (OverflowError, ValueError):
        numbers = [_parse(text, wide) for text in texts.flat]
        return np.array(numbers, wide.numpy).reshape(texts.shape)


def _parse(text: str, wide: DType) -> float:
    """An integer loses its fraction, and wraps as it does between integer types."""
    try:
        if wide is FLOAT64:
            return float(text)
        # Decimal keeps every digit. The bound stops "1e999999999" from taking minutes.
        if (number := Decimal(text)).adjusted() < 20:
            return (int(number) + (1 << 63)) % (1 << 64) - (1 << 63)
    except (ArithmeticError, ValueError):
        pass
    kind = "a number" if wide is FLOAT64 else "an integer of up to 64 bits"
    raise InvalidArgument(f"cannot read {text[:80]!r} as {kind}")


@op("BitCast", since=26, widen=False)
def bit_cast(x: Tensor, *, to: int) -> Tensor:
    dtype = element_type(to)
    if dtype is STRING or dtype.bits != x.dtype.bits:
        raise InvalidGraph(f"cannot read the {x.dtype.bits} bits of {x.dtype} as {dtype}")
    if dtype.bits < 8:  # The spare bits of the byte mean nothing to one type, and may to another.
        x = x.bitcast(UINT8) & ((1 << dtype.bits) - 1)
    return x.bitcast(dtype)

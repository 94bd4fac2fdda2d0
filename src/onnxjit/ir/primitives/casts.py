"""Conversions between element types. Each rounds once, however many casts it takes."""

from __future__ import annotations

from typing import Literal

import numpy as np

from onnxjit.base.dtypes import (
    BFLOAT16,
    BOOL,
    FLOAT8E8M0,
    FLOAT32,
    FLOAT64,
    INT8,
    INT32,
    UINT8,
    Array,
    DType,
    Kind,
)
from onnxjit.base.errors import InvalidGraph, Unsupported
from onnxjit.ir.primitives import elementwise, narrow_floats
from onnxjit.ir.tensor import Primitive, Role, Tensor, node

RoundMode = Literal["up", "down", "nearest"]

# What to add to a float32's bits, so that its exponent is then rounded in each mode.
ROUND_MODES: dict[RoundMode, int] = {"up": (1 << 23) - 1, "down": 0, "nearest": 1 << 22}


def _evaluate_cast(tensor: Tensor, x: Array) -> Array:
    dtype = tensor.dtype
    if x.dtype.kind != "f" or not dtype.is_integer:
        return x.astype(dtype.numpy)
    inside = np.where((x > dtype.lowest) & (x < dtype.highest), x, 0).astype(dtype.numpy)
    lowest, highest = np.array([dtype.lowest, dtype.highest], dtype.numpy)
    return np.where(x <= dtype.lowest, lowest, np.where(x >= dtype.highest, highest, inside))


# Between types that have arithmetic, or between a narrow type and its `arithmetic_type`.
# Integers wrap. A float saturates on its way to an integer, and NaN becomes 0.
CAST = Primitive("cast", Role.SCALAR, _evaluate_cast)
BITCAST = Primitive("bitcast", Role.SCALAR, lambda tensor, x: x.view(tensor.dtype.numpy))


def arithmetic_type(dtype: DType) -> DType:
    """The type in which to compute with values of `dtype`. It holds them all exactly."""
    if not dtype.is_narrow:
        return dtype
    return FLOAT32 if dtype.is_float else INT8


def cast(
    x: Tensor, dtype: DType, *, saturate: bool = False, round_mode: RoundMode = "up"
) -> Tensor:
    """Convert as ONNX's Cast does.

    With `saturate`, an 8-bit float takes its largest value instead of infinity or NaN. Floats of
    fewer bits have neither, and always saturate. `round_mode` is for FLOAT8E8M0 alone.
    """
    if x.dtype is dtype:
        return x
    if {x.dtype.kind, dtype.kind} & {Kind.COMPLEX, Kind.STRING}:
        raise Unsupported(f"cannot cast {x.dtype} to {dtype}")
    if x.dtype.is_narrow:
        x = _convert(x, arithmetic_type(x.dtype))
    if not dtype.is_narrow:
        return _convert(x, dtype)
    if dtype.is_integer:
        return _convert(_convert(_convert(x, INT32) if x.dtype.is_float else x, INT8), dtype)
    x = _round_to_odd(x, dtype)
    if dtype is FLOAT8E8M0:
        return _to_power_of_two(abs(x), saturate, round_mode)
    if saturate and dtype.bits == 8:
        largest = narrow_floats.format_of(dtype).largest
        x = elementwise.clip(x, -largest, largest)
    return _convert(x, dtype)


def _convert(x: Tensor, dtype: DType) -> Tensor:
    return x if x.dtype is dtype else node(CAST, [x], dtype, x.shape)


def _round_to_odd(x: Tensor, dtype: DType) -> Tensor:
    """Make a float32 that rounds to the narrow `dtype` as `x` itself would.

    Of the two neighbours of an inexact value this takes the odd one, which is never a tie later.
    """
    if x.dtype is not FLOAT64:
        # Integers that float32 cannot hold are out of range for the other narrow floats.
        if x.dtype.is_float or x.dtype.bits < 32 or dtype not in (BFLOAT16, FLOAT8E8M0):
            return _convert(x, FLOAT32)
        if x.dtype.bits == 64:
            odd = (x >> 11 << 11) | (((x & 0x7FF) + 0x7FF) & 0x800)
            x = elementwise.where(abs(_convert(x, FLOAT64)) < 2.0**53, x, odd)
        x = _convert(x, FLOAT64)
    nearest = _convert(x, FLOAT32)
    back = _convert(nearest, FLOAT64)
    truncated = bitcast(nearest, INT32) - _convert(abs(back) > abs(x), INT32)
    return bitcast(truncated | _convert(~elementwise.equal(back, x), INT32), FLOAT32)


def _to_power_of_two(x: Tensor, saturate: bool, round_mode: RoundMode) -> Tensor:
    inside = elementwise.clip(x, 2.0**-127, 2.0**127)
    bits = bitcast(inside, INT32)
    # The lowest binade is subnormal in float32, so its leading one is a bit of the mantissa.
    bits = elementwise.where(inside < 2.0**-126, (bits << 1) - (1 << 23), bits)
    is_number = elementwise.equal(x if saturate else inside, x)
    exponent = elementwise.where(is_number, (bits + ROUND_MODES[round_mode]) >> 23, 0xFF)
    return bitcast(_convert(exponent, UINT8), FLOAT8E8M0)


def bitcast(x: Tensor, dtype: DType) -> Tensor:
    """Read the bytes of each element as another type of the same size in memory."""
    if x.dtype.itemsize != dtype.itemsize:
        raise InvalidGraph(f"cannot read the bits of {x.dtype} as {dtype}")
    if x.dtype is dtype:
        return x
    if dtype is BOOL:  # A bool in memory is always 0 or 1.
        return _convert(bitcast(x, UINT8), BOOL)
    if x.dtype is BOOL:
        return bitcast(_convert(x, UINT8), dtype)
    return node(BITCAST, [x], dtype, x.shape)

"""The code for `ir.primitives.casts.CAST`. No conversion needs a library call on any target."""

from __future__ import annotations

import math
from typing import Any

from llvmlite import ir

from onnxjit.base.dtypes import BFLOAT16, FLOAT8E8M0, FLOAT16, FLOAT32, INT8, INT32, UINT32, DType
from onnxjit.codegen.llvm.values import Value, llvm_type
from onnxjit.ir.primitives.narrow_floats import format_of

_MANTISSA_BITS = 23
_BIAS = 127
_INFINITY = 0xFF << _MANTISSA_BITS
_QUIET = 1 << (_MANTISSA_BITS - 1)


def cast(x: Value, dtype: DType) -> Value:
    """A narrow type converts to and from its `arithmetic_type` only."""
    if x.dtype is dtype:
        return x
    if x.dtype.is_narrow:
        return _widen_float(x) if x.dtype.is_float else _widen_integer(x)
    if dtype.is_narrow:
        if dtype.is_float:
            return _narrow_float(x, dtype)
        return (x & ((1 << dtype.bits) - 1)).bitcast(dtype)
    return _saturate(x, dtype) if x.dtype.is_float and dtype.is_integer else x.convert(dtype)


def _saturate(x: Value, dtype: DType) -> Value:
    x = (x > 0).select(x, 0) if dtype.lowest == 0 else x.equals(x).select(x, 0)
    if dtype.is_signed:
        x = x.max(dtype.lowest)
    if dtype.bits < 32:
        return x.min(dtype.highest).convert(INT32).convert(dtype)
    # The float cannot hold the highest integer, but it can hold the power of two after it.
    return (x >= float(dtype.highest + 1)).select(dtype.highest, x.convert(dtype))


def _widen_integer(x: Value) -> Value:
    encoded = x.bitcast(INT8) & ((1 << x.dtype.bits) - 1)
    return (encoded ^ -x.dtype.lowest) + x.dtype.lowest if x.dtype.is_signed else encoded


def _is_native(x: Value, dtype: DType) -> bool:
    return dtype is FLOAT16 and x.builder.target.converts_float16


def _through_half(x: Value, dtype: DType) -> Value:
    half = ir.HalfType() if x.lanes == 1 else ir.VectorType(ir.HalfType(), x.lanes)

    def make(ir_builder: Any) -> Any:
        if dtype is FLOAT16:
            return ir_builder.bitcast(ir_builder.fptrunc(x.llvm, half), llvm_type(dtype, x.lanes))
        return ir_builder.fpext(ir_builder.bitcast(x.llvm, half), llvm_type(dtype, x.lanes))

    return x.builder.pure("half", (x,), dtype, x.lanes, make)


def _widen_float(x: Value) -> Value:
    dtype, encoded = x.dtype, x.as_bits(signed=False).convert(INT32)
    if _is_native(x, dtype):
        return _through_half(x, FLOAT32)
    if dtype is BFLOAT16:
        return (encoded << 16).bitcast(FLOAT32)
    if dtype is FLOAT8E8M0:
        # Its lowest value is subnormal in float32, and its highest encoding is NaN.
        bits = encoded << _MANTISSA_BITS
        return (
            (encoded.equals(0) | encoded.equals(0xFF)).select(bits | _QUIET, bits).bitcast(FLOAT32)
        )

    layout, sign_bit = format_of(dtype), 1 << (dtype.bits - 1)
    magnitude = encoded & (sign_bit - 1)
    aligned = magnitude << (_MANTISSA_BITS - layout.mantissa_bits)
    normal = aligned + ((layout.lowest_exponent + _BIAS - 1) << _MANTISSA_BITS)
    if layout.largest_code < sign_bit - 1:
        normal = (magnitude > layout.largest_code).select(aligned | _INFINITY, normal)
    subnormal = magnitude.convert(FLOAT32) * 2.0 ** (layout.lowest_exponent - layout.mantissa_bits)
    bits = (magnitude < 1 << layout.mantissa_bits).select(subnormal.bitcast(INT32), normal)
    result = (bits | ((encoded & sign_bit) << (32 - dtype.bits))).bitcast(FLOAT32)
    return result if layout.has_negative_zero else encoded.equals(sign_bit).select(math.nan, result)


def _drop_bits(bits: Value, count: int) -> Value:
    """Shift right, rounding to the nearest and ties to even."""
    below_half = (1 << (count - 1)) - 1
    return (bits + below_half + ((bits >> count) & 1)) >> count


def _narrow_float(x: Value, dtype: DType) -> Value:
    if _is_native(x, dtype):
        return _through_half(x, dtype)
    bits, is_nan = x.bitcast(UINT32), x.not_equals(x)
    if dtype is BFLOAT16:
        return is_nan.select((bits | _QUIET) >> 16, _drop_bits(bits, 16)).convert(dtype)

    layout, sign_bit = format_of(dtype), 1 << (dtype.bits - 1)
    dropped = _MANTISSA_BITS - layout.mantissa_bits
    rebiased = abs(x).bitcast(INT32) - ((layout.lowest_exponent + _BIAS - 1) << _MANTISSA_BITS)
    normal = _drop_bits(rebiased, dropped).min(layout.overflow_code)
    # The last place of this number is one subnormal step, so adding it does the rounding.
    rounder = x.like(2.0 ** (layout.lowest_exponent + dropped))
    subnormal = (abs(x) + rounder).bitcast(INT32) - rounder.bitcast(INT32)
    encoded = (abs(x) < 2.0**layout.lowest_exponent).select(subnormal, normal)
    encoded = is_nan.select(layout.nan_code, encoded)
    signed = encoded ^ ((bits >> (32 - dtype.bits)) & sign_bit).bitcast(INT32)
    if not layout.has_negative_zero:
        signed = (encoded & (sign_bit - 1)).equals(0).select(encoded, signed)
    return signed.convert(dtype)

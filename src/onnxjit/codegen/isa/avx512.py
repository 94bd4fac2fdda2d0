"""AVX-512 instructions that shorten the mathematical functions."""

from __future__ import annotations

from onnxjit.base.dtypes import FLOAT32, INT32, integer
from onnxjit.codegen.llvm.values import Value

_FLOOR_WITHOUT_EXCEPTIONS = 0b1001
_CURRENT_ROUNDING = 4
# A lookup table fills two registers of this many lanes.
LOOKUP_LANES = 16


def fills_register(x: Value) -> bool:
    """Whether `scale` and `fraction` take `x`."""
    return "avx512dq" in x.builder.target.features and x.lanes * x.dtype.itemsize == 64


def scale(x: Value, exponent: Value) -> Value:
    """x * 2^floor(exponent)."""
    return _on_all_lanes("scalef", x, exponent)


def fraction(x: Value) -> Value:
    """x - floor(x)."""
    return _on_all_lanes("reduce", x, x.builder.constant(_FLOOR_WITHOUT_EXCEPTIONS, INT32))


def _on_all_lanes(instruction: str, x: Value, operand: Value) -> Value:
    builder = x.builder
    every_lane = builder.constant(-1, integer(x.lanes, signed=True))
    rounding = builder.constant(_CURRENT_ROUNDING, INT32)
    name = f"llvm.x86.avx512.mask.{instruction}.{'ps' if x.dtype is FLOAT32 else 'pd'}.512"
    return builder.compute(name, x.dtype, x.lanes, x, operand, x, every_lane, rounding)


def has_lookup(x: Value) -> bool:
    """Whether `look_up` can give a vector like `x`."""
    features = x.builder.target.features
    return x.dtype is FLOAT32 and x.lanes == LOOKUP_LANES and "avx512f" in features


def look_up(low: Value, high: Value, index: Value) -> Value:
    """Pick from the lanes of `low` followed by those of `high`, by the lowest 5 bits of `index`."""
    name = "llvm.x86.avx512.vpermi2var.ps.512"
    return index.builder.compute(name, FLOAT32, LOOKUP_LANES, low, index, high)

"""The one table of element types."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxjit.base.errors import Unsupported

Array = NDArray[Any]


class Kind(enum.Enum):
    BOOL = enum.auto()
    SIGNED = enum.auto()
    UNSIGNED = enum.auto()
    FLOAT = enum.auto()
    COMPLEX = enum.auto()
    STRING = enum.auto()


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    """An element type. Files pack `bits` per value; in memory each value takes whole bytes."""

    number: int  # In TensorProto.DataType. There is no other numbering.
    name: str  # As in "tensor(float)".
    server_name: str
    numpy_name: str
    kind: Kind
    bits: int

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        if self.numpy_name in np.sctypeDict:
            return np.dtype(self.numpy_name)
        import ml_dtypes  # Slow to import, and most models never need it.

        return np.dtype(getattr(ml_dtypes, self.numpy_name))

    @property
    def tensor_type(self) -> str:
        """As the schemas and the API spell it."""
        return f"tensor({self.name})"

    @property
    def itemsize(self) -> int:
        return max(1, self.bits // 8)

    @property
    def is_float(self) -> bool:
        return self.kind is Kind.FLOAT

    @property
    def is_integer(self) -> bool:
        return self.kind in (Kind.SIGNED, Kind.UNSIGNED)

    @property
    def is_signed(self) -> bool:
        return self.kind is Kind.SIGNED

    @property
    def is_narrow(self) -> bool:
        """Whether values are held as bit patterns, and need a cast before any arithmetic."""
        return self.bits < (32 if self.is_float else 8)

    @property
    def has_arithmetic(self) -> bool:
        return not self.is_narrow and self.kind not in (Kind.COMPLEX, Kind.STRING)

    @property
    def lowest(self) -> int | float:
        """The identity of `maximum`."""
        if self.is_float:
            return -np.inf
        return -(1 << (self.bits - 1)) if self.is_signed else 0

    @property
    def highest(self) -> int | float:
        """The identity of `minimum`."""
        if self.is_float:
            return np.inf
        if self.kind is Kind.BOOL:
            return 1
        return (1 << (self.bits - 1 if self.is_signed else self.bits)) - 1

    def __repr__(self) -> str:
        return "string" if self.kind is Kind.STRING else self.numpy_name

    def __reduce__(self) -> tuple[Any, ...]:
        return from_number, (self.number,)


ALL: list[DType] = []


def _declare(number: int, name: str, kind: Kind, bits: int, numpy: str, server: str = "") -> DType:
    ALL.append(DType(number, name, server or name, numpy, kind, bits))
    return ALL[-1]


FLOAT32 = _declare(1, "float", Kind.FLOAT, 32, "float32", "float32")
UINT8 = _declare(2, "uint8", Kind.UNSIGNED, 8, "uint8")
INT8 = _declare(3, "int8", Kind.SIGNED, 8, "int8")
UINT16 = _declare(4, "uint16", Kind.UNSIGNED, 16, "uint16")
INT16 = _declare(5, "int16", Kind.SIGNED, 16, "int16")
INT32 = _declare(6, "int32", Kind.SIGNED, 32, "int32")
INT64 = _declare(7, "int64", Kind.SIGNED, 64, "int64")
STRING = _declare(8, "string", Kind.STRING, 64, "object")
BOOL = _declare(9, "bool", Kind.BOOL, 8, "bool", "boolean")
FLOAT16 = _declare(10, "float16", Kind.FLOAT, 16, "float16")
FLOAT64 = _declare(11, "double", Kind.FLOAT, 64, "float64", "float64")
UINT32 = _declare(12, "uint32", Kind.UNSIGNED, 32, "uint32")
UINT64 = _declare(13, "uint64", Kind.UNSIGNED, 64, "uint64")
COMPLEX64 = _declare(14, "complex64", Kind.COMPLEX, 64, "complex64")
COMPLEX128 = _declare(15, "complex128", Kind.COMPLEX, 128, "complex128")
BFLOAT16 = _declare(16, "bfloat16", Kind.FLOAT, 16, "bfloat16")
FLOAT8E4M3FN = _declare(17, "float8e4m3fn", Kind.FLOAT, 8, "float8_e4m3fn")
FLOAT8E4M3FNUZ = _declare(18, "float8e4m3fnuz", Kind.FLOAT, 8, "float8_e4m3fnuz")
FLOAT8E5M2 = _declare(19, "float8e5m2", Kind.FLOAT, 8, "float8_e5m2")
FLOAT8E5M2FNUZ = _declare(20, "float8e5m2fnuz", Kind.FLOAT, 8, "float8_e5m2fnuz")
UINT4 = _declare(21, "uint4", Kind.UNSIGNED, 4, "uint4")
INT4 = _declare(22, "int4", Kind.SIGNED, 4, "int4")
FLOAT4E2M1 = _declare(23, "float4e2m1", Kind.FLOAT, 4, "float4_e2m1fn")
FLOAT8E8M0 = _declare(24, "float8e8m0", Kind.FLOAT, 8, "float8_e8m0fnu")
UINT2 = _declare(25, "uint2", Kind.UNSIGNED, 2, "uint2")
INT2 = _declare(26, "int2", Kind.SIGNED, 2, "int2")
FLOAT6E2M3 = _declare(27, "float6e2m3", Kind.FLOAT, 6, "float6_e2m3fn")
FLOAT6E3M2 = _declare(28, "float6e3m2", Kind.FLOAT, 6, "float6_e3m2fn")

_BY_NUMBER = {dtype.number: dtype for dtype in ALL}
_BY_NUMPY_NAME = {dtype.numpy_name: dtype for dtype in ALL}


def from_number(number: int) -> DType:
    if number not in _BY_NUMBER:
        raise Unsupported(f"element type {number} is not one of the ONNX types 1 to {len(ALL)}")
    return _BY_NUMBER[number]


@lru_cache(256)  # NumPy takes microseconds to spell a name.
def from_numpy(dtype: np.dtype[Any]) -> DType:
    if dtype.kind in "US":
        return STRING
    if dtype.name not in _BY_NUMPY_NAME:
        raise Unsupported(f"NumPy's {dtype} is not an ONNX element type")
    return _BY_NUMPY_NAME[dtype.name]


def integer(bits: int, *, signed: bool) -> DType:
    return _BY_NUMPY_NAME[f"{'' if signed else 'u'}int{bits}"]

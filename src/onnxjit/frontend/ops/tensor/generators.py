"""Operators that make a tensor from attributes, sizes and positions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxjit import ir
from onnxjit.base import dtypes
from onnxjit.base.dtypes import FLOAT32, FLOAT64, INT64, STRING, Array, DType
from onnxjit.base.errors import InvalidArgument, InvalidGraph, Unsupported
from onnxjit.frontend.registry import op
from onnxjit.ir import Dim, Tensor, dims
from onnxjit.ir.analysis.shape_values import NeedsValue
from onnxjit.ir.primitives import casts, views
from onnxjit.ir.region import ELEMENT_LIMIT

# Smaller values are compared by content, so that equal ones become one node.
_HASHED_BYTES = 1 << 14
# float32 holds every integer up to here.
_EXACT_IN_FLOAT32 = 1 << 24


def zero_of(dtype: DType) -> Tensor:
    """The scalar that ONNX fills gaps with: 0, false or the empty string."""
    return ir.constant("" if dtype is STRING else 0, dtype)


def read_sizes(shape: Tensor) -> list[Dim]:
    """Read a list of sizes, none of which may be negative."""
    sizes = shape.dims()
    if shape.rank > 1 or any(size < 0 for size in sizes):
        listed = list(views.hints(sizes))
        raise InvalidArgument(f"expected a list of sizes of 0 or more, and got {shape}: {listed}")
    return sizes


@op("Constant", widen=False)
class Constant:
    def __init__(
        self,
        *,
        value: Array | None = None,
        sparse_value: Array | None = None,
        value_float: float | None = None,
        value_floats: Sequence[float] | None = None,
        value_int: int | None = None,
        value_ints: Sequence[int] | None = None,
        value_string: str | None = None,
        value_strings: Sequence[str] | None = None,
    ) -> None:
        forms: list[tuple[Any, DType | None]] = [
            (value, None),
            (sparse_value, None),
            (value_float, FLOAT32),
            (value_floats, FLOAT32),
            (value_int, INT64),
            (value_ints, INT64),
            (value_string, STRING),
            (value_strings, STRING),
        ]
        given = [
            np.asarray(x, dtype.numpy if dtype else None) for x, dtype in forms if x is not None
        ]
        if len(given) != 1:
            raise InvalidGraph(f"expected exactly one attribute with a value, not {len(given)}")
        [array] = given
        self.tensor = ir.constant(array, key=object() if array.nbytes > _HASHED_BYTES else None)

    def __call__(self) -> Tensor:
        return self.tensor


@op("ConstantOfShape", since=9, widen=False)
def constant_of_shape(shape: Tensor, *, value: Array | None = None) -> Tensor:
    if value is not None and value.size != 1:
        raise InvalidGraph(f"the value must have one element, not {value.size}")
    fill = zero_of(FLOAT32) if value is None else ir.constant(value.reshape(()))
    return fill.broadcast(read_sizes(shape))


@op("Shape", widen=False)
def shape_of(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return ir.from_dims(x.shape[start:end])


@op("Size", widen=False)
def size_of(x: Tensor) -> Tensor:
    return ir.as_tensor(x.size, INT64)


@op("Range", since=11, widen=False)
def range_(start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1) -> Tensor:
    bounds = (start, limit, delta)
    if any(not dims.same(x.size, 1) or x.dtype is not start.dtype for x in bounds):
        raise InvalidArgument(f"expected three scalars of one type, not {start}, {limit}, {delta}")
    first, end, step = map(_whole_number, bounds)
    if first is not None and end is not None and step is not None:
        count = count_steps(first, end, step)
        return ir.from_index([count], lambda position: first + position * step).cast(start.dtype)
    if not all(x.foldable for x in bounds):
        raise NeedsValue
    working = dtypes.from_number(stash_type) if start.dtype.is_narrow else start.dtype
    if working not in (FLOAT32, FLOAT64):
        raise Unsupported(f"stash_type must be float32 or float64, not {working}")
    low, high, gap = (float(x.item()) for x in bounds)
    count = _count_float_steps(low, high, gap, working)
    origin, stride = (x.reshape(()).cast(working) for x in (start, delta))
    return (origin + ir.arange(count).cast(working) * stride).cast(start.dtype)


def count_steps(start: Dim, end: Dim, step: Dim) -> Dim:
    """`len(range(start, end, step))`."""
    if not step:
        raise InvalidArgument("the step must not be 0")
    sign = 2 * dims.indicator(step) - 1
    distance, stride = dims.pick_maximum((end - start) * sign, 0), step * sign
    if isinstance(stride, int) and stride >= ELEMENT_LIMIT and not isinstance(distance, int):
        # Rounding up by so long a stride could overflow in compiled code.
        if distance <= stride:
            return dims.pick_minimum(distance, 1)
        return dims.ceildiv(dims.pin(distance), stride)
    if not isinstance(sign, int):
        stride = dims.maximum(stride, 1)  # As one factor, which is evidently positive.
    return dims.ceildiv(distance, stride)


def _whole_number(x: Tensor) -> Dim | None:
    """Read an integer, or a float that evidently holds one, as a size cast to float does."""
    if x.dtype.is_integer:
        return x.cast(INT64).dim()
    source = views.base(x)
    if x.dtype.is_narrow:
        return None
    if x.foldable:
        value = float(x.item())
        return int(value) if value.is_integer() and abs(value) <= _EXACT_IN_FLOAT32 else None
    if source.op is casts.CAST and source.size == 1 and source.inputs[0].dtype.is_integer:
        size = source.inputs[0].cast(INT64).dim()
        return size if -_EXACT_IN_FLOAT32 <= size <= _EXACT_IN_FLOAT32 else None
    return None


def _count_float_steps(start: float, limit: float, delta: float, dtype: DType) -> int:
    with np.errstate(all="ignore"):
        steps = float(np.float64(dtype.numpy.type(limit - start)) / delta)
    if delta == 0 or not steps < ELEMENT_LIMIT:
        raise InvalidArgument(f"cannot count from {start} to {limit} in steps of {delta}")
    return math.ceil(max(steps, 0))


def _diagonal_numbers(shape: Sequence[Dim]) -> Tensor:
    """How far above the main diagonal each element of a matrix lies."""
    return ir.from_index(shape, lambda row, column: column - row)


@op("EyeLike", since=9, widen=False)
def eye_like(x: Tensor, *, dtype: int | None = None, k: int = 0) -> Tensor:
    if x.rank != 2:
        raise InvalidArgument(f"expected a matrix, and got {x}")
    result = x.dtype if dtype is None else dtypes.from_number(dtype)
    return ir.where(ir.equal(_diagonal_numbers(x.shape), k), ir.constant(1, result), 0)


@op("Trilu", since=14, widen=False)
def trilu(x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    if x.rank < 2:
        raise InvalidArgument(f"expected matrices, and got {x}")
    diagonals, edge = _diagonal_numbers(x.shape[-2:]), 0 if k is None else k.reshape(())
    return ir.where(diagonals >= edge if upper else diagonals <= edge, x, zero_of(x.dtype))

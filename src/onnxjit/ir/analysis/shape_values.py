"""Reads the value of a tensor during a trace, as operators must for sizes, axes and conditions.

Constants are computed. Small integer tensors made from sizes and from a region's inputs, exact
float arithmetic included, are computed over `Dim`s, with guards on comparisons. Anything else
raises `NeedsValue`: the tracer then ends the region, and the value is an input of the next.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial
from math import isfinite
from typing import Any, Protocol

import numpy as np

from onnxjit.base.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, Array
from onnxjit.base.errors import Bailout, InvalidArgument
from onnxjit.ir import dims, evaluator
from onnxjit.ir.analysis import ratios
from onnxjit.ir.analysis.ratios import Ratio
from onnxjit.ir.dims import Dim, Expression
from onnxjit.ir.primitives import casts, elementwise, leaves, reductions, views
from onnxjit.ir.tensor import Primitive, Tensor, topological, within_fold_limit
from onnxjit.runtime.readings import MAX_ELEMENTS as MAX_ELEMENTS
from onnxjit.runtime.readings import READINGS, Reading


class NeedsValue(Bailout):
    """The value is known only once part of the graph has run."""


class Source(Protocol):
    """Where the elements of a region's input come from."""

    def read_dims(self) -> Array:
        """The integers as an object array of `Dim`s."""

    def read_ratios(self, reading: Reading) -> Array:
        """The floats as an object array of `Ratio`s."""

    def read_exactly(self) -> Array:
        """The elements, under a guard on every one."""


def read_dims(tensor: Tensor) -> list[Dim]:
    if tensor.foldable and not tensor.dtype.is_float:
        return [int(value) for value in read_array(tensor).flat]
    if tensor.dtype not in (INT32, INT64, BOOL):
        return [ratios.truncated(x.numerator, x.denominator) for x in read_ratios(tensor, "whole")]
    return list(_read_symbolic(tensor).flat)


def read_ratios(tensor: Tensor, reading: Reading) -> list[Ratio]:
    """The elements in row-major order, as fractions that are symbolic where they can be."""
    values = list(_read_ratios(tensor, reading).flat)
    for value in values:
        if not isinstance(value, Ratio):
            raise InvalidArgument(f"expected a positive and finite size or scale, and got {value}")
    return values


def _read_ratios(tensor: Tensor, reading: Reading) -> Array:
    if tensor.foldable:
        return exact_ratios(read_array(tensor), reading)
    if tensor.op is leaves.INPUT:
        return tensor.attrs["source"].read_ratios(reading)
    if tensor.op in (views.VIEW, views.RESHAPE, views.CONCAT) and _is_small_and_static(tensor):
        assert tensor.op.evaluate is not None
        moved = tensor.op.evaluate(tensor, *(_read_ratios(x, reading) for x in tensor.inputs))
        return np.broadcast_to(moved, views.hints(tensor.shape))
    if not tensor.dtype.is_float:
        raise NeedsValue
    return exact_ratios(_read_symbolic(tensor), reading)


def exact_ratios(array: Array, reading: Reading) -> Array:
    """An object array with a `Ratio` in place of each finite number."""

    def convert(value: Any) -> Any:
        is_number = not isinstance(value, Ratio) and isfinite(value)
        return Ratio(*READINGS[reading](value)) if is_number else value

    return _map(convert, array.astype(object))


def read_array(tensor: Tensor) -> Array:
    base = views.base(tensor)
    if base.op is leaves.INPUT:
        exact = base.attrs["source"].read_exactly()
        if tensor is base:
            return exact
        if _is_small_and_static(tensor):
            return evaluator.evaluate([tensor], {base: exact})[0]
    if tensor.foldable:
        if not within_fold_limit(tensor.shape, tensor.source_size):
            raise InvalidArgument(f"{tensor} is too large for an operand that gives sizes or axes")
        return evaluator.evaluate([tensor])[0]
    if tensor.dtype.is_float:
        raise NeedsValue
    values = _read_symbolic(tensor)
    return np.array([dims.pin(v) for v in values.flat], tensor.dtype.numpy).reshape(values.shape)


def _truncating_divide(a: Dim, b: Dim) -> Dim:
    if dims.same(b, 0):
        raise NeedsValue
    sign = 2 * dims.indicator(b) - 1
    return ratios.truncated(a * sign, b * sign)


_ELEMENT_WISE: dict[Primitive, Callable[..., Any]] = {
    elementwise.ADD: operator.add,
    elementwise.SUBTRACT: operator.sub,
    elementwise.MULTIPLY: operator.mul,
    elementwise.DIVIDE: _truncating_divide,
    elementwise.REMAINDER: lambda a, b: a - _truncating_divide(a, b) * b,
    elementwise.MINIMUM: dims.minimum,
    elementwise.MAXIMUM: dims.maximum,
    elementwise.NEGATE: operator.neg,
    elementwise.ABS: lambda a: dims.maximum(a, -a),
    elementwise.EQUAL: lambda a, b: dims.is_zero(a - b),
    elementwise.LESS: lambda a, b: dims.indicator(b - a - 1),
    elementwise.LESS_EQUAL: lambda a, b: dims.indicator(b - a),
    elementwise.WHERE: dims.choose,
}
_LOGICAL: dict[Primitive, Callable[..., Any]] = {
    elementwise.AND: dims.minimum,
    elementwise.OR: dims.maximum,
    elementwise.XOR: lambda a, b: dims.maximum(a - b, b - a),
    elementwise.NOT: lambda a: 1 - a,
}
_MOVES = (views.VIEW, views.RESHAPE, views.CONCAT, views.PAD, views.GATHER)
_OTHERS = (leaves.INPUT, leaves.INDEX, casts.CAST, elementwise.REQUIRE, reductions.REDUCE)


_ON_FLOATS = (
    *(casts.CAST, elementwise.FLOOR, elementwise.CEIL),
    *(elementwise.ADD, elementwise.SUBTRACT, elementwise.MULTIPLY, elementwise.DIVIDE),
)
_READABLE_TYPES = (INT32, INT64, BOOL, FLOAT32, FLOAT64)


def _is_small_and_static(tensor: Tensor) -> bool:
    source = [e for e in tensor.attrs.get("source", ()) if e is not None] if tensor.inputs else []
    sizes = [*source, *tensor.attrs.get("before", ())]
    if any(symbol.scope is not None for entry in sizes for symbol in dims.symbols(entry)):
        return False
    return dims.is_static(tensor.shape) and dims.hint(tensor.size) <= MAX_ELEMENTS


def _is_readable(tensor: Tensor) -> bool:
    op = tensor.op
    known = op in _ELEMENT_WISE or op in _MOVES or op in _OTHERS or tensor.foldable
    if _involves_floats(tensor):
        known = tensor.foldable or op in _MOVES or op in _ON_FLOATS
    elif op in _LOGICAL:
        known = tensor.dtype is BOOL
    return known and tensor.dtype in _READABLE_TYPES and _is_small_and_static(tensor)


def _involves_floats(tensor: Tensor) -> bool:
    return any(x.dtype.is_float for x in (tensor, *tensor.inputs))


def _read_symbolic(root: Tensor) -> Array:
    if root.op is leaves.INPUT and root.dtype in (INT32, INT64, BOOL):
        return root.attrs["source"].read_dims()
    order = topological([root], lambda x: x.foldable or not _is_readable(x))
    # Decide before computing anything, so that a failure leaves no needless guard behind.
    if not all(map(_is_readable, order)):
        raise NeedsValue
    values: dict[Tensor, Array] = {}
    for tensor in order:
        if tensor.foldable:
            [value] = evaluator.evaluate([tensor])
            value = value.astype(np.float64 if tensor.dtype.is_float else np.int64).astype(object)
        else:
            value = _compute(tensor, [values[x] for x in tensor.inputs])
        values[tensor] = np.broadcast_to(np.asarray(value, object), views.hints(tensor.shape))
    return values[root]


def _map(function: Callable[..., Any], *arrays: Array) -> Array:
    result = np.empty(arrays[0].shape, object)
    for index in np.ndindex(result.shape):
        result[index] = function(*(array[index] for array in arrays))
    return result


def _compute(tensor: Tensor, inputs: list[Array]) -> Any:
    op = tensor.op
    if op is leaves.INPUT:
        return tensor.attrs["source"].read_dims()
    if op is leaves.INDEX:
        shape = views.hints(tensor.shape)
        values = [leaves.at_index(tensor.attrs["value"], index) for index in np.ndindex(shape)]
        return np.array(values, object).reshape(shape)
    if op in _MOVES:
        if op is views.GATHER:
            inputs[1:] = [_map(dims.pin, positions).astype(np.int64) for positions in inputs[1:]]
        assert op.evaluate is not None
        return op.evaluate(tensor, *inputs)
    if _involves_floats(tensor):
        try:
            return _map(partial(ratios.apply, tensor), *inputs)
        except ratios.Inexact:
            raise NeedsValue from None
    if op is elementwise.REQUIRE:
        if not all(inputs[1].flat):
            raise NeedsValue
        return inputs[0]
    if op is reductions.REDUCE:
        combine = tensor.attrs["combine"]
        start = reductions.identity(combine, tensor.dtype)
        fold = np.frompyfunc(_ELEMENT_WISE[elementwise.BY_NAME[combine]], 2, 1, identity=None)
        return fold.reduce(inputs[0], tensor.attrs["axes"], initial=start)
    if op is casts.CAST:
        function: Callable[..., Any] = (
            (lambda a: 1 - dims.is_zero(a)) if tensor.dtype is BOOL else lambda a: a
        )
    else:
        function = _ELEMENT_WISE.get(op) or _LOGICAL[op]
    return _map(lambda *operands: _without_overflow(function(*operands), tensor), *inputs)


def _without_overflow(value: Dim, tensor: Tensor) -> Dim:
    """`Dim`s do not wrap, so leave a result that its type cannot hold to compiled code."""
    if isinstance(value, Expression) and tensor.dtype is INT64 and abs(dims.hint(value)) < 1 << 62:
        return value
    if not int(tensor.dtype.lowest) <= value <= int(tensor.dtype.highest):
        raise NeedsValue
    return value

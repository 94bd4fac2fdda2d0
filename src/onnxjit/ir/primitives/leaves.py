"""Nodes without inputs: a region's inputs, constants, and values computed from an index."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xxhash

from onnxjit.base import dtypes
from onnxjit.base.dtypes import INT64, STRING, Array, DType
from onnxjit.base.errors import Unsupported
from onnxjit.ir import dims
from onnxjit.ir.dims import AxisSymbol, Dim, Expression, Symbol
from onnxjit.ir.tensor import Operand, Primitive, Role, Tensor, node

# NumPy's limit on rank. AXES[i] stands for the index along axis i of the node that mentions it.
AXES = tuple(map(AxisSymbol, range(64)))


@dataclass(frozen=True, repr=False)
class Data:
    """The read-only array of a constant, compared by `key`."""

    array: Array = field(compare=False)
    key: Hashable

    def __repr__(self) -> str:
        return repr(self.array.tolist()) if self.array.size <= 8 else "..."


def axis_indices(shape: Sequence[Dim]) -> tuple[Dim, ...]:
    """The generic index of an element of `shape`."""
    if len(shape) > len(AXES):
        raise Unsupported(f"a tensor of rank {len(shape)} is past the limit of {len(AXES)}")
    return tuple(0 if size == 1 else AXES[axis].dim for axis, size in enumerate(shape))


def at_index(expression: Dim, index: Sequence[Dim]) -> Dim:
    """Evaluate an expression over `AXES` at `index`."""
    return dims.substitute(expression, dict(zip(AXES, index, strict=False)))


def index_grid(expression: Dim, shape: Sequence[Dim]) -> Array:
    """Evaluate an expression over `AXES` at every index, as an array that broadcasts to `shape`."""

    def lookup(symbol: Symbol) -> Any:
        if symbol.scope is not None:
            return symbol.hint
        assert isinstance(symbol, AxisSymbol), f"{symbol} has no value"
        axis = symbol.axis
        return np.arange(dims.hint(shape[axis])).reshape((-1,) + (1,) * (len(shape) - axis - 1))

    functions: dims.Functions = {
        "floordiv": lambda a, b: a // np.maximum(b, 1),
        "minimum": np.minimum,
        "maximum": np.maximum,
    }
    return np.asarray(dims.evaluate(expression, lookup, functions), np.int64)


INPUT = Primitive("input", Role.LEAF)
CONSTANT = Primitive("constant", Role.LEAF, lambda x: x.attrs["data"].array)
INDEX = Primitive("index", Role.SCALAR, lambda x: index_grid(x.attrs["value"], x.shape))


def placeholder(dtype: DType, shape: Sequence[Dim], source: Hashable) -> Tensor:
    """A value that arrives at run time. `source` tells it from every other."""
    return node(INPUT, (), dtype, shape, source=source)


def constant(value: Any, dtype: DType | None = None, *, key: Hashable = None) -> Tensor:
    """A tensor with the elements of a number, a list or an array, as `dtype` if that is given.

    It holds a copy, and equal contents give the same tensor. To save copying and hashing a large
    array that nobody will change, give a `key` that no other contents have, such as `object()`.
    """
    with np.errstate(over="ignore"):
        array = np.asarray(value, None if dtype is None else dtype.numpy)
    dtype = dtypes.from_numpy(array.dtype)
    if dtype is STRING:
        array = array.astype(object, copy=False)
    # Tensors are shared by their contents, so a caller's later write would reach other models.
    array = array.copy() if key is None else array.view()
    array.flags.writeable = False
    if key is None and dtype is STRING:
        key = tuple(array.flat)
    elif key is None:
        key = xxhash.xxh3_128_digest(array.reshape(-1).view(np.uint8).data)
    return node(CONSTANT, (), dtype, array.shape, data=Data(array, key))


def from_index(shape: Sequence[Dim], function: Callable[..., Dim]) -> Tensor:
    """An int64 tensor whose element at an index is `function(*index)`.

    `function` is called once, with symbols. It may do arithmetic on them, but not branch on them.
    """
    return node(INDEX, (), INT64, shape, value=function(*axis_indices(shape)))


def arange(size: Dim) -> Tensor:
    """The int64 vector 0, 1, ..., `size - 1`."""
    return from_index([size], lambda position: position)


def as_tensor(value: Operand, dtype: DType) -> Tensor:
    """Make a scalar of `dtype` from a number or a `Dim`. A tensor stays as it is, in its type."""
    if isinstance(value, Tensor):
        return value
    if isinstance(value, Expression):
        return from_index((), lambda: value).cast(dtype)
    return constant(value, dtype)


def full(shape: Sequence[Dim], value: Operand, dtype: DType) -> Tensor:
    """A tensor of `shape` with `value` throughout, as `as_tensor` converts it."""
    return as_tensor(value, dtype).broadcast(shape)

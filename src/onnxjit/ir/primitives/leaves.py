"""Nodes without inputs: a region's inputs, constants, and values computed from an index."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import xxhash

from onnxjit.base import dtypes
from onnxjit.base.dtypes import INT64, STRING, Array, DType
from onnxjit.base.errors import Unsupported
from onnxjit.ir import dims
from onnxjit.ir.dims import Dim, Expression, Symbol
from onnxjit.ir.tensor import Operand, Primitive, Role, Tensor, node

# NumPy's limit on rank. AXES[i] stands for the index along axis i of the node that mentions it.
AXES = tuple(Symbol(f"i{axis}") for axis in range(64))


class Data:
    """The array of a constant, compared by `key`."""

    def __init__(self, array: Array, key: Hashable) -> None:
        self.array = array
        self.key = key

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Data) and self.key == other.key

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
        axis = AXES.index(symbol)
        return np.arange(dims.hint(shape[axis])).reshape((-1,) + (1,) * (len(shape) - axis - 1))

    functions: dims.Functions = {
        "floordiv": lambda a, b: a // np.maximum(b, 1),
        "minimum": np.minimum,
        "maximum": np.maximum,
    }
    return np.asarray(dims.evaluate(expression, lookup, functions), np.int64)


INPUT: Primitive = Primitive("input", Role.LEAF)
CONSTANT = Primitive("constant", Role.LEAF, lambda x: x.attrs["data"].array)
INDEX: Primitive = Primitive("index", Role.SCALAR, lambda x: index_grid(x.attrs["value"], x.shape))


def placeholder(dtype: DType, shape: Sequence[Dim], source: Hashable) -> Tensor:
    """A value that arrives at run time. `source` tells it from every other."""
    return node(INPUT, (), dtype, shape, source=source)


def constant(value: Any, dtype: DType | None = None, *, key: Hashable = None) -> Tensor:
    """Wrap an array that nobody will change. A `key` that names it saves hashing its contents."""
    with np.errstate(over="ignore"):
        array = np.asarray(value, None if dtype is None else dtype.numpy)
    dtype = dtypes.from_numpy(array.dtype)
    if dtype is STRING:
        array = array.astype(object, copy=False)
        key = key or tuple(array.flat)
    elif key is None:
        key = xxhash.xxh3_128_digest(array.reshape(-1).copy().view(np.uint8).data)
    return node(CONSTANT, (), dtype, array.shape, data=Data(array, key))


def from_index(shape: Sequence[Dim], function: Callable[..., Dim]) -> Tensor:
    """An int64 tensor whose element at an index is `function(*index)`."""
    return node(INDEX, (), INT64, shape, value=function(*axis_indices(shape)))


def arange(size: Dim) -> Tensor:
    return from_index([size], lambda position: position)


def as_tensor(value: Operand, dtype: DType) -> Tensor:
    """Make a scalar of a number or a `Dim`. A tensor stays as it is."""
    if isinstance(value, Tensor):
        return value
    if isinstance(value, Expression):
        return from_index((), lambda: value).cast(dtype)
    return constant(value, dtype)


def full(shape: Sequence[Dim], value: Operand, dtype: DType) -> Tensor:
    return as_tensor(value, dtype).broadcast(shape)

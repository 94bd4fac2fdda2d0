"""Looks values up in tables. Numbers are searched in compiled code, and strings in a dict."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from itertools import repeat
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from onnxjit import ir
from onnxjit.base import dtypes
from onnxjit.base.dtypes import FLOAT32, INT32, INT64, STRING, UINT64, Array, DType
from onnxjit.base.errors import Fail, InvalidGraph
from onnxjit.frontend.ops.ml.common import ML, check_count, one_of
from onnxjit.frontend.registry import UseHost, host_op, op
from onnxjit.ir import Tensor
from onnxjit.ir.evaluator import evaluate

_MAX_SPARSE_TABLE = 4096
_KNOWN_CATEGORY = ir.Check(Fail, "the category {value} is unknown, and zeros is 0")


class KeyIndex:
    """Finds each element's position among `keys`: the last that matches, or else `len(keys)`."""

    def __init__(self, keys: Array, *, signed_zero: bool = False) -> None:
        self.keys, self.dtype, self._signed_zero = keys, dtypes.from_numpy(keys.dtype), signed_zero

    @cached_property
    def _positions(self) -> dict[Any, int]:
        return {key: position for position, key in enumerate(self.keys.tolist())}

    @cached_property
    def _sorted(self) -> tuple[Array, Array]:
        """The distinct keys as `_as_comparable` gives them, rising, and their positions."""
        [comparable] = evaluate([self._as_comparable(ir.constant(self.keys))])
        comparable, first = np.unique(comparable[::-1], return_index=True)
        return comparable, len(self.keys) - 1 - first

    def _as_comparable(self, x: Tensor) -> Tensor:
        """Integers that are equal where elements match, as all NaNs do."""
        if not x.dtype.is_float:
            return x
        bits = x.bitcast(dtypes.integer(x.dtype.bits, signed=True))
        bits = bits if self._signed_zero else ir.where(ir.equal(x, 0), 0, bits)
        return ir.where(ir.is_nan(x), -1, bits)

    def _check(self, dtype: DType) -> None:
        if dtype is not self.dtype:
            raise InvalidGraph(f"the keys are {self.dtype}, and the input is {dtype}")

    def search(self, x: Tensor, values: Array | None = None) -> Tensor:
        """Give the entry of `values` at each element's position, or without them the position."""
        self._check(x.dtype)
        values = np.arange(len(self.keys) + 1) if values is None else values
        missing = ir.constant(values[-1])
        if not len(self.keys):
            return missing.broadcast(x.shape)
        (comparable, positions), x = self._sorted, self._as_comparable(x)
        lowest, span = int(comparable[0]), int(comparable[-1]) - int(comparable[0]) + 1
        if span <= max(_MAX_SPARSE_TABLE, 4 * len(comparable)):
            # Keys that lie close together index the table, and all others its last entry.
            direct = np.full(span + 1, values[-1])
            direct[comparable.astype(np.int64) - lowest] = values[positions]
            offsets = (x.cast(INT64) - lowest).bitcast(UINT64)
            return ir.take(ir.constant(direct), ir.minimum(offsets, span), 0)
        # A binary search, unrolled.
        table, remaining = ir.constant(comparable), len(comparable)
        found = ir.full(x.shape, 0, INT32)
        while remaining > 1:
            probe = found + remaining // 2
            found = ir.where(ir.take(table, probe, 0) <= x, probe, found)
            remaining -= remaining // 2
        matches = ir.equal(ir.take(table, found, 0), x)
        return ir.where(matches, ir.take(ir.constant(values[positions]), found, 0), missing)

    def find(self, x: Array) -> Array:
        if x.dtype is not self.keys.dtype:
            self._check(dtypes.from_numpy(x.dtype))
        if self.dtype.is_float:
            return evaluate([self.search(ir.constant(x, key=object()))])[0]
        positions = map(self._positions.get, x.ravel().tolist(), repeat(len(self.keys)))
        return np.fromiter(positions, np.intp, x.size).reshape(x.shape)


class _LookupTable:
    def __init__(self, index: KeyIndex, values: Array, default: Any) -> None:
        check_count("the list of values", values, len(index.keys))
        self._index, self._values = index, np.append(values, np.array(default, values.dtype))

    def __call__(self, x: Any) -> Any:
        if isinstance(x, np.ndarray):
            return self._values.take(self._index.find(x).ravel()).reshape(x.shape)
        if self._values.dtype.hasobject:
            raise UseHost
        return self._index.search(x, self._values)


@op("LabelEncoder", since=2, domain=ML)
@host_op("LabelEncoder", since=2, domain=ML, fresh=True)
class LabelEncoder(_LookupTable):
    def __init__(
        self,
        *,
        version: int,
        keys_int64s: Sequence[int] | None = None,
        keys_floats: Sequence[float] | None = None,
        keys_strings: Sequence[str] | None = None,
        keys_tensor: Array | None = None,
        values_int64s: Sequence[int] | None = None,
        values_floats: Sequence[float] | None = None,
        values_strings: Sequence[str] | None = None,
        values_tensor: Array | None = None,
        default_int64: int = -1,
        default_float: float = -0.0,
        default_string: str = "_Unused",
        default_tensor: Array | None = None,
    ) -> None:
        keys = one_of(
            keys_int64s=keys_int64s,
            keys_floats=keys_floats,
            keys_strings=keys_strings,
            keys_tensor=keys_tensor,
        )
        values = one_of(
            values_int64s=values_int64s,
            values_floats=values_floats,
            values_strings=values_strings,
            values_tensor=values_tensor,
        )
        default = np.array(
            {"O": default_string, "f": default_float}.get(values.dtype.kind, default_int64)
        ).astype(values.dtype)
        if default_tensor is not None:
            if (default_tensor.dtype, default_tensor.size) != (values.dtype, 1):
                raise InvalidGraph("default_tensor must be one element of the values' type")
            default = default_tensor
        super().__init__(KeyIndex(keys, signed_zero=version < 4), values, default)


@host_op("CategoryMapper", domain=ML, fresh=True)
class CategoryMapper:
    def __init__(
        self,
        *,
        cats_strings: Sequence[str] = (),
        cats_int64s: Sequence[int] = (),
        default_string: str = "_Unused",
        default_int64: int = -1,
    ) -> None:
        strings, numbers = np.array(cats_strings, object), np.array(cats_int64s, np.int64)
        self._to_numbers = _LookupTable(KeyIndex(strings), numbers, default_int64)
        self._to_strings = _LookupTable(KeyIndex(numbers), strings, default_string)

    def __call__(self, x: Array) -> Array:
        return self._to_numbers(x) if x.dtype.hasobject else self._to_strings(x)


@host_op("LabelEncoder", domain=ML, fresh=True)
class ClassEncoder(CategoryMapper):
    def __init__(
        self,
        *,
        classes_strings: Sequence[str] = (),
        default_string: str = "_Unused",
        default_int64: int = -1,
    ) -> None:
        super().__init__(
            cats_strings=classes_strings,
            cats_int64s=range(len(classes_strings)),
            default_string=default_string,
            default_int64=default_int64,
        )


@op("OneHotEncoder", domain=ML)
@host_op("OneHotEncoder", domain=ML, fresh=True)
class OneHotEncoder:
    def __init__(
        self,
        *,
        cats_int64s: Sequence[int] | None = None,
        cats_strings: Sequence[str] | None = None,
        zeros: int = 1,
    ) -> None:
        self._index = KeyIndex(one_of(cats_int64s=cats_int64s, cats_strings=cats_strings))
        self._count, self._strict = len(self._index.keys), not zeros

    def __call__(self, x: Any) -> Any:
        return self._encode_on_host(x) if isinstance(x, np.ndarray) else self._encode(x)

    def _encode(self, x: Tensor) -> Tensor:
        if self._index.dtype is STRING:
            raise InvalidGraph(f"the categories are strings, and the input is {x}")
        numbers = x.cast(INT64)
        if x.dtype.is_float:
            numbers = ir.where(ir.is_nan(x), INT64.lowest, numbers)
        if self._strict:
            numbers = ir.require(
                numbers, self._index.search(numbers) < self._count, _KNOWN_CATEGORY
            )
        return ir.equal(numbers.unsqueeze(-1), ir.constant(self._index.keys)).cast(FLOAT32)

    def _encode_on_host(self, x: Array) -> Array:
        if not x.dtype.hasobject:
            return evaluate([self._encode(ir.constant(x, key=object()))])[0].copy()
        positions = self._index.find(x).ravel()
        if self._strict and self._count in positions:
            raise _KNOWN_CATEGORY.failure(x.ravel()[positions.argmax()], 0)
        return self._rows[positions].reshape((*x.shape, self._count))

    @cached_property
    def _rows(self) -> Array:
        """The row for each position, and zeros last, as windows on a line with a single 1."""
        line = np.zeros(2 * self._count, np.float32)
        line[self._count :][:1] = 1
        return sliding_window_view(line, self._count)[::-1]

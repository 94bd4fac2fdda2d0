"""Runs a model over the rows of a table: columns become inputs, and outputs become columns."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from onnxjit.api.session import InferenceSession, NodeArg
from onnxjit.base.dtypes import STRING, Array, DType
from onnxjit.base.errors import InvalidArgument
from onnxjit.tools.plain import plain

__all__ = ["MISSING", "NamedColumns", "RecordBatch", "Scorer", "narrowed"]

# By name, each a NumPy or Arrow array.
NamedColumns = dict[str, Any]

MISSING = "the cell is empty; --allow-missing feeds NaN to an input of floats"
# pandas saves an index without a name as "" in CSV, and reads that back as "Unnamed: 0".
_UNNAMED = re.compile(r"|Unnamed: \d+(\.\d+)*|__index_level_\d+__")


class RecordBatch(Protocol):
    """Some rows of a table, whatever its format. There is at least one."""

    def __len__(self) -> int: ...

    def values(self, column: str, dtype: DType) -> Array:
        """The column in this type. A cell that does not convert is an error that names it."""

    def original(self, column: str) -> Any:
        """The column as the table has it: a NumPy or Arrow array."""


class Scorer:
    """Feeds a session from the columns of a table, one batch of records at a time.

    Each input takes the column of its name. Failing that, a model's only input takes the `chosen`
    columns, or else all that have a name and are neither `kept` nor `indexes`. The result has the
    `kept` columns, and then those of the `fetched` outputs, or of all.
    """

    def __init__(
        self,
        session: InferenceSession,
        columns: Sequence[str],
        *,
        chosen: Sequence[str] = (),
        kept: Sequence[str] = (),
        fetched: Sequence[str] = (),
        indexes: Sequence[str] = (),
    ) -> None:
        self._session, self._columns = session, list(columns)
        self._inputs = session.get_inputs()
        self._outputs = list(fetched or (each.name for each in session.get_outputs()))
        self._kept = [self._find(name) for name in kept]
        self._indexes = [x for x in columns if x in indexes or _UNNAMED.fullmatch(x)]
        self._sources = self._assign([self._find(name) for name in chosen])
        numeric = (each.name for each in self._inputs if each.value_type.dtype is not STRING)
        self.numeric_columns = [column for name in numeric for column in self._sources[name]]
        sizes = (each.shape[0] for each in self._inputs if each.shape)
        self.fixed_batch_size = next((size for size in sizes if isinstance(size, int)), None)

    def _matches(self, name: str) -> list[str]:
        exact = [each for each in self._columns if each == name]
        return exact or [each for each in self._columns if each.casefold() == name.casefold()]

    def _find(self, name: str) -> str:
        if len(found := self._matches(name)) != 1:
            raise InvalidArgument(
                f'the table has {len(found) or "no"} columns named "{name}"; its first row or '
                f"schema names {self._columns}"
            )
        return found[0]

    def _assign(self, chosen: list[str]) -> dict[str, list[str]]:
        names = [each.name for each in self._inputs]
        if len(names) != 1:
            if chosen:
                raise InvalidArgument(f"columns can be chosen for one input, and there are {names}")
            return {name: [self._find(name)] for name in names}
        # Only in its own case: an input "X" must not take just the column "x" of "x, y, z".
        own = [name for name in self._columns if name in names]
        others = [name for name in self._columns if name not in (*self._kept, *self._indexes)]
        return {names[0]: [self._find(name) for name in chosen or own or others]}

    def score(self, records: RecordBatch) -> NamedColumns:
        """Run the model. A batch may be no larger than `fixed_batch_size`, if that is set."""
        count = self.fixed_batch_size or len(records)
        feed = {x.name: self._gather(records, x, count) for x in self._inputs}
        columns = [(name, records.original(name)) for name in self._kept]
        for name, value in zip(self._outputs, self._session.run(self._outputs, feed), strict=True):
            columns += _output_columns(name, value, count)
        for name, repeats in Counter(name for name, _ in columns).items():
            if repeats > 1:
                raise InvalidArgument(f'the result would have {repeats} columns named "{name}"')
        return {name: values[: len(records)] for name, values in columns}

    def _gather(self, records: RecordBatch, declared: NodeArg, count: int) -> Array:
        """Make one input. For a fixed batch size, the last row is repeated to fill it."""
        columns, dtype = self._sources[declared.name], declared.value_type.dtype
        shape = declared.value_type.shape
        if declared.value_type.kind != "tensor" or dtype is None or shape == ():
            raise InvalidArgument(f'the input "{declared.name}" cannot be made of rows')
        if not columns:
            raise InvalidArgument(f'no column is left for "{declared.name}": {self._advice()}')
        arrays = [records.values(name, dtype).reshape(len(records), -1) for name in columns]
        matrix = np.pad(np.hstack(arrays), [(0, count - len(records)), (0, 0)], mode="edge")
        sizes = [size if isinstance(size, int) else -1 for size in shape[1:]] if shape else [-1]
        try:
            return matrix.reshape(count, *sizes)
        except ValueError:
            raise InvalidArgument(
                f'the input "{declared.name}" has the shape {declared.shape}, and each row gives '
                f"{matrix.shape[1]} values, from {columns}: {self._advice()}"
            ) from None

    def _advice(self) -> str:
        advice = "choose with --columns or --keep"
        if self._indexes:
            advice += f" (unnamed columns and pandas' index are left out: {self._indexes})"
        return advice


def narrowed(values: Array, dtype: np.dtype[Any]) -> Array:
    """Round float64 values. Raises a ValueError if one would become infinite or NaN."""
    with np.errstate(over="ignore"):
        result = values.astype(dtype)
    if (lost := np.isfinite(values) & ~np.isfinite(result)).any():
        raise ValueError(f"{values[lost][0]} is too large for {dtype}")
    return result


def _output_columns(name: str, value: Any, count: int) -> list[tuple[str, Array]]:
    """Make columns of one output: one for each key of a map, or for each element of a row."""
    if isinstance(value, list) and len(value) == count and isinstance(value[0], Mapping):
        return [(f"{name}_{key}", np.array([row[key] for row in value])) for key in value[0]]
    if not isinstance(value, np.ndarray) or value.shape[:1] != (count,):
        raise InvalidArgument(f'the output "{name}" has no entry for each row; --fetch the others')
    matrix = value if value.dtype.hasobject else plain(value)
    matrix = matrix.reshape(count, math.prod(value.shape[1:]))
    if matrix.shape[1] == 1:
        return [(name, matrix[:, 0])]
    return [(f"{name}_{number}", column) for number, column in enumerate(matrix.T)]

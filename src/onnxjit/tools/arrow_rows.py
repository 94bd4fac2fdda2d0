"""Rows that Arrow holds, through the optional pyarrow."""

from __future__ import annotations

import importlib
from dataclasses import dataclass
from typing import Any

from onnxjit.base.dtypes import STRING, Array, DType, Kind
from onnxjit.base.errors import Fail, InvalidArgument
from onnxjit.tools.scoring import MISSING, NamedColumns, narrowed

__all__ = ["ArrowBatch", "import_arrow", "to_record_batch"]


def import_arrow() -> Any:
    """Return `pyarrow`, with its Parquet module. Raises `Fail` if it is not installed."""
    try:
        importlib.import_module("pyarrow.parquet")
    except ImportError:
        raise Fail("Parquet needs an extra: pip install 'onnxjit[parquet]'") from None
    return importlib.import_module("pyarrow")


def to_record_batch(columns: NamedColumns) -> Any:
    """The columns as one Arrow `RecordBatch`."""
    arrow = import_arrow()
    return arrow.record_batch([arrow.array(values) for values in columns.values()], list(columns))


@dataclass
class ArrowBatch:
    """Rows of a table for a `Scorer`. With `allow_missing`, a null among floats is NaN."""

    batch: Any  # A `RecordBatch`.
    allow_missing: bool
    first: int | None = None  # The number of the first row, where the table has an order.

    def __len__(self) -> int:
        return len(self.batch)

    def original(self, column: str) -> Any:
        return self.batch.column(column)

    def values(self, column: str, dtype: DType) -> Array:
        arrow, cells, place = import_arrow(), self.original(column), f'column "{column}"'
        if hasattr(cells, "value_lengths") and hasattr(cells, "flatten"):
            if cells.null_count or len(cells.value_lengths().unique()) > 1:
                raise InvalidArgument(f"{place}: the lists differ in length")
            cells = cells.flatten()
        is_float = dtype.kind in (Kind.FLOAT, Kind.COMPLEX)
        if cells.null_count and not (is_float and self.allow_missing):
            row = cells.is_null().index(True).as_py() * len(self) // len(cells)
            place += "" if self.first is None else f", row {self.first + row}"
            raise InvalidArgument(f"{place}: {MISSING}")
        try:
            if dtype is STRING:
                return cells.cast(arrow.string()).to_numpy(zero_copy_only=False)
            if is_float:
                wide = cells.cast(arrow.float64(), safe=False)  # Floats may round.
                return narrowed(wide.to_numpy(zero_copy_only=False), dtype.numpy)
            return _exact(cells, dtype)
        except (arrow.ArrowException, ValueError) as error:
            raise InvalidArgument(f"{place}: {error}") from None


def _exact(cells: Any, dtype: DType) -> Array:
    """Arrow would take any number but 0 for true, and lacks the integers of under 8 bits."""
    arrow = import_arrow()
    if arrow.types.is_dictionary(cells.type):
        cells = cells.dictionary_decode()
    is_number = arrow.types.is_primitive(cells.type) or arrow.types.is_decimal(cells.type)
    if dtype.is_narrow or (dtype.kind is Kind.BOOL and is_number):
        values = cells.cast(arrow.int64()).to_numpy()
        if (outside := (values < dtype.lowest) | (values > dtype.highest)).any():
            raise ValueError(f"{values[outside][0]} is not a value of {dtype}")
        return values.astype(dtype.numpy)
    return cells.cast(arrow.from_numpy_dtype(dtype.numpy)).to_numpy(zero_copy_only=False)

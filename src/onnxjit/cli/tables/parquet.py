"""Reads Parquet a batch at a time."""

from __future__ import annotations

from collections.abc import Iterator

from onnxjit.cli.errors import CommandError
from onnxjit.tools.arrow_rows import ArrowBatch, import_arrow

_READ_BYTES = 1 << 20


class ParquetTable:
    def __init__(self, path: str, *, allow_missing: bool) -> None:
        self._path, self._allow_missing = path, allow_missing
        self._arrow = import_arrow()
        try:
            # Without these options, whole row groups are read into memory.
            self._file = self._arrow.parquet.ParquetFile(
                self._arrow.OSFile(path), buffer_size=_READ_BYTES, pre_buffer=False
            )
        except self._arrow.ArrowException as error:
            raise CommandError(f"cannot read {path}: {error}") from None
        self.columns: list[str] = self._file.schema_arrow.names
        # A range of numbers is described there too, and has no column.
        described = (self._file.schema_arrow.pandas_metadata or {}).get("index_columns", [])
        self.indexes = [name for name in described if isinstance(name, str)]

    def close(self) -> None:
        self._file.close(force=True)

    def batches(self, size: int) -> Iterator[ArrowBatch]:
        first = 1
        try:
            for batch in filter(len, self._file.iter_batches(size)):
                yield ArrowBatch(batch, self._allow_missing, first)
                first += len(batch)
        except self._arrow.ArrowException as error:
            raise CommandError(f"cannot read {self._path}: {error}") from None

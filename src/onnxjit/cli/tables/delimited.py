"""Reads CSV as spreadsheets save it: finds the names, the rows that count and the decimal mark."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from onnxjit import InvalidArgument
from onnxjit.base.dtypes import STRING, Array, DType, Kind
from onnxjit.cli import scalars
from onnxjit.cli.errors import CommandError
from onnxjit.cli.tables.records import CsvRecord, Records
from onnxjit.tools.scoring import MISSING, narrowed

_PLAIN_CHARACTERS = {mark: re.compile(f"[-+0-9eE{mark}\n]*") for mark in ("", ".", ",")}
# The mark in such a number may as well separate thousands.
_MAYBE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_CELLS_AHEAD = 1 << 16


class DelimitedTable:
    def __init__(
        self,
        path: str,
        *,
        encoding: str | None,
        decimal: str | None,
        header: bool | None,
        skipped: int,
        allow_missing: bool,
    ) -> None:
        self.path = path
        self.numeric_columns: Sequence[str] = ()  # Only these can show the decimal mark.
        self._header, self._allow_missing = header, allow_missing
        self._open = partial(Records, path, encoding, skipped, "," if decimal != "," else ";")
        self._records = self._open()
        # With any other delimiter, the mark is known only once a number shows it.
        self._decimal = decimal or ("." if self._records.delimiter == "," else "")
        try:
            self._read_header()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._records.close()

    def _read_header(self) -> None:
        self._rows: Iterator[CsvRecord] = iter(self._records)
        if self._header is False:
            self.columns = [str(position + 1) for position in range(self._look_for_width())]
            self._names_row = 0
        else:
            self._names_row, cells = next((x for x in self._rows if _filled_width(x[1])), (0, []))
            self.columns = [cell.strip() for cell in cells[: _filled_width(cells)]]
        if not self.columns:
            raise CommandError(f"{self.path} is empty")
        self.positions = {name: position for position, name in enumerate(self.columns)}

    def _look_for_width(self) -> int:
        """Without names, an empty cell at the end of a row is a missing value or mere padding."""
        self._rows, ahead = itertools.tee(self._rows)
        rows = (cells for _, cells in ahead if _filled_width(cells) or len(cells) > 1)
        if self._allow_missing:
            return len(next(rows, []))
        first = next(filter(_filled_width, rows), [])
        later = itertools.islice(rows, _CELLS_AHEAD // max(1, len(first)))
        return min(len(first), max(map(_filled_width, itertools.chain([first], later))))

    def confirm_header(self, wanted: Sequence[str], could_be_text: bool) -> None:
        """Refuse a first row that may be data, unless it has one of the `wanted` names."""
        names = {name.casefold() for name in self.columns if scalars.could_be_name(name)}
        if self._header is not None or not names.isdisjoint(map(str.casefold, wanted)):
            return
        for cell in filter(None, self.columns):
            if could_be_text or cell.casefold() not in names:
                raise InvalidArgument(
                    f"row {self._names_row} holds {cell!r}, which may be a name or a value: pass "
                    "--no-header if the row is data, --header if it has the names, or --skip-rows "
                    "if it is a title"
                )

    def batches(self, size: int) -> Iterator[_CsvBatch]:
        counted = self._counted_rows()
        while records := list(itertools.islice(counted, size)):
            yield _CsvBatch(self, records)

    def _counted_rows(self) -> Iterator[CsvRecord]:
        """A row of empty cells is a gap in the sheet, unless values may be missing."""
        width, last = len(self.columns), self._names_row
        for number, cells in self._rows:
            if not (filled := _filled_width(cells)):
                is_row = self._allow_missing and len(cells) >= width
                # A lone empty cell that is quoted was written on purpose.
                if not (is_row or (width == 1 and cells == [""])):
                    continue
            if len(cells) < width or filled > width:
                raise CommandError(
                    f"{self.path}, row {number}: it has {len(cells)} cells, and the first row "
                    f"has {width}; look for an unquoted separator, a decimal comma (--decimal) or "
                    "a title above the names (--skip-rows)"
                )
            if width == 1 and self._allow_missing:
                # In a table of one column, spreadsheets save an empty cell as an empty line.
                first = max(last + 1, self._records.first_number)
                yield from ((gap, [""]) for gap in range(first, number))
            yield number, cells
            last = number

    def parse_quickly(self, cells: list[str]) -> Array | None:
        """Floats for cells that are all plain numbers, or else None."""
        text = "\n".join(cells)
        if not _PLAIN_CHARACTERS[self._decimal].fullmatch(text):
            return None
        try:
            values = np.array(text.replace(",", ".").split("\n"), np.float64)
        except ValueError:
            return None
        return values if len(values) == len(cells) and np.isfinite(values).all() else None

    def parse(self, cell: str, dtype: DType) -> int | float:
        """Raises a ValueError that says what is wrong with the cell."""
        if not (text := scalars.clean(cell)):
            if self._allow_missing and dtype.is_float:
                return np.nan
            raise ValueError(MISSING)
        if not self._decimal and (mark := _mark(text)):
            self._decimal = self._choose_decimal(text, mark, dtype)
        return scalars.parse(cell, dtype, self._decimal or ".")

    def _choose_decimal(self, text: str, mark: str, dtype: DType) -> str:
        """Choose the table's decimal mark, at its first number that has a point or a comma."""
        if not _MAYBE_THOUSANDS.fullmatch(text):
            return mark
        if shown := self._find_decimal():
            return shown
        # Spreadsheets use semicolons just where the comma is the decimal mark.
        if (self._records.delimiter, mark) == (";", ",") and not dtype.is_integer:
            return mark
        raise ValueError(
            f"{text!r} may be a fraction or {text.replace(mark, '')}, and no other number shows "
            f'which: pass --decimal "{mark}" for the fraction, or remove the thousands separators'
        )

    def _find_decimal(self) -> str:
        """Read the table again, up to a number whose mark cannot separate thousands."""
        if not os.path.isfile(self.path):  # A pipe can be read only once.
            return ""
        positions = [self.positions[name] for name in self.numeric_columns]
        with closing(self._open()) as records:
            for number, cells in records:
                if number > self._names_row and len(cells) >= len(self.columns):
                    for text in (scalars.clean(cells[position]) for position in positions):
                        if (mark := _mark(text)) and not _MAYBE_THOUSANDS.fullmatch(text):
                            return mark
        return ""


def _filled_width(cells: list[str]) -> int:
    """The number of cells up to the last that is filled."""
    count = len(cells)
    while count and not cells[count - 1].strip():
        count -= 1
    return count


def _mark(text: str) -> str:
    mark = "," if "," in text else "." if "." in text else ""
    return mark if mark and scalars.NUMBER.fullmatch(text) else ""


@dataclass
class _CsvBatch:
    table: DelimitedTable
    rows: list[CsvRecord]

    def __len__(self) -> int:
        return len(self.rows)

    def original(self, column: str) -> Array:
        position = self.table.positions[column]
        return np.array([cells[position] for _, cells in self.rows], object)

    def values(self, column: str, dtype: DType) -> Array:
        cells = self.original(column)
        if dtype is STRING:
            return cells
        if dtype.is_integer or dtype.kind is Kind.BOOL:
            return self._parse_each(column, dtype, dtype.numpy)
        if (wide := self.table.parse_quickly(cells.tolist())) is None:
            wide = self._parse_each(column, dtype, float)
        try:
            return narrowed(wide, dtype.numpy)
        except ValueError as error:
            raise InvalidArgument(f'column "{column}": {error}') from None

    def _parse_each(self, column: str, dtype: DType, held: Any) -> Array:
        position, parsed = self.table.positions[column], []
        for number, cells in self.rows:
            try:
                parsed.append(self.table.parse(cells[position], dtype))
            except ValueError as error:
                raise InvalidArgument(f'row {number}, column "{column}": {error}') from None
        return np.array(parsed, held)

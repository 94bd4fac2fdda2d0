"""Splits a CSV file into rows of cells, whatever its delimiter and line ends."""

from __future__ import annotations

import codecs
import csv
import io
import itertools
import re
from collections.abc import Iterator
from contextlib import contextmanager

from onnxjit.cli.errors import CommandError

# A row's number in a spreadsheet, and its cells. An empty line has none.
CsvRecord = tuple[int, list[str]]

# In order of preference, because names hold commas more often than they hold the others.
_DELIMITERS = "\t;,|"
_MAX_CELL_LENGTH = 1 << 26


class Records:
    def __init__(self, path: str, encoding: str | None, skipped: int, default: str) -> None:
        """`default` is the delimiter of a table whose first row has none."""
        self._path = path
        self.first_number = skipped + 1
        self._file = _open_text(path, encoding)
        try:
            with self._decoding():
                for _ in itertools.islice(self._file, skipped):
                    pass
                self._lines, self.delimiter, self._is_spaced = self._find_delimiter(default)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._file.close()

    def __iter__(self) -> Iterator[CsvRecord]:
        csv.field_size_limit(_MAX_CELL_LENGTH)
        reader = csv.reader(
            self._lines, delimiter=self.delimiter, skipinitialspace=self._is_spaced, strict=True
        )
        number = self.first_number - 1
        try:
            with self._decoding():
                for number, cells in enumerate(reader, self.first_number):
                    yield number, cells
        except csv.Error as error:
            raise CommandError(f"{self._path}, row {number + 1}: bad quoting: {error}") from None

    @contextmanager
    def _decoding(self) -> Iterator[None]:
        try:
            yield
        except UnicodeError:
            raise CommandError(
                f"{self._path} is not {self._file.encoding.removesuffix('-sig')} text: save it as "
                "CSV UTF-8, or name its --encoding (Excel on Windows often uses cp1252)"
            ) from None

    def _find_delimiter(self, default: str) -> tuple[Iterator[str], str, bool]:
        """Also return the lines, and whether a space belongs to the delimiter, as in "a, b"."""
        head: list[str] = []
        for line in self._file:
            head.append(line)
            if line.strip() and "".join(head).count('"') % 2 == 0:
                break
        text = "".join(head)
        if "\0" in text:
            raise CommandError(f"{self._path} holds null bytes: it is binary, or needs --encoding")
        if declared := re.fullmatch(r'"?sep=([^"\r\n])"?\s*', text):
            return self._file, declared[1], False
        unquoted = re.sub(r'"[^"]*"', "", text)
        delimiter = next((each for each in _DELIMITERS if each in unquoted), default)
        is_spaced = 0 < unquoted.count(delimiter) == unquoted.count(f"{delimiter} ")
        return itertools.chain(head, self._file), delimiter, is_spaced


def _open_text(path: str, encoding: str | None) -> io.TextIOWrapper[io.BufferedReader]:
    file = open(path, "rb")  # noqa: SIM115
    head = file.peek(4)
    if head.startswith(b"PK\x03\x04"):
        file.close()
        raise CommandError(f"{path} is a workbook under another name; save the sheet as CSV")
    if encoding in (None, "utf-8"):
        is_wide = head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        encoding = "utf-16" if is_wide else "utf-8-sig"
    return io.TextIOWrapper(file, encoding, newline="")

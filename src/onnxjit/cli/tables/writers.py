"""Writes scored batches as CSV, JSON lines or Parquet."""

from __future__ import annotations

import csv
import io
import itertools
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from onnxjit.cli import files
from onnxjit.cli.errors import CommandError
from onnxjit.cli.scalars import NUMBER
from onnxjit.tools.arrow_rows import import_arrow, to_record_batch
from onnxjit.tools.scoring import NamedColumns

SUFFIXES = (".csv", ".parquet", ".jsonl")
_FORMULA_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")
_CELLS_PER_GROUP = 1 << 20


def write(batches: Iterator[NamedColumns], path: str | None, as_json: bool) -> None:
    """Without a path, write to stdout. A file appears only if every batch succeeds."""
    first = next(batches)
    names = list(first)
    checked = (_checked(batch, names) for batch in itertools.chain([first], batches))
    if path is None:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8", newline="")
        (_write_json_lines if as_json else _write_csv)(sys.stdout, names, checked)
        return
    with files.replacing(path) as draft:
        if files.suffix(path) == ".parquet":
            _write_parquet(draft, checked)
            return
        write_text = _write_csv if files.suffix(path) == ".csv" else _write_json_lines
        with draft.open("w", encoding="utf-8", newline="") as file:
            write_text(file, names, checked)


def _checked(batch: NamedColumns, names: list[str]) -> NamedColumns:
    if list(batch) != names:
        raise CommandError("the model's outputs change width from one batch to the next")
    return batch


def as_text(cell: Any) -> str:
    """Text for a spreadsheet, in which an apostrophe keeps a formula from running."""
    text = "" if cell is None else str(cell)
    is_formula = text.startswith(("\t", "\r")) or text.lstrip().startswith(_FORMULA_STARTS)
    return f"'{text}" if is_formula and not NUMBER.fullmatch(text) else text


def _listed(values: Any) -> list[Any]:
    return values.tolist() if isinstance(values, np.ndarray) else values.to_pylist()


def _write_csv(file: TextIO, names: list[str], batches: Iterable[NamedColumns]) -> None:
    def texts(values: Any) -> list[str]:
        if isinstance(values, np.ndarray) and values.dtype.kind in "biuf":
            # NumPy writes the shortest digits of each type. "-inf" would be taken for a formula.
            return ["'-inf" if text == "-inf" else text for text in values.astype(str).tolist()]
        return [as_text(cell) for cell in _listed(values)]

    writer = csv.writer(file)
    writer.writerow(map(as_text, names))
    for batch in batches:
        writer.writerows(zip(*map(texts, batch.values()), strict=True))


def _write_json_lines(file: TextIO, names: list[str], batches: Iterable[NamedColumns]) -> None:
    for batch in batches:
        for row in zip(*map(_listed, batch.values()), strict=True):
            file.write(files.to_json(dict(zip(names, row, strict=True))) + "\n")


def _write_parquet(path: Path, batches: Iterator[NamedColumns]) -> None:
    arrow = import_arrow()
    converted: Iterator[Any] = map(to_record_batch, batches)
    first = next(converted)
    converted = itertools.chain([first], converted)
    # The writer keeps a record of every row group, so small batches are gathered into large ones.
    gathered = min(1024, 1 + _CELLS_PER_GROUP // (len(first) * first.num_columns))
    with arrow.parquet.ParquetWriter(path, first.schema) as writer:
        while group := list(itertools.islice(converted, gathered)):
            writer.write_table(arrow.Table.from_batches(group))

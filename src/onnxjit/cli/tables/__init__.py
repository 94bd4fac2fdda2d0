"""Runs a tabular model over a CSV or Parquet file, one batch of rows at a time."""

from __future__ import annotations

import argparse
import codecs
from collections.abc import Iterator
from contextlib import closing
from typing import Any

from onnxjit import InferenceSession, InvalidArgument
from onnxjit.base.dtypes import STRING
from onnxjit.cli import files, models, terminal
from onnxjit.cli.errors import CommandError
from onnxjit.cli.tables import writers
from onnxjit.cli.tables.delimited import DelimitedTable
from onnxjit.cli.tables.parquet import ParquetTable
from onnxjit.tools.scoring import NamedColumns, Scorer

TableFile = DelimitedTable | ParquetTable

_DELIMITED = (".csv", ".tsv", ".txt")
_WORKBOOKS = (".xlsx", ".xls", ".ods", ".numbers")
_CELLS_PER_BATCH = 1 << 18
_MAX_ROWS_PER_BATCH = 4096


def is_table(path: str) -> bool:
    return files.suffix(path) in (*_DELIMITED, *_WORKBOOKS, ".parquet")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "tables",
        "With --input FILE.csv or FILE.parquet, each input takes the column of its name.\n"
        "Failing that, a model with one input takes all named columns, in order.",
    )
    names: dict[str, Any] = {"type": lambda text: text.split(","), "default": [], "metavar": "A,B"}
    group.add_argument("--columns", **names, help="the columns of the one input, in order")
    group.add_argument("--keep", **names, help="columns to copy to the output, such as an id")
    group.add_argument("--batch-size", type=models.positive, metavar="N", help="rows for each run")
    group.add_argument("--allow-missing", action="store_true", help="read empty numbers as NaN")
    group.add_argument(
        "--header",
        action=argparse.BooleanOptionalAction,
        help="whether a CSV's first row holds names; without it the columns are 1, 2, ...",
    )
    group.add_argument(
        "--skip-rows", type=models.positive, default=0, metavar="N", help="above a CSV's names"
    )
    group.add_argument("--encoding", type=_encoding, help="of a CSV (default: UTF-8 or UTF-16)")
    group.add_argument("--decimal", choices=".,", metavar="MARK", help="a CSV's decimal mark")


def _encoding(name: str) -> str:
    try:
        return codecs.lookup(name).name
    except LookupError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def score(arguments: argparse.Namespace) -> None:
    if len(arguments.input) > 1:
        raise CommandError("a table must be the only --input")
    if arguments.output:
        files.check_suffix(arguments.output, writers.SUFFIXES)
    [path] = arguments.input
    with closing(_open(path, arguments)) as table:
        session = models.load(arguments, extra_outputs=arguments.fetch)
        models.check_destinations(arguments, session, arguments.output)
        batches = _score_batches(session, table, arguments)
        try:
            writers.write(batches, arguments.output, arguments.json)
        except InvalidArgument as error:
            raise error.within(path) from None


def _open(path: str, arguments: argparse.Namespace) -> TableFile:
    if files.suffix(path) in _WORKBOOKS:
        raise CommandError(f"{path} is a workbook; save the sheet as CSV (UTF-8) first")
    if files.suffix(path) == ".parquet":
        return ParquetTable(path, allow_missing=arguments.allow_missing)
    return DelimitedTable(
        path,
        encoding=arguments.encoding,
        decimal=arguments.decimal,
        header=arguments.header,
        skipped=arguments.skip_rows,
        allow_missing=arguments.allow_missing,
    )


def _score_batches(
    session: InferenceSession, table: TableFile, arguments: argparse.Namespace
) -> Iterator[NamedColumns]:
    inputs = session.get_inputs()
    if isinstance(table, DelimitedTable):
        named = [*arguments.columns, *arguments.keep]
        takes_all_as_text = not named and [x.value_type.dtype for x in inputs] == [STRING]
        table.confirm_header([*named, *(x.name for x in inputs)], takes_all_as_text)
    scorer = Scorer(
        session,
        table.columns,
        chosen=arguments.columns,
        kept=arguments.keep,
        fetched=arguments.fetch,
        indexes=table.indexes if isinstance(table, ParquetTable) else (),
    )
    if isinstance(table, DelimitedTable):
        table.numeric_columns = scorer.numeric_columns
    default_size = min(_MAX_ROWS_PER_BATCH, 1 + _CELLS_PER_BATCH // max(1, len(table.columns)))
    done = 0
    with terminal.progress("Scoring") as update:
        for records in table.batches(
            scorer.fixed_batch_size or arguments.batch_size or default_size
        ):
            yield scorer.score(records)
            done += len(records)
            update(f"{done:,} rows")
    if not done:
        raise InvalidArgument("the table has no rows")

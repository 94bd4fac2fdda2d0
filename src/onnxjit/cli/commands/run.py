"""Run a model once, or over every row of a table, and print or save its outputs.

examples:
  onnxjit run model.onnx --random --shape batch=8
  onnxjit run model.onnx --input image=cat.npy --output scores.npz
  onnxjit run model.onnx --input inputs.npz --fetch /encoder/Add_output_0 --json
  onnxjit run forest.onnx --input rows.csv --keep id --output scored.parquet
"""

from __future__ import annotations

import argparse
import reprlib
from typing import Any

import numpy as np

from onnxjit.cli import files, inputs, models, tables, terminal
from onnxjit.tools.plain import plain


def configure(parser: argparse.ArgumentParser) -> None:
    models.add_model(parser)
    parser.add_argument(
        "-o",
        "--output",
        metavar="FILE",
        help="save as .npz, .npy, .json or .pb; for a table, as .csv, .parquet or .jsonl",
    )
    parser.add_argument(
        "--fetch",
        action="append",
        default=[],
        metavar="NAME",
        help="an output or intermediate tensor to return (default: every output)",
    )
    inputs.add_arguments(parser, always_random=False)
    tables.add_arguments(parser)
    models.add_session_options(parser)


def execute(arguments: argparse.Namespace) -> int:
    if any(map(tables.is_table, arguments.input)):
        tables.score(arguments)
        return 0
    if arguments.output:
        files.check_suffix(arguments.output)
    session = models.load(arguments, extra_outputs=arguments.fetch)
    models.check_destinations(arguments, session, arguments.output)
    feed = inputs.read_feed(arguments, session)
    with terminal.progress("Running"):
        results = models.run_by_name(session, feed)
    results = {name: results[name] for name in arguments.fetch or results}
    if arguments.output:
        files.write(arguments.output, results)
    if arguments.json:
        print(files.to_json(results))
    elif not arguments.output:
        for name, value in results.items():
            show_value(name, value)
    return 0


def show_value(name: str, value: Any) -> None:
    if isinstance(value, np.ndarray):
        text = np.array2string(plain(value), max_line_width=100, precision=6, threshold=100)
        terminal.show(f"{name}: {value.dtype}{list(value.shape)}", *text.split("\n"))
    else:
        terminal.show(f"{name}: {type(value).__name__}", reprlib.repr(value))

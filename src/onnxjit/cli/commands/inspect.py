"""Describe a model: its inputs, outputs, opsets, operators and weights; what is unsupported; what
runs in Python and why; and whether its calls can be merged into batches.

The exit code is 1 if the model cannot be loaded.

examples:
  onnxjit inspect model.onnx
  onnxjit inspect model.onnx --tensors
"""

from __future__ import annotations

import argparse
import textwrap
from collections import Counter
from collections.abc import Sequence
from typing import Any

from onnxjit.cli import files, models, terminal
from onnxjit.cli.errors import FAILED
from onnxjit.cli.terminal import format_bytes


def configure(parser: argparse.ArgumentParser) -> None:
    models.add_model(parser)
    parser.add_argument(
        "--tensors", action="store_true", help="list the tensors that `run --fetch` can return"
    )


def execute(arguments: argparse.Namespace) -> int:
    from onnxjit.tools import inspection

    if arguments.tensors:
        tensors = inspection.list_tensors(arguments.model)
        if arguments.json:
            print(files.to_json(tensors, indent=2))
        else:
            terminal.show_table(tensors.items())
        return 0
    with terminal.progress("Compiling"):
        description = inspection.describe(arguments.model)
    if arguments.json:
        print(files.to_json(description, indent=2))
    else:
        _show_contents(description)
        _show_support(description)
    if description["error"]:
        terminal.note(f"onnxjit inspect: {description['error']}")
    return FAILED if description["error"] else 0


def _section(title: str, rows: Sequence[Sequence[Any]], align: str = "") -> None:
    if rows:
        terminal.show("", title)
        terminal.show_table(rows, align, indent=2)


def _shape(sizes: Sequence[Any] | None) -> str:
    return "" if sizes is None else f"[{', '.join('?' if n is None else str(n) for n in sizes)}]"


def _show_contents(model: dict[str, Any]) -> None:
    terminal.show_table(
        [
            ("Model", f"{model['model']} ({format_bytes(model['file_bytes'])})"),
            ("Producer", f"{model['producer'] or 'unknown'} (IR version {model['ir_version']})"),
            ("Opsets", ", ".join(f"{name} {number}" for name, number in model["opsets"].items())),
        ]
    )
    for side in ("inputs", "outputs"):
        _section(side.title(), [(x["name"], x["type"], _shape(x["shape"])) for x in model[side]])
    metadata = model["metadata"].items()
    _section(
        "Metadata", [(key, f"{text:.70}" + "..." * (len(text) > 70)) for key, text in metadata]
    )
    counts = ", ".join(f"{name}:{count}" for name, count in model["operators"].items())
    nodes = sum(model["operators"].values())
    _section(f"Operators ({nodes} nodes)", [[line] for line in textwrap.wrap(counts, 96)])
    weights = model["weights"]
    totals = ", ".join(f"{format_bytes(n)} {name}" for name, n in weights["bytes_by_type"].items())
    _section(
        f"Largest of {weights['count']} weights ({totals})",
        [
            (format_bytes(x["bytes"]), x["type"] + _shape(x["shape"]), x["name"])
            for x in weights["largest"]
        ],
        ">",
    )
    _section("External data", [[name] for name in weights["external_files"]])


def _show_support(model: dict[str, Any]) -> None:
    _section(
        "Unsupported",
        [(f"{x['operator']}:{x['nodes']}", x["reason"]) for x in model["unsupported"]],
    )
    if model["error"]:
        return
    hosted = Counter((each["operator"], each["reason"]) for each in model["host"])
    _section("Runs in Python", [(f"{name}:{n}", reason) for (name, reason), n in hosted.items()])
    refusal = model["batching"]["reason"]
    terminal.show(
        "",
        f"Every operator is supported{'' if hosted else ', and compiles to machine code'}.",
        f"Calls cannot be merged into batches: {refusal}."
        if refusal
        else "Calls can be merged into batches along the first axis.",
    )

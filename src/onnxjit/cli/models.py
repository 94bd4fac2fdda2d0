"""The arguments that name a model and say how to load it."""

from __future__ import annotations

import argparse
from collections.abc import Mapping
from typing import Any

import onnxjit
from onnxjit.api.session import model_paths
from onnxjit.cli import files, inputs, terminal
from onnxjit.cli.errors import CommandError


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def non_negative(text: str) -> float:
    if not 0 <= float(text) < float("inf"):
        raise argparse.ArgumentTypeError(f"{text!r} is not a finite number of zero or more")
    return float(text)


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="an .onnx file, or hf://ORG/REPO/FILE")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def add_session_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("compilation")
    group.add_argument(
        "--threads", type=positive, default=0, metavar="N", help="default: every available core"
    )
    group.add_argument(
        "--precision",
        choices=("float32", "bfloat16"),
        default="float32",
        help="of the operands of matrix products (default: float32)",
    )
    group.add_argument("--no-optimize", action="store_true", help="turn off rewrites and fusion")


def session_options(arguments: argparse.Namespace, **others: Any) -> onnxjit.SessionOptions:
    options = onnxjit.SessionOptions(
        intra_op_num_threads=arguments.threads, precision=arguments.precision, **others
    )
    if arguments.no_optimize:
        options.graph_optimization_level = onnxjit.GraphOptimizationLevel.ORT_DISABLE_ALL
    return options


def load(arguments: argparse.Namespace, **options: Any) -> onnxjit.InferenceSession:
    with terminal.progress("Compiling"):
        return onnxjit.InferenceSession(arguments.model, session_options(arguments, **options))


def check_destinations(
    arguments: argparse.Namespace, session: onnxjit.InferenceSession, *paths: str | None
) -> None:
    """Call this before the work starts, with every file that the command will write."""
    files.check_destinations(paths, [*model_paths(session), *inputs.paths(arguments)])


def run_by_name(session: Any, feed: Mapping[str, Any]) -> dict[str, Any]:
    """Run one of our sessions or onnxruntime's, and return every output under its name."""
    names = [value.name for value in session.get_outputs()]
    try:
        return dict(zip(names, session.run(names, feed), strict=True))
    except (ValueError, RuntimeError) as error:  # As the API reports some bad feeds.
        raise CommandError(error) from None

"""Compile a small built-in classifier, run it, and check its answers against NumPy.

example:
  onnxjit example --save classifier.onnx && onnxjit inspect classifier.onnx
"""

from __future__ import annotations

import argparse
import time
from functools import partial

import numpy as np

import onnxjit
from onnxjit.cli import files, terminal
from onnxjit.cli.errors import FAILED
from onnxjit.tools import timing
from onnxjit.tools.example import Example

_TOLERANCE = 1e-5
_CALLS = 100


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--save", metavar="FILE", help="also write the model, to try other commands"
    )


def execute(arguments: argparse.Namespace) -> int:
    example = Example()
    if arguments.save:
        with files.replacing(arguments.save) as draft:
            draft.write_bytes(example.model)
    start = time.perf_counter()
    session = onnxjit.InferenceSession(example.model)
    elapsed = terminal.format_seconds(time.perf_counter() - start)
    terminal.show(f"Loaded a two-layer classifier as machine code in {elapsed}.")
    random, errors = np.random.default_rng(1), []
    for batch in (1, 8, 100):
        feed = {"features": random.standard_normal((batch, 64), np.float32)}
        [probabilities] = session.run(None, feed)
        errors.append(np.abs(probabilities - example.expected(feed["features"])).max())
        seconds = timing.mean_time(partial(session.run, None, feed), _CALLS)
        terminal.show(
            f"batch {batch:3}: {terminal.format_seconds(seconds)} a call, "
            f"differs from NumPy by at most {errors[-1]:.1e}"
        )
    return 0 if all(error < _TOLERANCE for error in errors) else FAILED

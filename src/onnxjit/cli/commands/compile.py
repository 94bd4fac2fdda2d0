"""Compile a model into the disk cache, so that later sessions with these options start warm.

What depends on the values of inputs compiles in a first run: give inputs to cover that too.

examples:
  onnxjit compile model.onnx
  onnxjit compile model.onnx --threads 4 --input inputs.npz
"""

from __future__ import annotations

import argparse
import json
from pathlib import Path

from onnxjit.cli import inputs, models, terminal
from onnxjit.cli.errors import CommandError
from onnxjit.tools import disk_cache


def configure(parser: argparse.ArgumentParser) -> None:
    models.add_model(parser)
    inputs.add_arguments(parser, always_random=False)
    models.add_session_options(parser)


def execute(arguments: argparse.Namespace) -> int:
    root = disk_cache.describe()["folder"]  # Fails before any work if the cache is off.
    session = models.load(arguments)
    if arguments.input or arguments.random or arguments.shape:
        arguments.random |= bool(arguments.shape)
        feed = inputs.read_feed(arguments, session)
        with terminal.progress("Compiling"):
            models.run_by_name(session, feed)
    if session.cache_key is None:
        raise CommandError(f"the model cannot be written to the cache in {root}")
    entries = disk_cache.describe()["entries"]
    size = sum(each["bytes"] for each in entries if each["key"] == session.cache_key)
    folder, count = str(Path(root, session.cache_key)), session.compilation_count
    if arguments.json:
        print(json.dumps({"entry": folder, "bytes": size, "compilations": count}))
    else:
        print(f"{folder}: {size / 1e6:,.1f} MB, {count} new plan{'s' * (count != 1)}")
    if not session.plan_count:
        terminal.note("No code is compiled yet. If it waits for inputs, give --input or --random.")
    return 0

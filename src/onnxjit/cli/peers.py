"""Other runtimes, which `verify` and `bench` compare with. Nothing else computes with them."""

from __future__ import annotations

import argparse
import importlib
import os
from collections.abc import Mapping
from typing import Any

from onnxjit import compat
from onnxjit.api import hub
from onnxjit.cli import models
from onnxjit.cli.errors import CommandError

NAMES = ("onnxruntime",)
_FATAL = 4


class Peer:
    """A session of onnxruntime. Its failures are the command's, not ours."""

    def __init__(self, model: str, threads: int) -> None:
        runtime = _import_onnxruntime()
        options = runtime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, _FATAL
        path = hub.local_path(model)
        try:
            self.session = runtime.InferenceSession(path, options, ["CPUExecutionProvider"])
        except Exception as error:  # Its errors have no closer base class.
            raise CommandError(f"onnxruntime cannot load the model: {error}") from None

    def run_by_name(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        try:
            return models.run_by_name(self.session, feed)
        except Exception as error:
            raise CommandError(f"onnxruntime cannot run the model: {error}") from None


def add_argument(parser: argparse._ActionsContainer, explanation: str) -> None:
    parser.add_argument("--against", choices=NAMES, help=explanation)


def _import_onnxruntime() -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        runtime = importlib.import_module("onnxruntime")
    except ImportError:
        raise CommandError("onnxruntime is not installed: pip install onnxruntime") from None
    if compat.is_alias(runtime):
        raise CommandError(
            "onnxruntime is onnxjit's own alias here; run this outside `onnxjit exec`"
        )
    return runtime

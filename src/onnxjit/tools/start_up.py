"""Measures a runtime's start-up in a new process, from its import to its first answer."""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from onnxjit.base.errors import Fail
from onnxjit.engine.cache.store import DIRECTORY

__all__ = ["measure"]

# With -P the script's neighbours do not hide the standard modules of the same names.
_PROBE = [sys.executable, "-P", str(Path(__file__).with_name("start_up_probe.py"))]


def measure(
    runtime: str,
    model: str,
    options: Mapping[str, Any],
    feed: Mapping[str, Any],
    cache: str,
    idle_seconds: float = 0,
) -> dict[str, Any]:
    """Start the module `runtime` with these `SessionOptions` fields and the disk cache `cache`.

    Returns "seconds" and "peak_bytes". With `idle_seconds`, it also returns "idle_cores": the
    processor time that the process uses in each second after its answer.
    """
    done = subprocess.run(
        _PROBE,
        input=pickle.dumps((runtime, model, options, feed, idle_seconds)),
        capture_output=True,
        env={"ORT_DISABLE_TELEMETRY": "1", **os.environ, DIRECTORY: cache},
    )
    if done.returncode:
        raise Fail(f"{runtime} failed to start: {done.stderr.decode(errors='replace')}")
    return pickle.loads(done.stdout)

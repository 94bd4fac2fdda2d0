"""Looks at what the compiler made of a model."""

import os
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np

import onnxjit
from tests.support import assert_like_peer


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


@dataclass
class Compiled:
    session: onnxjit.InferenceSession
    outputs: list  # Of the last feed, as are the kernels.
    kernels: Counter  # By the primitive that leads them.
    fired: Counter
    declined: Counter


def compile_and_run(model, *feeds, tolerance=1e-5, **options):
    """Compares each result with ONNX Runtime's, unless `tolerance` is None."""
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, ONNXJIT_DUMP=folder):
        options = onnxjit.SessionOptions(enable_profiling=True, **options)
        session = onnxjit.InferenceSession(model, options)
        for feed in feeds:
            start, outputs = len(session.get_profile()), session.run(None, feed)
            if tolerance is not None:
                assert_like_peer(outputs, model, feed, tolerance)
        lists = sorted(Path(folder).glob("*/rewrites.txt"), key=lambda path: path.stat().st_mtime)
        lines = [line.split() for line in lists[-1].read_text().splitlines()]
    return Compiled(
        session,
        outputs,
        Counter(event.kind for event in session.get_profile()[start:] if event.kind != "run"),
        Counter(rule for rule, outcome, *_ in lines if outcome == "fired"),
        Counter(rule for rule, outcome, *_ in lines if outcome != "fired"),
    )

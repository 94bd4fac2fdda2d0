"""The ways in which a case is compiled and run."""

import os
import random
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass
from unittest import mock

import onnxjit
from onnxjit.codegen.isa import target as targets
from tests.differential.guards import guard_pages


@dataclass(frozen=True)
class Build:
    target: str = ""  # The best one.
    optimized: bool = True
    threads: int = 1
    cached: bool = False
    guarded: bool = False
    paired: bool = False  # Also on a processor that gains nothing from it.

    @property
    def traits(self):
        marks = {
            self.target: self.target,
            "unoptimised": not self.optimized,
            "two threads": self.threads > 1,
            "cached": self.cached,
            "guard pages": self.guarded,
            "paired products": self.paired,
        }
        return [name for name, applies in marks.items() if applies] or ["default"]

    def __str__(self):
        return ", ".join(self.traits)

    def run(self, case):
        """The outputs of each call, all on one session."""
        options, model = onnxjit.SessionOptions(), case.model.SerializeToString()
        options.intra_op_num_threads = self.threads
        if not self.optimized:
            options.graph_optimization_level = onnxjit.GraphOptimizationLevel.ORT_DISABLE_ALL

        def calls():
            session = onnxjit.InferenceSession(model, options)
            return [session.run(None, feed) for feed in case.feeds]

        with ExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory()) if self.cached else "off"
            settings = {"ONNXJIT_TARGET": self.target, "ONNXJIT_CACHE_DIR": folder}
            settings["ONNXJIT_CACHE_FROM_MEMORY"] = "1"
            stack.enter_context(mock.patch.dict(os.environ, settings))
            if self.paired:
                target = targets.current().tuned(pairing_pays=True)
                stack.enter_context(mock.patch.object(targets, "current", lambda: target))
            if self.guarded:
                stack.enter_context(guard_pages())
            if self.cached:
                calls()
            return calls()


def variant(seed):
    """The build that a seed runs beside the default one."""
    choose = random.Random(f"build {seed}")
    cached = choose.random() < 0.15
    return Build(
        target=choose.choice(["", *list(targets.runnable())[1:]]) if choose.random() < 0.33 else "",
        optimized=choose.random() > 0.08,
        threads=2 if cached else choose.choice((1, 2)),
        cached=cached,
        guarded=not cached,
        paired=choose.random() < 0.7,
    )

"""Compare a model's results with onnxruntime's or with saved ones, and name the first tensor that
diverges. Or find the first NaN and the first infinity.

Each float may differ by the tolerance times its own magnitude or that of its usual neighbours, or
by as much as rounding the inputs moves it. The exit code is 0 if all is well, and 1 if not.

examples:
  onnxjit verify model.onnx --input inputs.npz
  onnxjit verify model.onnx --input inputs.npz --expected outputs.npz
  onnxjit verify model.onnx --input inputs.npz --finite
"""

from __future__ import annotations

import argparse
import os
import tempfile
from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any

import numpy as np

from onnxjit.cli import files, inputs, models, peers, terminal
from onnxjit.cli.errors import FAILED, CommandError
from onnxjit.tools import comparison, sensitivity
from onnxjit.tools.plain import plain


def configure(parser: argparse.ArgumentParser) -> None:
    models.add_model(parser)
    modes = parser.add_mutually_exclusive_group()
    peers.add_argument(modes, "the runtime to compare with (the default)")
    modes.add_argument(
        "--expected", metavar="FILE", help="outputs, and any intermediate tensors, by name"
    )
    modes.add_argument("--finite", action="store_true", help="only look for NaN and infinity")
    parser.add_argument(
        "--tolerance",
        type=models.non_negative,
        metavar="SHARE",
        help=f"default: {comparison.TOLERANCE}, and more for 16-bit floats",
    )
    inputs.add_arguments(parser, always_random=True)
    models.add_session_options(parser)


def execute(arguments: argparse.Namespace) -> int:
    report = _Verification(arguments).report()
    if arguments.json:
        print(files.to_json(report, indent=2))
    else:
        _show(report)
    return 0 if report["passed"] else FAILED


class _Verification:
    """The model first runs as it always does. Exposing its inner tensors undoes fusion, and so
    comes only afterwards, to find a cause."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self._arguments = arguments
        session = models.load(arguments)
        self._run = partial(models.run_by_name, session)
        self._feed = inputs.read_feed(arguments, session)
        self._outputs = self._run(self._feed)

    @cached_property
    def _nodes(self) -> dict[str, str]:
        from onnxjit.tools import inspection

        return inspection.list_tensors(self._arguments.model)

    @cached_property
    def _run_exposed(self) -> sensitivity.RunModel:
        session = models.load(self._arguments, extra_outputs=list(self._nodes))
        return partial(models.run_by_name, session)

    @cached_property
    def _tensors(self) -> dict[str, Any]:
        found = self._run_exposed(self._feed)
        return {name: found[name] for name in self._nodes}

    def report(self) -> dict[str, Any]:
        report: dict[str, Any] = {"outputs": [], "first_divergence": None}
        if not self._arguments.finite:
            report = self._compare()
        tests = {"first_nan": np.isnan, "first_infinity": np.isinf}
        is_suspect = any(_locate(y, lambda x: ~np.isfinite(x)) for y in self._outputs.values())
        must_search = self._arguments.finite or is_suspect
        report |= {key: self._find(test) if must_search else None for key, test in tests.items()}
        if self._arguments.finite:
            report["passed"] = not any(report[key] for key in tests)
        return report

    def _compare(self) -> dict[str, Any]:
        if path := self._arguments.expected:
            expected = files.read_named(path, list(self._outputs))
            unknown = [x for x in expected if x not in self._outputs and x not in self._nodes]
            if unknown or not expected:
                raise CommandError(
                    f"{path} must name tensors of the model, such as {list(self._outputs)}, and "
                    f"has {unknown}"
                )
            run: sensitivity.RunModel = self._run  # Saved results cannot be run again.
        else:
            run = peers.Peer(self._arguments.model, self._arguments.threads).run_by_name
            expected = run(self._feed)
        outputs = self._differences(self._outputs, expected, run)
        passed = not any(each["problem"] for each in outputs)
        first = None
        if not passed or expected.keys() - self._outputs.keys():
            if path:
                run = self._run_exposed
            else:
                run = self._expose_peer().run_by_name
                expected = run(self._feed)
            inner = self._differences(self._tensors, expected, run)
            first = next((each for each in inner if each["problem"]), None)
        return {"passed": passed and not first, "outputs": outputs, "first_divergence": first}

    def _expose_peer(self) -> peers.Peer:
        with tempfile.TemporaryDirectory() as folder:
            path = os.path.join(folder, "exposed.onnx")
            models.load(
                self._arguments, extra_outputs=[*self._nodes], optimized_model_filepath=path
            )
            return peers.Peer(path, self._arguments.threads)

    def _differences(
        self, got: Mapping[str, Any], expected: Mapping[str, Any], run: sensitivity.RunModel
    ) -> list[dict[str, Any]]:
        found = sensitivity.differences(got, expected, run, self._feed, self._arguments.tolerance)
        return [{"name": x, "node": self._nodes.get(x), **vars(found[x])} for x in found]

    def _find(self, test: Any) -> dict[str, Any] | None:
        for name, value in {**self._feed, **self._tensors, **self._outputs}.items():
            if problem := _locate(value, test):
                return {"name": name, "node": self._nodes.get(name), "problem": problem}
        return None


def _locate(value: Any, test: Any) -> str | None:
    """Describe the first float in `value` that passes `test`."""
    if isinstance(value, list):
        return next(filter(None, (_locate(each, test) for each in value)), None)
    array = plain(np.asarray([*value.values()] if isinstance(value, dict) else value))
    if array.dtype.kind not in "fc" or not (hits := test(array)).any():
        return None
    first = tuple(map(int, np.unravel_index(hits.argmax(), hits.shape)))
    return f"{hits.sum():,} of {hits.size:,} elements; at {list(first)} it is {array[first]}"


def _show(report: dict[str, Any]) -> None:
    terminal.show_table(
        (
            each["name"],
            each["problem"] or f"agrees (largest error {each['error']:.1e} of an element's scale)",
        )
        for each in report["outputs"]
    )
    titles = {
        "first_divergence": "The first tensor that diverges is",
        "first_nan": "The first NaN is in",
        "first_infinity": "The first infinity is in",
    }
    for key, title in titles.items():
        if found := report[key]:
            source = f"from {found['node']}" if found["node"] else "an input or a weight"
            terminal.show(f'{title} "{found["name"]}", {source}: {found["problem"]}.')
    if not (report["passed"] or any(report[key] for key in titles)):
        terminal.show("Every tensor agrees once all are exposed, so the cause lies in a fusion.")
    terminal.show("Passed." if report["passed"] else "Failed.")

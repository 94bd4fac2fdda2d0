"""Measure a model's latency, throughput, start-up time and memory.

Start-up and peak memory are those of a new process, from the import to the first answer: first with
an empty disk cache, then with a full one. With --against, the outputs are compared first, and the
runtimes take turns so that both meet the same load on the machine.

examples:
  onnxjit bench model.onnx --shape batch=8 --threads 2
  onnxjit bench model.onnx --input inputs.npz --against onnxruntime
"""

from __future__ import annotations

import argparse
import tempfile
import time
from array import array
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from onnxjit.api import hub
from onnxjit.cli import files, inputs, models, peers, terminal
from onnxjit.cli.errors import FAILED
from onnxjit.cli.terminal import format_bytes, format_seconds
from onnxjit.runtime.thread_pool import available_cores
from onnxjit.tools import sensitivity, start_up, timing

_OURS = "onnxjit"
_ROUNDS = 5
# Long enough for the workers of the runtime before to stop spinning.
_PAUSE_SECONDS = 0.1
_PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}


def configure(parser: argparse.ArgumentParser) -> None:
    models.add_model(parser)
    peers.add_argument(parser, "measure this runtime too")
    parser.add_argument(
        "--seconds", type=models.non_negative, default=3, help="for each runtime (default: 3)"
    )
    parser.add_argument(
        "--callers", type=models.positive, default=1, metavar="N", help="at once (default: 1)"
    )
    inputs.add_arguments(parser, always_random=True)
    models.add_session_options(parser)


def execute(arguments: argparse.Namespace) -> int:
    arguments.threads = arguments.threads or available_cores()
    sessions = {_OURS: models.load(arguments)}
    feed = inputs.read_feed(arguments, sessions[_OURS])
    outputs, problems = models.run_by_name(sessions[_OURS], feed), {}
    if arguments.against:
        peer = peers.Peer(arguments.model, arguments.threads)
        sessions[arguments.against] = peer.session
        found = sensitivity.differences(outputs, peer.run_by_name(feed), peer.run_by_name, feed)
        for name, difference in found.items():
            if problem := difference.problem:
                problems[name] = problem
                terminal.note(f'The output "{name}" differs: {problem}. Try `onnxjit verify`.')
    with terminal.progress("Measuring") as update:
        calls = {name: partial(session.run, None, feed) for name, session in sessions.items()}
        results = _time_calls(calls, arguments.seconds, arguments.callers, update)
        for name in sessions:
            update(f"start-up of {name}")
            results[name] |= _time_starts(name, arguments, feed)
    report = {
        "threads": arguments.threads,
        "callers": arguments.callers,
        "runtimes": results,
        "differing_outputs": problems,
    }
    if arguments.json:
        print(files.to_json(report, indent=2))
    else:
        _show(report)
    return FAILED if problems else 0


def _time_calls(
    calls: Mapping[str, Callable[[], Any]],
    seconds: float,
    callers: int,
    update: Callable[[str], None],
) -> dict[str, dict[str, Any]]:
    def turn(call: Callable[[], Any]) -> tuple[array[float], float]:
        time.sleep(_PAUSE_SECONDS if len(calls) > 1 else 0)
        call()
        start = time.perf_counter()
        durations = timing.time_calls(call, seconds / _ROUNDS, callers=callers)
        return durations, time.perf_counter() - start

    latencies = {name: array("d") for name in calls}
    elapsed = dict.fromkeys(calls, 0.0)
    turns = {name: partial(turn, call) for name, call in calls.items()}
    for number, results in enumerate(timing.take_turns(turns, _ROUNDS), 1):
        update(f"{number} of {_ROUNDS} rounds")
        for name, (durations, turn_seconds) in results.items():
            latencies[name] += durations
            elapsed[name] += turn_seconds
    return {
        name: {
            "calls": len(times),
            "calls_per_second": len(times) / elapsed[name],
            "latency_seconds": {key: np.percentile(times, at) for key, at in _PERCENTILES.items()},
        }
        for name, times in latencies.items()
    }


def _time_starts(name: str, arguments: argparse.Namespace, feed: Mapping[str, Any]) -> Any:
    """Start twice with a new disk cache, which the first start fills."""
    fields: dict[str, Any] = {"intra_op_num_threads": arguments.threads}
    if name == _OURS:
        options = models.session_options(arguments)
        fields["precision"] = options.precision
        fields["graph_optimization_level"] = int(options.graph_optimization_level)
    start = partial(start_up.measure, name, hub.local_path(arguments.model), fields, feed)
    with tempfile.TemporaryDirectory() as cache:
        return {"first_start": start(cache), "later_start": start(cache)}


def _show(report: dict[str, Any]) -> None:
    results = report["runtimes"]
    rows = [["", *_PERCENTILES, "calls/s", "first start", "later start"]]
    rows += [
        [
            name,
            *map(format_seconds, result["latency_seconds"].values()),
            f"{result['calls_per_second']:,.1f}",
            *(_format_start(result[key]) for key in ("first_start", "later_start")),
        ]
        for name, result in results.items()
    ]
    terminal.show(f"Threads: {report['threads']}, callers: {report['callers']}")
    terminal.show_table(rows, "<" + ">" * (len(rows[0]) - 1))
    medians = {name: result["latency_seconds"]["p50"] for name, result in results.items()}
    for name in medians.keys() - {_OURS}:
        ratio = medians[name] / medians[_OURS]
        terminal.show(f"At the median, onnxjit has {ratio:.2f} times the speed of {name}.")


def _format_start(start: dict[str, Any]) -> str:
    memory = f", {format_bytes(start['peak_bytes'])}" if start["peak_bytes"] else ""
    return format_seconds(start["seconds"]) + memory

"""Time each kernel of a model, and show which nodes it computes.

For float32 products, convolutions and attention, the share of the peak is the kernel's rate of
arithmetic over the best that this machine reaches, measured now on as many threads.

examples:
  onnxjit profile model.onnx --shape batch=8
  onnxjit profile model.onnx --input inputs.npz --html report.html --trace trace.json
"""

from __future__ import annotations

import argparse
from typing import Any

from onnxjit.api.profiling import chrome_trace
from onnxjit.cli import files, inputs, models, profile_page, terminal
from onnxjit.cli.terminal import format_seconds
from onnxjit.runtime.thread_pool import available_cores
from onnxjit.tools import profiles


def configure(parser: argparse.ArgumentParser) -> None:
    models.add_model(parser)
    count: dict[str, Any] = {"type": models.positive, "metavar": "N"}
    parser.add_argument("--runs", **count, default=20, help="to take medians of (default: 20)")
    parser.add_argument("--top", **count, default=20, help="kernels to print (default: 20)")
    parser.add_argument("--html", metavar="FILE", help="write a self-contained report with charts")
    parser.add_argument("--trace", metavar="FILE", help="write a trace for Perfetto or Chrome")
    inputs.add_arguments(parser, always_random=True)
    models.add_session_options(parser)


def execute(arguments: argparse.Namespace) -> int:
    threads = arguments.threads or available_cores()
    session = models.load(arguments, enable_profiling=True)
    models.check_destinations(arguments, session, arguments.html, arguments.trace)
    feed = inputs.read_feed(arguments, session)
    models.run_by_name(session, feed)  # This run may compile, or refuse the feed.
    with terminal.progress("Profiling") as update:
        events, peak = profiles.record(session, feed, arguments.runs, threads, update)
    report = {"model": arguments.model, "threads": threads, **profiles.summarize(events, peak)}
    if arguments.trace:
        with files.replacing(arguments.trace) as draft:
            draft.write_text(files.to_json(chrome_trace(events)), encoding="utf-8")
    if arguments.html:
        with files.replacing(arguments.html) as draft:
            draft.write_text(profile_page.render(report), encoding="utf-8")
    if arguments.json:
        print(files.to_json(report, indent=2))
    else:
        _show(report, arguments.top)
    return 0


def _show(report: dict[str, Any], top: int) -> None:
    kernels = sorted(report["kernels"], key=lambda kernel: -kernel["seconds"])
    terminal.show(profile_page.headline(report), "")
    rows = [
        (
            format_seconds(kernel["seconds"]),
            profile_page.percentage(kernel["share_of_time"]),
            profile_page.percentage(kernel["share_of_peak"]),
            kernel["kind"],
            profile_page.label(kernel),
        )
        for kernel in kernels[:top]
    ]
    if rest := kernels[top:]:
        share = profile_page.percentage(sum(kernel["share_of_time"] for kernel in rest))
        seconds = format_seconds(sum(kernel["seconds"] for kernel in rest))
        rows.append((seconds, share, "", "", f"{len(rest)} more kernels"))
    terminal.show_table([("time", "share", "of peak", "kernel", "nodes"), *rows], ">>>")

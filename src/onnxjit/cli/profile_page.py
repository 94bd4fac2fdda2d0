"""A profile as one HTML page, with no scripts and nothing to fetch."""

from __future__ import annotations

from collections import defaultdict
from html import escape
from pathlib import Path
from string import Template
from typing import Any

from onnxjit.cli.terminal import format_seconds

KernelReport = dict[str, Any]

# Told apart with any common colour blindness. Further kinds of kernel share the last.
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#8a8f98")
_NAMED_OPERATORS = 8


def headline(report: dict[str, Any]) -> str:
    return (
        f"{format_seconds(report['run_seconds'])} a run (median of {report['runs']}); "
        f"kernels: {len(report['kernels'])}; threads: {report['threads']}; "
        f"float32 peak: {report['peak_operations_per_second'] / 1e9:.0f} GFLOP/s"
    )


def percentage(share: float | None) -> str:
    return "" if share is None else f"{share:.1%}"


def label(kernel: KernelReport) -> str:
    """The kernel's operators, and the name of the node that leads it."""
    if not kernel["nodes"]:
        return "a copy"
    operators = list(dict.fromkeys(node["operator"] for node in kernel["nodes"]))
    if len(operators) > _NAMED_OPERATORS:
        operators[_NAMED_OPERATORS - 1 : -1] = ["..."]
    return f"{'+'.join(operators)} {kernel['title']}"


def render(report: dict[str, Any]) -> str:
    kernels = report["kernels"]
    shares: dict[str, float] = defaultdict(float)
    for kernel in kernels:
        shares[kernel["kind"]] += kernel["share_of_time"]
    kinds = sorted(shares, key=lambda kind: -shares[kind])
    colours = {kind: _COLOURS[min(rank, len(_COLOURS) - 1)] for rank, kind in enumerate(kinds)}
    longest = max((kernel["share_of_time"] for kernel in kernels), default=0) or 1
    ranked = sorted(enumerate(kernels), key=lambda entry: -entry[1]["seconds"])
    page = Template(Path(__file__).with_suffix(".html").read_text(encoding="utf-8"))
    return page.substitute(
        model=escape(report["model"]),
        name=escape(Path(report["model"]).name),
        headline=headline(report),
        kinds="\n".join(
            f"<tr><th>{escape(kind)}<td class=number>{percentage(shares[kind])}"
            f"<td class=wide>{_bar(shares[kind], colours[kind])}"
            for kind in kinds
        ),
        timeline="".join(
            _timeline_box(n, each, colours[each["kind"]]) for n, each in enumerate(kernels)
        ),
        kernels="\n".join(_row(n, each, colours[each["kind"]], longest) for n, each in ranked),
    )


def _bar(share: float, colour: str) -> str:
    return f'<div class=bar style="width:{min(share, 1):.2%};background:{colour}"></div>'


def _timeline_box(number: int, kernel: KernelReport, colour: str) -> str:
    title = escape(f"{format_seconds(kernel['seconds'])}: {label(kernel)}")
    height = min(kernel["share_of_peak"] or 0, 1)
    return (
        f'<a href="#k{number}" title="{title}" tabindex=-1 style="--colour:{colour};'
        f'--height:{height:.1%};width:{kernel["share_of_time"]:.4%}"></a>'
    )


def _row(number: int, kernel: KernelReport, colour: str, longest: float) -> str:
    nodes = "".join(f"<li>{escape(x['operator'])} {escape(x['name'])}" for x in kernel["nodes"])
    return (
        f"<tr id=k{number}><td class=number>{format_seconds(kernel['seconds'])}"
        f"<td class=number>{percentage(kernel['share_of_time'])}"
        f"<td class=chart>{_bar(kernel['share_of_time'] / longest, colour)}"
        f"<td class=number>{percentage(kernel['share_of_peak'])}<td>{escape(kernel['kind'])}"
        f"<td class=wide><details><summary>{escape(label(kernel))}</summary>"
        f"<ul>{nodes}</ul></details>"
    )

"""Text for people on stdout, and notes and progress on stderr."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from onnxjit.base.progress import listening

_PROGRESS_SECONDS = 0.1
_LOGGED_PROGRESS_SECONDS = 10


def printable(text: str) -> str:
    """Escape control characters, since names in a model could otherwise drive the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def show(*lines: str) -> None:
    print("\n".join(map(printable, lines)))


def note(message: str) -> None:
    print("\n".join(map(printable, message.split("\n"))), file=sys.stderr)


def show_table(rows: Iterable[Sequence[Any]], align: str = "", indent: int = 0) -> None:
    """`align` has `<` or `>` for each column; those that it leaves out are aligned left."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        layout = zip(row, align.ljust(len(row), "<"), widths, strict=True)
        line = "  ".join(f"{cell:{side}{width}}" for cell, side, width in layout)
        print(" " * indent + line.rstrip())


def format_bytes(count: float) -> str:
    return _scaled(count, [(1e9, "GB"), (1e6, "MB"), (1e3, "kB"), (1, "B")])


def format_seconds(seconds: float) -> str:
    return _scaled(seconds, [(1, "s"), (1e-3, "ms"), (1e-6, "us")])


def _scaled(value: float, units: list[tuple[float, str]]) -> str:
    size, unit = next((each for each in units if value >= each[0]), units[-1])
    return f"{value / size:.0f} {unit}" if value >= 100 * size else f"{value / size:.3g} {unit}"


@contextmanager
def progress(label: str) -> Iterator[Callable[[str], None]]:
    """Yield a function that reports how far the work is: in place on a terminal, else rarely.

    The compiler's own reports are shown too.
    """
    in_place = sys.stderr.isatty()
    pause = _PROGRESS_SECONDS if in_place else _LOGGED_PROGRESS_SECONDS
    start = last = time.monotonic()

    def update(state: str) -> None:
        nonlocal last
        if (now := time.monotonic()) - last >= pause:
            last = now
            write(f"{label}: {state} ({now - start:.0f} s)")

    def write(text: str) -> None:
        sys.stderr.write(f"\r\x1b[K{text}" if in_place else f"{text}\n")
        sys.stderr.flush()

    if in_place:
        write(label)
    try:
        with listening(update):
            yield update
    finally:
        if in_place:
            write("")

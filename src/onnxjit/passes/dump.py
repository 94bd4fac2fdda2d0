"""Writes the result of each pass to the folder that ONNXJIT_DUMP names."""

from __future__ import annotations

import itertools
import os
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path

from onnxjit.ir.origins import Origins
from onnxjit.ir.region import Region
from onnxjit.ir.tensor import Tensor

_compilations = itertools.count()


class Dump:
    """The record of one compilation: which rules fired, and where each tensor comes from."""

    def __init__(self, origins: Origins | None = None) -> None:
        self.origins = origins or Origins()
        root = os.environ.get("ONNXJIT_DUMP")
        self.folder = Path(root, f"{os.getpid()}-{next(_compilations)}") if root else None
        self.fired: Counter[str] = Counter()
        self.rewrites: list[str] = []

    def write(self, name: str, text: Callable[[], str]) -> None:
        if self.folder:
            self.folder.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_text(text(), encoding="utf-8")

    def write_plan(self, region: Region, lines: Callable[[], Iterable[str]]) -> None:
        """The guards are complete only now, since templates add to them."""
        guards = (f"guard {left} {relation} 0" for left, relation in region.guards)
        self.write("5-plan.txt", lambda: "".join(f"{line}\n" for line in (*guards, *lines())))

    def note_rewrite(self, rule: str, tensor: Tensor, refusal: str | None = None) -> None:
        self.fired[rule] += refusal is None
        if self.folder:
            outcome = "fired" if refusal is None else f"declined, since {refusal},"
            self.rewrites.append(f"{rule} {outcome} at {self.origins.origin(tensor)!r}\n")

"""Reads the manual's pages, and runs their commands."""

import os
import re
import shlex
import subprocess
import sys

from onnxjit.cli import main
from tests.support import ROOT

PAGES = ["README.md", *sorted(x.relative_to(ROOT).as_posix() for x in ROOT.glob("docs/**/*.md"))]


def prose(page):
    """A page without its blocks of code."""
    text = (ROOT / page).read_text(encoding="utf-8")
    return re.sub(r"^```.*?^```", "", text, flags=re.DOTALL | re.MULTILINE)


def run_commands(lines, folder, monkeypatch):
    """Run `lines` in `folder`, which stays the working directory and holds the disk cache."""
    monkeypatch.chdir(folder)
    monkeypatch.setenv("ONNXJIT_CACHE_DIR", str(folder / "cache"))
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    for name, *words in map(shlex.split, lines):
        if name == "onnxjit":
            assert main(words) == 0, words
        else:
            program = sys.executable if name == "python" else ROOT / name
            subprocess.run([program, *words], check=True)

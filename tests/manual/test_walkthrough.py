"""The dumps that the walkthrough quotes are those of its model."""

import re
import subprocess
import sys

import pytest

from onnxjit.codegen.isa.target import runnable
from tests.support import blocks

PAGE = "docs/internals/walkthrough.md"


def pattern_of(quoted):
    return re.escape(quoted).replace(r"\.\.\.", ".*").replace(r"\*", ".*")


@pytest.mark.skipif("avx2" not in runnable(), reason="the page shows code for AVX2")
def test_every_quoted_line_is_in_a_dump(tmp_path, monkeypatch):
    monkeypatch.setenv("ONNXJIT_DUMP", str(tmp_path))
    monkeypatch.setenv("ONNXJIT_TARGET", "avx2")
    subprocess.run([sys.executable, "-c", blocks(PAGE, "python")], check=True)
    dumps = "\n".join(path.read_text(encoding="utf-8") for path in tmp_path.glob("*/*.txt"))
    quoted = blocks(PAGE, "text").splitlines()
    assert quoted
    assert [x for x in quoted if not re.search(f"^{pattern_of(x)}$", dumps, re.MULTILINE)] == []

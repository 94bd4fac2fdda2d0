"""The examples of the manual run: `sh` blocks line by line, then `python` blocks as one program."""

import subprocess
import sys

import pytest

from tests.manual.pages import PAGES, run_commands
from tests.support import blocks

# These need a download, a server, a cluster or a GPU, and run with the tests of those.
RUN_ELSEWHERE = {
    "docs/tutorial.md",
    "docs/guide/gpu.md",
    "docs/guide/ray.md",
    "docs/guide/server.md",
    "docs/reference/server.md",
    "docs/internals/walkthrough.md",
}
WITH_EXAMPLES = {page for page in PAGES if blocks(page, "sh") or blocks(page, "python")}


@pytest.mark.parametrize("page", sorted(WITH_EXAMPLES - RUN_ELSEWHERE))
def test_examples_run(page, tmp_path, monkeypatch):
    run_commands(blocks(page, "sh").splitlines(), tmp_path, monkeypatch)
    subprocess.run([sys.executable, "-c", blocks(page, "python")], check=True)

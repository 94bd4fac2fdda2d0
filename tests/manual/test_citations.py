"""What the pages cite exists. `mkdocs build` checks the links between the pages under docs/."""

import ast
import re
from functools import cache
from importlib.util import find_spec

import pytest
from markdown.extensions.toc import slugify

from tests.manual.pages import PAGES, prose
from tests.support import ROOT

PACKAGE = ROOT / "src/onnxjit"
# A page may cite a path from any of these.
BASES = (ROOT, PACKAGE, PACKAGE / "backends/cpu")
SOURCE_PATH = re.compile(r"(?!build/)[\w.-]+(/[\w.-]+)*(/|\.py|\.sh|\.yaml|\.toml)")
# A name, a dotted name or a call. What the call is given is not looked up.
NAME = re.compile(r"@?([A-Za-z_]\w*(?:\.[A-Za-z_]\w*)*)(\(.*\))?")
FILE_NAME = re.compile(r".*\.(py|sh|txt|md|toml|proto)")


def code_spans(page):
    return re.findall(r"`([^`\n]+)`", prose(page))


@cache
def names_in_code():
    """Identifiers and the words of strings. Comments and docstrings may be stale too."""
    names = set()
    for folder in ("src", "tests", "tools", "benchmarks"):
        for path in (ROOT / folder).rglob("*.py"):
            names |= {path.stem, path.parent.name}
            nodes = list(ast.walk(ast.parse(path.read_bytes())))
            docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
            for node in set(nodes) - docstrings:
                texts = (value for _, value in ast.iter_fields(node) if isinstance(value, str))
                names.update(*(re.findall(r"\w+", text) for text in texts))
    return names


@pytest.mark.parametrize("page", PAGES)
def test_source_paths_exist(page):
    paths = filter(SOURCE_PATH.fullmatch, code_spans(page))
    assert [path for path in paths if not any((base / path).exists() for base in BASES)] == []


@pytest.mark.parametrize("page", PAGES)
def test_modules_that_commands_run_exist(page):
    modules = re.findall(r"python -m ([\w.]+)", (ROOT / page).read_text(encoding="utf-8"))
    assert [module for module in modules if find_spec(module) is None] == []


@pytest.mark.parametrize("page", [page for page in PAGES if page.startswith("docs/internals/")])
def test_names_exist(page):
    spans = (span for span in code_spans(page) if not FILE_NAME.fullmatch(span))
    names = (found[1] for found in map(NAME.fullmatch, spans) if found)
    assert [name for name in names if not set(name.split(".")) <= names_in_code()] == []


@pytest.mark.parametrize("page", ["README.md", "CHANGELOG.md"])
def test_links_into_the_manual_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\(([^):#]+)(?:#([^)]+))?\)", prose(page)):
        assert (ROOT / path).exists()
        if anchor:
            headings = re.findall(r"^#+ (.+)", prose(path), re.MULTILINE)
            assert anchor in [slugify(heading, "-") for heading in headings]


def test_the_readme_shows_the_figures_of_the_benchmarks_page():
    [table] = re.findall(r"^\| Kind of model.*?\n\n", prose("README.md"), re.DOTALL | re.MULTILINE)
    assert table in prose("docs/benchmarks.md")

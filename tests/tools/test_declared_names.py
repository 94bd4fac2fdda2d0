"""The command line, the cluster and the benchmarks use only what `onnxjit.tools` declares."""

import ast
import importlib
from pathlib import Path

import pytest

from onnxjit import tools

PACKAGE = Path(tools.__file__).parents[1]
CLIENTS = [PACKAGE / "cli", PACKAGE / "cluster", Path(__file__).parents[2] / "benchmarks"]


def names_used(path):
    """Yield the module of `onnxjit.tools` and the name for each use in a file."""
    nodes, modules = list(ast.walk(ast.parse(path.read_bytes()))), {}
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.module == tools.__name__:
            modules |= {x.asname or x.name: f"{node.module}.{x.name}" for x in node.names}
        elif isinstance(node, ast.ImportFrom) and node.module.startswith(tools.__name__):
            yield from ((node.module, x.name) for x in node.names)
    for node in nodes:
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in modules:
            yield modules[node.value.id], node.attr


@pytest.mark.parametrize("client", CLIENTS, ids=lambda folder: folder.name)
def test_a_client_uses_only_declared_names(client):
    used = {each for path in client.rglob("*.py") for each in names_used(path)}
    assert used
    undeclared = [(x, name) for x, name in used if name not in importlib.import_module(x).__all__]
    assert undeclared == []
    assert [x for x, _ in used if f"| `{x.rpartition('.')[2]}` |" not in tools.__doc__] == []

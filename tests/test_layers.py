"""Imports run one way."""

import ast
from functools import cache
from pathlib import Path

import pytest

import onnxjit

ROOT = Path(onnxjit.__file__).parent
# Each may import only those before it.
LAYERS = [
    "base",
    "runtime",
    "ir",
    "frontend",
    "passes",
    "codegen",
    "backends",
    "engine",
    "api",
    "tools",
    "serve",
    "cli",
    "cluster",
]
# These build on the API. Beside it they may use only the plain data of `base` and `runtime`.
CLIENTS = {"serve", "cli", "cluster"}
PEERS = {"onnxruntime", "openvino"}


@cache
def imported_names(path):
    """Every absolute import of a file, those inside functions included."""
    names = []
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and not node.level:
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    return names


def imports(package):
    for path in sorted((ROOT / package).rglob("*.py")):
        for name in imported_names(path):
            yield f"{path.relative_to(ROOT)}: {name}", name.split(".")


def layer_of(parts):
    """What the top package exports belongs to the API."""
    if parts[1:2] == ["version"]:
        return "base"
    return parts[1] if parts[1:] and parts[1] in LAYERS else "api"


def test_every_package_is_a_layer():
    assert {path.parent.name for path in ROOT.glob("*/__init__.py")} == {*LAYERS, "compat"}


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_those_below_it(layer):
    allowed = set(LAYERS[: LAYERS.index(layer) + 1])
    if layer in CLIENTS:
        allowed &= {"base", "runtime", "api", "tools", *CLIENTS}
    ours = ((place, parts) for place, parts in imports(layer) if parts[0] == "onnxjit")
    assert [place for place, parts in ours if layer_of(parts) not in allowed] == []


@pytest.mark.parametrize("package", [*(x for x in LAYERS if x != "frontend"), "frontend/ops"])
def test_only_the_frontend_reads_onnx(package):
    # The API names this class in annotations.
    found = [place for place, parts in imports(package) if parts[0] == "onnx"]
    assert [place for place in found if not place.endswith("onnx.ModelProto")] == []


def test_no_other_runtime_is_imported():
    assert [
        place
        for place, parts in imports("")
        if parts[0] in PEERS or parts[:2] == ["onnx", "reference"]
    ] == []

"""Imports run one way."""

import ast
import graphlib
from functools import cache
from itertools import accumulate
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
def imported_names(path, *, for_annotations=True):
    """Every absolute import of a file, those inside functions included."""
    names, pending = [], [ast.parse(path.read_bytes())]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
            pending += [*node.body, *node.orelse] if for_annotations else node.orelse
            continue
        pending += (x for x in ast.iter_child_nodes(node) if not isinstance(x, ast.expr))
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


def import_graph(root):
    """For each module, those of the same package tree that its import statements run."""
    paths = {}
    for path in root.rglob("*.py"):
        parts = path.relative_to(root.parent).with_suffix("").parts
        paths[".".join(parts).removesuffix(".__init__")] = path
    graph = {module: set() for module in paths}
    for module, path in paths.items():
        for name in imported_names(path, for_annotations=False):
            prefixes = accumulate(name.split("."), "{}.{}".format)
            *packages, target = [prefix for prefix in prefixes if prefix in paths] or [None]
            # The packages around a module have begun to run before it does.
            entered = [each for each in packages if not f"{module}.".startswith(f"{each}.")]
            graph[module].update([*entered, target] if target else [])
    return graph


def find_cycle(root):
    try:
        graphlib.TopologicalSorter(import_graph(root)).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return []


@pytest.mark.parametrize(
    "files, cycle",
    [
        ({"a": "from top import b", "b": "import top.c", "c": ""}, set()),
        ({"a": "from top import b", "b": "def f():\n from top.a import x"}, {"top.a", "top.b"}),
        ({"a": "import top.b", "b": "if TYPE_CHECKING:\n import top.a"}, set()),
        ({"__init__": "from top import a", "a": "from top import b", "b": ""}, set()),
        ({"__init__": "from top import a", "a": "from top import name"}, {"top", "top.a"}),
        ({"a": "import top.p.b", "p/__init__": "import top.a", "p/b": ""}, {"top.a", "top.p"}),
    ],
)
def test_cycles_are_found(tmp_path, files, cycle):
    for name, text in {"__init__": "", **files}.items():
        path = tmp_path / "top" / f"{name}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    assert set(find_cycle(tmp_path / "top")) == cycle


def test_no_imports_that_run_form_a_cycle():
    assert find_cycle(ROOT) == []

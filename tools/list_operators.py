"""Writes docs/reference/operators.md from the registry: python -m tools.list_operators"""

from collections import defaultdict
from pathlib import Path

import onnx.defs

from onnxjit.base import dtypes
from onnxjit.frontend import ops, registry
from onnxjit.frontend.load import schemas
from onnxjit.frontend.program.control import STRUCTURES

PAGE = Path(__file__).parents[1] / "docs" / "reference" / "operators.md"

_INTRODUCTION = """\
# Operators

`python -m tools.list_operators` writes this page from the code. Do not edit it.

**Versions** are the opsets in which the operator's schema changed. Each holds until the next.
**Types** are those of the first input in the newest version, or of the first output where the
operator makes its type. Every input takes all the types that its schema allows.

| Runs as | Meaning |
|---|---|
| compiled | Machine code, fused with its neighbours. Tensors of strings are moved in Python. |
| host | Python: for strings, containers, images, and sizes that depend on data. |
| compiled, host | Compiled for numbers, and on the host for strings and containers. |
| structure | Becomes part of the program's control flow. What it contains runs as listed here. |
"""

_GROUPS = {
    "floats": ("float16", "float", "double"),
    "ints": ("int8", "int16", "int32", "int64"),
    "uints": ("uint8", "uint16", "uint32", "uint64"),
    "complex": ("complex64", "complex128"),
    "float8": ("float8e4m3fn", "float8e4m3fnuz", "float8e5m2", "float8e5m2fnuz"),
}
_CONTAINERS = {"seq": "sequences", "optional": "optionals", "map": "maps"}
_MAKE_THEIR_TYPE = ("ConstantOfShape", "HannWindow", "HammingWindow", "BlackmanWindow", "Where")
# Its operators are steps that the frontend makes, and not for models.
_INTERNAL = "onnxjit"


def _types(schema):
    makes_type = schema.name in _MAKE_THEIR_TYPE or not schema.inputs
    allowed = (schema.outputs if makes_type else schema.inputs)[0].types
    names = [dtype.name for dtype in dtypes.ALL if f"tensor({dtype.name})" in allowed]
    if len(names) == len(dtypes.ALL):
        names = ["all"]
    groups = [group for group, members in _GROUPS.items() if set(members) <= set(names)]
    rest = [name for name in names if not any(name in _GROUPS[group] for group in groups)]
    kinds = {name.partition("(")[0] for name in allowed}
    return ", ".join([*groups, *rest, *(v for kind, v in _CONTAINERS.items() if kind in kinds)])


def _mode(domain, name, version):
    if (domain, name) in STRUCTURES:
        return "structure"
    definition = registry.find(domain, name, version)
    if definition is None:
        return "not implemented"
    return ", ".join(mode for mode in ("compiled", "host") if getattr(definition, mode))


def _table(title, header, rows):
    lines = ["| " + " | ".join(cells) + " |" for cells in (header, *rows)]
    return "\n".join([f"## {title}\n", lines[0], "|---" * len(header) + "|", *lines[1:], ""])


def _standard_rows(domain):
    history = defaultdict(lambda: defaultdict(list))
    for schema in sorted(onnx.defs.get_all_schemas_with_history(), key=lambda s: s.since_version):
        if schema.domain == domain and schema.since_version <= schemas.REVIEWED[domain]:
            history[schema.name][_mode(domain, schema.name, schema.since_version)].append(schema)
    for name, by_mode in sorted(history.items()):
        for mode, versions in by_mode.items():
            listed = ", ".join(str(schema.since_version) for schema in versions)
            yield name, listed, _types(versions[-1]), mode


def _contrib_rows():
    for (domain, name), versions in sorted(registry.DEFINITIONS.items()):
        if domain != _INTERNAL and not onnx.defs.has(name, domain):
            listed = ", ".join(map(str, sorted(versions)))
            yield name, domain or "ai.onnx", listed, _mode(domain, name, max(versions))


def render():
    ops.load_all()
    groups = [(group, ", ".join(members)) for group, members in _GROUPS.items()]
    groups.append(("all", f"the {len(dtypes.ALL)} element types of ONNX"))
    sections = [_INTRODUCTION, _table("Groups of types", ("Group", "Types"), groups)]
    for domain, latest in schemas.REVIEWED.items():
        title = f"{domain or 'ai.onnx'}, through opset {latest}"
        header = ("Operator", "Versions", "Types", "Runs as")
        sections.append(_table(title, header, _standard_rows(domain)))
    header = ("Operator", "Domain", "Versions", "Runs as")
    sections.append(_table("ONNX Runtime's own operators", header, _contrib_rows()))
    return "\n".join(sections)


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")

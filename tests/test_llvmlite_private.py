"""One module uses llvmlite's private names, so that an upgrade has one file to review."""

import ast
import re
from functools import cache
from pathlib import Path

import llvmlite
import pytest

import onnxjit

ROOT = Path(onnxjit.__file__).parent
PUBLIC_MODULES = {"llvmlite", "llvmlite.binding", "llvmlite.ir"}
DEFINITION = re.compile(r"(?:def |class |self\.|^ *)(_[A-Za-z]\w*)(?=[(:,]| =)", re.MULTILINE)


@cache
def private_names():
    folders = (Path(llvmlite.__file__).parent / name for name in ("binding", "ir"))
    texts = (path.read_text("utf-8") for folder in folders for path in folder.glob("*.py"))
    return {"ffi", *(name for text in texts for name in DEFINITION.findall(text))}


def private_uses(text):
    """Types are not known, so a name counts unless the module defines it too."""
    foreign = private_names() - set(DEFINITION.findall(text))
    for node in ast.walk(ast.parse(text)):
        match node:
            case ast.Attribute(value=ast.Name(id="self")):
                pass
            # This is the way around the list of attributes that llvmlite knows.
            case ast.Call(func=ast.Attribute(value=ast.Name(id="set")), args=[owner, *_]):
                if getattr(owner, "attr", "") == "attributes":
                    yield ast.unparse(node)
            case ast.Attribute(value=owner, attr=name):
                from_llvmlite = ast.unparse(owner).split(".")[0] == "llvm"
                if name in (private_names() if from_llvmlite else foreign):
                    yield ast.unparse(node)
            case ast.Import(names=names):
                yield from (each.name for each in names if is_private_module(each.name))
            case ast.ImportFrom(module=str(module), names=names) if module.startswith("llvmlite"):
                if is_private_module(module) or any(x.name in private_names() for x in names):
                    yield ast.unparse(node)


def is_private_module(name):
    return name.startswith("llvmlite") and name not in PUBLIC_MODULES


@pytest.mark.parametrize(
    "text",
    [
        "lock = llvm.ffi.lib._lock._lock",
        "_dispose = llvm.NewPassManager._dispose",
        "builder.code._insert(instruction)",
        "set.add(function.attributes, text)",
        "from llvmlite.binding import ffi",
        "import llvmlite.ir._utils",
    ],
)
def test_a_private_use_is_found(text):
    assert list(private_uses(text))


def test_one_module_uses_private_names():
    found = {}
    # Only these layers see llvmlite's objects.
    for layer in ("base", "runtime", "codegen", "backends", "engine"):
        for path in (ROOT / layer).rglob("*.py"):
            if uses := list(private_uses(path.read_text("utf-8"))):
                found[path.relative_to(ROOT).as_posix()] = uses
    assert found.pop("base/llvmlite_private.py")
    assert found == {}

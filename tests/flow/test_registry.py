"""How operators are registered, and bound to a node."""

import json
import subprocess
import sys

import pytest

from onnxjit.base.errors import Unsupported
from onnxjit.frontend import ops
from onnxjit.frontend.load.graph import Node
from onnxjit.frontend.registry import Implementation

# Prints the modules that register an operator. It needs a process that has imported none yet.
FIND_MODULES = """
import importlib, json, pkgutil, sys, traceback
from onnxjit.frontend import ops, registry

found, define = set(), registry._definition

def watch(*identity):
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    importing = next(frame for frame in frames if frame.f_code.co_name == "<module>")
    found.add(importing.f_globals["__name__"].removeprefix(f"{ops.__name__}."))
    return define(*identity)

registry._definition = watch
for module in pkgutil.walk_packages(ops.__path__, f"{ops.__name__}."):
    importlib.import_module(module.name)
print(json.dumps(sorted(found)))
"""


def test_the_list_has_exactly_the_modules_that_define_operators():
    assert json.loads(subprocess.check_output([sys.executable, "-c", FIND_MODULES])) == [
        *ops.MODULES
    ]


def node_with(**attributes):
    return Node("my", "Scale", "", ("x",), ("y",), attributes)


def test_an_attribute_that_the_function_does_not_name_is_refused():
    scale = Implementation(lambda x, *, factor=1: x * factor)
    assert scale.bind(node_with(factor=3), 1)(2) == 6
    with pytest.raises(Unsupported, match='the attribute "bias" is not implemented'):
        scale.bind(node_with(factor=3, mode="up", bias=1), 1)


def test_a_function_that_takes_any_keyword_gets_the_other_attributes():
    scale = Implementation(lambda x, *, factor=1, **others: (x * factor, others))
    assert scale.bind(node_with(factor=3, bias=1), 1)(2) == (6, {"bias": 1})

"""A template that no list imports would be passed over silently, and its anchor expanded."""

import importlib
import pkgutil

import pytest

from onnxjit.backends import cpu, cuda
from onnxjit.backends.templates import TemplateRegistry
from onnxjit.ir.primitives.scans import SCAN


@pytest.mark.parametrize("backend", [cpu, cuda], ids=["cpu", "cuda"])
def test_every_module_with_a_template_is_listed(backend):
    for module in pkgutil.walk_packages(backend.__path__, f"{backend.__name__}."):
        importlib.import_module(module.name)
    lowering = importlib.import_module(f"{backend.__name__}.lowering")
    listed = {module.__name__ for module in lowering.TEMPLATE_MODULES}
    assert {function.__module__ for function in lowering.TEMPLATES.values()} == listed


def test_an_anchor_has_one_template():
    templates = TemplateRegistry()
    templates.register(SCAN)(print)
    with pytest.raises(AssertionError, match="two templates"):
        templates.register(None, SCAN)(repr)
    assert templates[SCAN] is print

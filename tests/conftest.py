import os
from contextlib import nullcontext

import pytest

from onnxjit.codegen.isa.target import runnable
from tests.differential.guards import guard_pages

# Set for child processes too. The tests of the cache give it a folder of their own.
os.environ["ONNXJIT_CACHE_DIR"] = "off"
os.environ["ONNXJIT_CACHE_FROM_MEMORY"] = "1"  # Tests build their models in memory.


@pytest.fixture(params=list(runnable()))
def target(request, monkeypatch):
    """Run a test once for each instruction set that this processor has."""
    monkeypatch.setenv("ONNXJIT_TARGET", request.param)
    return request.param


def pytest_addoption(parser):
    parser.addoption("--guard-pages", action="store_true", help="guard every buffer of every plan")


@pytest.fixture(scope="session", autouse=True)
def _guard_pages_if_asked(request):
    with guard_pages() if request.config.getoption("--guard-pages") else nullcontext():
        yield

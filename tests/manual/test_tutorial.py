"""The tutorial runs as it is written, on the real model."""

import os
import shlex

import pytest

from tests.manual.pages import run_commands
from tests.serve.harness import Server
from tests.support import blocks

PAGE = "docs/tutorial.md"
PORT_FLAG, ADDRESS, CLIENT_START = " --http-port 8080", "127.0.0.1:8080", "import json\n"


@pytest.mark.skipif(
    os.environ.get("ONNXJIT_TEST_DOWNLOADS") != "1", reason="needs ONNXJIT_TEST_DOWNLOADS=1"
)
def test_the_tutorial_runs(tmp_path, monkeypatch):
    *commands, serve = blocks(PAGE, "sh").splitlines()
    before_serving, client = blocks(PAGE, "python").split(CLIENT_START)
    run_commands(commands, tmp_path, monkeypatch)
    names = {}
    exec(before_serving, names)
    flags = shlex.split(serve.removesuffix(PORT_FLAG))[2:]
    with Server(tmp_path, *flags, listeners=["http"]) as server:
        assert ADDRESS in client
        exec(CLIENT_START + client.replace(ADDRESS, server.address("http")), names)
        assert server.request("GET", "/api/sessions/minilm/1").json["execution_count"] == 1

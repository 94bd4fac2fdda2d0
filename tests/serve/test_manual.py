"""The examples of the server's pages run, and their tables cover every flag and metric."""

import dataclasses
import re
import shlex
import subprocess
import sys

from onnxjit.cli import main
from onnxjit.serve.config import Config
from tests.serve.harness import Server
from tests.support import ROOT, blocks

GUIDE, REFERENCE = "docs/guide/server.md", "docs/reference/server.md"
PORT_FLAG = re.compile(r"--(\w+)-port (\d+)")


def test_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save, serve, *commands = blocks(GUIDE, "sh").splitlines()
    assert main(shlex.split(save)[1:]) == 0
    listeners = {port: name for name, port in PORT_FLAG.findall(serve)}
    arguments = shlex.split(PORT_FLAG.sub("", serve))[2:]
    with Server(tmp_path, *arguments, listeners=listeners.values()) as server:

        def with_our_ports(text):
            return re.sub("|".join(listeners), lambda x: str(server.ports[listeners[x[0]]]), text)

        for command in commands:
            subprocess.run(with_our_ports(command), shell=True, check=True)
        program = with_our_ports(blocks(REFERENCE, "python"))
        subprocess.run([sys.executable, "-c", program], check=True)
        assert server.request("GET", "/api/sessions/classifier/1").json["execution_count"] == 4


def test_every_flag_and_metric_is_listed(server):
    fields = (each for each in dataclasses.fields(Config) if each.metadata)
    names = ["--" + each.name.replace("_", "-") for each in fields]
    names += re.findall(r"# TYPE (onnxjit_\w+)", server.request("GET", "/metrics").body.decode())
    text = (ROOT / REFERENCE).read_text(encoding="utf-8")
    assert [name for name in names if f"`{name}`" not in text] == []

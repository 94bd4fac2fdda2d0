"""The images' health check finds the server's port, however that was given."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys

import pytest
import trustme

from tests.serve.harness import HOST, wait_until
from tests.support import ROOT

FOLDER = ROOT / "deploy/build-docker"
[ENTRY_POINT] = re.findall(r"^ENTRYPOINT (.*)", (FOLDER / "Dockerfile").read_text(), re.MULTILINE)
IMAGE = " ".join(json.loads(ENTRY_POINT)).removeprefix("/app/") + " --tcp-port=0"
SCRIPTS = {"onnxruntime_server": "onnxjit.cli.commands.serve", "onnxjit": "onnxjit.cli"}


@pytest.mark.parametrize(
    "command, variables",
    [
        (f"{IMAGE} --http-port PORT", {}),
        (IMAGE, {"ONNX_SERVER_HTTP_PORT": "PORT"}),
        ("bin/onnxjit serve --https-port=PORT --https-cert=both.pem --https-key=both.pem", {}),
        ("bin/onnxruntime_server --tcp-port=PORT", {}),
    ],
    ids=["argument", "variable", "HTTPS alone", "TCP alone"],
)
def test_the_check_follows_the_server(command, variables, tmp_path):
    for name in ("bin", "models", "logs"):
        (tmp_path / name).mkdir()
    for name, module in SCRIPTS.items():
        (tmp_path / "bin" / name).write_text(f"from {module} import main\nexit(main())\n")
    check = shutil.copy(FOLDER / "health_check.py", tmp_path / "bin")
    trustme.CA().issue_cert(HOST).private_key_and_cert_chain_pem.write_to_path(
        tmp_path / "both.pem"
    )
    with socket.create_server((HOST, 0)) as probe:
        port = str(probe.getsockname()[1])
    environment = {**os.environ, "ONNX_SERVER_CONFIG_PRIORITY": "env"}
    environment |= {name: value.replace("PORT", port) for name, value in variables.items()}

    def is_healthy():
        return subprocess.run([sys.executable, check], capture_output=True).returncode == 0

    words = command.replace("PORT", port).split()
    with subprocess.Popen([sys.executable, *words], cwd=tmp_path, env=environment) as server:
        try:
            wait_until(lambda: server.poll() is not None or is_healthy())
            assert server.poll() is None
        finally:
            server.send_signal(signal.SIGTERM)
    assert not is_healthy()

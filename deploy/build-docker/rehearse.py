"""Does what the Dockerfile does in a temporary folder, then runs the image's test there.

It needs no container engine. It uses this machine's Python, and free ports on loopback.
"""

import argparse
import json
import os
import re
import socket
import subprocess
import tempfile
import time
from pathlib import Path

from build import ARCHITECTURES, HERE, Builder


def instructions(name, folder):
    text = re.sub(r"\B/app\b", lambda _: str(folder), (HERE / "Dockerfile").read_text())
    return re.findall(rf"^{name} (.*)", text.replace("$PATH", os.environ["PATH"]), re.MULTILINE)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return str(probe.getsockname()[1])


def run_and_test(folder, *flags):
    """Start the entry point in a folder that install.sh has filled."""
    environment = dict(line.split("=", 1) for line in instructions("ENV", folder)) | {
        "ONNX_SERVER_HOST": "127.0.0.1",
        "ONNX_SERVER_TCP_PORT": "0",
    }
    inside = {"cwd": folder, "env": environment}
    [entry_point] = map(json.loads, instructions("ENTRYPOINT", folder))
    entry_point += ["--http-port", free_port()]
    [health_check] = (json.loads(x.split(" CMD ")[1]) for x in instructions("HEALTHCHECK", folder))
    test = [folder / "bin/python", HERE / "smoke_test.py", Builder(is_dry_run=True).version, *flags]
    assert subprocess.run(health_check, **inside, capture_output=True).returncode == 1
    with subprocess.Popen(entry_point, **inside) as server:
        try:
            with subprocess.Popen(test, **inside) as testing:
                while testing.poll() is None and server.poll() is None:
                    time.sleep(0.1)
                testing.kill()  # It would wait long for a server that has died.
            assert testing.returncode == 0, "the image's test has failed"
            subprocess.run(health_check, **inside, check=True)
        finally:
            server.terminate()
    assert server.returncode == 0, f"the server exited with {server.returncode}"
    assert "POST /api/sessions" in (folder / "logs/access.log").read_text()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("variant", nargs="?", choices=ARCHITECTURES, default="cpu")
    variant = parser.parse_args().variant
    with tempfile.TemporaryDirectory() as parent:
        folder = Path(parent, "image")
        subprocess.run([HERE / "install.sh", variant, folder], check=True)
        run_and_test(folder, *["--cuda"] * (variant != "cpu"))


if __name__ == "__main__":
    main()

"""The images' health check: exits with 0 if the server in this container answers."""

import contextlib
import http.client
import os
import socket
import ssl
import sys
from pathlib import Path

from onnxjit.serve.config import read_config
from onnxjit.serve.errors import ConfigError

_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_FOLDER = Path(__file__).resolve().parent
_SECONDS = 8


def _words(path):
    return os.fsdecode(path.read_bytes()).split("\0")[:-1]


def find_config():
    """A health check is not given the container's arguments, so read them from the process."""
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, ValueError):  # It has ended, or is not ours.
            _, script, *arguments = _words(process / "cmdline")
            takes_files = Path(script).name == "onnxjit" and arguments[:1] == ["serve"]
            is_server = takes_files or Path(script).name == "onnxruntime_server"
            if is_server and (process / "cwd" / script).resolve().parent == _FOLDER:
                environment = dict(each.partition("=")[::2] for each in _words(process / "environ"))
                flags = arguments[1:] if takes_files else arguments
                with contextlib.chdir(process / "cwd"):
                    return read_config(script, flags, environment, takes_files=takes_files)
    raise ProcessLookupError("no server is running")


def connect(config, seconds):
    host = _LOOPBACK.get(config.host, config.host)
    if config.http_port:
        return http.client.HTTPConnection(host, config.http_port, timeout=seconds)
    # The certificate names the public address, and nothing secret is sent.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return http.client.HTTPSConnection(host, config.https_port, timeout=seconds, context=context)


def problem():
    try:
        config = find_config()
        if config.http_port or config.https_port:
            connection = connect(config, _SECONDS)
            connection.request("GET", "/health")
            status = connection.getresponse().status
            return None if status == 200 else f"/health gives {status}"
        if not (port := config.tcp_port or config.grpc_port):
            return "the server has no fixed port to ask"
        socket.create_connection((_LOOPBACK.get(config.host, config.host), port), _SECONDS).close()
    except (OSError, ConfigError, http.client.HTTPException) as error:
        return f"the server does not answer: {error!r}"
    return None


if __name__ == "__main__":
    sys.exit(problem())

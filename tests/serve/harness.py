"""Runs a real server in its own process, and talks to it over loopback."""

import http.client
import json
import os
import re
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

HOST = "127.0.0.1"
PATIENCE = 120  # Seconds. Only a test that is failing waits this long.
HEADER = struct.Struct(">hqqq")
CREATE, EXECUTE, DESTROY, LIST, GET, ERROR = 1, 5, 9, 21, 22, -1
COMMAND = [sys.executable, "-m", "onnxjit", "serve"]


def wait_until(condition):
    """Return the first true result of `condition`."""
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return result


def as_bytes(body):
    if body is None or isinstance(body, bytes):
        return body
    return (body if isinstance(body, str) else json.dumps(body)).encode()


class Reply(NamedTuple):
    status: int  # For TCP, the frame's type.
    body: bytes
    headers: http.client.HTTPMessage | None = None

    @property
    def json(self):
        return json.loads(self.body)


class Server:
    """Each of `listeners` gets a port that the system picks."""

    def __init__(self, folder, *flags, listeners=("http", "tcp"), environment=None, log=None):
        self._scratch = tempfile.TemporaryDirectory()
        self._output = Path(self._scratch.name, "output")
        self._log = log or self._output
        ports = [f"--{name}-port=0" for name in listeners]
        with self._output.open("wb") as output:
            self.process = subprocess.Popen(
                [*COMMAND, *ports, *map(str, flags)],
                cwd=folder,
                env={**os.environ, **(environment or {})},
                stdout=output,
                stderr=output,
            )
        try:
            self.ports = {name: wait_until(lambda: self._find_port(name)) for name in listeners}
        except BaseException:
            self.close()
            raise

    def _find_port(self, name):
        assert self.process.poll() is None, self._output.read_text()
        found = re.search(rf"\b{name.upper()} Server ready on port: (\d+)", self.log)
        return found and int(found[1])

    @property
    def log(self):
        return self._log.read_text() if self._log.exists() else ""

    def stop(self, number=signal.SIGTERM):
        self.process.send_signal(number)
        return self.process.wait(PATIENCE)

    def close(self):
        try:
            self.stop()
        finally:
            self.process.kill()
            self._scratch.cleanup()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()

    def address(self, listener):
        return f"{HOST}:{self.ports[listener]}"

    def connect(self, listener="http"):
        return Wire(socket.create_connection((HOST, self.ports[listener]), PATIENCE))

    def request(self, method, path, body=None, headers=None):
        connection = http.client.HTTPConnection(HOST, self.ports["http"], PATIENCE)
        try:
            connection.request(method, path, as_bytes(body), headers or {})
            reply = connection.getresponse()
            return Reply(reply.status, reply.read(), reply.headers)
        finally:
            connection.close()

    def create(self, session, **option):
        model, version = session.split("/", 1)
        body = {"model": model, "version": version, "option": option}
        return self.request("POST", "/api/sessions", body)

    def ensure(self, session):
        reply = self.create(session)
        assert reply.status in (200, 409), reply.body

    def run(self, session, body, headers=None):
        return self.request("POST", f"/api/sessions/{session}", body, headers)

    def metric(self, name, **labels):
        """The sum of the samples that have these labels."""
        families = text_string_to_metric_families(self.request("GET", "/metrics").body.decode())
        samples = (sample for family in families for sample in family.samples)
        return sum(
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        )


def http_request(method, path, body=None, *lines):
    body = as_bytes(body) or b""
    head = [f"{method} {path} HTTP/1.1", f"Host: {HOST}", f"Content-Length: {len(body)}", *lines]
    return "\r\n".join([*head, "", ""]).encode() + body


def frame(task, body=None, binary=b""):
    body = as_bytes(body) or b""
    return HEADER.pack(task, len(body) + len(binary), len(body), len(binary)) + body + binary


class Wire:
    """One connection, byte by byte."""

    def __init__(self, connection):
        self.socket = connection
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._stream = connection.makefile("rb")

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()

    def close(self):
        self._stream.close()
        self.socket.close()

    def send(self, data):
        self.socket.sendall(data)
        return self

    def read_http(self, *, with_body=True):
        line = self._stream.readline()
        if not line:
            raise ConnectionError("the server closed the connection")
        headers = http.client.parse_headers(self._stream)
        size = int(headers.get("content-length", 0)) if with_body else 0
        return Reply(int(line.split()[1]), self._stream.read(size), headers)

    def read_frame(self):
        task, total, json_size, binary_size = HEADER.unpack(self._stream.read(HEADER.size))
        assert (total, binary_size) == (json_size, 0)
        return Reply(task, self._stream.read(json_size))

    def exchange(self, task, body=None, binary=b""):
        return self.send(frame(task, body, binary)).read_frame()

    def is_closed(self):
        """Waits for the server to hang up, or to send more."""
        return self._stream.read(1) == b""

"""Parses large JSON requests in helper processes.

No fast parser releases the GIL. In the server's own process, an image as JSON would hold up every
other request for milliseconds, and all of them together could use only one core.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import sys
import threading
from typing import Any

from onnxjit.base.channel import SharedMemoryChannel, pipes_to_parent
from onnxjit.base.processes import Child
from onnxjit.serve.errors import RequestError
from onnxjit.serve.json.parse import parse_tensors

# A smaller body is parsed in about the time that the exchange takes.
_MIN_BYTES = 256 << 10

_thread = threading.local()


def parse_in_helper(body: bytes) -> Any:
    """As `parse_tensors`. A thread that meets large bodies gets a process of its own."""
    if len(body) < _MIN_BYTES or sys.platform != "linux":
        return parse_tensors(body)
    try:
        _thread.helper = getattr(_thread, "helper", None) or _Helper()
        # While the helper is still starting, parsing here is quicker than waiting for it.
        return _thread.helper.parse(body) if _thread.helper.is_ready() else parse_tensors(body)
    except (EOFError, OSError):
        # It was killed, which is no fault of this request. The next one starts another.
        _thread.helper = None
        return parse_tensors(body)


class _Helper:
    def __init__(self) -> None:
        file = os.fdopen(os.memfd_create("requests"), "r+b", 0)
        self._child = Child(__name__, file.fileno())
        self._channel = SharedMemoryChannel(self._child.answers, self._child.requests, file)
        self._has_greeted = False

    def is_ready(self) -> bool:
        if not self._has_greeted and self._channel.has_message():
            self._has_greeted = bool(self._channel.receive())
        return self._has_greeted

    def parse(self, body: bytes) -> Any:
        self._channel.send(body)
        document = pickle.loads(self._channel.receive())
        if isinstance(document, RequestError):
            raise document
        return document


def _serve() -> None:
    channel = SharedMemoryChannel(*pipes_to_parent(), os.fdopen(int(sys.argv[1]), "r+b", 0))
    with contextlib.suppress(EOFError, OSError):  # The server is gone.
        channel.send(b"ready")
        while True:
            try:
                answer = parse_tensors(channel.receive())
            except RequestError as error:
                answer = error
            channel.send(pickle.dumps(answer, protocol=5))
            del answer
    os._exit(0)


if __name__ == "__main__":
    _serve()

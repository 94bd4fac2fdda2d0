"""A server in this process, whose connections are fed from memory instead of from sockets."""

import asyncio
import contextlib
import logging.handlers
import socket
import tempfile
from pathlib import Path
from types import SimpleNamespace

from onnxjit.serve.config import Config
from onnxjit.serve.service import Service
from onnxjit.serve.sessions_api.options import ModelOptions
from onnxjit.serve.transport.connections import Connections
from onnxjit.serve.transport.promises import as_future
from tests.serve.harness import PATIENCE
from tests.serve.models import TINY, save
from tests.support import parse

PAYLOAD_LIMIT, UPLOAD_LIMIT = 50_000, 100_000
MODEL = parse(TINY)


def tiny_case(random):
    """A feed for the one model, and its outputs."""
    rows = random.choice((1, 1, 2, 3, 400))
    feed = {name: [[random.randrange(100)] for _ in range(rows)] for name in "xyz"}
    columns = zip(*feed.values(), strict=True)
    return feed, {"output": [[x * y + z] for [x], [y], [z] in columns]}


class Transport(asyncio.Transport):
    def __init__(self, unused_socket):
        super().__init__({"peername": ("", 0), "socket": unused_socket})
        self.written = bytearray()
        self.is_paused = self.has_ended = False

    def write(self, data):
        assert not self.has_ended, "wrote after the end"
        self.written += data

    def pause_reading(self):
        self.is_paused = True

    def resume_reading(self):
        self.is_paused = False

    def close(self):
        self.has_ended = True

    write_eof = abort = close

    def can_write_eof(self):
        return True

    def is_closing(self):
        return False


@contextlib.contextmanager
def serving(connect):
    """Yields a function that sends bytes in random pieces over `connect(connections)`.

    That returns what the server wrote, and whether it hung up.
    """
    errors = logging.handlers.BufferingHandler(100)
    errors.setLevel(logging.ERROR)

    async def start(folder):
        config = Config(
            model_dir=folder, request_payload_limit=PAYLOAD_LIMIT, model_upload_limit=UPLOAD_LIMIT
        )
        service = Service(config, SimpleNamespace(has_access_log=False))
        await as_future(service.store.load("tiny", "1", ModelOptions(None)))
        return Connections(service)

    async def exchange(random, data):
        kept.update(store.models)  # The compiler's process would end with its last model.
        store.models, store.latest = dict(loaded), {"tiny": "1"}
        connection, transport = connect(connections), Transport(unused_socket)
        connection.connection_made(transport)
        async with asyncio.timeout(PATIENCE):
            while data or connection.owes_a_reply:
                if data and not transport.is_paused:
                    size = random.choice((1, 7, 26, 500, len(data), len(data)))
                    connection.data_received(data[:size])
                    data = data[size:]
                else:
                    await asyncio.sleep(0.001 * connections.service.is_busy)
            while connections.service.is_busy:
                await asyncio.sleep(0.001)
        connection.connection_lost(None)
        assert not errors.buffer, errors.format(errors.buffer[0])
        return bytes(transport.written), transport.has_ended

    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        unused_socket, _ = map(stack.enter_context, socket.socketpair())
        runner = stack.enter_context(asyncio.Runner())
        # A client's mistake is never logged as an error, so whatever is comes from a fault of ours.
        logging.root.addHandler(errors)
        stack.callback(logging.root.removeHandler, errors)
        save(MODEL, Path(folder, "tiny/1.onnx"))
        connections = runner.run(start(folder))
        store = connections.service.store
        loaded, kept = dict(store.models), {}
        yield lambda random, data: runner.get_loop().run_until_complete(exchange(random, data))

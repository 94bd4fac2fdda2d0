"""What HTTP and TCP connections share: ordered replies, back pressure, limits and shutdown."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import math
import socket
import time
from abc import abstractmethod
from collections import deque
from typing import Generic, TypeVar, cast

from onnxjit.serve.errors import Overloaded, RequestError, TooSlow
from onnxjit.serve.service import Service
from onnxjit.serve.transport.hangups import HangUpWatch
from onnxjit.serve.transport.promises import Handler

R = TypeVar("R")

_log = logging.getLogger("SERVER")

# Connections past the limit that are accepted just to answer a health check or to say 503.
SPARE_CONNECTIONS = 256
# How long a connection that is being closed may go on sending. Closing on unread data would
# reset it, and the client could lose the reply.
_LINGER_SECONDS = 2.0


class Connections:
    """All open connections. One timer enforces their deadlines, instead of one for each request."""

    def __init__(self, service: Service) -> None:
        self.service = service
        self.admitted: set[Connection[object]] = set()
        self.spare: set[Connection[object]] = set()
        self.is_closing = False
        self._loop = asyncio.get_running_loop()
        self._check_is_due = False
        service.metrics.add_gauge("connections", "Open HTTP and TCP connections.", self.__len__)

    def __len__(self) -> int:
        return len(self.admitted) + len(self.spare)

    def add(self, connection: Connection[R]) -> None:
        config = self.service.config
        if len(self.admitted) >= config.max_connections:
            # Clients may keep a connection open for as long as nobody else needs its place.
            stale = time.perf_counter() - config.max_read_seconds
            idle = (each for each in self.admitted if each.is_idle and each.last_active < stale)
            if oldest := min(idle, key=lambda each: each.last_active, default=None):
                self.admitted.remove(oldest)
                oldest.transport.abort()
        added = cast(Connection[object], connection)
        if len(self.admitted) < config.max_connections:
            self.admitted.add(added)
        elif len(self.spare) < SPARE_CONNECTIONS:
            self.spare.add(added)
            connection.is_spare = True
            connection.deadline = time.perf_counter() + _LINGER_SECONDS
        else:
            connection.transport.abort()
        self._check_soon()

    def discard(self, connection: Connection[R]) -> None:
        self.admitted -= {connection}
        self.spare -= {connection}

    def _check_soon(self) -> None:
        if not self._check_is_due and len(self):
            self._check_is_due = True
            self._loop.call_later(
                min(0.5, self.service.config.max_read_seconds / 4), self._check_deadlines
            )

    def _check_deadlines(self) -> None:
        self._check_is_due = False
        self._check_soon()
        now = time.perf_counter()
        for connection in [*self.admitted, *self.spare]:
            connection.enforce_deadlines(now)

    def close_idle(self) -> None:
        """From now on, each connection closes when it has answered what it has begun to read."""
        self.is_closing = True
        for connection in [*self.admitted, *self.spare]:
            if connection.is_idle:
                connection.transport.close()


class Connection(asyncio.Protocol, Generic[R]):
    """A subclass parses bytes into requests of type `R`, and answers one at a time."""

    transport: asyncio.Transport
    opening: bytes  # What the reply that is being prepared should start with.

    def __init__(self, connections: Connections) -> None:
        self.connections, self.service = connections, connections.service
        self.config = self.service.config
        self.is_spare = False
        self.is_ending = False  # No further request will be read.
        self.last_active = time.perf_counter()
        self.deadline = math.inf  # For the request that is arriving.
        self._requests: deque[R | RequestError] = deque()
        self._is_serving = self._reading_is_paused = self._has_read_all = False
        self._blocked_since, self._unsent = math.inf, 0  # While the client does not read.
        self._handler: Handler | None = None
        self._watch: HangUpWatch | None = None

    @abstractmethod
    async def answer(self, request: R) -> None:
        """Write the reply. This must not raise."""

    @abstractmethod
    def write_error(self, error: RequestError) -> None:
        """Write the last reply, for bytes that did not make a request."""

    def discard(self, request: R) -> None:
        """Release what a request holds, when it will not be answered."""

    @property
    def has_backlog(self) -> bool:
        return bool(self._requests)

    @property
    def owes_a_reply(self) -> bool:
        return self._is_serving or self.has_backlog

    @property
    def is_idle(self) -> bool:
        return not self.owes_a_reply and self.deadline == math.inf

    def overloaded(self) -> Overloaded:
        return Overloaded(f"{self.config.max_connections} connections are open; try again later")

    def enqueue(self, request: R | RequestError) -> None:
        self.deadline = math.inf
        self._requests.append(request)
        if not self._is_serving:
            self._handler = Handler(self._serve())
        if self._requests and not self._reading_is_paused and not self.transport.is_closing():
            self._reading_is_paused = True
            self.transport.pause_reading()
            self._start_watch()

    def _start_watch(self) -> HangUpWatch:
        self._watch = self._watch or HangUpWatch(self.transport)
        self._watch.start(self._awaited_opening)
        return self._watch

    def _awaited_opening(self) -> bytes | None:
        if self._is_serving:
            return self.opening
        return b"" if self.has_backlog else None

    def fail(self, error: RequestError) -> None:
        """Stop reading. Reply with `error` in its turn, and then close."""
        if not self.is_ending:
            self.is_ending = True
            self.enqueue(error)

    async def _serve(self) -> None:
        self._is_serving = True
        while self._requests and self._blocked_since == math.inf:
            request = self._requests.popleft()
            if isinstance(request, RequestError):
                self.write_error(request)
            else:
                await self.answer(request)
        self._is_serving = False
        self.last_active = time.perf_counter()
        if self._requests or self.transport.is_closing():
            return
        if self._reading_is_paused:
            self._reading_is_paused = False
            self.transport.resume_reading()
            if self.deadline < math.inf:
                self.deadline = self.last_active + self.config.max_read_seconds
        if self.is_ending:
            self._end()
        elif self.connections.is_closing and self.is_idle:
            self.transport.close()

    def _end(self) -> None:
        if self._has_read_all:
            self.transport.close()
            return
        self.deadline = self.last_active + _LINGER_SECONDS
        if self.transport.can_write_eof():
            self.transport.write_eof()

    def expect_no_more(self) -> None:
        """The request that is being enqueued is the last, and nothing follows it."""
        self.is_ending = self._has_read_all = True

    def write(self, data: bytes) -> None:
        if self.transport.is_closing():
            return
        if self._watch is None:
            self.transport.write(data)
        elif data.startswith(sent := self._watch.take_sent()):
            self.transport.write(data[len(sent) :])
        else:
            _log.warning("%s: a reply that had begun is cut off: %r", self.peer, data[:1000])
            self.transport.close()

    def enforce_deadlines(self, now: float) -> None:
        seconds = self.config.max_read_seconds
        if now > self._blocked_since + seconds:
            # A client may take its time over a large reply, as long as it keeps reading.
            unsent = self.transport.get_write_buffer_size()
            if unsent == self._unsent:
                self.transport.abort()
            self._blocked_since, self._unsent = now, unsent
        elif now > self.deadline and not self._reading_is_paused:
            if self.is_ending:
                self.transport.close()
            elif self.is_spare:
                self.fail(self.overloaded())
            else:
                self.fail(TooSlow(f"The request did not arrive within {seconds:g} seconds"))

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        host, port, *_ = transport.get_extra_info("peername") or ("", 0)
        self.peer = f"{host}:{port}"
        with contextlib.suppress(OSError):
            transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self.connections.add(self)

    def eof_received(self) -> bool:
        """A client that has closed its sending side still gets its replies."""
        self.expect_no_more()
        self.deadline = math.inf
        if self.is_idle or not self.transport.can_write_eof():
            return False
        self._start_watch().has_seen_end = True
        return True

    def connection_lost(self, error: Exception | None) -> None:
        self.is_ending = True
        self.connections.discard(self)
        while self._requests:
            if not isinstance(request := self._requests.pop(), RequestError):
                self.discard(request)
        if self._handler:
            self._handler.abandon()

    def pause_writing(self) -> None:
        self._blocked_since = time.perf_counter()
        self._unsent = self.transport.get_write_buffer_size()

    def resume_writing(self) -> None:
        self._blocked_since = math.inf
        if not self._is_serving and self._requests:
            self._handler = Handler(self._serve())

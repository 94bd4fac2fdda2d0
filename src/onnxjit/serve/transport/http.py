"""HTTP/1.0 and 1.1 connections. llhttp, through httptools, does the parsing."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping
from email.utils import formatdate
from functools import lru_cache
from http import HTTPStatus
from http.client import responses

import httptools

from onnxjit.serve.errors import (
    BadRequest,
    HeadersTooLarge,
    RequestError,
    TooLarge,
    UnknownCoding,
    brief,
    for_client,
)
from onnxjit.serve.json.encoding import dump_error
from onnxjit.serve.routes import HEALTH_PATHS, Router, error_reply
from onnxjit.serve.transport.connections import Connection, Connections
from onnxjit.serve.transport.messages import JSON, Reply, Request, read_headers, split_target
from onnxjit.serve.transport.sites import host_name

MAX_HEADER_BYTES = 16 << 10


class HttpConnection(Connection[Request]):
    opening = b"HTTP/1.1 "

    def __init__(self, connections: Connections, router: Router, scheme: str) -> None:
        super().__init__(connections)
        self._router, self._scheme = router, scheme
        self._parser = httptools.HttpRequestParser(self)
        self._headers: Mapping[bytes, bytes] = {}
        self._start_request()

    def _start_request(self) -> None:
        self._target = b""
        self._fields: list[tuple[bytes, ...]] = []
        self._chunks: list[bytes] = []
        self._body_size = self._unparsed_size = 0

    def data_received(self, data: bytes) -> None:
        if self.is_ending:
            return
        self._unparsed_size += len(data)
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserError as error:
            cause = error.__context__
            if isinstance(cause, RequestError | MemoryError):
                self.fail(for_client(cause))
            else:
                self.fail(BadRequest(f"Bad HTTP: {error}"))
        else:
            # Headers or trailers that never end.
            if self._unparsed_size > MAX_HEADER_BYTES:
                self.fail(_headers_too_large())

    def _decline_upgrade(self, rest: bytes) -> None:
        """The parser stops at an offer of another protocol, such as h2c. Go on without it."""
        method, version = self._parser.get_method(), self._parser.get_http_version().encode()
        if method == b"CONNECT":
            self.fail(BadRequest("This server is not a proxy"))
            return
        kept = (each for each in self._headers.items() if each[0] not in (b"upgrade", b"expect"))
        lines = [b"%b %b HTTP/%b" % (method, self._target, version), *map(b": ".join, kept)]
        self._parser = httptools.HttpRequestParser(self)
        self._start_request()
        self.data_received(b"\r\n".join([*lines, b"", rest]))

    # The parser calls these. An exception stops it.

    def on_message_begin(self) -> None:
        if not self.is_spare:
            self.deadline = time.perf_counter() + self.config.max_read_seconds

    def on_url(self, part: bytes) -> None:
        self._target += part

    def on_header(self, *field: bytes) -> None:
        """Trailers come here too, but after `_headers` is made: a proxy has not checked them."""
        self._fields.append(field)

    def on_headers_complete(self) -> None:
        self._unparsed_size = 0
        headers, body_size = _read_head(self._target, *self._fields)
        self._headers = headers
        if b"host" not in headers and self._parser.get_http_version() != "1.0":
            raise BadRequest("Bad HTTP: the Host header is missing")
        if body_size > self.config.request_payload_limit:
            raise self._body_too_large()
        if b"expect" in headers:
            self._invite_body()

    def _invite_body(self) -> None:
        is_waiting = self._headers[b"expect"].lower() == b"100-continue"
        # Behind an unanswered request this would be out of turn; the client then goes ahead.
        if is_waiting and self._parser.get_http_version() == "1.1" and not self.owes_a_reply:
            self.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def on_body(self, chunk: bytes) -> None:
        self._unparsed_size = 0
        self._body_size += len(chunk)
        if self._body_size > self.config.request_payload_limit:
            raise self._body_too_large()
        self._chunks.append(chunk)

    def on_message_complete(self) -> None:
        parser = self._parser
        if parser.should_upgrade() or self.is_ending:
            return
        # HTTP/1.0 has no chunks, so a proxy may have seen this request end elsewhere.
        is_doubtful = b"transfer-encoding" in self._headers and parser.get_http_version() == "1.0"
        is_last = is_doubtful or not parser.should_keep_alive()
        if is_last or self.is_spare or self.connections.is_closing:
            self.expect_no_more()
            connection = b"Connection: close\r\n"
        elif b"connection" in self._headers:
            connection = b"Connection: keep-alive\r\n"  # HTTP/1.0 needs to be told.
        else:
            connection = b""
        method, target = parser.get_method().decode(), self._target.decode("latin-1")
        body, is_tls = b"".join(self._chunks), self._scheme == "https"
        request = Request(method, target, self._headers, body, connection, is_tls)
        self._start_request()
        self.enqueue(request)

    def _body_too_large(self) -> TooLarge:
        limit = self.config.request_payload_limit
        return TooLarge(f"The body is larger than the limit of {limit} bytes")

    async def answer(self, request: Request) -> None:
        started = time.perf_counter()
        try:
            if self.is_spare and request.segments not in HEALTH_PATHS:
                raise self.overloaded()
            reply = await self._router.answer(request)
        except Exception as error:
            reply = error_reply(request, error)
        connection = request.connection
        if self.connections.is_closing and self.deadline == math.inf and not self.has_backlog:
            connection = b"Connection: close\r\n"
        self._write_reply(reply, connection, with_body=request.method != "HEAD")
        if self.service.logs.has_access_log:
            task = f"{request.method} {request.target} status: {reply.status}"
            self.service.logs.access(self.peer, task, started)

    def write_error(self, error: RequestError) -> None:
        self._start_request()
        reply = Reply(dump_error(error), JSON, error.status)
        self._write_reply(reply, b"Connection: close\r\n", with_body=True)

    def _write_reply(self, reply: Reply, connection: bytes, *, with_body: bool) -> None:
        body = reply.body
        start = _start_of_reply(reply.status, reply.content_type, int(time.time()))
        tail = body if with_body else b""
        self.write(b"%b%d\r\n%b%b\r\n%b" % (start, len(body), reply.headers, connection, tail))
        self.service.metrics.replies[self._scheme, reply.status] += 1

    def connection_lost(self, error: Exception | None) -> None:
        super().connection_lost(error)
        self._start_request()
        del self._parser  # It refers back to us, and a cycle would wait for the collector.


@lru_cache(256)  # A client sends the same ones again and again.
def _read_head(target: bytes, *fields: tuple[bytes, ...]) -> tuple[Mapping[bytes, bytes], int]:
    """The headers, and the size of the body if they give it."""
    if len(target) + sum(len(name) + len(value) + 4 for name, value in fields) > MAX_HEADER_BYTES:
        raise _headers_too_large()
    headers = read_headers(fields)
    if b"host" in headers:
        host_name(headers[b"host"])
    if host := split_target(target.decode("latin-1"))[0]:
        headers[b"host"] = host.encode("latin-1")  # That of the target overrides the header.
    coding = headers.get(b"transfer-encoding", b"").decode("latin-1").lower()
    # The parser refuses a list that ends otherwise, since the body would have no end.
    if coding != "chunked" and coding.rpartition(",")[2].strip() == "chunked":
        raise UnknownCoding(f"Transfer-Encoding is {brief(coding)}; only chunked is supported")
    return headers, int(headers.get(b"content-length", 0))


@lru_cache(64)
def _start_of_reply(status: int, content_type: str, second: int) -> bytes:
    lines = [f"HTTP/1.1 {status} {responses.get(status, '')}", f"Content-Type: {content_type}"]
    lines.append(f"Date: {formatdate(second, usegmt=True)}")
    if status == HTTPStatus.UNAUTHORIZED:
        lines.append("WWW-Authenticate: Bearer")
    if status == HTTPStatus.SERVICE_UNAVAILABLE:
        lines.append("Retry-After: 1")
    return "\r\n".join([*lines, "Content-Length: "]).encode()


def _headers_too_large() -> HeadersTooLarge:
    return HeadersTooLarge(f"The headers are larger than the limit of {MAX_HEADER_BYTES} bytes")

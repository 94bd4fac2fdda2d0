"""HTTP as a byte stream."""

import gzip
import socket
import time
from email.utils import parsedate_to_datetime

import pytest

from tests.serve.harness import HOST, http_request

RUN = "/api/sessions/tiny/1"
CHUNKED = f"POST {RUN} HTTP/1.1\r\nHost: {HOST}\r\nTransfer-Encoding: chunked\r\n\r\n".encode()


def tiny(number):
    return f'{{"x": [{number}], "y": [1], "z": [0]}}'


def test_pipelined_requests_are_answered_in_order(server):
    requests = [
        http_request("POST", RUN, tiny(number)) + http_request("GET", "/health")
        for number in range(300)
    ]
    with server.connect() as wire:
        wire.send(b"".join(requests)).socket.shutdown(socket.SHUT_WR)
        for number in range(300):
            assert wire.read_http().json == {"output": [[number]]}
            assert wire.read_http().body == b"OK"
        assert wire.is_closed()


def test_a_client_that_reads_late_gets_everything(server):
    server.ensure("zeros/1")
    with server.connect() as wire:
        wire.send(http_request("POST", "/api/sessions/zeros/1", {"shape": [1, 500_000]}) * 8)
        assert server.request("GET", "/health").status == 200
        for _ in range(8):
            assert wire.read_http().body.count(b"0.0") == 500_000


def test_a_request_in_single_bytes_with_chunks(server):
    body = tiny(7).encode()
    head = f"POST {RUN}?trace=1 HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n"
    chunks = b"".join(b"%x\r\n%b\r\n" % (len(part), part) for part in (body[:5], body[5:], b""))
    with server.connect() as wire:
        for byte in head.encode() + chunks:
            wire.send(bytes([byte]))
        assert wire.read_http().json == {"output": [[7]]}


def in_chunks(body, trailers=b""):
    return b"%x\r\n%b\r\n0\r\n%b\r\n" % (len(body), body.encode(), trailers)


def test_trailers_are_not_headers(server):
    trailers = b"Content-Encoding: gzip\r\nHost: elsewhere.example\r\nOrigin: null\r\n"
    with server.connect() as wire:
        wire.send(CHUNKED + in_chunks(tiny(7), trailers) + http_request("POST", RUN, tiny(8)))
        assert [wire.read_http().json for _ in range(2)] == [{"output": [[n]]} for n in (7, 8)]


def test_a_chunked_request_of_http_1_0_is_the_last(server):
    head = CHUNKED.replace(b"HTTP/1.1", b"HTTP/1.0\r\nConnection: keep-alive")
    with server.connect() as wire:
        reply = wire.send(head + in_chunks(tiny(7)) + http_request("GET", "/health")).read_http()
        assert (reply.json, reply.headers["connection"]) == ({"output": [[7]]}, "close")
        assert wire.is_closed()


def test_http_1_0_needs_no_host(server):
    with server.connect() as wire:
        assert wire.send(b"GET /health HTTP/1.0\r\n\r\n").read_http().status == 200


def test_replies_have_the_date(server):
    for request in (http_request("GET", "/health"), b"nonsense\r\n"):
        before = int(time.time())
        with server.connect() as wire:
            date = wire.send(request).read_http().headers["date"]
        assert date.endswith(" GMT")
        assert before <= parsedate_to_datetime(date).timestamp() <= time.time()


def test_an_encoded_slash_reaches_a_nested_version(server):
    server.ensure("tiny/a/b")
    assert server.run("tiny/a%2Fb", tiny(5)).json == {"output": [[5]]}
    assert server.request("DELETE", "/api/sessions/tiny/a%2fb").json is True


def test_expect_continue(server):
    request = http_request("POST", RUN, tiny(1), "Expect: 100-Continue")
    with server.connect() as wire:
        assert wire.send(request[: -len(tiny(1))]).read_http().status == 100
        assert wire.send(tiny(1).encode()).read_http().status == 200


def test_an_offer_to_upgrade_is_declined_and_the_body_is_kept(server):
    offer = ["Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAMAAABk"]
    with server.connect() as wire:
        wire.send(http_request("POST", RUN, tiny(3), *offer) + http_request("POST", RUN, tiny(4)))
        assert [wire.read_http().json["output"] for _ in range(2)] == [[[3]], [[4]]]


def test_head_has_no_body(server):
    with server.connect() as wire:
        wire.send(http_request("HEAD", "/health") + http_request("GET", "/health"))
        assert wire.read_http(with_body=False).headers["content-length"] == "2"
        assert wire.read_http()[:2] == (200, b"OK")


@pytest.mark.parametrize(
    "version, header, stays_open",
    [
        ("1.0", "", False),
        ("1.0", "Connection: keep-alive\r\n", True),
        ("1.1", "Connection: close\r\n", False),
        ("1.1", "", True),
    ],
)
def test_keep_alive(server, version, header, stays_open):
    request = f"GET /health HTTP/{version}\r\nHost: localhost\r\n{header}\r\n".encode()
    with server.connect() as wire:
        assert wire.send(request).read_http().status == 200
        assert wire.send(request).read_http().status == 200 if stays_open else wire.is_closed()


@pytest.mark.parametrize(
    "method, target, status",
    [
        ("DELETE", "/health", 200),
        ("GET", "http://localhost/api/sessions/tiny/1", 200),
        ("GET", "/api/sessions/", 404),
        ("GET", "/api/sessions/tiny/1/", 404),
        ("PUT", "/api/sessions/tiny/1", 404),
        ("OPTIONS", "*", 404),
        ("GET", "/api/sessions/tin%79/1", 200),
        ("GET", "/%76%32/models/tiny/versions/%31", 200),
        ("GET", "/%64ocs/", 200),
        ("GET", "/api%2Fsessions", 404),
        ("GET", "/api/sessions/tin%2579/1", 500),
        ("GET", "/api/sessions/%ff%00%/1", 500),
    ],
)
def test_targets(server, method, target, status):
    with server.connect() as wire:
        assert wire.send(http_request(method, target)).read_http().status == status


@pytest.mark.parametrize(
    "request_bytes, status",
    [
        (b"\x16\x03\x01\x02\x00", 400),
        (b"GET /health HTTP/1.1\r\nContent-Length: -1\r\n\r\n", 400),
        (http_request("POST", RUN, "{}", "Transfer-Encoding: chunked"), 400),
        (http_request("GET", "/health", None, "Cookie: " + "a" * 17_000), 431),
        (b"GET /health HTTP/1.1\r\nCookie: " + b"a" * 1_000_000, 431),
        (http_request("POST", RUN, b" " * (11 << 20)), 413),
        (CHUNKED + b"b00000\r\n" + bytes(11 << 20), 413),
        (CHUNKED + b"0\r\n" + b"Trailer: again\r\n" * 100_000, 431),
        (CHUNKED.replace(b"chunked", b"gzip, chunked") + b"0\r\n\r\n", 501),
        (CHUNKED.replace(b"chunked", b"gzip"), 400),
        (b"GET /health HTTP/1.1\r\n\r\n", 400),
        (http_request("GET", "/health", None, f"host: {HOST}"), 400),
        (b"GET /health HTTP/1.0\r\nHost: localhost\r\nHost: localhost\r\n\r\n", 400),
        (b"GET /health HTTP/1.1\r\nHost: someone@localhost\r\n\r\n", 400),
    ],
    ids=lambda value: repr(value[:80]) if isinstance(value, bytes) else None,
)
def test_unreadable_requests_get_a_reply_in_turn_and_a_close(server, request_bytes, status):
    with server.connect() as wire:
        wire.send(http_request("POST", RUN, tiny(1)) + request_bytes)
        assert wire.read_http().status == 200
        reply = wire.read_http()
        assert (reply.status, reply.json["error_type"]) == (status, "bad_request_error")
        assert wire.is_closed()


def test_a_compressed_body_is_limited_by_its_full_size(server):
    assert (
        server.run("tiny/1", gzip.compress(bytes(11 << 20)), {"Content-Encoding": "gzip"}).status
        == 413
    )

"""HTTP requests of both APIs. A sound one is answered rightly, whatever follows it."""

import contextlib
import gzip
import http.client
import io
import json

import numpy as np

from onnxjit.serve.routes import Router
from onnxjit.serve.transport.http import HttpConnection
from tests.fuzz.mutations import mutate
from tests.fuzz.serving import serving, tiny_case
from tests.serve.harness import HOST, as_bytes, http_request

QUICK_CASES = 300
RUN, INFER = "/api/sessions/tiny/1", "/v2/models/tiny/infer"
JSON_WORDS = b'[ ] { } " , : null true -1 0 1e999 99999999999 \\ud800 \\u0000 [] {}'.split()
HTTP_WORDS = [
    *(b"\r\n", b"\n", b" ", b"\0", b"\xff", b"/", b"?", b"-1", b"9" * 30, b"*", b"//"),
    b"\r\nConnection: upgrade\r\nUpgrade: h2c",
    *(b"%", b"%2F", b"%ff", b"http://", b"\r\nHost: [::1]:80", b"\r\nOrigin: null"),
    b"\r\nConnection: close",
    b"\r\nExpect: 100-continue",
    b"\r\nTransfer-Encoding: chunked",
    b"\r\nContent-Encoding: deflate",
]


def make_request(random):
    feed, _ = tiny_case(random)
    inputs = [{"name": n, "datatype": "FP32", "shape": [len(x), 1]} for n, x in feed.items()]
    path, document, raw = INFER, {"id": "7", "outputs": [{"name": "output"}]}, b""
    match random.randrange(8):
        case 0 | 1:
            path, document = RUN, feed
        case 2 | 3 | 4:
            document["inputs"] = [{**each, "data": feed[each["name"]]} for each in inputs]
        case 5 | 6:
            raw = np.float32(list(feed.values())).tobytes()
            size = {"binary_data_size": len(raw) // 3}
            document["inputs"] = [{**each, "parameters": size} for each in inputs]
        case _:
            path, document = "/v2/repository/index", {"ready": True}
    text = as_bytes(document)
    text = mutate(random, text, JSON_WORDS) if random.random() < 0.6 else text
    body, lines = text + raw, [f"Inference-Header-Content-Length: {len(text)}"] * bool(raw)
    if random.random() < 0.1:
        body, lines = gzip.compress(body, mtime=0), [*lines, "Content-Encoding: gzip"]
    if body and random.random() < 0.2:
        lines = [f"Host: {HOST}", "Transfer-Encoding: chunked", *lines]
        head = "\r\n".join([f"POST {path} HTTP/1.1", *lines])
        return b"%b\r\n\r\n%x\r\n%b\r\n0\r\n\r\n" % (head.encode(), len(body), body)
    return http_request("POST", path, body, *lines)


def read_replies(written):
    stream = io.BytesIO(written)
    while line := stream.readline():
        assert line.startswith(b"HTTP/1.1 "), line
        headers = http.client.parse_headers(stream)
        body = stream.read(int(headers.get("content-length", 0)))
        if (status := int(line.split()[1])) != 100:
            yield status, json.loads(body) if headers["content-type"].endswith("json") else body


@contextlib.contextmanager
def start():
    routers = {}

    def connect(connections):
        router = routers.get(connections) or Router(connections.service)
        return HttpConnection(connections, routers.setdefault(connections, router), "http")

    with serving(connect) as exchange:

        def check(random):
            feed, outputs = tiny_case(random)
            request, is_whole = make_request(random), random.random() < 0.6
            if not is_whole:
                request = mutate(random, request[:150], HTTP_WORDS) + request[150:]
            written, has_hung_up = exchange(random, http_request("POST", RUN, feed) + request)
            first, *others = read_replies(written)
            assert first == (200, outputs)
            assert not is_whole or (len(others) == 1 and not has_hung_up)
            return f"status {others[0][0]}" if others else "incomplete"

        yield check

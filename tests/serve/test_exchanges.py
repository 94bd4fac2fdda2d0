"""Replays exchanges that were recorded from kibae/onnxruntime-server.

Those marked `differs` hold our reply instead; docs/guide/server.md lists the reasons. An error's
message is compared only where clients may rely on it.
"""

import json
import re
import time
from pathlib import Path

from tests.serve.harness import ERROR, LIST, Server, as_bytes, frame

PREPARED = (
    "tiny:a/b rank:0 rank:1 rank:2 rank:3 rank:4 fixed:1 ints:1 floats:1 bool:1 bool:dyn text:1 "
    "f8in:1 packed:1 special:1 empty:1 scalarout:1 default:1 "
    "gather:1(session_options.intra_op_num_threads=1, session_options.logid=g)"
)
FLAGS = ["--swagger-url-path", "/docs", "--request-payload-limit", "100000"]


def _comparable(value):
    """Text that tells 1 from 1.0 and keeps the order of keys, with the times left out."""
    return re.sub(r'(_at": )[1-9]\d*', r"\1TIME", json.dumps(value))


def _exchange_http(server, request, expected):
    body = request["body"] and request["body"] + " " * request.get("append_spaces", 0)
    reply = server.request(request["method"], request["path"], body)
    assert reply.status == expected["status"], reply.body
    assert {name: reply.headers[name] for name in expected["headers"]} == expected["headers"]
    return reply


def _exchange_tcp(server, request, expected, folder):
    header, body = bytes.fromhex(request["header_hex"]), as_bytes(request["body"]) or b""
    if "upload" in request:
        upload = (folder / "models" / request["upload"]).read_bytes()
        header, body = frame(request["type"], body, upload), b""
    split = request.get("split_header_at", 0)
    with server.connect("tcp") as wire:
        wire.send(header[:split])
        time.sleep(0.05 * bool(split))
        reply = wire.send(header[split:] + body).read_frame()
        assert reply.status == expected["type"], reply.body
        if expected["connection_stays_open"]:
            assert wire.exchange(LIST).status != ERROR
        else:
            assert wire.is_closed()
    return reply


def _check_body(reply, expected):
    if "json" not in expected:
        assert reply.body.decode() == expected["body"]
        return
    found, wanted = reply.json, expected["json"]
    if "warnings" in expected:
        for warning, word in zip(found.pop("warnings"), expected["warnings"], strict=True):
            assert word in warning
    if isinstance(wanted, dict) and wanted.keys() == {"error_type"}:
        assert found.pop("error")
    assert _comparable(found) == _comparable(wanted)


def test_recorded_exchanges(folder, subtests):
    lines = Path(__file__).with_name("exchanges.jsonl").read_text("utf-8").splitlines()
    assert len(lines) == 60
    with Server(folder, *FLAGS, "--prepare-model", PREPARED) as server:
        for exchange in map(json.loads, lines):
            request, expected = exchange["request"], exchange["response"]
            with subtests.test(exchange["id"]):
                if exchange["transport"] == "http":
                    _check_body(_exchange_http(server, request, expected), expected)
                else:
                    _check_body(_exchange_tcp(server, request, expected, folder), expected)

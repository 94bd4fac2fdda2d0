"""Batching, limits, replacement and shutdown. A spinning model keeps the worker busy."""

import contextlib
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.serve.harness import CREATE, ERROR, LIST, Server, frame, http_request, wait_until
from tests.serve.models import mlp, save, scaling

FOREVER = {"count": 2**62}
QUEUE, CONNECTIONS = 12, 20


@pytest.fixture(scope="module")
def strict(folder):
    flags = {
        "--workers": 1,
        "--max-queue": QUEUE,
        "--max-connections": CONNECTIONS,
        "--max-run-seconds": 2,
        "--max-read-seconds": 1,
        "--max-output-bytes": 10_000,
        "--max-memory-bytes": 3 << 30,
        "--model-upload-limit": 0,
        "--prepare-model": "spin:1 gather:1 shares:1 tiny:1 zeros:1",
    }
    with Server(folder, *(f"{flag}={value}" for flag, value in flags.items())) as server:
        yield server
        assert "[Error]" not in server.log


def post(session, body):
    return http_request("POST", f"/api/sessions/{session}", body)


def test_queued_requests_merge_where_that_is_safe(strict):
    ones = [[1.0, 1.0]]
    cases = [
        *[
            ("tiny/1", {"x": [2] * n, "y": [n] * n, "z": [1] * n}, {"output": [[2 * n + 1]] * n})
            for n in (1, 3, 2)
        ],
        # Its inputs broadcast against each other, so it runs alone.
        ("tiny/1", {"x": [1, 2], "y": [5], "z": [0]}, {"output": [[5], [10]]}),
        ("gather/1", {"i": [0]}, {"y": [5]}),
        ("gather/1", {"i": [1, 99]}, None),
        ("gather/1", {"i": [2, 1]}, {"y": [7, 6]}),
        *[("shares/1", {"x": [[n, -n]]}, {"y": ones}) for n in range(5)],
    ]
    assert len(cases) == QUEUE
    with contextlib.ExitStack() as stack:
        blocker, *wires = (stack.enter_context(strict.connect()) for _ in range(QUEUE + 1))
        blocker.send(post("spin/1", FOREVER))
        wait_until(lambda: strict.metric("onnxjit_running") == 1)
        for wire, (session, body, _) in zip(wires, cases, strict=True):
            wire.send(post(session, body))
        wait_until(lambda: strict.metric("onnxjit_waiting") == QUEUE)
        refused = strict.run("gather/1", {"i": [0]})
        assert (refused.status, refused.headers["retry-after"]) == (503, "1")
        assert strict.request("GET", "/health").status == 200
        assert blocker.read_http().status == 504
        for wire, (_, _, expected) in zip(wires, cases, strict=True):
            reply = wire.read_http()
            assert reply.json == expected if expected else "index 99" in reply.json["error"]
    runs = [strict.metric("onnxjit_runs_total", model=name) for name in ("tiny", "shares")]
    assert runs == [2, 5]
    assert strict.metric("onnxjit_inference_seconds_count", model="tiny") == 4
    assert strict.metric("onnxjit_failed_runs_total", model="gather") == 1
    assert strict.metric("onnxjit_replies_total", transport="http", status="504") == 1


def test_metadata_says_why_a_model_is_not_batched(strict):
    assert strict.request("GET", "/v2/models/tiny").json["properties"] == {"batching": "on"}
    properties = strict.request("GET", "/v2/models/shares").json["properties"]
    assert properties["batching"] == "off"
    assert "Softmax" in properties["batching_reason"]


def test_a_model_that_was_quick_once_cannot_block_the_loop(strict):
    for _ in range(3):
        assert strict.run("spin/1", {"count": 1}).json == {"y": 1.0}
    assert strict.run("spin/1", FOREVER).status == 504
    # There is one worker, so this is answered only if the loop has really stopped.
    assert strict.run("spin/1", {"count": 1}).json == {"y": 1.0}


def test_slow_requests_are_cut_off(strict):
    with strict.connect() as head, strict.connect() as body, strict.connect("tcp") as tcp:
        head.send(b"GET /hea")
        body.send(post("tiny/1", "{}")[:-1])
        tcp.send(frame(LIST)[:5])
        assert (head.read_http().status, body.read_http().status) == (408, 408)
        assert tcp.read_frame().json["error_type"] == "timeout_error"
        assert head.is_closed() and body.is_closed() and tcp.is_closed()


def test_past_the_connection_limit_only_health_is_served(strict):
    wait_until(lambda: strict.metric("onnxjit_connections") == 1)
    with contextlib.ExitStack() as stack:
        wires = [stack.enter_context(strict.connect()) for _ in range(CONNECTIONS)]
        for wire in wires:
            assert wire.send(http_request("GET", "/health")).read_http().status == 200
        assert strict.request("GET", "/api/sessions").status == 503
        assert strict.request("GET", "/health").status == 200
        with strict.connect("tcp") as tcp:
            assert tcp.exchange(LIST).json["error_type"] == "unavailable_error"
        # In time, the connection that has been idle longest gives up its place.
        wait_until(lambda: strict.request("GET", "/api/sessions").status == 200)
        assert wires[0].is_closed()
        assert wires[-1].send(http_request("GET", "/health")).read_http().status == 200


@pytest.mark.parametrize(
    "shape, status", [([50, 50], 200), ([51, 50], 413), ([10**9, 0], 413), ([10**9, 10**9], 500)]
)
def test_output_limit(strict, shape, status):
    assert strict.run("zeros/1", {"shape": shape}).status == status


def test_a_run_that_would_pass_the_memory_limit_fails_alone(strict):
    reply = strict.run("zeros/1", {"shape": [1 << 15, 1 << 15]})
    assert (reply.status, "memory" in reply.json["error"]) == (500, True), reply.body
    assert strict.run("zeros/1", {"shape": [1, 1]}).json == {"y": [[0]]}


def test_uploads_can_be_turned_off(strict):
    with strict.connect("tcp") as wire:
        assert wire.exchange(CREATE, {"model": "u", "version": "1"}, b"x").status == ERROR
        assert wire.is_closed()


def test_replacing_a_model_drops_no_request(server, folder):
    path, done = folder / "models/replaced/1/model.onnx", threading.Event()

    def replace(factor):
        save(scaling(factor), path)
        assert server.request("POST", "/v2/repository/models/replaced/load").status == 200
        assert server.run("replaced/1", {"x": [1]}).json == {"y": [[factor]]}

    def ask(x):
        factors = []
        with server.connect() as wire:
            while not done.wait(0.001):
                factors.append(
                    wire.send(post("replaced/1", {"x": [x]})).read_http().json["y"][0][0] / x
                )
        return factors

    replace(2)
    with ThreadPoolExecutor() as pool:
        clients = [pool.submit(ask, x) for x in (1, 100, 10_000)]
        try:
            for factor in (3, 4, 5):
                replace(factor)
        finally:
            done.set()
    for factors in (client.result() for client in clients):
        assert factors == sorted(factors) and set(factors) <= {2, 3, 4, 5}


def test_unloading_returns_memory(server, folder):
    weights = 4096 * 4096 * 4
    save(mlp((4096, 4096)), folder / "models/heavy/1.onnx")
    process = psutil.Process(server.process.pid)

    def resident():
        family = [process, *process.children(recursive=True)]
        with contextlib.suppress(psutil.NoSuchProcess):
            return sum(each.memory_info().rss for each in family)
        return resident()

    server.ensure("mlp/1")
    assert server.create("heavy/1").status == 200
    assert server.run("heavy/1", {"x": [[0] * 4096]}).status == 200
    loaded = resident()
    server.request("DELETE", "/api/sessions/heavy/1")
    wait_until(lambda: resident() < loaded - 0.9 * weights)


def test_shutdown_finishes_requests_within_a_deadline(folder):
    with (
        Server(folder, "--prepare-model=spin:1 scale:1", "--max-shutdown-seconds=2") as server,
        server.connect() as idle,
        server.connect() as arriving,
        server.connect() as endless,
    ):
        request = post("scale/1", {"x": [4]})
        arriving.send(request[:-1])
        endless.send(post("spin/1", FOREVER))
        wait_until(lambda: server.metric("onnxjit_running") == 1)
        server.process.send_signal(signal.SIGTERM)
        assert idle.is_closed()
        with pytest.raises(ConnectionRefusedError):
            server.connect()
        reply = arriving.send(request[-1:]).read_http()
        assert (reply.json, reply.headers["connection"]) == ({"y": [[8]]}, "close")
        assert server.process.wait(60) == 0


def test_memory_that_is_only_reserved_leaves_the_limit_whole(folder, tmp_path):
    # As OpenBLAS does on 64 cores, in the server and in its compiler.
    reserve = "import mmap\nreserved = mmap.mmap(-1, 64 * 40 << 20, mmap.MAP_PRIVATE)\n"
    (tmp_path / "sitecustomize.py").write_text(reserve)
    path = os.pathsep.join([str(tmp_path), *filter(None, [os.environ.get("PYTHONPATH")])])
    environment = {"PYTHONPATH": path, "ONNXJIT_CACHE_DIR": "off"}
    flags = [f"--max-memory-bytes={2 << 30}", "--prepare-model=zeros:1"]
    with Server(folder, *flags, environment=environment) as server:
        assert psutil.Process(server.process.pid).memory_info().data > 2 << 30
        assert server.run("zeros/1", {"shape": [1, 1]}).json == {"y": [[0]]}
        assert "out of memory" in server.run("zeros/1", {"shape": [1 << 15, 3 << 13]}).json["error"]

"""No model, compilation or departed client keeps the workers from the others."""

import contextlib
import socket
import ssl
import struct

import numpy as np
import psutil
import pytest
import tritonclient.grpc
import trustme

from tests.serve.harness import (
    ERROR,
    EXECUTE,
    HOST,
    Server,
    Wire,
    frame,
    http_request,
    wait_until,
)
from tests.serve.models import save
from tests.support import parse

# Its loop is native code, whose every iteration takes a while.
SLOW = """g (int64 count) => (float[65536] y) <bool go = {1}> {
    y = Loop(count, go, start) <body = body (int64 i, bool on, float[65536] a) => (
        bool next, float[65536] b) { next = Identity(on)  b = Cos(a) }> }"""
FOREVER = {"count": 10**9}
# Each rank needs code of its own.
NEGATE = "g (float[] x) => (float[] y) { y = Neg(x) }"
WORKERS, QUEUE = 3, 12


@pytest.fixture(scope="module")
def authority():
    return trustme.CA()


@pytest.fixture(scope="module")
def started(folder, authority):
    authority.issue_cert(HOST).private_key_and_cert_chain_pem.write_to_path(folder / "both.pem")
    for version in (1, 2):
        save(parse(SLOW, start=np.zeros(65536, "f")), folder / f"models/slow/{version}.onnx")
    save(parse(NEGATE), folder / "models/negate/1.onnx")
    flags = {
        "--workers": WORKERS,
        "--max-queue": QUEUE,
        "--https-cert": "both.pem",
        "--https-key": "both.pem",
        "--prepare-model": "slow:1 slow:2 scale:1 gather:1 negate:1 default:1",
    }
    words = (f"{flag}={value}" for flag, value in flags.items())
    listeners, environment = ("http", "https", "tcp", "grpc"), {"ONNXJIT_CACHE_DIR": "off"}
    with Server(folder, *words, listeners=listeners, environment=environment) as server:
        for session in ("slow/1", "slow/2"):  # So that no endless run stops to compile.
            assert server.run(session, {"count": 100}).status == 200
        yield server
        assert "[Error]" not in server.log


@pytest.fixture
def server(started):
    """Every test ends by hanging up, after which nothing may be left to do."""
    yield started
    wait_for(started, running=0, waiting=0, compiling=0, connections=1)


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def ask(server, stack):
    """Sends a request on a connection of its own, and returns that."""
    return lambda session, body: stack.enter_context(server.connect()).send(post(session, body))


def wait_for(server, **gauges):
    wait_until(lambda: all(server.metric(f"onnxjit_{name}") == n for name, n in gauges.items()))


def post(session, body):
    return http_request("POST", f"/api/sessions/{session}", body)


def execute(model, data):
    return frame(EXECUTE, {"model": model, "version": "1", "data": data})


def occupy_every_worker(server, ask):
    """Returns the connection whose end frees one."""
    for _ in range(WORKERS - 1):
        ask("slow/1", FOREVER)
    last = ask("slow/2", FOREVER)
    wait_for(server, running=WORKERS)
    return last


@contextlib.contextmanager
def endless_request(server, authority, way):
    if way == "grpc":
        count = tritonclient.grpc.InferInput("count", [], "INT64")
        count.set_data_from_numpy(np.array(FOREVER["count"]))
        with tritonclient.grpc.InferenceServerClient(server.address("grpc")) as client:
            call = client.async_infer("slow", [count], lambda **_: None, model_version="1")
            yield
            call.cancel()
        return
    listener, _, manner = way.partition(" ")
    connection = socket.create_connection((HOST, server.ports[listener]))
    if listener == "https":
        context = ssl.create_default_context()
        authority.configure_trust(context)
        connection = context.wrap_socket(connection, server_hostname=HOST)
    if manner == "reset":
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    request = execute("slow", FOREVER) if listener == "tcp" else post("slow/1", FOREVER)
    with Wire(connection) as wire:
        wire.send(request * (3 if manner == "pipelined" else 1))
        yield


@pytest.mark.parametrize(
    "way",
    [
        *("http", "http reset", "http pipelined", "https", "https pipelined"),
        *("tcp", "tcp pipelined", "grpc"),
    ],
)
def test_the_requests_of_departed_clients_are_dropped_or_stopped(server, authority, way):
    def departures():
        return server.metric("onnxjit_replies_total", status="499", transport=way.split()[0])

    before = departures()
    with contextlib.ExitStack() as first:
        for _ in range(WORKERS - 1):
            first.enter_context(endless_request(server, authority, way))
        wait_for(server, running=WORKERS - 1)
        with endless_request(server, authority, way):
            wait_for(server, waiting=1)
        wait_for(server, running=WORKERS - 1, waiting=0)
    wait_for(server, running=0)
    assert departures() - before == WORKERS
    assert server.metric("onnxjit_failed_runs_total", model="slow") == 0


def test_a_client_that_only_stops_sending_gets_its_replies(server, ask, stack):
    blocker = occupy_every_worker(server, ask)
    http, tcp, failing = (stack.enter_context(server.connect(x)) for x in ("http", "tcp", "tcp"))
    http.send(post("scale/1", {"x": [1]}) + post("gather/1", {"i": [9]}))
    tcp.send(execute("scale", {"x": [2]}) + execute("absent", {}))
    failing.send(execute("gather", {"i": [99]}))
    for wire in (http, tcp, failing):
        wire.socket.shutdown(socket.SHUT_WR)
    for wire in (http, tcp, failing):
        wait_until(lambda: len(wire.socket.recv(2, socket.MSG_PEEK)) == 2)
    blocker.close()
    assert (http.read_http().json, http.read_http().status) == ({"y": [[2]]}, 500)
    assert (tcp.read_frame().json, tcp.read_frame().status) == ({"y": [[4]]}, ERROR)
    # That frame has begun as a success, so it must not be completed.
    assert len(failing.socket.makefile("rb").read()) < 8
    wait_until(lambda: "index 99" in server.log)


def test_a_batch_goes_on_without_those_who_left(server, ask):
    blocker, runs = occupy_every_worker(server, ask), server.metric("onnxjit_runs_total")
    wires = [ask("scale/1", {"x": [n] * n}) for n in (1, 2, 3)]
    wait_for(server, waiting=3)
    wires[1].close()
    wait_for(server, waiting=2)
    blocker.close()
    assert [wires[n].read_http().json["y"] for n in (0, 2)] == [[[2]], [[6]] * 3]
    assert server.metric("onnxjit_runs_total") == runs + 1


def test_a_slow_model_leaves_a_worker_and_room_in_the_queue(server, ask):
    for _ in range(WORKERS + QUEUE - 1):
        ask("slow/1", FOREVER)
    wait_for(server, running=WORKERS - 1, waiting=QUEUE)
    latest = ask("slow/1", FOREVER)
    wait_for(server, waiting=QUEUE + 1)
    assert server.run("slow/1", FOREVER).status == 503
    assert server.run("scale/1", {"x": [4]}).json == {"y": [[8]]}
    assert latest.read_http().status == 503


def test_a_free_worker_goes_to_the_model_that_has_none(server, ask):
    blocker = occupy_every_worker(server, ask)
    ask("slow/2", FOREVER)
    wait_for(server, waiting=1)
    quick = ask("scale/1", {"x": [4]})
    wait_for(server, waiting=2)
    blocker.close()
    assert quick.read_http().json == {"y": [[8]]}


def test_a_model_that_is_alone_has_every_worker(folder):
    with Server(folder, "--prepare-model=spin:1", "--workers=2") as server:
        with server.connect() as one, server.connect() as other:
            for wire in (one, other):
                wire.send(post("spin/1", {"count": 2**62}))
            wait_for(server, running=2)
        wait_for(server, running=0)


@contextlib.contextmanager
def frozen_compiler(server):
    """Call this just after a compilation, while its process is still there."""
    [compiler] = psutil.Process(server.process.pid).children()
    compiler.suspend()
    try:
        yield
    finally:
        compiler.resume()


def test_runs_that_wait_for_a_compilation_hold_no_worker(server, ask):
    assert server.run("negate/1", {"x": [1, 2]}).json == {"y": [-1, -2]}
    feeds = [np.full((2,) * (2 + n % 2), n).tolist() for n in range(2 * WORKERS)]
    with frozen_compiler(server):
        leaving = ask("negate/1", {"x": [[7, 8], [9, 10]]})
        wait_for(server, compiling=1)
        wires = [ask("negate/1", {"x": feed}) for feed in feeds]
        wait_for(server, running=0, compiling=1, waiting=len(feeds))
        assert server.run("scale/1", {"x": [4]}).json == {"y": [[8]]}
        assert server.run("negate/1", {"x": [3, 4]}).json == {"y": [-3, -4]}
        leaving.close()
        wires.pop().close()
        wait_for(server, waiting=len(wires))
    for wire, feed in zip(wires, feeds, strict=False):
        assert wire.read_http().json == {"y": np.negative(feed).tolist()}
    assert server.metric("onnxjit_compilations_total", model="negate") == 3


def test_runs_that_compile_for_an_overridden_initializer_hold_no_worker(server, ask):
    assert server.run("negate/1", {"x": [[[[1]]]]}).json == {"y": [[[[-1]]]]}
    with frozen_compiler(server):
        wires = [ask("default/1", {"x": [1], "bias": [n]}) for n in range(WORKERS)]
        wait_for(server, running=0, compiling=1, waiting=WORKERS - 1)
        assert server.run("default/1", {"x": [1]}).json == {"y": [11]}
    assert [wire.read_http().json for wire in wires] == [{"y": [1 + n]} for n in range(WORKERS)]

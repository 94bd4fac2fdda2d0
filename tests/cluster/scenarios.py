"""Ray Serve and Ray Data on a real cluster of one machine. `test_ray.py` sets it up and runs it."""

import contextlib
import json
import os
import signal
import socket
import time
import urllib.error
import urllib.request
from pathlib import Path

import numpy as np
import onnx
import psutil
import pyarrow as arrow
import pytest
import ray
from pyarrow import parquet
from ray import serve

import onnxjit
from onnxjit import cluster
from onnxjit.tools.example import Example
from tests.serve.harness import http_request
from tests.serve.models import SPIN
from tests.support import blocks, parse

WEIGHTS = np.float32([[1], [10]])
ROWS, FILES = 6000, 6


@pytest.fixture(scope="module", autouse=True)
def local_cluster():
    assert Path("~/ray_bootstrap_config.yaml").expanduser().exists(), "run test_ray.py instead"

    def keep_to_loopback():
        """A replica opens a port on every interface, and Ray has no setting for that."""
        from ray._common import tls_utils

        add_port = tls_utils.add_port_to_grpc_server
        tls_utils.add_port_to_grpc_server = lambda server, address: add_port(
            server, address.replace("[::]", "127.0.0.1")
        )

    ray.init(
        "local",
        num_cpus=3,
        num_gpus=0,
        include_dashboard=False,
        object_store_memory=10**8,
        runtime_env={"worker_process_setup_hook": keep_to_loopback},
    )
    assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
    yield
    ray.shutdown()


def save(model, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path)
    return path


def test_a_killed_worker_loses_and_doubles_no_row(tmp_path):
    # The fixed batch size divides no block, so that every one ends in a partial batch.
    text = "g (float[7, 2] x) => (y) { seen = Identity(x)  y = MatMul(seen, w) }"
    model, marker = save(parse(text, w=WEIGHTS), tmp_path / "model.onnx"), tmp_path / "killed"
    options = onnxjit.SessionOptions()

    @options.register_operator("", "Identity", numpy=True, override=True)
    def die_once_in_mid_block(x):
        if (x[:, 0] == 3500).any() and not marker.exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return x

    keys = np.arange(ROWS)
    table = arrow.table({"id": keys, "a": keys * 1.0, "b": keys % 3})
    parquet.write_to_dataset(
        table, tmp_path / "in", max_rows_per_file=ROWS // FILES, row_group_size=ROWS // FILES
    )
    job = tmp_path / "in", model, tmp_path / "out"
    cluster.score_parquet(*job, keep=["id"], workers=2, batch_size=100, options=options)
    assert marker.exists()
    expected = {"id": keys.tolist(), "y": (keys + 10 * (keys % 3)).tolist()}
    assert parquet.read_table(tmp_path / "out").sort_by("id").to_pydict() == expected

    with pytest.raises(ValueError, match="already exists"):
        cluster.score_parquet(*job, keep=["id"], workers=1)
    assert parquet.read_table(tmp_path / "out").num_rows == ROWS


def replicas():
    found = set()
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):  # It may end while we look.
            if "ServeReplica" in "".join(process.cmdline()[:1]):
                found.add(process)
    return found


def wait_until(condition):
    deadline = time.monotonic() + 240
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


@pytest.fixture(scope="module")
def port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    serve.start(http_options={"host": "127.0.0.1", "port": port})
    return port


@pytest.fixture(scope="module")
def call(port):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def call(method, path, body=None, key="secret", **headers):
        data = None if body is None else json.dumps(body).encode()
        address = f"http://127.0.0.1:{port}{path}"
        request = urllib.request.Request(
            address, data, {"X-API-Key": key, **headers}, method=method
        )
        try:
            with opener.open(request, timeout=240) as reply:
                is_json = reply.headers["content-type"] == "application/json"
                return reply.status, json.load(reply) if is_json else reply.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()

    return call


def test_the_manuals_examples_and_a_killed_replica(call, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = Example()
    path = save(onnx.load_from_string(example.model), Path("models/classifier/1/model.onnx"))
    features = np.random.default_rng(0).standard_normal((20, 64), np.float32)
    expected = example.expected(features)
    parquet.write_table(arrow.table({"id": range(20), "features": [*features]}), "rows.parquet")
    monkeypatch.setattr(cluster, "application", with_limits(cluster.application))
    exec(blocks("docs/guide/ray.md", "python"), {})

    scored = parquet.read_table("scored").sort_by("id").drop_columns("id")
    np.testing.assert_allclose(np.column_stack(scored.columns), expected, atol=1e-5)

    def classify(row):
        body = {"features": features[row : row + 1].tolist()}
        status, reply = call("POST", "/api/sessions/classifier/1", body)
        if status == 200:
            np.testing.assert_allclose(reply["probabilities"][0], expected[row], atol=1e-5)
        return status == 200

    assert all(map(classify, range(20)))
    tensor = {"name": "features", "datatype": "FP32", "shape": [20, 64], "data": features.tolist()}
    [output] = call("POST", "/v2/models/classifier/infer", {"inputs": [tensor]})[1]["outputs"]
    np.testing.assert_allclose(output["data"], expected.ravel(), atol=1e-5)
    assert call("GET", "/api/sessions", key="wrong")[0] == 401
    assert call("POST", "/api/sessions/classifier/1", {"features": [0] * 50_000})[0] == 413
    assert call("POST", "/api/sessions", {"model": "m", "version": str(path)})[0] == 409
    assert call("POST", "/v2/repository/models/classifier/unload")[0] == 409
    assert call("DELETE", "/api/sessions/classifier/1")[0] == 409

    victim, other = replicas()
    assert {x.laddr.ip.removeprefix("::ffff:") for x in other.net_connections()} == {"127.0.0.1"}
    victim.kill()
    # A request that was routed to the dead replica may fail, but none gets a wrong answer.
    for row in range(20):
        wait_until(lambda: classify(row))
    wait_until(lambda: len(replicas() - {victim}) == 2)


def test_replicas_refuse_other_sites_and_stop_for_clients_that_leave(call, port, tmp_path):
    save(parse(SPIN), tmp_path / "spin/1.onnx")
    arguments = {"model_dir": tmp_path, "workers": 1, "allowed_hosts": ["a.example", "b.example"]}
    serve.run(cluster.application(arguments), name="spin", route_prefix="/team/a")
    run = "/team/a/api/sessions/spin/1"
    for host, status in (("b.example", 200), ("head-svc:8000", 200), ("c.example", 403)):
        assert call("GET", run, Host=host)[0] == status
    assert call("POST", run, {"count": 1}, Origin="https://c.example")[0] == 403
    assert call("POST", run, {"count": 1}, Origin=f"http://127.0.0.1:{port}") == (200, {"y": 1})
    assert call("GET", "/team/a/api/sessions/sp%69n/1")[0] == 200
    assert call("GET", "/team/a/api/sessions/sp%2569n/1")[0] == 500
    assert call("DELETE", "/team/a/api/%73essions/spin/1")[0] == 409

    def wait_for(count):
        lines = {f"onnxjit_running {count}.0", f"onnxjit_waiting {count}.0"}
        wait_until(lambda: lines <= set(call("GET", "/team/a/metrics")[1].splitlines()))

    with contextlib.ExitStack() as stack:
        for _ in range(2):
            client = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
            client.sendall(http_request("POST", run, {"count": 2**62}))
        wait_for(1)
    wait_for(0)
    serve.delete("spin")


def with_limits(application):
    limits = {"api_key": "secret", "request_payload_limit": 100_000}
    return lambda arguments: application({**arguments, **limits})


@pytest.mark.parametrize(
    "arguments, message", [({"http_port": 80}, "unknown arguments"), ({"threads": 0}, "positive")]
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        cluster.application(arguments)

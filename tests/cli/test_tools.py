"""`onnxjit inspect`, `verify`, `bench` and `profile`."""

import json
from pathlib import Path

import numpy as np
import pytest

from onnxjit.cli import peers, terminal
from tests.support import parse

WEIGHTS = np.random.default_rng(0).standard_normal((64, 32), np.float32)
LAYER = parse("g (float[n, 64] x) => (y) { p = MatMul(x, w)  y = Relu(p) }", w=WEIGHTS)
CHAIN = parse("g (float[n] x) => (y) { a = Neg(x)  b = Log(a)  c = Sub(b, b)  y = Abs(c) }")


def report(command, *words, status=0):
    outcome = command(*words, "--json")
    assert outcome.status == status, outcome.err
    return json.loads(outcome.out)


def test_inspect_describes_a_model(command):
    found = report(command, "inspect", LAYER)
    assert found["inputs"] == [{"name": "x", "type": "tensor(float)", "shape": ["n", 64]}]
    assert found["outputs"] == [{"name": "y", "type": "tensor(float)", "shape": ["n", 32]}]
    assert (found["opsets"]["ai.onnx"], found["operators"]) == (21, {"MatMul": 1, "Relu": 1})
    assert found["weights"]["bytes_by_type"] == {"float32": WEIGHTS.nbytes}
    assert (found["host"], found["batching"]["possible"]) == ([], True)
    assert "8.19 kB  float32[64, 32]  w" in command("inspect", LAYER).out
    assert list(report(command, "inspect", LAYER, "--tensors")) == ["p", "y"]


def test_a_long_compilation_shows_progress(command, monkeypatch):
    assert "Compiling" not in command("run", LAYER, "--random").err
    monkeypatch.setattr(terminal, "_LOGGED_PROGRESS_SECONDS", 0)
    assert "Compiling: generating kernel 1 (" in command("run", LAYER, "--random").err


def test_inspect_says_what_needs_python(command):
    model = parse("g (float[n] x) => (y) { y = Unique(x) }")
    found = report(command, "inspect", model)
    assert [each["operator"] for each in found["host"]] == ["Unique"]
    assert not found["batching"]["possible"]
    assert "Runs in Python\n  Unique:1" in command("inspect", model).out


def test_inspect_lists_everything_that_is_unsupported(command):
    model = parse("""g (float[n] x, bool c) => (y) {
        a = com.microsoft.First(x)  b = com.microsoft.First(a)  y = If(c) <
            then_branch = t () => (p) { p = Second(b) },
            else_branch = e () => (q) { q = Neg(b) }> }""")
    found = report(command, "inspect", model, status=1)
    listed = [(each["operator"], each["nodes"]) for each in found["unsupported"]]
    assert listed == [("com.microsoft.First", 2), ("Second", 1)]
    assert "Unsupported\n  com.microsoft.First:2" in command("inspect", model).out


def test_verify_agrees_with_onnxruntime(command):
    assert command("verify", LAYER, "--shape", "n=5").out.endswith("Passed.\n")


def test_verify_names_the_first_tensor_where_the_peer_diverges(command, monkeypatch):
    genuine = peers.Peer.run_by_name

    def wrong_from_b_on(self, feed):
        return {name: y + (name != "a") for name, y in genuine(self, feed).items()}

    monkeypatch.setattr(peers.Peer, "run_by_name", wrong_from_b_on)
    first = report(command, "verify", CHAIN, "-i", "x=[-1]", status=1)["first_divergence"]
    assert (first["name"], first["node"]) == ("b", 'node "b" (Log)')


def test_verify_against_saved_tensors(command):
    words = "verify", CHAIN, "-i", "x=[-1]", "--expected", "e.npz"
    np.savez("e.npz", y=[0], b=[0])
    assert report(command, *words)["passed"]
    np.savez("e.npz", y=[0], c=[5], a=[1], b=[5])
    assert 'The first tensor that diverges is "b"' in command(*words).out
    np.savez("e.npz", z=[0])
    assert "must name tensors of the model" in command(*words).err


def test_verify_sees_an_error_beside_a_large_value(command, monkeypatch):
    model = parse("g (float[n] x) => (y) { y = Neg(x) }")
    words = "verify", model, "-i", "x=[1.7e9, 27.5, 3.25]"
    np.save("y.npy", np.float32([-1.7e9, -27.5, -3.25]))
    assert report(command, *words, "--expected", "y.npy")["passed"]
    np.save("y.npy", np.float32([-1.7e9, -27.5, -3.26]))
    [found] = report(command, *words, "--expected", "y.npy", status=1)["outputs"]
    assert found["problem"] == "1 of 3 elements differ; at [2] it is -3.25, not -3.26"
    genuine = peers.Peer.run_by_name
    error = np.float32([0, 0, 0.01])
    monkeypatch.setattr(peers.Peer, "run_by_name", lambda *x: {"y": genuine(*x)["y"] + error})
    assert report(command, *words, status=1)["first_divergence"]["name"] == "y"


def test_verify_allows_the_rounding_of_sums_that_cancel(command):
    model = parse("g (float[n, m] x) => (y) { y = ReduceSum(x, axes) }", axes=np.int64([1]))
    x = 100 * np.random.default_rng(0).standard_normal((4, 4096), np.float32)
    x -= x.mean(1, keepdims=True)
    np.save("x.npy", x)
    exact = x.sum(1, float, keepdims=True)
    words = "verify", model, "-i", "x.npy"
    assert report(command, *words)["passed"]
    for shift, status in (0, 0), (1, 1):
        np.save("y.npy", exact + shift)
        assert command(*words, "--expected", "y.npy").status == status


def test_verify_finds_the_first_nan_and_infinity(command):
    assert report(command, "verify", CHAIN, "--finite", "-i", "x=[-1]")["passed"]
    found = report(command, "verify", CHAIN, "--finite", "-i", "x=[-1, 0]", status=1)
    assert (found["first_infinity"]["name"], found["first_nan"]["name"]) == ("b", "c")
    assert "at [1]" in found["first_nan"]["problem"]


def test_bench_measures_both_runtimes(command):
    words = "--against", "onnxruntime", "--seconds", "0", "--callers", "2", "--threads", "1"
    found = report(command, "bench", LAYER, *words)
    assert (list(found["runtimes"]), found["differing_outputs"]) == (["onnxjit", "onnxruntime"], {})
    for result in found["runtimes"].values():
        latencies = list(result["latency_seconds"].values())
        assert (result["calls"], latencies) == (10, sorted(latencies))
        assert result["later_start"]["peak_bytes"] > 10**7


def test_profile_names_the_nodes_of_each_kernel(command):
    model = parse(
        "g (float[n, 64] x) => (y) { p = MatMul(x, w) r = Relu(p) y = Unique(r) }", w=WEIGHTS
    )
    model.graph.node[1].name = '"><script>$x'
    words = "--runs", "3", "--threads", "1", "--html", "p.html", "--trace", "t.json"
    product, host = report(command, "profile", model, *words)["kernels"]
    assert [node["operator"] for node in product["nodes"]] == ["MatMul", "Relu"]
    assert (host["kind"], host["share_of_peak"]) == ("host", None)
    assert product["share_of_peak"] > 0
    assert product["share_of_time"] + host["share_of_time"] == pytest.approx(1)
    assert len(json.loads(Path("t.json").read_text())) == 9
    page = Path("p.html").read_text()
    assert "<script" not in page
    assert "&quot;&gt;&lt;script&gt;$x" in page
    assert "1 more kernels" in command("profile", model, "--top", "1", "--threads", "1").out

"""Choosing the provider, its options and errors, and what a run asks of the driver."""

import concurrent.futures
import gc
import json
import os
import pickle
import sys
import threading
import warnings
from pathlib import Path

import numpy as np
import pytest

import onnxjit
from onnxjit import EPFail, Fail, InferenceSession, InvalidArgument, SessionOptions
from onnxjit.api import providers
from onnxjit.backends.cuda.device import driver
from onnxjit.backends.cuda.libraries import cudnn, loading
from onnxjit.backends.cuda.libraries.cublas import CUBLAS
from onnxjit.backends.cuda.libraries.cudnn import CUDNN
from tests.cuda.support import CPU, CUDA, NO_FALLBACK, gpu_session
from tests.support import assert_close, node_model, parse

REAL_API = driver.api
W = np.random.default_rng(0).normal(size=(8, 8)).astype(np.float32)
LAYER = parse("g (float[N, 8] x) => (y) { h = MatMul(x, w) y = Relu(h) }", w=W)
CONVOLUTION = node_model(
    "Conv", np.ones((3, 2, 4, 4), np.float32), W[:2, :2, None, None], constants=[1]
)
# With `k` an input, nothing bounds how many elements TopK chooses.
MIXED = parse("""g (float[N] x, int64[1] k) => (y) {
    negated = Neg(x)
    [choose] best, places = TopK(negated, k)
    y = Mul(best, best)
}""")
MIXED_FEED = {"x": np.float32([3, 1, 2]), "k": np.int64([2])}


def check_layer(session, rows=3):
    x = np.random.default_rng().normal(size=(rows, 8)).astype(np.float32)
    assert_close(session.run(None, {"x": x})[0], np.maximum(x @ W, 0))


def count(emulated, *parts):
    return sum(n for name, n in emulated.calls.items() if any(part in name for part in parts))


def test_it_is_used_only_by_name_until_it_has_passed_on_hardware(gpu, monkeypatch):
    monkeypatch.setattr(providers, "CUDA_HAS_PASSED_ON_HARDWARE", False)
    assert CUDA not in onnxjit.get_available_providers()
    assert InferenceSession(LAYER).get_providers() == [CPU]
    assert InferenceSession(LAYER, providers=[CPU, CUDA]).get_providers() == [CPU]
    assert InferenceSession(LAYER, providers=[CUDA]).get_providers() == [CUDA, CPU]


def test_after_that_it_is_listed_only_where_it_can_run(emulated, monkeypatch):
    monkeypatch.setattr(providers, "CUDA_HAS_PASSED_ON_HARDWARE", True)
    assert onnxjit.get_available_providers()[-2:] == [CUDA, CPU] and onnxjit.get_device() == "GPU"
    monkeypatch.setattr(emulated, "device_count", 0)
    assert CUDA not in onnxjit.get_available_providers() and onnxjit.get_device() == "CPU"


def _no_driver(flags):
    raise RuntimeError("Failed to dlopen libcuda.so.1")


def _no_library(name):
    raise driver.Unavailable(f"lib{name} was not found")


@pytest.mark.parametrize(
    "name, value, cause",
    [
        ("device_count", 0, "no GPU to offer.*NO_DEVICE"),
        ("version", 11_080, "for CUDA 11, and 12 is the oldest"),
        ("version", 12_080, r"libcublas is for CUDA 13.*driver.*12\.8.*onnxjit\[cuda12\]"),
        ("library_versions", {"cublas": 13_000, "cudnn": 14_000}, "libcudnn is for CUDA 14"),
        ("capability", (6, 1), "compute capability 6.1, and 7.5 is the oldest"),
        ("driver", None, "no NVIDIA driver was found"),
        ("library", None, "libcudnn was not found"),
    ],
)
def test_what_is_missing_is_named(emulated, monkeypatch, name, value, cause):
    if name == "driver":
        monkeypatch.setattr(driver, "_function", lambda _: _no_driver)
    elif name == "library":
        CUBLAS.load()
        monkeypatch.setattr(CUDNN, "functions", {})
        monkeypatch.setattr(loading, "find", _no_library)
    else:
        monkeypatch.setattr(emulated, name, value)
    with pytest.raises(EPFail, match=cause):
        InferenceSession(LAYER, providers=[CUDA])
    with pytest.warns(UserWarning, match=cause) as caught:
        session = InferenceSession(LAYER, providers=[CUDA, CPU])
    assert session.get_providers() == [CPU] and caught[0].filename == __file__
    check_layer(session)


@pytest.mark.parametrize("driver_version, built_for", [(12_000, 12_090), (13_000, 12_040)])
def test_libraries_of_the_drivers_major_version_or_older_serve(
    emulated, monkeypatch, driver_version, built_for
):
    monkeypatch.setattr(emulated, "version", driver_version)
    monkeypatch.setattr(emulated, "library_versions", {"cublas": built_for, "cudnn": built_for})
    assert onnxjit.why_cuda_is_unavailable() is None


def test_without_the_extra_it_is_an_unavailable_name(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    monkeypatch.setattr(driver, "_function", lambda name: getattr(REAL_API(), name))
    with pytest.warns(UserWarning, match=r"pip install onnxjit\[cuda13\]"):
        assert InferenceSession(LAYER, providers=[CUDA]).get_providers() == [CPU]


def test_a_bad_device_number(gpu):
    with pytest.raises(InvalidArgument, match="no GPU with the device_id 99"):
        gpu_session(LAYER, device_id=99)


def test_the_second_gpu(emulated):
    before = set(emulated.allocations)
    session = gpu_session(LAYER, device_id=1)
    check_layer(session)
    assert {emulated.allocations[x][1] for x in emulated.allocations.keys() - before} == {1}


def test_options_are_echoed_as_stored_and_survive_a_pickle(gpu):
    session = gpu_session(LAYER, gpu_mem_limit=1 << 30, use_tf32=False, do_copy_in_default_stream=1)
    expected = {"device_id": "0", "gpu_mem_limit": "1073741824", "use_tf32": "0"}
    assert (
        expected | {"do_copy_in_default_stream": "1"}
    ).items() <= session.get_provider_options()[CUDA].items()
    copy = pickle.loads(pickle.dumps(session))
    assert copy.get_provider_options() == session.get_provider_options()
    check_layer(copy)


@pytest.mark.parametrize(
    "key, value, message",
    [
        ("device_id", -1, "device_id must be a whole number"),
        ("gpu_mem_limit", "2GB", "gpu_mem_limit must be a whole number"),
        ("gpu_mem_limit", 1 << 64, "gpu_mem_limit must be a whole number"),
        ("use_tf32", 2, "must be 0 or 1"),
        ("cudnn_conv_algo_search", "FAST", "one of .*HEURISTIC"),
        ("gpu_external_alloc", 1234, "not supported"),
        ("devise_id", 0, "unknown CUDA provider option 'devise_id'"),
    ],
)
def test_a_bad_option(gpu, key, value, message):
    with pytest.raises(InvalidArgument, match=message):
        gpu_session(LAYER, **{key: value})


@pytest.mark.parametrize("strategy", ["kNextPowerOfTwo", "kSameAsRequested"])
def test_the_memory_limit(gpu, strategy):
    with pytest.raises(EPFail, match=r"out of memory on GPU 0.*gpu_mem_limit is 100\b"):
        gpu_session(LAYER, gpu_mem_limit=100)
    session = gpu_session(LAYER, gpu_mem_limit=1 << 20, arena_extend_strategy=strategy)
    with pytest.raises(EPFail, match="gpu_mem_limit is 1,048,576"):
        check_layer(session, rows=20_000)
    for rows in (3, 5000, 9000):  # The last fits only at its exact size, and with the others gone.
        check_layer(session, rows)


def test_a_full_device_is_an_error_that_passes(gpu):
    session = gpu_session(
        parse(
            """g (float[1] x, int64[1] n) => (y) {
                spread = Expand(x, n)
                totals = CumSum(spread, zero)
                y = ReduceMax(totals)
            }""",
            zero=np.int64(0),
        )
    )
    with pytest.raises(EPFail, match=r"out of memory on GPU 0.*are free"):
        session.run(None, {"x": np.float32([1]), "n": np.int64([1 << 38])})
    assert session.run(None, {"x": np.float32([1]), "n": np.int64([9])})[0] == 9


def test_a_fallback_is_visible(gpu, capsys):
    session = InferenceSession(MIXED, providers=[CUDA])
    assert session.run(None, MIXED_FEED)[0].tolist() == [1, 4]
    placements = session.get_placement()
    assert [each.provider for each in placements] == [CUDA, CPU, CUDA]
    assert "may choose more than" in placements[1].reason
    model = node_model("Unique", np.float32([2, 1, 2]))[0]
    InferenceSession(model, providers=[CUDA])
    assert "run on the CPU" in capsys.readouterr().err


def test_a_fallback_can_be_an_error(gpu):
    with pytest.raises(Fail, match=f"choose.*{NO_FALLBACK}"):
        gpu_session(MIXED).run(None, MIXED_FEED)
    with pytest.raises(Fail, match=NO_FALLBACK):
        gpu_session(node_model("Unique", np.float32([2, 1, 2]))[0])


def test_a_region_replays_as_a_graph_with_one_copy_each_way(emulated):
    session = gpu_session(LAYER)
    check_layer(session)
    assert count(emulated, "Graph") == 0
    emulated.calls.clear()
    check_layer(session)
    assert (count(emulated, "HtoD"), count(emulated, "DtoH")) == (1, 1)
    emulated.calls.clear()
    check_layer(session)
    expected = ["cuCtxPushCurrent", "cuGraphLaunch", "cuStreamSynchronize", "cuCtxPopCurrent"]
    assert [*emulated.calls.elements()] == expected


def test_graphs_follow_sizes_and_memory_that_moves(gpu):
    session = gpu_session(LAYER)
    for rows in (3, 3, 3, 5, 5, 3, 9000, 9000, 3, 3, 3, 9000, 0, 0, 0):
        check_layer(session, rows)
    assert session.compilation_count == 1


def test_graphs_can_be_turned_off(emulated):
    session = gpu_session(LAYER, enable_cuda_graph=0)
    for _ in range(3):
        check_layer(session)
    assert count(emulated, "Graph", "Capture") == 0


def test_a_spoilt_capture_costs_nothing_but_time(emulated, monkeypatch):
    monkeypatch.setattr(emulated, "spoils_captures", True)
    session = gpu_session(LAYER)
    for _ in range(3):
        check_layer(session)
    assert count(emulated, "BeginCapture") > count(emulated, "GraphLaunch") == 0


def test_what_is_dropped_during_a_capture_is_freed_after_it(emulated):
    values, device = [onnxjit.OrtValue.ortvalue_from_numpy(W, "cuda")], driver.device(0)
    with device.capturing():
        values.clear()
        assert not emulated.calls["cuMemFree"]
    assert emulated.calls["cuMemFree"] == 1


def test_values_stay_on_the_device_between_its_regions(emulated):
    model = parse("""g (float[N] x) => (y) {
        large = Exp(x)
        top = ReduceMax(x)
        distinct = Unique(top)
        y = Mul(large, distinct)
    }""")
    session, x = InferenceSession(model, providers=[CUDA]), np.linspace(0, 1, 99, dtype=np.float32)
    session.run(None, {"x": x})
    emulated.calls.clear()
    assert_close(session.run(None, {"x": x})[0], np.exp(x))
    # Down come `top` and `y`, and never `large`.
    assert count(emulated, "DtoH") == 2


def test_plans_share_their_weights(emulated):
    model = parse("g (float[N, 8] x, float[M, 8] z) => (y) { h = Add(x, z) y = MatMul(h, w) }", w=W)
    session = gpu_session(model)
    for rows in (4, 1):
        session.run(None, {"x": W[:4], "z": W[:rows]})
    session.run(None, {"x": W[:1], "z": W[:4]})
    assert session.compilation_count > 1
    assert count(emulated, "HtoD") == 1 + 3


@pytest.mark.parametrize(
    "search, asked", [("EXHAUSTIVE", "Find"), ("HEURISTIC", "_v7"), ("DEFAULT", None)]
)
def test_cudnn_is_asked_once_for_an_algorithm(emulated, search, asked):
    model, feeds = CONVOLUTION
    session = gpu_session(model, cudnn_conv_algo_search=search)
    for _ in range(3):
        assert_close(session.run(None, feeds)[0][0, :, 0, 0], W[:2, :2].sum(1))
    assert [count(emulated, x) for x in ("Find", "_v7")] == [x == asked for x in ("Find", "_v7")]


def test_a_batch_too_large_for_cudnn_is_split(emulated, monkeypatch):
    monkeypatch.setattr(cudnn, "_MAX_ELEMENTS", 70)
    x = np.random.default_rng(0).normal(size=(3, 2, 4, 4)).astype(np.float32)
    [y] = gpu_session(CONVOLUTION[0]).run(None, {"x0": x})
    assert_close(y, np.einsum("nchw,fc->nfhw", x, W[:2, :2]))
    assert emulated.calls["cudnnConvolutionForward"] == 2


def test_tf32_reaches_both_libraries(emulated):
    x = np.full((1, 2, 2, 2), 1 + 2**-12, np.float32)
    for op_type, other in (("MatMul", np.eye(2)), ("Conv", np.eye(2)[..., None, None])):
        model, feeds = node_model(op_type, x, other.astype(np.float32))
        assert (gpu_session(model, use_tf32=1).run(None, feeds)[0] == 1).all()


def test_a_failed_check_names_its_node_inside_a_graph_too(gpu):
    session = gpu_session(parse("g (int64[2] i) => (y) { [pick] y = Gather(w, i) }", w=W))
    for _ in range(3):
        assert_close(session.run(None, {"i": np.int64([1, -1])})[0], W[[1, -1]])
        with pytest.raises(InvalidArgument, match=r"pick.*index 1000000000 is outside .* size 8"):
            session.run(None, {"i": np.int64([1, 10**9])})


def test_a_long_loop_can_be_stopped(gpu):
    text = """g (float x, int64 n) => (y) {
        y = Loop(n, "", x) <body = b (int64 i, bool c, float v) => (c, w) { w = Neg(v) }>
    }"""
    session, options = gpu_session(parse(text)), onnxjit.RunOptions()
    feed = {"x": np.float32(1), "n": np.int64(1)}
    assert session.run(None, feed)[0] == -1
    timer = threading.Timer(0.05, setattr, (options, "terminate", True))
    timer.start()
    with pytest.raises(Fail, match="terminate"):
        session.run(None, feed | {"n": np.int64(1 << 30)}, options)
    timer.join()
    assert session.run(None, feed)[0] == -1


def test_threads_share_sessions(gpu):
    sessions = [gpu_session(LAYER), gpu_session(LAYER)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: check_layer(sessions[n % 2], 1 + n % 5), range(60)))


def test_a_dropped_session_gives_everything_back(emulated):
    gc.collect()
    before = set(emulated.allocations), set(emulated.objects)
    sessions = gpu_session(LAYER), gpu_session(CONVOLUTION[0])
    for _ in range(3):
        check_layer(sessions[0])
        sessions[1].run(None, CONVOLUTION[1])
    del sessions
    gc.collect()
    assert (set(emulated.allocations), set(emulated.objects)) == before


def test_a_forked_child_gets_a_clear_error(gpu):
    session = gpu_session(LAYER)
    with warnings.catch_warnings(action="ignore"):
        child = os.fork()
    if not child:
        try:
            check_layer(session)
        except EPFail as error:
            os._exit(0 if "fork" in str(error) else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def test_a_profile_names_the_provider(gpu, tmp_path):
    options = SessionOptions(enable_profiling=True, profile_file_prefix=str(tmp_path / "p"))
    session = gpu_session(LAYER, options)
    check_layer(session)
    events = json.loads(Path(session.end_profiling()).read_text())
    [region] = [each["args"] for each in events if each["cat"] == "Node"]
    assert region["provider"] == CUDA
    assert region["nodes"] == [f'node "{x.output[0]}" ({x.op_type})' for x in LAYER.graph.node]

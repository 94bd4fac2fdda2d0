"""The sessions API over HTTP: bodies as people send them, containers, and options."""

import contextlib
import gzip
import json
import os
import shutil

import numpy as np
import psutil
import pytest

from tests.serve.harness import wait_until
from tests.serve.models import mlp
from tests.support import assert_close, run_onnxruntime

BODY = '{"x": [[2]], "y": [[3]], "z": [[4]]}'


@pytest.mark.parametrize(
    "body, headers",
    [
        (b"\xef\xbb\xbf" + BODY.encode(), {}),
        (b"\xef\xbb\xbf" + BODY.encode() + b" " * 2000, {}),
        (BODY.replace(", ", ",\r\n\t") + "\r\n", {}),
        (BODY, {"Content-Type": "application/x-www-form-urlencoded", "Accept": "text/html"}),
        (gzip.compress(BODY.encode()), {"Content-Encoding": "gzip"}),
    ],
    ids=["mark", "mark and padding", "CRLF", "wrong content type", "gzip"],
)
def test_untidy_bodies_give_the_clean_result(server, body, headers):
    assert server.run("tiny/1", body, headers).body == b'{"output":[[10.0]]}'


@pytest.mark.parametrize(
    "body, cause",
    [
        (b"", "empty"),
        (BODY.encode("utf-16"), "UTF-16"),
        (BODY.encode("utf-16-be"), "UTF-16"),
        (b'{"x": "caf\xe9"}', "UTF-8"),
        (BODY.replace("2", "NaN"), "NaN at line 1 column 9 is not a JSON number"),
        (BODY.replace("2", "-Infinity"), "Infinity at line 1"),
        (BODY.replace("2", "1e999"), "infinity"),
        (BODY.replace('"', "'"), "line 1 column 2"),
        (BODY.replace("]}", "],}"), "trailing comma"),
        (BODY + BODY, "after document"),
    ],
)
def test_broken_bodies_name_the_cause(server, body, cause):
    reply = server.run("tiny/1", body)
    assert (reply.status, reply.json["error_type"]) == (500, "runtime_error")
    assert cause in reply.json["error"]


@pytest.mark.parametrize(
    "session, body, expected",
    [
        ("seq/1", {"x": [1, 2]}, {"y": [[1, 2], [1, 2]]}),
        ("seqin/1", {"x": [[1], [2, 3.0]]}, {"y": [1, 2, 3]}),
        ("zipmap/1", {"x": [[0.25, 0.75]]}, {"y": [{"0": 0.25, "1": 0.75}]}),
        ("mapin/1", {"x": {"-5": 2}}, {"y": [[0, 2]]}),
        ("optional/1", {"x": None}, {"has": False, "y": None}),
        ("optional/1", {}, {"has": False, "y": None}),
        ("optional/1", {"x": [1]}, {"has": True, "y": [1]}),
        ("default/1", {"x": [1]}, {"y": [11]}),
        ("default/1", {"x": [1], "bias": [2]}, {"y": [3]}),
        ("norank/1", {"x": [[[1, 2]]]}, {"x_out": [[[1, 2]]]}),
        ("external/1", {"i": [1000]}, {"y": [1000]}),
        ("rank/2", {"x": [[], []]}, {"x_out": [[], []]}),
    ],
)
def test_kinds_of_input_and_output(server, session, body, expected):
    server.ensure(session)
    assert server.run(session, body).json == expected


def test_large_request_and_reply(server):
    server.ensure("mlp/1")
    x = np.random.default_rng(0).standard_normal((1000, 128)).astype("f")
    found = server.run("mlp/1", {"x": x.tolist()}).json["y"]
    assert_close(np.float32(found), run_onnxruntime(mlp(), {"x": x})[0])


def test_large_bodies_are_parsed_in_helper_processes_that_may_die(server):
    def helpers():
        found = []
        for child in psutil.Process(server.process.pid).children():
            with contextlib.suppress(psutil.NoSuchProcess):
                found += [child] * ("onnxjit.serve.json.parser_processes" in child.cmdline())
        return found

    def run(body):
        assert server.run("tiny/1", BODY).status == 200  # A client that is alone gets no helper.
        return server.run("tiny/1", body)

    def send(count):
        x = list(range(count))
        reply = run({"x": x, "y": [2], "z": [0.5]})
        assert reply.json == {"output": [[2 * each + 0.5] for each in x]}

    def has_parsed_in_a_helper():
        send(50_000)
        return any("memfd" in each.path for x in helpers() for each in x.memory_maps())

    wait_until(has_parsed_in_a_helper)
    for count in (200_000, 60_000) * 2:
        send(count)
        assert "ragged" in run({"z": [[1]] * count + [[1, 2]]}).json["error"]
        assert "line 1" in run(json.dumps([1.5] * count)[:-1]).json["error"]
    for helper in helpers():
        helper.kill()
    for _ in range(3):
        send(50_000)


def test_failed_runs_are_counted_and_unparsed_ones_are_not(server):
    server.ensure("fixed/1")
    statuses = [server.run("fixed/1", body).status for body in ("{", "{}", {"x": [[1]]})]
    assert statuses == [500, 400, 500]
    assert server.request("GET", "/api/sessions/fixed/1").json["execution_count"] == 2


@pytest.mark.parametrize(
    "option",
    [
        {"path": "models/tiny/flat.onnx"},
        {"path": "open/../models/tiny/flat.onnx"},
        {"path": "open/link/flat.onnx"},
        {"path": "opening/flat.onnx"},
        {"path": "open/\0"},
        {"ortextensions_path": "library.so"},
        {"session_options": {"enable_profiling": True}},
        {"session_options": {"enable_profiling": True, "profile_file_prefix": "open"}},
        {"session_options": {"optimized_model_filepath": "out.onnx"}},
        {"session_options": {"config_entries": {"ep.context_file_path": "out.onnx"}}},
        {
            "session_options": {
                "config_entries": {"session.model_external_initializers_file_folder_path": "."}
            }
        },
    ],
    ids=json.dumps,
)
def test_clients_reach_no_unlisted_file(server, folder, option):
    if not (folder / "open/link").exists():
        (folder / "open/link").symlink_to(folder / "models/tiny")
    reply = server.create("tiny/flat", **option)
    assert (reply.status, "is outside --client-" in reply.json["error"]) == (400, True)


def test_clients_reach_listed_files(server, folder):
    shutil.copy(folder / "models/scale/1.onnx", folder / "open/copy.onnx")
    written = {
        "optimized_model_filepath": "open/optimized.onnx",
        "enable_profiling": True,
        "profile_file_prefix": "open/trace",
    }
    reply = server.create("alias/1", path="open/copy.onnx", session_options=written)
    assert reply.json["option"] == {"cuda": False, "session_options": written}
    assert server.run("alias/1", {"x": [4]}).json == {"y": [[8]]}
    assert (folder / "open/optimized.onnx").exists()
    server.request("DELETE", "/api/sessions/alias/1")
    wait_until(lambda: "wrote the profile" in server.log)
    [profile] = (folder / "open").glob("trace*")
    assert json.loads(profile.read_text())


@pytest.mark.parametrize(
    "option, message",
    [
        ({"extensions": ["open/library.so"]}, "native operator libraries are not supported"),
        ({"session_options": {"log_severity_level": 5}}, "0 to 4"),
        ({"session_options": {"free_dimension_overrides": {"batch": -1}}}, "size -1"),
    ],
)
def test_options_that_cannot_be_met(server, option, message):
    reply = server.create("tiny/flat", **option)
    assert (reply.status, message in reply.json["error"]) == (500, True), reply.body


def test_a_version_cannot_leave_the_folder(server, folder):
    reply = server.create(f"tiny/{folder}/models/tiny/flat")
    assert reply.status == 500
    assert reply.json["error"].startswith(("Model file not found: models/tiny/", "Invalid model"))


def test_a_client_can_neither_pin_the_threads_nor_keep_them_spinning(server):
    entries = {
        "session.intra_op_thread_affinities": "1",
        "session.intra_op.spin_duration_us": 999_999_999,
        "session.intra_op.allow_spinning": True,
    }
    options = {"intra_op_num_threads": 2, "config_entries": entries}
    server.request("DELETE", "/api/sessions/mlp/1")
    session = server.create("mlp/1", session_options=options).json
    kept = session["option"]["session_options"]["config_entries"]
    assert kept == {"session.intra_op.allow_spinning": "1"}
    assert ["--prepare-model" in warning for warning in session["warnings"]] == [True, True]
    assert server.run("mlp/1", {"x": [[0] * 128] * 512}).status == 200
    threads = psutil.Process(server.process.pid).threads()
    for thread in threads:
        with contextlib.suppress(ProcessLookupError):
            assert os.sched_getaffinity(thread.id) == os.sched_getaffinity(0)
    assert server.request("DELETE", "/api/sessions/mlp/1").status == 200

import re
import signal
import socket
import subprocess

import pytest

from onnxjit.serve.config import read_config
from onnxjit.serve.errors import ConfigError
from onnxjit.serve.sessions_api.prepare import parse_entries
from tests.serve.harness import COMMAND, HOST, LIST, Server, wait_until


def read(line, takes_files=False, **variables):
    environment = {f"ONNX_SERVER_{name}": value for name, value in variables.items()}
    return read_config("server", line.split(), environment, takes_files=takes_files)


@pytest.fixture(autouse=True)
def in_folder(folder, monkeypatch):
    monkeypatch.chdir(folder)


@pytest.mark.parametrize(
    "line, variables, workers, warning",
    [
        ("", {"UNKNOWN": "1"}, 4, None),
        ("--workers 2", {}, 2, None),
        ("--work=2", {"WORKERS": "2"}, 2, None),
        ("", {"WORKERS": "3"}, 3, None),
        ("--workers 2", {"WORKERS": "3"}, 2, "using --workers"),
        ("--workers 2", {"WORKERS": "3", "CONFIG_PRIORITY": "env"}, 3, "using ONNX_SERVER_WORKERS"),
        ("--workers 2 --", {}, 2, None),
        ("--workers 2 -- --workers 5", {}, 5, None),
        ("--workers 2 -- --workers 5", {"WORKERS": "3", "CONFIG_PRIORITY": "env"}, 3, "using ONNX"),
        ("stray --workers 2 words", {}, 2, "ignoring the arguments ['stray', 'words']"),
    ],
)
def test_flags_and_variables(line, variables, workers, warning):
    config = read(f"--tcp-port 65535 {line}", **variables)
    assert (config.workers, config.host) == (workers, "127.0.0.1")
    assert [warning in each for each in config.warnings] == [True] * bool(warning)


@pytest.mark.parametrize(
    "line, message",
    [
        ("", "at least one of --tcp-port"),
        ("--http-port 65536", "from 0 to 65535"),
        ("--http-port 1 --http-port 1", "more than once"),
        ("--http-port 1 --nonsense 2", "--nonsense"),
        ("--http 1", "ambiguous"),
        ("--http-port 1 --workers 0", "--workers: expected an integer of at least 1"),
        ("--http-port 1 --max-run-seconds nan", "positive number of seconds"),
        ("--http-port 1 --model-dir absent", "no folder 'absent'"),
        ("--http-port 1 --allowed-hosts https://a.example", "--allowed-hosts: expected names"),
        ("--http-port 1 --allowed-origins a.example", "--allowed-origins: expected origins"),
        ("--http-port 1 --allowed-origins https://a.example/app", "expected origins"),
        ("--https-port 1 --https-cert c", "--https-key"),
        ("--http-port 1 --swagger-url-path /api/docs", "--swagger-url-path"),
        ("--http-port 1 --swagger-url-path /healthy", "--swagger-url-path"),
        ("--http-port 1 --prepare-model a:1,a:1", "a:1 would be loaded more than once"),
    ],
)
def test_bad_flags(line, message):
    with pytest.raises(ConfigError, match=message):
        read(line)


def test_a_file_alone_is_served_on_loopback_with_docs():
    config = read("some/my.net(2).onnx", takes_files=True)
    assert (config.host, config.http_port, config.swagger_url_path) == (HOST, 8080, "/docs")
    assert config.prepare_model == (("my_net_2", "1", {"path": "some/my.net(2).onnx"}),)
    assert config.model_dir == ""


@pytest.mark.parametrize(
    "text, expected",
    [
        (" \n", []),
        ("a:1, b-c:x/y\td:2", [("a", "1", {}), ("b-c", "x/y", {}), ("d", "2", {})]),
        ("a:1(cuda = true x=-7,y=1.5)", [("a", "1", {"cuda": True, "x": -7, "y": "1.5"})]),
        ("a:1(cuda=true, cuda.device_id=1)", [("a", "1", {"cuda": {"device_id": 1}})]),
        ("a:1(n=9223372036854775808)", [("a", "1", {"n": "9223372036854775808"})]),
        (
            "a:1(extensions=p, ortextensions_path=q, extensions=p)",
            [("a", "1", {"extensions": ["p", "q"]})],
        ),
        (
            "a:1(session_options.config_entries.session.x.y=0)",
            [("a", "1", {"session_options": {"config_entries": {"session.x.y": 0}}})],
        ),
    ],
)
def test_prepare_list(text, expected):
    assert list(parse_entries(text)) == expected


@pytest.mark.parametrize("text", ["my.net:1", "m:1()", '"m:1"', "m:1.0", "m", "m:1(a=1", "m:1(a)"])
def test_stray_text_in_a_prepare_list(text):
    with pytest.raises(ValueError, match="expected model:version"):
        parse_entries(text)


def test_exit_statuses():
    def run(*flags):
        done = subprocess.run([*COMMAND, *flags], capture_output=True, text=True, timeout=120)
        assert "Traceback" not in done.stdout + done.stderr
        return done.returncode, done.stdout + done.stderr

    with socket.create_server((HOST, 0)) as taken:
        port = taken.getsockname()[1]
        for flags, status, text in [
            (["--help"], 0, "--prepare-model"),
            ([], 1, "Config process error:"),
            (["--https-port=0", "--https-cert=absent", "--https-key=absent"], 1, "'absent'"),
            (
                ["--tcp-port=0", "--prepare-model=broken:1"],
                1,
                "[Fatal] (SERVER) cannot start: broken:1",
            ),
            ([f"--http-port={port}"], 1, "address already in use"),
        ]:
            found, output = run(*flags)
            assert (found, text in output) == (status, True), output


def test_logs(folder, tmp_path):
    log, access = tmp_path / "app.log", tmp_path / "access.log"
    log.write_text("from an earlier start\n")
    with Server(folder, "--log-file", log, "--access-log-file", access, log=log) as server:
        server.request("GET", "/health?probe")
        server.create("tiny/1", **{"forged\n2026": 1})
        with server.connect("tcp") as wire:
            wire.exchange(LIST)
            wire.exchange(99)
        assert server.stop(signal.SIGINT) == 0
    first, *lines = log.read_text().splitlines()
    assert first == "from an earlier start"
    for line in lines:
        assert re.fullmatch(
            r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d\.\d{3} \[(Info|Warn)\] \(\w+\) .+", line
        )
    assert any("[Warn]" in line and r"forged\x0a2026" in line for line in lines)
    pattern = r"\S+ \d\d-\d\d-\d\d\.\d{3} \[Info\] 127\.0\.0\.1:\d+ task: (.*) duration: \d+"
    assert [re.fullmatch(pattern, line)[1] for line in access.read_text().splitlines()] == [
        "GET /health?probe status: 200",
        "POST /api/sessions status: 200",
        "LIST_SESSION",
    ]


def test_access_lines_go_to_stdout_with_a_tag(server):
    server.request("GET", "/unknown")
    wait_until(lambda: re.search(r"\(ACCESS\) \S+ task: GET /unknown status: 404 ", server.log))

"""Compare the server with a FastAPI baseline on loopback, and time its other transports."""

import argparse
import contextlib
import http.client
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil

from benchmarks.server import drivers
from onnxjit.tools import comparison
from tests.serve.harness import HOST, Server, http_request, wait_until
from tests.serve.models import write_models

PARTS = ("baseline", "transports", "loading")
TRANSPORTS = {
    "TCP": (drivers.drive_tcp, "tcp"),
    "binary REST": (drivers.drive_binary, "http"),
    "gRPC": (drivers.drive_grpc, "grpc"),
}


def make_feeds():
    random = np.random.default_rng(0)
    tokens = random.integers(1000, 20_000, (1, 32))
    return {
        "tiny": {name: np.float32([[1], [2], [3]]) for name in "xyz"},
        "mlp": {"x": random.standard_normal((1, 128), "f")},
        "gap": {"x": random.standard_normal((1, 3, 224, 224), "f")},
        "minilm": {
            "input_ids": tokens,
            "attention_mask": np.ones_like(tokens),
            "token_type_ids": np.zeros_like(tokens),
        },
    }


@contextlib.contextmanager
def run_baseline(folder, models):
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    command = [
        sys.executable,
        "-m",
        "uvicorn",
        "baseline:app",
        f"--app-dir={Path(__file__).parent}",
    ]
    command += [f"--host={HOST}", f"--port={port}", "--workers=2", "--no-access-log"]
    log, environment = folder / "baseline.log", {**os.environ, "MODELS": " ".join(models)}
    with log.open("w") as output:
        process = subprocess.Popen(command, cwd=folder, env=environment, stderr=output)
    try:
        wait_until(lambda: log.read_text().count("startup complete") == 2)
        yield process, port
    finally:
        process.terminate()
        process.wait()


def ask(port, model, feed):
    with contextlib.closing(http.client.HTTPConnection(HOST, port)) as connection:
        connection.request("POST", f"/api/sessions/{model}/1", json.dumps(drivers.as_json(feed)))
        return json.load(connection.getresponse())


def measure(process, drive, *arguments):
    """Requests a second, and the server's CPU microseconds for each."""
    root = psutil.Process(process.pid)

    def used():
        # A compiler's process may leave at any moment. Its time then counts as the root's.
        with contextlib.suppress(psutil.NoSuchProcess):
            return sum(sum(each.cpu_times()[:4]) for each in [root, *root.children()])
        assert process.poll() is None, "the server has stopped"
        return used()

    def is_quiet():
        before = used()
        time.sleep(0.05)
        return used() == before

    before = used()
    count, rate = drive(*arguments)
    result = rate, (used() - before) / max(count, 1) * 1e6
    wait_until(is_quiet)  # Requests that were in flight must not slow the next measurement.
    return result


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_heading(*cells):
    print()
    print_row(*cells)
    print_row(*["---"] * len(cells))


def compare(server, folder, feeds, options):
    print_heading(
        "Model", "Connections", "onnxjit", "Baseline", "Ratio", "CPU µs: onnxjit", "baseline"
    )
    with run_baseline(folder, feeds) as baseline:
        sides = [(server.process, server.ports["http"]), baseline]
        for model, feed in feeds.items():
            ours, theirs = (ask(port, model, feed) for _, port in sides)
            for name in theirs:
                problem = comparison.compare(np.array(ours[name]), theirs[name]).problem
                assert problem is None, f"{model}, {name}: {problem}"
            for connections in (32, 1):
                load = model, feed, connections, options.seconds
                rounds = [
                    [measure(process, drivers.drive_json, port, *load) for process, port in sides]
                    for _ in range(options.rounds)
                ]
                # The best of each: uvicorn sometimes gives every connection to one worker.
                rates, costs = zip(*map(max, zip(*rounds, strict=True)), strict=True)
                ratio = f"{rates[0] / rates[1]:.2f}"
                print_row(model, connections, *map(whole, rates), ratio, *map(whole, costs))


def time_transports(server, folder, feeds, options):
    print_heading("Model", "In flight", *(f"{name} (CPU µs)" for name in TRANSPORTS))
    for model, feed in feeds.items():
        for connections in (32, 1):
            load = model, feed, connections, options.seconds
            results = (
                measure(server.process, drive, server.ports[listener], *load)
                for drive, listener in TRANSPORTS.values()
            )
            print_row(model, connections, *(f"{whole(r)} ({whole(cost)})" for r, cost in results))


def time_loading(server, folder, feeds, options):
    """Send tiny a request each millisecond. Latency counts from when a request was due."""
    request = http_request("POST", "/api/sessions/tiny/1", drivers.as_json(feeds["tiny"]))
    model = "minilm" if "minilm" in feeds else "mlp"
    activities = {
        "nothing": lambda: time.sleep(options.seconds),
        f"compiling {model}": lambda: server.request("POST", f"/v2/repository/models/{model}/load"),
    }
    print_heading("Meanwhile", "Seconds", "p50 ms", "p99 ms", "Longest ms")
    for name, activity in activities.items():
        with ThreadPoolExecutor(1) as pool, server.connect() as wire:
            latencies, started, running = [], time.perf_counter(), pool.submit(activity)
            while not running.done():
                due = started + len(latencies) / 1000
                time.sleep(max(0, due - time.perf_counter()))
                assert wire.send(request).read_http().status == 200
                latencies.append((time.perf_counter() - due) * 1000)
        cuts = statistics.quantiles(latencies, n=100)
        figures = (len(latencies) / 1000, cuts[49], cuts[98], max(latencies))
        print_row(name, *(f"{figure:.2f}" for figure in figures))


def whole(number):
    return f"{number:,.0f}"


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.server", description=__doc__)
    parser.add_argument("--seconds", type=int, default=3, help="length of one measurement")
    parser.add_argument("--rounds", type=int, default=3, help="alternations with the baseline")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--models", nargs="+", choices=make_feeds(), default=list(make_feeds()))
    parser.add_argument("--minilm", type=Path, help="all-MiniLM-L6-v2 as ONNX; skipped if absent")
    options = parser.parse_args()
    feeds = {name: feed for name, feed in make_feeds().items() if name in options.models}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_models(folder / "models")
        if options.minilm:
            (folder / "models/minilm/1").mkdir(parents=True)
            (folder / "models/minilm/1/model.onnx").symlink_to(options.minilm.resolve())
        else:
            feeds.pop("minilm", None)
        flags = [
            f"--access-log-file={os.devnull}",
            "--prepare-model",
            " ".join(f"{m}:1" for m in feeds),
        ]
        listeners = ("http", "tcp", "grpc")
        with Server(
            folder, *flags, listeners=listeners, environment={"ONNXJIT_CACHE_DIR": "off"}
        ) as server:
            for part, run in zip(PARTS, (compare, time_transports, time_loading), strict=True):
                if part in options.parts:
                    run(server, folder, feeds, options)


main()

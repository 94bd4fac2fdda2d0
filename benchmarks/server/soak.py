"""Mixed load for a long time: every answer must be right, and memory must stay flat.

Each request carries numbers of its own, so an answer that reaches the wrong client is noticed.
"""

import argparse
import contextlib
import itertools
import random
import socket
import struct
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import psutil
from tritonclient.grpc import service_pb2_grpc

from benchmarks.server import drivers
from onnxjit.serve.json import parser_processes
from tests.serve.harness import CREATE, DESTROY, EXECUTE, Server, frame, http_request
from tests.serve.models import save, scaling, write_models

# Between the second quarter of the run and the last.
MAX_GROWTH_MIB = 10
MIB = 1 << 20


def tiny_case(generator):
    """A feed for x * y + z whose result is exact, and that result."""
    rows = generator.choice([1, 1, 2, 3, 8, 50, 20_000] if generator.random() < 0.1 else [1, 2, 3])
    numbers = np.random.default_rng(generator.getrandbits(64)).integers(0, 4000, (3, rows, 1))
    x, y, z = numbers.astype("f")
    return {"x": x, "y": y, "z": z}, x * y + z


def post(session, body):
    return http_request("POST", f"/api/sessions/{session}", body)


def pipelined(server, generator):
    with server.connect() as wire:
        while True:
            cases = [tiny_case(generator) for _ in range(generator.randint(1, 4))]
            wire.send(b"".join(post("tiny/1", drivers.as_json(feed)) for feed, _ in cases))
            for _, expected in cases:
                assert wire.read_http().json == {"output": expected.tolist()}
            yield len(cases)


def tcp(server, generator):
    with server.connect("tcp") as wire:
        while True:
            feed, expected = tiny_case(generator)
            request = {"model": "tiny", "version": "1", "data": drivers.as_json(feed)}
            assert wire.exchange(EXECUTE, request).json == {"output": expected.tolist()}
            yield 1


def binary(server, generator):
    while True:
        feed, expected = tiny_case(generator)
        request = http_request("POST", "/v2/models/tiny/infer", *drivers.binary_request(feed))
        with server.connect() as wire:
            assert wire.send(request).read_http().body.endswith(b"}" + expected.tobytes())
        yield 1


def over_grpc(server, generator):
    with grpc.insecure_channel(server.address("grpc")) as channel:
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        while True:
            feed, expected = tiny_case(generator)
            reply = stub.ModelInfer(drivers.grpc_request("tiny", feed))
            assert reply.raw_output_contents == [expected.tobytes()]
            yield 1


def bad_neighbours(server, generator):
    """Bursts that merge into one run, in which some indices are out of range."""
    with contextlib.ExitStack() as stack:
        wires = [stack.enter_context(server.connect()) for _ in range(6)]
        while True:
            indices = [generator.randrange(1200) for _ in wires]
            for wire, index in zip(wires, indices, strict=True):
                wire.send(post("external/1", {"i": [index]}))
            for wire, index in zip(wires, indices, strict=True):
                reply = wire.read_http().json
                assert reply == {"y": [index]} if index < 1024 else f" {index} " in reply["error"]
            yield len(wires)


def replaced(server, generator):
    with server.connect() as wire:
        while True:
            x = generator.randrange(1 << 20)
            reply = wire.send(post("scale/1", {"x": [x]})).read_http().json
            assert reply in ({"y": [[2 * x]]}, {"y": [[3 * x]]})
            yield 1


def corrupt_requests(server, generator):
    """Corrupt and unfinished requests, and clients that vanish."""
    while True:
        feed, _ = tiny_case(generator)
        listener, request = generator.choice(
            [
                ("http", post("tiny/1", drivers.as_json(feed))),
                (
                    "http",
                    http_request("POST", "/v2/models/tiny/infer", *drivers.binary_request(feed)),
                ),
                (
                    "tcp",
                    frame(
                        EXECUTE, {"model": "tiny", "version": "1", "data": drivers.as_json(feed)}
                    ),
                ),
                ("tcp", frame(CREATE, {"model": "junk", "version": "1"}, b"\xff" * 5000)[:-9]),
            ]
        )
        data = bytearray(request)
        for _ in range(generator.randrange(3)):
            data[generator.randrange(len(data))] = generator.choice(b'\0\xff[]{}",:-9e \r\n')
        with server.connect(listener) as wire, contextlib.suppress(OSError):
            wire.send(data[: generator.choice([None, None, generator.randrange(len(data))])])
            if generator.random() < 0.5:
                wire.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            else:
                wire.socket.shutdown(socket.SHUT_WR)
                while wire.socket.recv(1 << 16):
                    pass
        yield 1


def administrator(server, models):
    """Replaces, uploads, loads and unloads."""
    upload, names = (models / "mlp/1/model.onnx").read_bytes(), {"model": "up", "version": "1"}
    for factor in itertools.cycle([3, 2]):
        save(scaling(factor), models / "scale/1.onnx")
        assert server.request("POST", "/v2/repository/models/scale/load").status == 200
        assert server.run("scale/1", {"x": [1]}).json == {"y": [[factor]]}
        with server.connect("tcp") as wire:
            assert wire.exchange(CREATE, names, upload).status == CREATE
            assert wire.exchange(EXECUTE, {**names, "data": {"x": [[0] * 128]}}).json == {
                "y": [[0] * 10]
            }
            assert wire.exchange(DESTROY, names).json is True
        assert server.create("broken/1").status == 500
        yield 3


def resident(process):
    """With its parsers' processes. Those of the compiler come and go."""
    total = process.memory_info().rss
    for child in process.children():
        with contextlib.suppress(psutil.NoSuchProcess):
            total += child.memory_info().rss * (parser_processes.__name__ in child.cmdline())
    return total


def soak(server, models, seconds, rate):
    kinds = [
        pipelined,
        pipelined,
        tcp,
        binary,
        over_grpc,
        bad_neighbours,
        replaced,
        corrupt_requests,
    ]
    clients = [(kind(server, random.Random(n)), rate / len(kinds)) for n, kind in enumerate(kinds)]
    clients.append((administrator(server, models), 1))
    end, counts, memory = time.monotonic() + seconds, Counter(), []

    def drive(client, pace):
        total = 0
        with contextlib.closing(client):
            while (started := time.monotonic()) < end:
                count = next(client)
                total += count
                time.sleep(max(0, started + count / pace - time.monotonic()))
        return client.__name__, total

    process = psutil.Process(server.process.pid)
    with ThreadPoolExecutor(len(clients)) as pool:
        running = [pool.submit(drive, *each) for each in clients]
        while not any(each.done() for each in running):
            memory.append((resident(process) / MIB, process.num_fds()))
            time.sleep(0.5)
        end = 0  # After a failure, the others stop too.
    for name, total in (each.result() for each in running):
        counts[name] += total
    return counts, memory


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.server.soak", description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--rate", type=float, default=400, help="requests a second, in all")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        models, log = Path(folder, "models"), Path(folder, "log")
        write_models(models)
        flags = ["--prepare-model=tiny:1 scale:1 external:1", f"--log-file={log}"]
        listeners, environment = ("http", "tcp", "grpc"), {"ONNXJIT_CACHE_DIR": "off"}
        with Server(
            folder, *flags, listeners=listeners, environment=environment, log=log
        ) as server:
            counts, memory = soak(server, models, options.seconds, options.rate)
            runs = server.metric("onnxjit_runs_total", model="tiny")
            requests = server.metric("onnxjit_inference_seconds_count", model="tiny")
            status = server.stop()
            errors = [line for line in server.log.splitlines() if "[Error]" in line]
    quarters = np.array([np.median(part, axis=0) for part in np.array_split(memory, 4)])
    print(f"{counts.total():,} requests, none answered wrongly or dropped:", dict(counts))
    print(f"tiny served {requests:,.0f} requests in {runs:,.0f} runs")
    print("resident MiB by quarter:", quarters[:, 0].round(1), "open files:", quarters[:, 1])
    print(f"exit status {status}, {len(errors)} errors in the log", *errors[:5], sep="\n")
    return int(bool(status or errors or quarters[3, 0] - quarters[1, 0] > MAX_GROWTH_MIB))


if __name__ == "__main__":
    sys.exit(main())

"""Calls on two cores, with too many threads or too many processes. Needs an idle machine."""

import multiprocessing
import os
import statistics
from functools import partial

import numpy as np

import onnxjit
from onnxjit.tools.timing import time_calls
from tests.support import parse

SECONDS, ROUNDS = 0.5, 5
# Processes and threads. The first is the baseline.
CROWDS = [(1, 1), (1, 2), (1, 4), (1, 16), (1, 64), (2, 2), (2, 16)]


def session_of(threads: int) -> onnxjit.InferenceSession:
    """Forty kernels of a transformer's size, after each of which the threads meet."""
    weights = np.random.default_rng(0).standard_normal((768, 768), np.float32) / 28
    layer = "p{0} = MatMul(v{0}, w) v{1} = Softmax(p{0})"
    nodes = " ".join(layer.format(number, number + 1) for number in range(20))
    model = parse(f"g (float[128, 768] v0) => (float[128, 768] v20) {{ {nodes} }}", w=weights)
    return onnxjit.InferenceSession(model, onnxjit.SessionOptions(intra_op_num_threads=threads))


def count_calls(session, barrier, rates) -> None:
    feed = {"v0": np.ones((128, 768), np.float32)}
    session.run(None, feed)
    barrier.wait()
    durations = time_calls(partial(session.run, None, feed), SECONDS)
    rates.put(len(durations) / sum(durations))


def calls_per_second(session, count: int) -> float:
    context = multiprocessing.get_context("fork")
    arguments = session, context.Barrier(count), context.SimpleQueue()
    processes = [context.Process(target=count_calls, args=arguments) for _ in range(count)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
        assert process.exitcode == 0
    return sum(arguments[-1].get() for _ in processes)


def measure():
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    sessions = {threads: session_of(threads) for _, threads in CROWDS}
    rounds = [
        [calls_per_second(sessions[threads], processes) for processes, threads in CROWDS]
        for _ in range(ROUNDS)
    ]
    for number, (processes, threads) in enumerate(CROWDS):
        rate = statistics.median(rates[number] for rates in rounds)
        share = statistics.median(rates[number] / rates[0] for rates in rounds)
        yield f"{processes} x {threads} threads: {rate:,.0f} calls a second in all ({share:.2f})"

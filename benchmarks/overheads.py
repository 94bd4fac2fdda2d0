"""Measures what a call costs beside its arithmetic: for a tiny model, and for a new shape."""

import argparse
import statistics
from functools import partial
from pathlib import Path

import numpy as np

import onnxjit
from benchmarks.models.runtimes import open_session
from onnxjit.tools.timing import mean_time
from tests.support import parse


def time_tiny_model():
    import onnxruntime

    model = parse("g (float[N, 4] x) => (float[N, 4] y) { s = Add(x, x)  y = Relu(s) }")
    feed = {"x": np.ones((1, 4), np.float32)}
    for runtime in (onnxjit, onnxruntime):
        session = open_session(runtime, model.SerializeToString(), 1)
        call = partial(session.run, None, feed)
        median = statistics.median(mean_time(call, 2000) for _ in range(25))
        print(f"two operators on {runtime.__name__}: {median * 1e6:.2f} microseconds a call")


def time_new_shapes(path):
    session, random = open_session(onnxjit, str(path), 1), np.random.default_rng(0)
    shapes = [(batch, length) for batch in range(1, 9) for length in range(1, 129)]
    random.shuffle(shapes)
    feeds = [
        {x.name: np.ones(size, np.int64) for x in session.get_inputs()} for size in shapes[:250]
    ]
    for feed in feeds[:200]:
        session.run(None, feed)
    print(f"200 random shapes: {session.compilation_count} compilations")
    calls = [partial(session.run, None, feed) for feed in feeds[200:]]
    ratios = [mean_time(call) / mean_time(call, 2) for call in calls]
    print(f"a new shape takes {statistics.median(ratios):.2f} times as long as a repeated one")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.overheads", description=__doc__)
    parser.add_argument("encoder", type=Path, help="a model whose inputs are int64[batch, length]")
    path = parser.parse_args().encoder
    time_tiny_model()
    time_new_shapes(path)


if __name__ == "__main__":
    main()

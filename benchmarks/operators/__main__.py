"""Times each case beside ONNX Runtime, and lists the speed-ups with the worst first."""

import argparse
import importlib
import pkgutil
import re
import statistics
import sys
import time
from dataclasses import dataclass

import numpy as np

import benchmarks.operators
import onnxjit
from onnxjit.frontend import ops, registry
from onnxjit.frontend.program import control
from tests.conformance.corpus import operators
from tests.support import assert_close

# A case that is slower than this share of ONNX Runtime's speed needs work.
MIN_SPEED_UP = 0.8
# Even a dynamic model fixes its short axes, such as three colours or four corners.
_LARGEST_FIXED_SIZE = 4
_ROUND_SECONDS = 0.001
_RANDOM = {"Bernoulli", "Dropout", "Multinomial"} | {
    f"Random{kind}{like}" for kind in ("Normal", "Uniform") for like in ("", "Like")
}


@dataclass
class Row:
    name: str
    ours: float
    theirs: float
    operators: set

    @property
    def speed_up(self):
        return self.theirs / self.ours

    def __str__(self):
        times = f"{self.ours * 1e6:11.1f} {self.theirs * 1e6:11.1f}"
        return f"{self.speed_up:8.2f} {times}  {self.name}"


def find_cases(pattern):
    """Yield the name and the maker of each case whose "family/name" matches."""
    for module in pkgutil.iter_modules(benchmarks.operators.__path__):
        if module.name.startswith("cases_"):
            cases = importlib.import_module(f"benchmarks.operators.{module.name}").CASES
            for name, make in cases.items():
                name = f"{module.name.removeprefix('cases_')}/{name}"
                if re.search(pattern, name, re.IGNORECASE):
                    yield name, make


def open_session(runtime, model, threads):
    options = runtime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    # Otherwise one runtime's idle workers take the cores while the other is timed.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return runtime.InferenceSession(model.SerializeToString(), options)


def tolerance_for(model, default):
    if operators(model.graph) & _RANDOM:
        return np.inf
    attributes = {a.name: a.i for node in model.graph.node for a in node.attribute}
    # At this level, each runtime rounds the activations to 8 bits in its own way.
    return max(default, 2e-2) if attributes.get("accuracy_level") == 4 else default


def check(got, expected, tolerance):
    if isinstance(expected, list):
        for pair in zip(got, expected, strict=True):
            check(*pair, tolerance)
    elif isinstance(expected, dict):
        assert got.keys() == expected.keys()
        check(np.array([got[key] for key in expected]), np.array([*expected.values()]), tolerance)
    elif tolerance == np.inf:
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    elif expected.dtype.hasobject and not np.array_equal(got, expected):
        # Runtimes print a number with different digits.
        assert_close(got.astype(np.float32), expected.astype(np.float32), tolerance)
    elif expected.dtype in (np.int8, np.uint8, np.uint16):
        # Quantised results may round to either neighbour.
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
        np.testing.assert_allclose(got.astype(int), expected.astype(int), rtol=0, atol=1)
    else:
        assert_close(got, expected, max(tolerance, 1e-2 * (expected.dtype == np.float16)))


def time_calls(session, feeds, count):
    start = time.perf_counter()
    for _ in range(count):
        session.run(None, feeds)
    return (time.perf_counter() - start) / count


def measure(name, make, arguments):
    """Alternate short rounds, and keep each side's best: noise only ever adds time."""
    import onnxruntime

    model, feeds = make()
    for value in model.graph.input if arguments.dynamic else ():
        for size in value.type.tensor_type.shape.dim:
            if size.dim_value > _LARGEST_FIXED_SIZE:
                size.Clear()
    sessions = [open_session(each, model, arguments.threads) for each in (onnxjit, onnxruntime)]
    results = [session.run(None, feeds) for session in sessions]
    check(*results, tolerance_for(model, arguments.tolerance))
    counts = [int(_ROUND_SECONDS / time_calls(session, feeds, 2)) + 1 for session in sessions]
    rounds, end = [], time.perf_counter() + arguments.seconds
    while len(rounds) < 5 or time.perf_counter() < end:
        rounds.append([time_calls(s, feeds, n) for s, n in zip(sessions, counts, strict=True)])
    return Row(name, *map(min, zip(*rounds, strict=True)), operators(model.graph))


def untimed(rows):
    """Our operators that no case has, and that ONNX Runtime has a kernel for."""
    from onnxruntime.capi.onnxruntime_pybind11_state import get_all_opkernel_def

    ops.load_all()
    theirs = {(kernel.domain, kernel.op_name) for kernel in get_all_opkernel_def()}
    names = {name for _, name in theirs & {*registry.DEFINITIONS, *control.STRUCTURES}}
    return sorted(names.difference(*(row.operators for row in rows)))


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.operators", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help='a regex for "family/name"')
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--dynamic", action="store_true", help="leave long axes undeclared")
    parser.add_argument("--seconds", type=float, default=0.1, help="time to spend on each case")
    parser.add_argument("--tolerance", type=float, default=1e-4, help="as a share of the range")
    arguments = parser.parse_args()
    cases = dict(find_cases(arguments.pattern))
    if not cases:
        parser.error(f'no case matches "{arguments.pattern}"')

    rows = []
    for name, make in cases.items():
        try:
            rows.append(measure(name, make, arguments))
        except Exception as error:
            print(f"FAILED {name}: {type(error).__name__}: {' '.join(str(error).split())[:300]}")
    if rows:
        print(f"{'speed-up':>8} {'onnxjit µs':>11} {'ORT µs':>11}  case")
        print(*sorted(rows, key=lambda row: row.speed_up), sep="\n")
        mean = statistics.geometric_mean(row.speed_up for row in rows)
        slow = sum(row.speed_up < MIN_SPEED_UP for row in rows)
        print(f"{len(rows)} cases, geometric mean {mean:.2f}, {slow} under {MIN_SPEED_UP}")
    missing = [] if arguments.pattern else untimed(rows)
    if missing:
        print("No case times", ", ".join(missing))
    return bool(missing) or len(rows) < len(cases)


if __name__ == "__main__":
    sys.exit(main())

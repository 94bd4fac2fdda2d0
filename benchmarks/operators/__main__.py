"""Times each case beside ONNX Runtime, and lists the speed-ups with the worst first."""

import argparse
import importlib
import pkgutil
import re
import statistics
import sys
from dataclasses import dataclass
from functools import partial

import numpy as np
from onnx.reference import ReferenceEvaluator

import benchmarks.operators
import onnxjit
from onnxjit.frontend import ops, registry
from onnxjit.frontend.program import control
from onnxjit.tools.comparison import compare
from onnxjit.tools.sensitivity import worst_difference
from onnxjit.tools.timing import mean_time, take_turns
from tests.conformance.corpus import operators

# A case that is slower than this share of ONNX Runtime's speed needs work.
MIN_SPEED_UP = 0.8
# Even a dynamic model fixes its short axes, such as three colours or four corners.
_MAX_FIXED_SIZE = 4
_MIN_ROUNDS, _ROUND_SECONDS = 5, 0.001
_RANDOM = {"Bernoulli", "Dropout", "Multinomial"} | {
    f"Random{kind}{like}" for kind in ("Normal", "Uniform") for like in ("", "Like")
}


@dataclass
class CaseResult:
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
    return max(default or 0, 2e-2) if attributes.get("accuracy_level") == 4 else default


def comparable(got, expected):
    """Check a result's type and shape, and remove the differences that are no errors."""
    if isinstance(expected, list):
        pairs = [comparable(*pair) for pair in zip(got, expected, strict=True)]
        return [ours for ours, _ in pairs], [theirs for _, theirs in pairs]
    if isinstance(expected, np.ndarray):
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
        if expected.dtype.hasobject and not np.array_equal(got, expected):
            # Runtimes print a number with different digits.
            return got.astype(np.float32), expected.astype(np.float32)
        if expected.dtype in (np.int8, np.uint8, np.uint16):
            # Quantised results may round to either neighbour.
            return np.where(abs(got.astype(int) - expected) <= 1, expected, got), expected
    return got, expected


def agrees_with_onnx_reference(got, model, feeds, tolerance):
    """ONNX Runtime may be the one that is off, as in a DFT whose length is no power of two."""
    try:
        expected = ReferenceEvaluator(model).run(None, feeds)
    except Exception:  # It lacks many operators.
        return False
    return compare(got, expected, tolerance).problem is None


def check(model, sessions, feeds, tolerance):
    ours, theirs = (partial(session.run, None) for session in sessions)
    got, expected = comparable(ours(feeds), theirs(feeds))
    if tolerance != np.inf:
        problem = worst_difference(got, expected, theirs, feeds, tolerance).problem
        assert problem is None or agrees_with_onnx_reference(got, model, feeds, tolerance), problem


def measure(name, make, arguments):
    """Alternate short rounds, and keep each side's best: noise only ever adds time."""
    import onnxruntime

    model, feeds = make()
    for value in model.graph.input if arguments.dynamic else ():
        for size in value.type.tensor_type.shape.dim:
            if size.dim_value > _MAX_FIXED_SIZE:
                size.Clear()
    sessions = [open_session(each, model, arguments.threads) for each in (onnxjit, onnxruntime)]
    calls = [partial(session.run, None, feeds) for session in sessions]
    check(model, sessions, feeds, tolerance_for(model, arguments.tolerance))
    turns = {
        side: partial(mean_time, call, int(_ROUND_SECONDS / mean_time(call, 2)) + 1)
        for side, call in zip(("ours", "theirs"), calls, strict=True)
    }
    rounds = list(take_turns(turns, _MIN_ROUNDS, arguments.seconds))
    best = {side: min(times[side] for times in rounds) for side in turns}
    return CaseResult(name, operators=operators(model.graph), **best)


def untimed(results):
    """Our operators that no case has, and that ONNX Runtime has a kernel for."""
    from onnxruntime.capi.onnxruntime_pybind11_state import get_all_opkernel_def

    ops.load_all()
    theirs = {(kernel.domain, kernel.op_name) for kernel in get_all_opkernel_def()}
    names = {name for _, name in theirs & {*registry.DEFINITIONS, *control.STRUCTURES}}
    return sorted(names.difference(*(result.operators for result in results)))


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.operators", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help='a regex for "family/name"')
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--dynamic", action="store_true", help="leave long axes undeclared")
    parser.add_argument("--seconds", type=float, default=0.1, help="time to spend on each case")
    parser.add_argument("--tolerance", type=float, help="as for `onnxjit verify`")
    arguments = parser.parse_args()
    cases = dict(find_cases(arguments.pattern))
    if not cases:
        parser.error(f'no case matches "{arguments.pattern}"')

    results = []
    for name, make in cases.items():
        try:
            results.append(measure(name, make, arguments))
        except Exception as error:
            print(f"FAILED {name}: {type(error).__name__}: {' '.join(str(error).split())[:300]}")
    if results:
        print(f"{'speed-up':>8} {'onnxjit µs':>11} {'ORT µs':>11}  case")
        print(*sorted(results, key=lambda result: result.speed_up), sep="\n")
        mean = statistics.geometric_mean(result.speed_up for result in results)
        slow = sum(result.speed_up < MIN_SPEED_UP for result in results)
        print(f"{len(results)} cases, geometric mean {mean:.2f}, {slow} under {MIN_SPEED_UP}")
    missing = [] if arguments.pattern else untimed(results)
    if missing:
        print("No case times", ", ".join(missing))
    return bool(missing) or len(results) < len(cases)


if __name__ == "__main__":
    sys.exit(main())

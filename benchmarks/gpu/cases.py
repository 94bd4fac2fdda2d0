"""Runs the installed onnx's node corpus and the edge cases on the GPU, in several processes."""

import atexit
import multiprocessing
import os
import sys
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack

import onnx

import onnxjit
from tests.conformance import corpus, edge_cases, judge
from tests.cuda.support import device, gpu_by_default

# The driver compiles each kernel on one core, and each process costs GPU memory.
_MAX_PROCESSES = 8
PASSED, FAILED, NOT_THE_GPU = "passed", "failed", "failed on the CPU too"


def _enter_device():
    onnxjit.set_default_logger_severity(3)
    warnings.simplefilter("ignore")
    stack = ExitStack()
    stack.enter_context(device())
    atexit.register(stack.close)


def _failure(check, case):
    try:
        check(case)
    except Exception as error:
        return f"{type(error).__name__}: {' '.join(str(error).split())}"[:300]
    return None


def attempt(job):
    """Another onnx has other cases and lacks some opsets, which says nothing about the GPU."""
    name, check, case = job
    with gpu_by_default():
        failure = _failure(check, case)
    if failure is None:
        return name, PASSED, ""
    is_excused = onnx.__version__ != corpus.ONNX_VERSION and _failure(check, case)
    return name, NOT_THE_GPU if is_excused else FAILED, failure


def main(step=1):
    suites = {
        f"The corpus of onnx {onnx.__version__}": [
            (case.name, judge.judge, case) for case in corpus.collect()
        ],
        "The edge cases": [(n, edge_cases.check, case) for n, case in edge_cases.CASES.items()],
    }
    processes = min(_MAX_PROCESSES, len(os.sched_getaffinity(0)))
    spawning, is_good = multiprocessing.get_context("spawn"), True
    with ProcessPoolExecutor(processes, spawning, _enter_device) as pool:
        for title, jobs in suites.items():
            outcomes = Counter()
            for name, outcome, failure in pool.map(attempt, jobs[::step], chunksize=32):
                outcomes[outcome] += 1
                if outcome != PASSED:
                    print(f"{name} {outcome}: {failure}", flush=True)
            counts = ", ".join(f"{count} {outcome}" for outcome, count in outcomes.items())
            print(f"{title}: {outcomes.total()} cases, {counts}", flush=True)
            is_good &= outcomes[PASSED] > 0 and not outcomes[FAILED]
    sys.exit(0 if is_good else 1)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

"""Config entries that choose a session's workers."""

import ast
import os
import subprocess
import sys

import pytest

import onnxjit
from tests.support import parse

MODEL = parse("g (float[n] x) => (y) { y = Sin(x) }").SerializeToString()
AFFINITIES = "session.intra_op_thread_affinities"
PRELUDE = f"""
import os, sys, time, numpy, onnxjit
others = set(os.listdir("/proc/self/task"))

def load(**entries):
    options = onnxjit.SessionOptions(intra_op_num_threads=2)
    options.config.update(entries)
    return onnxjit.InferenceSession({MODEL}, options)

def workers():
    return sorted(map(int, set(os.listdir("/proc/self/task")) - others))

def run(session):
    session.run(None, {{"x": numpy.ones(1 << 20, "f")}})
"""
# Prints the processors of each worker that a session's run has woken.
PINNING = f"""
def sleeps(task):
    lines = open(f"/proc/self/task/{{task}}/status").read().splitlines()
    return next(line for line in lines if line.startswith("voluntary"))

def settled():
    while any(") S " not in open(f"/proc/self/task/{{n}}/stat").read() for n in workers()):
        time.sleep(0.01)
    return {{task: sleeps(task) for task in workers()}}

def show(session):
    before = settled()
    run(session)
    print([os.sched_getaffinity(n) for n, count in settled().items() if count != before[n]])

plain, pinned = load(), load(**{{"{AFFINITIES}": sys.argv[1]}})
show(pinned), show(plain), show(load())
count = len(workers())
del pinned
show(load(**{{"{AFFINITIES}": sys.argv[2]}}))
print(len(workers()) - count)
"""
# Prints whether the worker is still awake, well after each session's run.
SPINNING = """
def stays_awake(session):
    run(session)
    [task] = workers()
    for _ in range(100):
        time.sleep(0.01)
        if ") S " in open(f"/proc/self/task/{task}/stat").read():
            return False
    return True

plain, busy = load(), load(**{"session.intra_op.spin_duration_us": "600000000"})
quiet = load(**{"session.intra_op.allow_spinning": "0"})
print([stays_awake(each) for each in (busy, plain, quiet)])
"""
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="it looks into /proc")


def printed_by(program, *arguments):
    command = [sys.executable, "-c", PRELUDE + program, *map(str, arguments)]
    return subprocess.check_output(command, text=True, timeout=300).splitlines()


@linux_only
def test_only_the_session_that_asks_has_pinned_workers():
    free = os.sched_getaffinity(0)
    first, last = min(free), max(free)
    expected = [[{last}], [free], [free], [{first}], 0]
    assert list(map(ast.literal_eval, printed_by(PINNING, last + 1, first + 1))) == expected


@linux_only
def test_each_session_keeps_its_own_spinning():
    assert printed_by(SPINNING) == ["[True, False, False]"]


@pytest.mark.parametrize(
    "key, value, message",
    [
        (AFFINITIES, "0", "no list of processors"),
        (AFFINITIES, "2-1", "no list of processors"),
        (AFFINITIES, "99999", "no list of processors"),
        (AFFINITIES, "1;1", "must be 3, not 2"),
        ("session.intra_op.spin_duration_us", "soon", "count of microseconds"),
    ],
)
def test_bad_values_are_refused(key, value, message):
    options = onnxjit.SessionOptions(intra_op_num_threads=2)
    options.add_session_config_entry(key, value)
    with pytest.raises(onnxjit.InvalidArgument, match=message):
        onnxjit.InferenceSession(MODEL, options)

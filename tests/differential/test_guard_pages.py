"""The mode is worth something only if it notices faults, so these put some in."""

import signal
from unittest import mock

import numpy as np
import pytest

import onnxjit
from onnxjit.backends.cpu.template import TEMPLATES
from onnxjit.codegen.loops.expressions import TARGET
from tests.differential.guards import guard_pages
from tests.differential.shrinking import isolated
from tests.support import parse

MODEL = "m (float[5] x) => (float[5] y) { sums = CumSum(x, axis) y = Add(sums, w) }"
X = np.arange(5, dtype=np.float32)
# The graph's two kernels write a scratch buffer and the output. Each reads other buffers after it.
PLACES = {
    "input": lambda phase, anchor: anchor and phase.buffer(TARGET + 1),
    "scratch": lambda phase, anchor: anchor and phase.buffer(TARGET),
    "weight": lambda phase, anchor: not anchor and phase.buffer(TARGET + 2),
    "output": lambda phase, anchor: not anchor and phase.buffer(TARGET),
    "thread": lambda phase, anchor: phase.memory(phase.buffer(TARGET).dtype, 5),
}


def _run():
    options = onnxjit.SessionOptions()
    options.graph_optimization_level = onnxjit.GraphOptimizationLevel.ORT_DISABLE_ALL
    with guard_pages():
        session = onnxjit.InferenceSession(parse(MODEL, axis=0, w=X * 10), options)
        return session.run(None, {"x": X})[0].tolist()


def _after_each_kernel(act):
    """Add a phase in which `act(phase, is_first_kernel)` writes code."""

    def extended(template):
        def write(writer):
            template(writer)
            with writer.phase() as phase, phase.tasks(1, 1):
                act(phase, writer.kernel.anchor is not None)

        return write

    return mock.patch.dict(TEMPLATES, {op: extended(each) for op, each in TEMPLATES.items()})


def _crashes(act):
    def run():
        signal.signal(signal.SIGSEGV, signal.SIG_DFL)  # Without pytest's traceback.
        with _after_each_kernel(act):
            return _run()

    return isolated(run) == f"Crash: status {-signal.SIGSEGV}"


def test_a_right_plan_gives_its_result():
    assert _run() == [0, 11, 23, 36, 50]


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("offset, is_outside", [(-1, True), (0, False), (4, False), (5, True)])
def test_a_read_one_element_outside_crashes(place, offset, is_outside):
    def act(phase, anchor):
        if pointer := PLACES[place](phase, anchor):
            phase.memory(pointer.dtype, 2)[1] = pointer[offset] + 1

    _run()
    assert _crashes(act) == is_outside


@pytest.mark.parametrize("place", ["input", "weight"])
def test_a_write_to_what_is_only_read_crashes(place):
    def act(phase, anchor):
        if pointer := PLACES[place](phase, anchor):
            pointer[2] = 1.0

    assert _crashes(act)


def test_a_result_from_unwritten_memory_is_noticed():
    def act(phase, anchor):
        target = phase.buffer(TARGET)
        target[0] = phase.memory(target.dtype, 1)[0]

    with _after_each_kernel(act), pytest.raises(AssertionError, match="unwritten memory"):
        _run()


def _run_batch(rows, threads=1):
    """Returns how many parts there were. Only the first row starts with a zero."""
    text = "m (float[n, 64] x) => (float[] y) { a = MatMul(x, w)  b = Relu(a)  y = MatMul(b, w) }"
    x = np.arange(rows * 64, dtype=np.float32).reshape(rows, 64)
    options = onnxjit.SessionOptions()
    options.intra_op_num_threads, options.enable_profiling = threads, True
    with guard_pages():
        session = onnxjit.InferenceSession(parse(text, w=np.eye(64, dtype=np.float32)), options)
        np.testing.assert_array_equal(session.run(None, {"x": x})[0], x)
    return max(event.launches for event in session.get_profile() if event.kind != "run") // 2


@pytest.mark.parametrize("threads", [1, 2])
def test_a_large_batch_still_runs_in_parts(threads):
    assert _run_batch(9001, threads) > 1


@pytest.mark.parametrize("rows, outcome", [(5, 1), (9001, f"Crash: status {-signal.SIGSEGV}")])
def test_a_part_cannot_read_the_rows_before_its_own(rows, outcome):
    def act(phase, anchor):
        left = phase.buffer(TARGET + 1)
        with phase.if_then(left[0].not_equals(0.0)):
            phase.memory(left.dtype, 2)[1] = left[-1] + 1

    def run():
        signal.signal(signal.SIGSEGV, signal.SIG_DFL)
        with _after_each_kernel(act):
            return _run_batch(rows)

    assert isolated(run) == outcome

"""The emulator and the assembler notice the faults that they are there to find."""

import numpy as np
import pytest

from onnxjit.backends.cuda.kernels.phase import Phase
from onnxjit.backends.cuda.kernels.reduce_loops import ReductionLoops
from onnxjit.base.dtypes import INT32
from tests.cuda.assembler import assemble
from tests.cuda.emulator import SOURCES
from tests.cuda.support import gpu_session
from tests.support import assert_close, node_model

pytestmark = pytest.mark.usefixtures("emulated")
X = np.random.default_rng(0).normal(size=(2, 1021)).astype(np.float32)


@pytest.fixture(autouse=True)
def _forget_faulty_kernels():
    known = dict(SOURCES)
    yield
    SOURCES.clear()
    SOURCES.update(known)


def check_sum():
    model, feeds = node_model("ReduceSum", X, np.int64([1]), constants=[1], keepdims=0)
    assert_close(gpu_session(model).run(None, feeds)[0], X.sum(1))


def test_a_missing_barrier(monkeypatch):
    check_sum()
    call = Phase.call
    monkeypatch.setattr(
        Phase, "call", lambda phase, name, *rest: "barrier" in name or call(phase, name, *rest)
    )
    with pytest.raises(AssertionError, match="Not equal"):
        check_sum()


def test_a_read_past_the_end(emulated, monkeypatch):
    at_iteration = ReductionLoops._at_iteration

    def one_further(loops, iteration):
        position = at_iteration(loops, iteration)
        position.index[loops._combined[0]] += 1
        return position

    monkeypatch.setattr(ReductionLoops, "_at_iteration", one_further)
    with pytest.raises(AssertionError, match="outside every buffer"):
        check_sum()
    emulated.mistakes.clear()


def test_a_thread_that_skips_a_shuffle(emulated, monkeypatch):
    exchange = Phase.exchange

    def exchange_twice_in_one_lane(phase, value, bit):
        with phase.if_then(phase.thread.equals(3)):
            exchange(phase, phase.constant(0, INT32), 1)
        return exchange(phase, value, bit)

    monkeypatch.setattr(Phase, "exchange", exchange_twice_in_one_lane)
    with pytest.raises(AssertionError, match="different ways"):
        check_sum()
    emulated.mistakes.clear()


def test_ptx_that_does_not_assemble(tmp_path):
    check_sum()
    code = next(code for code in SOURCES if "add.rn.f32" in code)
    with pytest.raises(AssertionError, match="error"):
        assemble([code, code.replace("add.rn.f32", "add.rn.f31")], tmp_path)

"""Small models that ask for a great deal, and graphs whose cost could grow faster than they do."""

import gc
import weakref

import numpy as np
import pytest

import onnxjit
from benchmarks.reliability import graphs
from onnxjit.engine import engine
from tests.reliability import killing
from tests.reliability.limits import memory_cap
from tests.support import assert_close, assert_like_onnxruntime, parse

TERA = 1 << 40
CONSTANTS = {
    "one": np.float32([1]),
    "zero": [0],
    "first": 0,
    "tera": [TERA],
    "beyond": [1 << 62, 1 << 62, 1],
}
DOUBLING = " ".join(f"c{n + 1} = Concat<axis = 0>(c{n}, c{n})" for n in range(40))
HUGE = {
    "y = Expand(x, tera)": r'"y" \(Expand\): out of memory.* 4.00 TiB',
    "y = Expand(x, size)": r'"y" \(Expand\): out of memory',
    "y = Expand(one, tera)": r'output "y": out of memory',
    "y = Expand(x, beyond)": r'"y" \(Expand\): its result.* too large',
    "e = Expand(x, tera) c = CumSum(e, first) y = ReduceMax(c)": r"CumSum.*4,398,.* of scratch",
    "e = Expand(x, tera) y = ArgMax(e)": r'"y" \(ArgMax\).* too large',
    "e = Expand(one, tera) y = NonZero(e)": r'"y" \(NonZero\): out of memory',
    "e = Expand(zero, tera) y = Reshape(x, e)": r'"y" \(Reshape\).* too large',
    f"c0 = Neg(one) {DOUBLING} r = ReduceSum(c40) y = Add(x, r)": "out of memory",
}


@pytest.mark.parametrize("nodes", HUGE, ids=[nodes[:40] for nodes in HUGE])
def test_terabytes_are_refused(nodes):
    model = parse(f"g (float[n] x, int64[1] size) => (float[] y) {{ {nodes} }}", **CONSTANTS)
    with memory_cap(), pytest.raises(onnxjit.OnnxJitError, match=HUGE[nodes]):
        onnxjit.InferenceSession(model).run(None, {"x": [1.0], "size": [TERA]})


def test_a_plan_refuses_sizes_past_the_limits_and_goes_on():
    model = parse("g (float[1] x, int64[2] size) => (float[] y) { y = Expand(x, size) }")
    session = onnxjit.InferenceSession(model)
    for side, message in ((1 << 20, "out of memory"), (1 << 30, "too large")):
        assert session.run(None, {"x": [1.0], "size": [2, 3]})[0].tolist() == [[1] * 3] * 2
        with memory_cap(), pytest.raises(onnxjit.Fail, match=rf'"y" \(Expand\): .*{message}'):
            session.run(None, {"x": [1.0], "size": [side, side]})
    assert session.compilation_count == 1


def test_a_load_does_not_sum_a_huge_broadcast():
    nodes = "e = Expand(one, tera) s = ReduceSum(e) y = Add(x, s)"
    model = parse(f"g (float[1] x) => (float[1] y) {{ {nodes} }}", **CONSTANTS)
    with memory_cap():
        assert onnxjit.InferenceSession(model).compilation_count == 1


def test_weights_that_are_too_large_to_fold_still_multiply():
    graph = "g (float[n, 4200] x) => (float[] y) { w = Expand(row, square) y = MatMul(x, w) }"
    row, x = np.arange(4200, dtype=np.float32), np.ones((2, 4200), np.float32)
    [y] = onnxjit.InferenceSession(parse(graph, row=row, square=[4200] * 2)).run(None, {"x": x})
    assert_close(y, x * row * 4200, 1e-4)


@pytest.mark.parametrize("between", ["Identity", "Neg"])
def test_a_chain_of_reshapes_does_not_explode(between):
    step = "a{0} = Reshape(v{0}, cube) b{0} = Transpose<perm = [1, 0, 2]>(a{0}) "
    step += f"c{{0}} = Reshape(b{{0}}, rows) v{{1}} = {between}(c{{0}})"
    nodes = " ".join(step.format(n, n + 1) for n in range(40))
    model = parse(
        f"g (float[n, 8] v0) => (float[] v40) {{ {nodes} }}", cube=[-1, 2, 4], rows=[-1, 8]
    )
    assert_like_onnxruntime(model, {"v0": np.arange(56, dtype=np.float32).reshape(7, 8)})


@pytest.mark.parametrize("build", [graphs.layers, graphs.chain, graphs.fan])
def test_a_graph_may_be_longer_than_the_recursion_limit(build):
    (model, compute), x = build(1500), np.ones((3, graphs.WIDTH), np.float32)
    assert_close(onnxjit.InferenceSession(model).run(None, {"v0": x})[0], compute(x), 1e-4)


def test_dropped_plans_and_sessions_free_their_constants(monkeypatch):
    monkeypatch.setattr(engine, "MAX_PLANS", 1)
    model = parse("""g (float[1, 1, 8, 8] x, float[4] scales) => (float[] y) {
        y = Resize<mode = "linear">(x, "", scales) }""")
    session, constants = onnxjit.InferenceSession(model), []
    for scale in (2, 3):
        session.run(None, {"x": np.ones((1, 1, 8, 8), np.float32), "scales": [1, 1, 1, scale]})
        [region] = session._loaded.runner.engine.regions[0]
        constants.append([weakref.ref(x) for x in region.segment.plan.constants.values()])
    gc.collect()
    assert [any(x() is not None for x in each) for each in constants] == [False, True]
    del session, region
    gc.collect()
    assert all(x() is None for x in constants[1])


def test_a_killed_compilation_leaves_a_usable_cache(tmp_path):
    assert "left" in killing.in_own_process(tmp_path, 3)

from types import SimpleNamespace

import numpy as np
import pytest

from onnxjit.ir.primitives import elementwise
from onnxjit.passes import pipeline
from onnxjit.passes.rewrite.engine import RuleSet, rule
from tests.differential import builds, oracle, shrinking, trial
from tests.differential.case import Case
from tests.differential.generator import generate
from tests.support import parse


@pytest.mark.parametrize("seed", range(60))
def test_random_graph(seed):
    assert trial.trial(seed).get("fault") is None


def test_a_seed_always_gives_the_same_case():
    first, second = generate(7), generate(7)
    assert first.model == second.model
    np.testing.assert_equal(first.feeds, second.feeds)


def test_a_wrong_rule_is_found_and_shrunk(monkeypatch):
    @rule(elementwise.SUBTRACT)
    def add_instead(tensor):
        left, right = tensor.inputs
        return left + right

    monkeypatch.setattr(pipeline, "GENERAL_RULES", RuleSet(add_instead))
    model = parse(
        """m (float[n, 40] x) => (float[n, 40] y, float[n, 40] z) {
            a = Mul(x, x)  b = Sub(a, x)  y = Ceil(b)  z = Floor(x)
        }"""
    )
    case = Case(model, [{"x": -np.ones((rows, 40), np.float32)} for rows in (9, 3)])
    small = shrinking.shrink(case, lambda each: trial.fault(each, builds.Build()))
    assert [node.op_type for node in small.model.graph.node] == ["Sub"]
    assert [feed["x"].shape for feed in small.feeds] == [(2, 2)]


@pytest.mark.parametrize(
    "nodes, change, is_accepted",
    [
        ("y = Exp(x)", lambda y: np.nextafter(y, 0), True),
        ("y = Exp(x)", lambda y: y * np.float32(1.00001), False),
        ("y = Mul(x, x)", lambda y: np.nextafter(y, 0), False),
        ("y = Sub(x, x)", lambda y: -y, False),
        ("y = Softmax(x)", lambda y: y * np.nan, False),
        # Rounding in Exp decides on which side of a whole number the logarithm falls.
        ("e = Exp(x) l = Log(e) y = Floor(l)", lambda y: y - 1, True),
        ("e = Exp(x) y = Floor(e)", lambda y: y - 1, False),
    ],
)
def test_only_rounding_is_excused(nodes, change, is_accepted):
    case = Case(
        parse(f"m (float[3] x) => (float[3] y) {{ {nodes} }}"), [{"x": np.float32([1, 2, 3])}]
    )
    [expected] = trial.expectations(case)
    assert (expected.difference("y", change(expected.values["y"])) is None) == is_accepted


def _is_accepted(nodes, x, w, change, dtype=np.float32):
    name = {np.float16: "float16", np.float32: "float", np.float64: "double"}[dtype]
    model = parse(f"m ({name}[n, k] x) => ({name}[] y) {{ {nodes} }}", w=np.array(w, dtype))
    [expected] = trial.expectations(Case(model, [{"x": np.array(x, dtype)}]))
    return expected.difference("y", change(expected.values["y"]).astype(dtype)) is None


@pytest.mark.parametrize(
    "nodes", ["y = MatMul(x, w)", "p = MatMul(x, w) y = Neg(p)", "n = Relu(x) y = Gemm(n, w)"]
)
@pytest.mark.parametrize(
    "x, w, error, is_accepted",
    [
        # The terms are 7.5 and -2.5, beside a row that is far larger.
        ([[1.5, 2.5], [1e9, 1]], [[5], [-1]], 0.9e-4, True),
        ([[1.5, 2.5], [1e9, 1]], [[5], [-1]], 1.1e-4, False),
        ([[1.7e9, 2.5]], [[0], [4]], 1.1e-4, False),
        ([[0, 2.5]], [[0.3], [0]], 1e-44, False),
        ([[3, 2, 0]], [[5], [-1], [0.3]], 1e-6, False),
        # Whole numbers, whose partial sums fit, and then do not.
        ([[2**24, 2**24]], [[1], [-1]], 1, False),
        ([[2**24, 1, 2**24]], [[1], [1], [-1]], -1, True),
    ],
)
def test_an_element_is_judged_by_its_own_terms(nodes, x, w, error, is_accepted):
    assert _is_accepted(nodes, x, w, lambda y: y + np.float32(error)) == is_accepted


@pytest.mark.parametrize("dtype, error", [(np.float16, 2**-8), (np.float64, 1e-12)])
def test_the_bound_follows_the_type(dtype, error):
    assert not _is_accepted(
        "y = MatMul(x, w)", [[1.5, 2.5]], [[5], [-1]], lambda y: y + error, dtype
    )


def test_a_size_that_noise_changes_excuses_nothing():
    model = parse(
        "m (float[2, 2] x) => (int64[] y) { p = MatMul(x, w) y = NonZero(p) }",
        w=np.float32([0.5, -0.5]),
    )
    [expected] = trial.expectations(Case(model, [{"x": np.float32([[1, 1], [3, 1]])}]))
    assert not expected.has_settled_shapes()
    assert expected.difference("y", np.array([[1]])) is None
    assert expected.difference("y", np.array([[7]]))
    assert expected.difference("y", np.array([[1, 1, 1]]))


@pytest.mark.parametrize(
    "is_layer, got, is_accepted",
    [(False, 1, False), (True, 1, True), (True, 0, True), (True, 2, False)],
)
def test_a_16_bit_layer_has_two_readings_and_no_more(is_layer, got, is_accepted):
    nodes = "a = Mul(x, x)  b = ReduceMean(a)  c = Sqrt(b)  y = Div(x, c)"
    model = parse(f"m (float16[1] x) => (float16[1] y) {{ {nodes} }}")
    if is_layer:
        oracle.mark_layer(model.graph.node, "float16")
    [expected] = trial.expectations(Case(model, [{"x": np.float16([300])}]))
    assert (expected.difference("y", np.float16([got])) is None) == is_accepted


@pytest.mark.parametrize("error, is_accepted", [(1, True), (1e4, False), (0, False)])
def test_a_result_may_follow_from_a_product_within_its_bound(error, is_accepted):
    """Any of the equal scores could win, and noise tries few of them."""
    weights = np.full((1, 3000), 1000.5, np.float32)
    model = parse("m (float[1, 1] x) => (float[] y) { p = MatMul(x, w) y = Hardmax(p) }", w=weights)
    last = np.eye(1, 3000, 2999, np.float32)
    values = {"p": weights * 1000 + last * np.float32(error), "y": last}
    build = SimpleNamespace(run=lambda case: [[values[name] for name in case.outputs]])
    assert (trial.fault(Case(model, [{"x": np.float32([[1000]])}]), build) is None) == is_accepted

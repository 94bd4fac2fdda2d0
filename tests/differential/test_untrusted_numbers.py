"""Indices, tree children and lengths are checked, and sizes cannot overflow."""

import numpy as np
import pytest

import onnxjit
from onnxjit.base.errors import Fail, InvalidArgument, InvalidGraph
from tests.differential import extra_cases
from tests.differential.extra_cases import TREES, votes
from tests.differential.guards import guard_pages
from tests.support import parse, run_op

X = np.ones((4, 3), np.float32)
ROW = X[:1]
REFUSED = (Fail, InvalidArgument, InvalidGraph)
# Two of them are valid in their low 32 bits, and one in its product with a stride.
WILD = [5, -5, 2**32, 2**32 + 1, 2**62, 2**63 - 1, -(2**63)]


@pytest.fixture(autouse=True)
def _guarded():
    with guard_pages():
        yield


def _recurrent(n):
    lengths = np.int32([np.clip(n, -(2**31), 2**31 - 1)] * 3)
    return (
        "RNN",
        [X[..., None], ROW[None, :, :1], ROW[None, :, :1], None, lengths],
        {"hidden_size": 1},
    )


INDEXED = {
    "Gather": lambda n: ("Gather", [X, [0, n]], {}),
    "GatherElements": lambda n: ("GatherElements", [X, [[0, n, 1]]], {}),
    "GatherND": lambda n: ("GatherND", [X, [[n, 0]]], {}),
    "ScatterElements": lambda n: ("ScatterElements", [X, [[0, n, 1]], ROW], {}),
    "ScatterND": lambda n: ("ScatterND", [X, [[n]], ROW], {}),
    "ReverseSequence": lambda n: ("ReverseSequence", [X, [1, n, 1]], {}),
    "TopK": lambda n: ("TopK", [X, [n]], {"outputs": 2}),
    "Split": lambda n: ("Split", [X, [n, 2]], {"outputs": 2}),
    "MaxUnpool": lambda n: (
        "MaxUnpool",
        [X[None, :1, :2], [[[0, n]]]],
        {"kernel_shape": [2], "strides": [2]},
    ),
    "NegativeLogLikelihoodLoss": lambda n: ("NegativeLogLikelihoodLoss", [X, [0, n, 0, 0]], {}),
    "RoiAlign": lambda n: ("RoiAlign", [X[None, None], X.T[:1], [n]], {}),
    "RotaryEmbedding": lambda n: (
        "RotaryEmbedding",
        [X[None, None, :1, :2], X[:, :1], X[:, :1], [[n]]],
        {"opset": 23},
    ),
    "TensorScatter": lambda n: ("TensorScatter", [X[None], ROW[None], [n]], {"opset": 24}),
    "ArrayFeatureExtractor": lambda n: (
        "ArrayFeatureExtractor",
        [X, [n]],
        {"domain": "ai.onnx.ml"},
    ),
    "RNN": _recurrent,
}


@pytest.mark.parametrize("name", INDEXED)
@pytest.mark.parametrize("is_constant", [False, True])
def test_an_index_or_length_out_of_range_is_refused(name, is_constant):
    def run(number):
        op_type, inputs, options = INDEXED[name](number)
        integers = [n for n, x in enumerate(inputs) if np.asarray(x).dtype.kind == "i"]
        return run_op(op_type, *inputs, constants=integers * is_constant, **options)

    run(0 if name == "RoiAlign" else 2)
    for number in WILD:
        with pytest.raises(REFUSED, match=name):
            run(number)


@pytest.mark.parametrize(
    "name, place, number",
    [
        ("nodes_truenodeids", 1, 9),
        ("nodes_truenodeids", 1, 2**32 + 3),
        ("nodes_falsenodeids", 0, -1),
        ("nodes_falsenodeids", 1, 0),  # A cycle.
        ("nodes_falsenodeids", 1, 1),
        ("nodes_featureids", 1, 3),
        ("nodes_featureids", 1, -1),
        ("nodes_featureids", 1, 2**32),
        ("target_ids", 0, 3),
        ("target_ids", 0, -1),
        ("target_nodeids", 0, 7),
    ],
)
def test_a_tree_that_leads_nowhere_is_refused(name, place, number):
    attributes = {**TREES, **votes("target"), "n_targets": 3}
    attributes[name] = [number if n == place else x for n, x in enumerate(attributes[name])]
    with pytest.raises(REFUSED, match="TreeEnsembleRegressor"):
        run_op("TreeEnsembleRegressor", X, domain="ai.onnx.ml", opset=3, **attributes)


@pytest.mark.parametrize("case", list(extra_cases.generate()), ids=lambda case: case.name)
def test_the_extra_cases_are_valid_until_spoiled(case):
    [(inputs, _)] = case.data_sets
    feeds = {x.name: array for x, array in zip(case.model.graph.input, inputs, strict=True)}
    assert np.isfinite(onnxjit.InferenceSession(case.model).run(None, feeds)[0]).all()


@pytest.mark.parametrize("is_constant", [False, True])
@pytest.mark.parametrize(
    "op_type, numbers",
    [
        # The products of these are 0, 12 or negative in 64 bits.
        ("Expand", [2**30, 2**30, 2**4, 4, 3]),
        ("Expand", [2**62 + 1, 4, 3]),
        ("Tile", [2**62 + 1, 1]),
        ("Tile", [2**30, 2**30]),
        ("Pad", [2**63 - 1, 0, 2**63 - 1, 0]),
        ("Pad", [2**31 - 1] * 4),
        ("Reshape", [2**62 + 3, 4]),
        ("CenterCropPad", [2**62, 0]),
    ],
)
def test_a_size_that_would_wrap_is_refused(op_type, numbers, is_constant):
    with pytest.raises(REFUSED):
        run_op(op_type, X, numbers, constants=[1] * is_constant)


def test_a_size_past_64_bits_is_refused():
    with pytest.raises(Fail, match="too large"):
        run_op("MaxUnpool", X[None, :1, :2], [[[0, 1]]], [2**62, 8, 1], kernel_shape=[2])


def test_a_plan_refuses_later_sizes_that_would_wrap():
    session = onnxjit.InferenceSession(
        parse("m (float[1] x, int64[4] s) => (float[] y) { e = Expand(x, s) y = ReduceSum(e) }")
    )
    assert session.run(None, {"x": ROW[0, :1], "s": np.array([2, 3, 4, 5])}) == [120]
    with pytest.raises(Fail, match="too large"):
        session.run(None, {"x": ROW[0, :1], "s": np.array([2**16] * 4)})


def test_a_size_that_wraps_from_below_is_refused():
    """With v = 2^21 + 1, 30 - v^3 wraps to nearly 2^63."""
    model = parse(
        """m (float[1] x, int64[1] v) => (float[n] y) {
            square = Mul(v, v)  cube = Mul(square, v)  size = Sub(thirty, cube)
            e = Expand(x, size)  sums = CumSum(e, zero)  y = ReduceMax(sums)
        }""",
        thirty=[30],
        zero=0,
    )
    session = onnxjit.InferenceSession(model)
    for v in (2, 3):
        assert session.run(None, {"x": ROW[0, :1], "v": np.array([v])}) == [30 - v**3]
    with pytest.raises(Fail, match="too large"):
        session.run(None, {"x": ROW[0, :1], "v": np.array([2**21 + 1])})


def test_empty_inputs_with_huge_sizes_give_no_huge_result():
    model = parse("m (float[a, b] x, float[b, c] w) => (float[a, c] y) { y = MatMul(x, w) }")
    session = onnxjit.InferenceSession(model)
    with pytest.raises(Fail):
        session.run(None, {"x": np.empty((2**32, 0), "f"), "w": np.empty((0, 2**32), "f")})
    [y] = session.run(None, {"x": np.empty((2**40, 0), "f"), "w": np.empty((0, 0), "f")})
    assert y.shape == (2**40, 0)

"""Random operators: their distributions, and when they repeat."""

import os
import subprocess
import sys

import numpy as np
import pytest
from onnx import TensorProto
from scipy import stats

import onnxjit
from onnxjit.frontend.ops.math import randomness
from onnxjit.runtime import seeds
from tests.support import node_model, parse, run_op

SHAPE = (200, 251)
ZEROS = np.zeros(SHAPE, np.float32)


@pytest.mark.parametrize("dtype", [TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16])
@pytest.mark.parametrize(
    "name, inputs, attributes, distribution",
    [
        ("RandomUniform", [], {"shape": SHAPE, "low": -2.0, "high": 3.0}, stats.uniform(-2, 5)),
        ("RandomUniformLike", [ZEROS], {}, stats.uniform()),
        ("RandomNormal", [], {"shape": SHAPE, "mean": 1.0, "scale": 3.0}, stats.norm(1, 3)),
        ("RandomNormalLike", [ZEROS.astype(bool)], {}, stats.norm()),
    ],
)
def test_distribution(name, inputs, attributes, distribution, dtype):
    got = run_op(name, *inputs, dtype=dtype, seed=1.0, dynamic=True, **attributes)
    assert (got.shape, got.dtype.itemsize) == (SHAPE, {1: 4, 11: 8, 10: 2}[dtype])
    values = got.astype(np.float64).ravel()
    assert stats.kstest(values, distribution.cdf).pvalue > 1e-3
    assert abs(np.corrcoef(values[1:], values[:-1])[0, 1]) < 0.02
    assert name != "RandomUniformLike" or values.max() < 1


def test_bernoulli():
    probabilities = np.tile(np.float32([0, 0.1, 0.7, 1]), (20_000, 1))
    got = run_op("Bernoulli", probabilities, dtype=TensorProto.BOOL, seed=1.0).mean(0)
    np.testing.assert_allclose(got, probabilities[0], atol=0.01)
    assert (got[0], got[3]) == (0, 1)


def test_multinomial():
    probabilities = np.array([[0, 0.2, 0, 0.8, 0], [0.5, 0.1, 0.1, 0.1, 0.2]])
    with np.errstate(divide="ignore"):
        logits = np.float32(np.log(probabilities) + 500)
    got = run_op("Multinomial", logits, sample_size=20_000, seed=1.0, dynamic=True)
    assert got.dtype == np.int32
    shares = np.array([np.bincount(row, minlength=5) / row.size for row in got])
    np.testing.assert_allclose(shares, probabilities, atol=0.01)
    assert not shares[probabilities == 0].any()


@pytest.mark.parametrize(
    "opset, others, attributes",
    [(6, [], {"ratio": 0.75}), (22, [np.float32(0.75), np.True_], {"seed": 1})],
)
def test_dropout_in_training(opset, others, attributes):
    x = np.arange(1, 50_001, dtype=np.float32)
    y, mask = run_op("Dropout", x, *others, opset=opset, outputs=2, **attributes)
    np.testing.assert_array_equal(y, x * mask * 4)
    assert abs(mask.mean() - 0.25) < 0.02


@pytest.mark.parametrize(
    "opset, others, options, mask_type",
    [
        (6, [], {"is_test": 1}, np.float32),
        (7, [], {}, np.float32),
        (10, [], {}, bool),
        (13, [np.float32(0.5)], {"seed": 1}, bool),
        (22, [None, np.False_], {"constants": [2]}, bool),
    ],
)
def test_dropout_in_inference_draws_no_key(opset, others, options, mask_type, monkeypatch):
    monkeypatch.setattr(randomness, "key_source", None)
    y, mask = run_op("Dropout", ZEROS + 3, *others, opset=opset, outputs=2, **options)
    assert (y == 3).all() and mask.all() and mask.dtype == mask_type


def test_one_session_switches_between_training_and_inference():
    model, feeds = node_model("Dropout", ZEROS + 1, None, np.True_)
    session = onnxjit.InferenceSession(model)
    for training, values in [(True, {0, 2}), (False, {1}), (True, {0, 2})]:
        [y] = session.run(None, {**feeds, "x2": np.array(training)})
        assert set(y.flat) == values


def two_runs(text):
    session = onnxjit.InferenceSession(parse(text))
    return np.array([session.run(None, {}) for _ in range(2)]).ravel().tolist()


TWINS = """g () => (double[8] a, double[8] b) {
    a = RandomUniform<shape = [8], dtype = 11>()
    b = RandomUniform<shape = [8], dtype = 11>()
}"""


def test_nothing_is_folded_or_merged():
    assert len({*two_runs(TWINS), *two_runs(TWINS)}) == 64


def test_each_iteration_draws_anew():
    text = """g () => (double[4, 8] y) <int64 trips = {4}> {
        y = Loop(trips, "") <body = step (int64 i, bool go) => (bool again, double[8] drawn) {
            again = Identity(go)
            drawn = RandomNormal<shape = [8], dtype = 11, seed = 5.0>()
        }>
    }"""
    first = two_runs(text)
    assert len(set(first)) == 64
    assert two_runs(text) == first


def test_set_seed_repeats_a_series(monkeypatch):
    monkeypatch.setattr(seeds, "_shared", seeds._shared)
    series = []
    for seed in (1, 1, 2):
        onnxjit.set_seed(seed)
        series.append(two_runs(TWINS))
    assert series[0] == series[1]
    assert len({*series[1], *series[2]}) == 64


@pytest.mark.parametrize(
    "name, inputs, attributes, message",
    [
        ("RandomUniformLike", [np.int32([1])], {}, "int32"),
        ("RandomNormal", [], {"shape": [2, -1]}, "negative"),
        ("Multinomial", [ZEROS[0]], {}, "batch, classes"),
        ("Multinomial", [ZEROS], {"dtype": 1}, "int32 or int64"),
        ("Dropout", [ZEROS, np.float32(1), np.True_], {}, "ratio"),
    ],
)
def test_refusals(name, inputs, attributes, message):
    with pytest.raises(onnxjit.OnnxJitError, match=message):
        run_op(name, *inputs, **attributes)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_worker_draws_other_keys():
    script = """if True:
        import os
        from onnxjit.runtime.seeds import key_source
        if os.fork():
            os.wait()
        print(key_source(None)())
    """
    keys = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert len(set(keys)) == 2

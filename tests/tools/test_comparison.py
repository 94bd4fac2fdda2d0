"""Each element is judged on its own scale: real errors are seen, and rounding is not."""

import ml_dtypes
import numpy as np
import pytest

from onnxjit.tools.comparison import compare
from onnxjit.tools.sensitivity import differences


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


@pytest.mark.parametrize(
    "got, expected, problem",
    [
        (np.float32([100, 0]), [100.009, 1e-6], None),
        (np.float32([100, 0]), [100, 0.002], "1 of 2 elements differ; at [1] it is 0, not 0.002"),
        (np.float32([1e9 + 64, 2]), [1e9 + 0.5, 1.5], "it is 2, not 1.5"),
        (np.float32([1e9, 2e9, 3e9, 2]), [1e9, 2e9, 3e9, 1.5], "it is 2, not 1.5"),
        (np.float32([1e9, 0, 0.5]), [1e9, 0, 0], "it is 0.5, not 0"),
        (np.float32([1e-20, 3e-20]), [1e-20, 2e-20], "it is 3e-20, not 2e-20"),
        (np.float64([1e308, 1.5]), [-1e308, 1.5], "not -1e+308"),
        (np.complex64([1e9j, 1 + 1j]), [1e9j, 1 - 1j], "at [1]"),
        (np.float32([np.nan, -np.inf]), ["NaN", "-Infinity"], None),
        (np.float32([np.nan]), [1], "it is nan, not 1"),
        (np.float32([1, 1]), [np.inf, 1], "it is 1, not inf"),
        (np.array(1.0), 2, "at [] it is 1, not 2"),
        (np.int64([2**53 + 1]), [2**53], "9007199254740993"),
        (np.object_(["a"]), ["b"], "it is 'a', not 'b'"),
        (np.float32([1]), [[1]], "the shape is [1], not [1, 1]"),
        (np.float32([]), [], None),
        ([{1: 0.5}], [{"1": 0.5}], None),
        ([{1: 0.5}, {1: 0.5}], [{1: 0.5}, {1: 1}], "it is 0.5, not 1"),
        (None, np.float32([1]), "NoneType"),
    ],
)
def test_comparison(got, expected, problem):
    found = compare(got, expected).problem
    assert found is None if problem is None else problem in found


@pytest.mark.parametrize(
    "place, large",
    [
        (np.s_[9, 9], 1e20),
        (np.s_[:, 9], 1.7e9),
        (np.s_[9], 1.7e9),
        (np.s_[:, 1:], -3e38),
        (np.s_[1:], 1e6 * normal(63, 64, seed=1)),
        (np.s_[1:], np.logspace(1, 12, 63)[:, None] * normal(63, 64, seed=1)),
        (np.s_[:, 1:], 1e4 * normal(64, 63, seed=1)),
    ],
    ids=["one", "column", "row", "mask", "most rows", "rising rows", "most columns"],
)
def test_large_values_hide_no_error(place, large):
    expected = normal(64, 64)
    expected[place] = large
    got = expected * np.float32(1 + 1e-6)
    assert compare(got, expected).problem is None
    got[0, 0] += 0.01
    assert compare(got, expected).problem.startswith("1 of 4,096 elements differ; at [0, 0]")


@pytest.mark.parametrize("value, error", [(576, 1e-4), (1e20, 5e13)])
def test_a_hole_must_stay_empty(value, error):
    expected = np.zeros((16, 32), np.float32)
    expected[:, :3] = value
    got = expected.copy()
    got[5, 5] = error
    assert "at [5, 5]" in compare(got, expected).problem


@pytest.mark.parametrize("scale", [1e-12, 1, 1e12])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("finish", [np.positive, lambda y: np.maximum(y, 0)], ids=["", "relu"])
def test_results_that_cancel_pass(scale, dtype, finish):
    x, weights = normal(256, 768) * (scale if dtype != np.float16 else 1), normal(768, 256, seed=1)
    weights[:, 7] *= 1e-15  # A dead channel says nothing of the others' scale.
    exact = finish(x.astype(float) @ weights)
    if dtype != np.float32:
        x = x.astype(dtype).astype(np.float32)
    assert compare(finish(x @ weights).astype(dtype), exact).problem is None


def quantized_layers(x):
    """Each layer rounds its input to 7 bits, so the smallest change spreads."""
    for seed in range(1, 5):
        scale = np.abs(x).max() / 63
        x = np.rint(x / scale) * scale @ normal(64, 64, seed=seed) / 8
    return x


def test_few_bits_allow_the_noise_of_rounding():
    x = normal(256, 64)
    got, expected = quantized_layers(x + 1e-3 * normal(256, 64, seed=9)), quantized_layers(x)
    assert compare(got, expected, 1e-2).problem
    assert compare([got], [expected], few_bits=True).problem is None


@pytest.mark.parametrize(
    "spoil",
    [np.zeros_like, np.negative, np.flip, lambda y: y + 1, lambda y: np.where(y > 3, np.nan, y)],
    ids=["zeros", "negated", "reordered", "shifted", "nan"],
)
@pytest.mark.parametrize("fill", [None, -1e9])
def test_few_bits_excuse_no_wrong_result(spoil, fill):
    expected = normal(64, 256)
    got = spoil(expected)
    if fill:
        got, expected = (
            np.pad(y, [(0, 0), (0, 4096)], constant_values=fill) for y in (got, expected)
        )
    assert compare(got, expected, few_bits=True).problem


def test_few_bits_excuse_no_wild_element_and_no_integer():
    expected = normal(64, 64)
    got = expected + 0.01 * normal(64, 64, seed=1)
    got[2, 3] += 1.5
    assert "1 of 4,096 elements differ; at [2, 3]" in compare(got, expected, few_bits=True).problem
    assert compare(np.int64([1000]), np.int64([1001]), few_bits=True).problem


def judge(got, function, x, tolerance=None):
    def run(feed):
        return {"y": function(feed["x"])}

    return differences({"y": got}, run({"x": x}), run, {"x": x}, tolerance)["y"].problem


def test_the_terms_give_the_scale_where_every_result_cancels():
    basis = np.float32(np.linalg.qr(normal(256, 256))[0])
    x, weights = 1000 * basis[:, :128].T, basis[:, 128:]

    def exact(x):
        return x.astype(float) @ weights

    got = x @ weights
    assert compare(got, exact(x)).problem
    assert judge(got, exact, x) is None
    assert judge(list(got), lambda x: list(exact(x)), x) is None
    assert judge(got, exact, x, tolerance=0)
    got[3, 4] += 0.01
    assert "1 of 16,384 elements differ; at [3, 4]" in judge(got, exact, x)


def test_a_large_input_without_weight_excuses_nothing():
    x, weights = normal(8, 64), normal(64, 8, seed=1)
    x[:, 5], weights[5] = 1.7e9, 0
    assert judge(x @ weights + np.float32(0.1), lambda x: x @ weights, x).startswith("64 of 64")


def refusing(x):
    if x[0] != 3:
        raise ValueError("a size must be whole")
    return x


@pytest.mark.parametrize("function", [np.floor, lambda x: x[: int(x[0])], refusing])
def test_a_step_a_new_shape_or_a_refusal_excuses_nothing(function):
    x = np.float32([3, 5, 7])
    assert judge(np.float32([3, 4.5, 7]), function, x).startswith("1 of 3")

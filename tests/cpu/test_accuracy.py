"""Each result of a product or convolution is right by its own terms, whatever the method."""

import math

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import onnxjit
from onnxjit.backends.cpu.conv import winograd_kernels
from onnxjit.backends.cpu.gemm import paired
from onnxjit.codegen.isa import target as targets
from tests.compilation import compile_and_run, normal
from tests.cpu.hard_numbers import DATA, WEIGHTS
from tests.support import assert_product, node_model, run_op


@pytest.fixture(autouse=True)
def _pair_products(monkeypatch):
    """Products are paired only where that is faster, but it is right wherever there is FMA."""
    current = targets.current
    monkeypatch.setattr(targets, "current", lambda: current().tuned(pairing_pays=True))


def convolve(x, weights):
    padded = np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)])
    windows = sliding_window_view(padded, (3, 3), (2, 3))
    return np.einsum("nchwij,fcij->nfhw", windows, weights, optimize=True)


def multiply(x, weights):
    return x @ weights.T


def layer(x, weights):
    """A model and its feed. Both operands have the summed features on axis 1."""
    x, weights = np.float32(x), np.float32(weights)
    if x.ndim == 4:
        return node_model("Conv", x, weights, constants=[1], pads=[1] * 4)
    return node_model("MatMul", x, weights.T.copy(), constants=[1])


def run(x, weights):
    return compile_and_run(*layer(x, weights), tolerance=None)


def check(x, weights, tolerance=1e-5):
    x, weights = np.float32(x), np.float32(weights)
    compiled = run(x, weights)
    function = convolve if x.ndim == 4 else multiply
    with np.errstate(invalid="ignore"):
        assert_product(compiled.outputs[0], function, x, weights, tolerance=tolerance)
    return compiled


def is_shortcut(compiled):
    if compiled.outputs[0].ndim == 4:
        return compiled.fired["convolve_by_winograd"] == 1
    return compiled.fired["multiply_in_pairs"] == targets.current().has_fma


# The shapes of data and weights that reach each shortcut.
SHAPES = {
    "paired": ((50, 200), (130, 200)),
    "paired, in K blocks": ((19, 769), (128, 769)),
    "Winograd in blocks": ((1, 44, 29, 30), (40, 44, 3, 3)),
    "Winograd": ((2, 67, 14, 15), (72, 67, 3, 3)),
    "Winograd, small tiles": ((1, 400, 8, 7), (128, 400, 3, 3)),
}
every_shortcut = pytest.mark.parametrize("data, weights", SHAPES.values(), ids=SHAPES)


@pytest.mark.parametrize("kind", WEIGHTS)
@every_shortcut
def test_data_and_weights_at_the_edge_of_the_guards(data, weights, kind):
    random = np.random.default_rng([*data, list(WEIGHTS).index(kind)])
    weights = np.float32(WEIGHTS[kind](random, weights))
    session = onnxjit.InferenceSession(layer(np.zeros(data), weights)[0])
    for draw in DATA.values():
        x = np.float32(draw(random, data))
        [got] = session.run(None, {"x0": x})
        assert_product(got, convolve if x.ndim == 4 else multiply, x, weights)


@every_shortcut
@pytest.mark.parametrize("marker", [1.7e9, 1e20, -3e38, np.inf, np.nan])
def test_an_extreme_value_reaches_only_its_own_results(target, data, weights, marker):
    x, weights = normal(*data), normal(*weights) / 64
    x[(0, 3, *(2,) * (x.ndim - 2))] = marker
    weights[:2, 3] = 0 if x.ndim == 2 else weights[:2, 3]
    assert is_shortcut(check(x, weights))


@every_shortcut
def test_a_huge_feature_whose_weights_are_zero(data, weights):
    x, weights = normal(*data), normal(*weights)
    x[:, 5], weights[:, 5], weights[7] = 1.7e9, 0, 0
    assert is_shortcut(check(x, weights))


@every_shortcut
@pytest.mark.parametrize("reach", [1, 1000])
def test_whole_numbers_are_exact(data, weights, reach):
    random = np.random.default_rng(reach)
    check(random.integers(-3, 4, data), random.integers(-reach, reach + 1, weights), tolerance=0)


@every_shortcut
def test_one_hot_data_pick_their_weights(target, data, weights):
    x = np.zeros(data)
    x[(slice(None), 7, *(slice(None, None, 3),) * (len(data) - 2))] = 1
    assert is_shortcut(check(x, normal(*weights), tolerance=0))


@pytest.mark.parametrize("draw", [np.ones, lambda shape: normal(*shape)], ids=["ones", "normal"])
def test_a_hole_in_a_mask_stays_zero(target, draw):
    mask = np.ones((1, 64, 48, 48))
    mask[..., 9:31, 14:43] = 0
    [got] = check(mask, draw((64, 64, 3, 3))).outputs
    assert (got == 0).all(axis=1).sum() == 20 * 27


def test_probabilities_times_a_selection_stay_positive():
    x = np.exp(normal(40, 256) * 12)
    check(x / x.sum(axis=1, keepdims=True), normal(128, 256) > 1)


def test_operands_of_any_size_are_paired(target):
    """Rows, columns and features all differ in size by many powers of two."""
    random = np.random.default_rng(0)
    features = np.exp2(random.uniform(-8, 8, 300))
    x = normal(23, 300) * np.exp2(random.uniform(-30, 30, (23, 1))) / features
    weights = normal(130, 300) * np.exp2(random.uniform(-40, 0, (130, 1))) * features
    assert is_shortcut(check(x, weights, tolerance=1e-6))


def test_a_row_depends_on_no_other(target):
    weights, clean = normal(128, 400), normal(12, 400)
    x = clean.copy()
    x[1, 0], x[2, 1], x[3, 2:], x[4] = np.inf, np.nan, 0, 0
    [got], [alone] = check(x, weights).outputs, run(clean, weights).outputs
    assert not got[4].any() and not np.signbit(got[4]).any()
    np.testing.assert_array_equal(np.delete(got, range(1, 5), 0), np.delete(alone, range(1, 5), 0))


@every_shortcut
def test_ordinary_data_do_not_fall_back(data, weights, monkeypatch):
    """Whatever falls back is made NaN."""
    scale_row = paired._scale_row

    def spoil_tile(output, *_):
        with output.phase.repeat(output.side**2 * output.width) as offset:
            output.results[offset] = math.nan

    def spoil_row(phase, row, *others):
        scale_row(phase, row, *others)
        with phase.if_then(row[-paired.RowField.IS_PAIRED].equals(0)):
            row[-paired.RowField.SCALE] = math.nan

    monkeypatch.setattr(winograd_kernels._OutputTransform, "_convolve_directly", spoil_tile)
    monkeypatch.setattr(paired, "_scale_row", spoil_row)
    compiled, x = run(np.zeros(data), normal(*weights)), normal(*data)
    assert is_shortcut(compiled) and not compiled.outputs[0].any()
    for feed, share in [(x, 0), (np.maximum(x, 0), 0.02)]:
        assert np.isnan(compiled.session.run(None, {"x0": feed})[0]).mean() <= share
    assert np.isnan(compiled.session.run(None, {"x0": x * (x > 3)})[0]).any()


@pytest.mark.parametrize(
    "op, data, weights, attributes",
    [
        ("MatMul", (9, 5000), (5000, 40), {}),
        ("MatMul", (9, 1200), (1200, 7), {}),
        ("MatMul", (1, 50_000), (50_000, 1), {}),
        ("Conv", (1, 512, 7, 7), (8, 512, 7, 7), {}),
        ("Conv", (1, 16, 3010), (16, 1, 3003), {"group": 16}),
        ("Conv", (1, 16, 51, 60), (16, 1, 51, 51), {"group": 16}),
    ],
)
def test_a_long_sum_of_equal_terms_does_not_drift(target, op, data, weights, attributes):
    ones = np.ones(data, np.float32), np.ones(weights, np.float32)
    session = onnxjit.InferenceSession(node_model(op, *ones, constants=[1], **attributes)[0])
    terms = weights[0] if op == "MatMul" else math.prod(weights[1:])
    for value in np.random.default_rng(0).random(20, np.float32):
        [got] = session.run(None, {"x0": ones[0] * value})
        np.testing.assert_allclose(got, terms * float(value), rtol=1e-5)


@pytest.mark.parametrize("bits", [4, 8])
def test_block_weights_take_data_of_any_size(target, bits):
    random = np.random.default_rng(bits)
    values = random.integers(0, 1 << bits, (40, 2, 64), np.uint8)
    scales = np.float32(random.uniform(0.02, 0.1, (40, 2)) / (1 << bits))
    packed = values if bits == 8 else values[..., ::2] | values[..., 1::2] << 4
    weights = (values - 2.0 ** (bits - 1)) * scales[..., None]
    x = normal(5, 128)
    x[0, 3], x[1, :8], x[2, 9], x[3], x[4, 1:] = -3.4e38, 3.4e38, 1.7e9, x[3] * 1e-33, 0
    options = {"K": 128, "N": 40, "bits": bits, "block_size": 64, "domain": "com.microsoft"}
    got = run_op("MatMulNBits", x, packed, scales, constants=[1, 2], **options)
    assert_product(got, multiply, x, weights.reshape(40, 128))

"""Each algorithm for GEMMs and convolutions, against float64 or ONNX Runtime."""

import ml_dtypes
import numpy as np
import pytest

from onnxjit.codegen.isa import target as targets
from onnxjit.codegen.isa.gemm_tuning import GemmTuning
from tests.compilation import compile_and_run, normal
from tests.support import assert_product, node_model, parse


def matmul(weights):
    return parse(f"g (float[N, {len(weights)}] x) => (float[] y) {{ y = MatMul(x, w) }}", w=weights)


@pytest.mark.parametrize("threads", [1, 3])
def test_every_cut_of_m_and_k(target, threads):
    weights = normal(700, 70)
    feeds = [{"x": normal(rows, 700)} for rows in (0, 1, 2, 5, 7, 13, 19, 50, 97, 217, 500)]
    compiled = compile_and_run(matmul(weights), *feeds, intra_op_num_threads=threads)
    assert compiled.kernels == {"gemm": 1}


def test_a_k_that_is_known_only_at_run_time(target):
    model, _ = node_model("MatMul", normal(1, 1), normal(1, 1), dynamic=True)
    feeds = [{"x0": normal(9, n), "x1": normal(n, 70)} for n in (0, 1, 95, 96, 97, 700, 2500)]
    compile_and_run(model, *feeds)


@pytest.mark.parametrize("side, pads", [(7, [1, 1, 1, 1]), (30, [0, 1, 2, 0])])
def test_winograd_spreads_no_special_value(target, side, pads):
    clean = normal(2, 72, side, side + 1)
    x = clean.copy()
    x[0, 3, 0, 0], x[1, 70, 4, 5] = np.nan, np.inf
    model, _ = node_model("Conv", x, normal(67, 72, 3, 3), constants=[1], pads=pads)
    compiled = compile_and_run(model, {"x0": clean}, {"x0": x})
    assert compiled.fired["convolve_by_winograd"] == 1


BFLOAT16_CASES = {
    "MatMul": ("MatMul", (3, 11, 301), (301, 70), {}),
    "Conv": ("Conv", (2, 3, 19, 19), (20, 3, 5, 5), {"pads": [2, 1, 0, 2], "strides": [2, 2]}),
    "grouped Conv": ("Conv", (1, 18, 40), (12, 9, 3), {"group": 2}),
    "Winograd": ("Conv", (1, 96, 20, 20), (96, 96, 3, 3), {"pads": [1, 1, 1, 1]}),
}


@pytest.mark.parametrize("name", BFLOAT16_CASES)
def test_bfloat16_is_used_only_when_asked_for(name):
    op, left, right, attributes = BFLOAT16_CASES[name]
    model, feed = node_model(op, normal(*left), normal(*right), constants=[1], **attributes)
    [exact] = compile_and_run(model, feed).outputs
    [rounded] = compile_and_run(model, feed, tolerance=1e-2, precision="bfloat16").outputs
    assert (abs(rounded - exact).max() > 1e-3) == ("avx512bf16" in targets.current().features)


@pytest.mark.usefixtures("target")
@pytest.mark.parametrize("narrow", [np.float16, ml_dtypes.bfloat16])
def test_weights_that_fit_16_bits_lose_nothing(narrow):
    weights = normal(500, 140).astype(narrow).astype(np.float32)
    feeds = [{"x": normal(rows, 500)} for rows in (1, 7, 30)]
    feeds[1]["x"][3, 3] = np.inf
    session = compile_and_run(matmul(weights), *feeds).session
    for feed in feeds:
        [got] = session.run(None, feed)
        assert_product(got, np.matmul, feed["x"], weights, tolerance=5e-7)


@pytest.mark.parametrize("group, channels, stride", [(2, 6, 1), (4, 40, 2), (8, 32, 1)])
def test_narrow_groups_keep_to_themselves(target, group, channels, stride):
    x, weights = normal(2, channels, 9, 11), normal(channels, group, 3, 3)
    x[0, 0, 4, 4] = np.inf
    attributes = {"group": channels // group, "strides": [stride] * 2, "pads": [1, 1, 1, 1]}
    compile_and_run(*node_model("Conv", x, weights, constants=[1], **attributes))


def test_winograd_in_blocks_takes_any_image(target):
    text = "g (float[N, 40, H, W] x) => (float[] y) { y = Conv<pads = [1, 1, 1, 1]>(x, w) }"
    feeds = [{"x": normal(n, 40, h, w)} for n, h, w in [(1, 1, 1), (2, 13, 6), (1, 45, 70)]]
    compiled = compile_and_run(parse(text, w=normal(75, 40, 3, 3)), *feeds, intra_op_num_threads=2)
    assert compiled.kernels["winograd"] == 1


@pytest.mark.parametrize("taps, stride, gap", [(17, 1, 1), (75, 2, 1), (24, 1, 3), (20, 1, 17)])
def test_long_depthwise_filters(target, taps, stride, gap):
    attributes = f"group = 20, strides = [{stride}], dilations = [{gap}], pads = [{taps * gap}, 1]"
    text = f"g (float[2, 20, T] x) => (float[] y) {{ y = Conv<{attributes}>(x, w) }}"
    feeds = [{"x": normal(2, 20, length)} for length in (1, 6, 100)]
    compiled = compile_and_run(parse(text, w=normal(20, 1, taps)), *feeds, intra_op_num_threads=2)
    assert compiled.kernels["depthwise"] == 1


@pytest.mark.parametrize(
    "size, taps, attributes",
    [
        ((37, 41), (3, 3), {"dilations": [2, 3], "pads": [2, 0, 1, 3]}),
        ((5, 28, 27), (3, 3, 3), {"strides": [2, 1, 1], "pads": [1, 1, 0, 1, 1, 2]}),
        ((5, 12, 16), (2, 3, 3), {"dilations": [2, 1, 1], "pads": [0, 1, 1, 0, 1, 1]}),
    ],
)
def test_dilated_and_3d_convolutions_regroup(size, taps, attributes):
    x = normal(2, 96, *size)
    x[1, 5, 2, 2] = np.inf
    model, feed = node_model("Conv", x, normal(80, 96, *taps), constants=[1], **attributes)
    assert compile_and_run(model, feed).fired["regroup_for_winograd"] == 1


def test_other_caches_and_tile_limits_give_the_same_results(monkeypatch):
    gemm = GemmTuning(max_tile_rows=3, block_rows=10, min_winograd_block_tiles=2)
    tuned = targets.current().tuned(
        l1_bytes=4 << 10, l2_bytes=64 << 10, cache_line_bytes=128, gemm=gemm
    )
    monkeypatch.setattr(targets, "current", lambda: tuned)
    compile_and_run(matmul(normal(300, 70)), {"x": normal(1, 300)}, {"x": normal(47, 300)})
    x, weights = normal(1, 40, 30, 31), normal(48, 40, 3, 3)
    compiled = compile_and_run(*node_model("Conv", x, weights, constants=[1]))
    assert compiled.kernels["winograd"] == 1

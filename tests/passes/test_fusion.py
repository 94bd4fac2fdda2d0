"""Which patterns are recognised, and how many kernels they become."""

import numpy as np
import pytest

import onnxjit
from tests.compilation import compile_and_run, normal
from tests.passes.encoders import EXPORTERS, LAYERS, encoder, feed
from tests.support import assert_close, parse, run_onnxruntime


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_a_transformer_fuses_alike_at_every_opset(exporter):
    inputs = feed(2, 9)
    [expected] = run_onnxruntime(encoder(exporter, 17), inputs)
    for opset in (17, 21, 29):
        compiled = compile_and_run(encoder(exporter, opset), inputs, tolerance=None)
        assert_close(compiled.outputs[0], expected)
        # The one plain loop makes the mask. Biases, GELU and residuals have no kernel of their own.
        assert compiled.kernels == {
            "gemm": 6 * LAYERS,
            "attention": LAYERS,
            "normalize": 2 * LAYERS,
            "loops": 1,
        }
        assert compiled.fired["recognize_gelu"] == LAYERS


def test_one_compilation_serves_all_batch_sizes_and_lengths():
    model, sizes = encoder("torchscript", 17), np.random.default_rng(0).integers(1, 90, (12, 2))
    feeds = [feed(batch % 5 + 1, length) for batch, length in [(0, 1), *sizes.tolist()]]
    assert compile_and_run(model, *feeds).session.compilation_count == 1


def test_element_wise_operators_views_and_a_reduction_make_one_kernel():
    model = parse(
        """g (float[N, 40] x, float[40, N] w) => (float[] y) {
            t = Transpose(w)  a = Mul(x, t)  b = Tanh(a)  c = ReduceSum<keepdims = 0>(b, axes)
            y = Sqrt(c)
        }""",
        axes=[1],
    )
    inputs = {"x": abs(normal(7, 40)), "w": abs(normal(40, 7))}
    assert compile_and_run(model, inputs).kernels == {"reduce": 1}


@pytest.mark.parametrize(
    "rule, body",
    [
        ("recognize_gelu", "a = Mul(x, h) b = Erf(a) c = Add(b, one) d = Mul(x, c) y = Mul(d, h)"),
        ("recognize_softmax", "e = Exp(x)  s = ReduceSum(e, last)  y = Div(e, s)"),
        (
            "recognize_attention",
            "t = Transpose(x)  s = MatMul(x, t)  p = Softmax<axis = 0>(s)  y = MatMul(p, x)",
        ),
    ],
)
def test_a_near_miss_is_declined(rule, body):
    constants = {"h": np.float32(0.5), "one": np.float32(1), "last": [-1]}
    model = parse(f"g (float[6, 8] x) => (float[] y) {{ {body} }}", **constants)
    compiled = compile_and_run(model, {"x": normal(6, 8)})
    assert (compiled.fired[rule], compiled.declined[rule]) == (0, 1)


@pytest.mark.parametrize("outputs, is_pushed_down", [("", True), (", float[] b", False)])
def test_only_the_token_that_is_read_is_computed(outputs, is_pushed_down):
    model = parse(
        f"""g (float[B, S, 16] x) => (float[] y{outputs}) {{
            a = MatMul(x, w)  b = LayerNormalization(a, gain)  y = Gather<axis = 1>(b, last)
        }}""",
        w=normal(16, 24),
        gain=normal(24),
        last=np.int64(-1),
    )
    compiled = compile_and_run(model, {"x": normal(1, 1, 16)}, {"x": normal(3, 5, 16)})
    assert bool(compiled.fired["push_slices_down"]) == is_pushed_down


def test_every_stage_is_dumped(tmp_path, monkeypatch):
    monkeypatch.setenv("ONNXJIT_DUMP", str(tmp_path))
    onnxjit.InferenceSession(encoder("dynamo", 21))
    [folder] = (path.parent for path in tmp_path.glob("*/rewrites.txt"))
    stages = ["1-traced.txt", "2-rewritten.txt", "3-lowered.txt", "4-kernels.txt"]
    has_attention = [" attention" in (folder / stage).read_text() for stage in stages]
    assert has_attention == [False, True, True, True]
    assert "define" in next(folder.glob("attention*.ll")).read_text()
    assert "ret" in next(folder.glob("attention*.s")).read_text()


def test_a_pad_joins_its_convolution():
    model = parse(
        "g (float[N, 4, H, W] x) => (float[] y) { p = Pad(x, pads)  y = Conv<group = 4>(p, w) }",
        pads=[0, 0, 0, 1, 0, 0, 2, 0],
        w=normal(4, 1, 3, 3),
    )
    compiled = compile_and_run(model, {"x": normal(1, 4, 1, 2)}, {"x": normal(2, 4, 9, 8)})
    assert compiled.fired["pad_in_convolution"] == 1


def test_attention_that_merges_batch_and_heads_for_a_while():
    model = parse(
        """g (float[6, 5, 8] x, bool[2, 1, 5, 5] mask) => (float[] y) {
            t = Transpose<perm = [0, 2, 1]>(x)  s = MatMul(x, t)  h = Mul(s, half)
            r = Reshape(h, apart)  m = Where(mask, r, half)  p = Softmax(m)
            q = Reshape(p, merged)  y = MatMul(q, x)
        }""",
        half=np.float32(0.5),
        apart=[2, 3, 5, 5],
        merged=[6, 5, 5],
    )
    inputs = {"x": normal(6, 5, 8), "mask": normal(2, 1, 5, 5) > 0}
    assert compile_and_run(model, inputs).kernels["attention"] == 1


@pytest.mark.parametrize(
    "steps, is_exact",
    [
        ("a = Div(f, three)  b = Ceil(a)  g = Mul(b, three)", True),
        ("a = Mul(f, half)  b = Add(a, half)  g = Sub(b, three)", True),
        ("a = Div(f, three)  g = Floor(a)", True),
        ("a = Div(f, three)  g = Mul(a, three)", False),
        ("g = Mul(f, tenth)", False),
    ],
)
def test_exact_float_arithmetic_on_sizes_does_not_end_a_region(steps, is_exact):
    model = parse(
        f"""g (float[N] x) => (float[] y) {{
            s = Shape(x)  f = Cast<to = 1>(s)  {steps}  n = Cast<to = 7>(g)  y = Tile(x, n)
        }}""",
        **{name: np.float32(n) for name, n in {"three": 3, "half": 0.5, "tenth": 0.1}.items()},
    )
    session = compile_and_run(model, *({"x": normal(n)} for n in range(10, 62))).session
    assert (session.compilation_count == 1) == is_exact


@pytest.mark.parametrize("op", ["AveragePool", "MaxPool"])
def test_a_pool_far_larger_than_its_image(op):
    text = f"y = {op}<kernel_shape = [900, 900], strides = [900, 900], ceil_mode = 1>(x)"
    model, x = parse(f"g (float[1, 3, H, 7] x) => (float[] y) {{ {text} }}"), normal(1, 3, 5, 7)
    [got] = compile_and_run(model, {"x": x}, tolerance=None).outputs
    assert_close(got, (np.max if op == "MaxPool" else np.mean)(x, (2, 3), keepdims=True))

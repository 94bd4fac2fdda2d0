"""Decomposed layers in 16-bit floats become the kernels that they do in float32."""

import ml_dtypes
import numpy as np
import pytest
from scipy import special

import onnxjit
from tests.support import parse

NUMBERS = {"half": 0.5, "one": 1, "two": 2, "root": 2**0.5, "epsilon": 1e-5}
LAYERS = {
    "gelu": (
        "a = Div (s, root)  b = Erf (a)  c = Add (b, one)  d = Mul (s, c)  y = Mul (d, half)",
        lambda s: s * special.ndtr(s),
    ),
    "normalize": (
        """a = ReduceMean <axes = [-1]> (s)  b = Sub (s, a)  c = Pow (b, two)
        d = ReduceMean <axes = [-1]> (c)  e = Add (d, epsilon)  f = Sqrt (e)  y = Div (b, f)""",
        lambda s: (s - s.mean(-1, keepdims=True)) / np.sqrt(s.var(-1, keepdims=True) + 1e-5),
    ),
    "softmax": (
        """a = ReduceMax <axes = [-1]> (s)  b = Sub (s, a)  c = Exp (b)
        d = ReduceSum (c, last)  y = Div (c, d)""",
        lambda s: special.softmax(s, -1),
    ),
}


@pytest.mark.parametrize("name, dtype", [("float16", np.float16), ("bfloat16", ml_dtypes.bfloat16)])
@pytest.mark.parametrize("layer", LAYERS)
def test_only_the_operand_and_the_result_are_rounded(layer, name, dtype):
    nodes, exact = LAYERS[layer]
    text = f"g ({name}[n, 50] x, {name}[n, 50] skip) => (y) {{ s = Add (x, skip)  {nodes} }}"
    constants = {key: dtype(value) for key, value in NUMBERS.items()}
    model = parse(text, 17, last=np.int64([-1]), **constants)
    x, skip = np.random.default_rng(0).normal(size=(2, 40, 50)).astype(dtype)
    [y] = onnxjit.InferenceSession(model).run(None, {"x": x, "skip": skip})
    # Rounding after every step changes over a third of these.
    assert (y != exact((x + skip).astype(np.float64)).astype(dtype)).mean() < 0.02


@pytest.mark.parametrize("name, dtype", [("float16", np.float16), ("bfloat16", ml_dtypes.bfloat16)])
def test_a_factor_next_to_a_half_is_not_taken_for_gelu(name, dtype):
    factor = np.nextafter(dtype(0.5), dtype(1))
    constants = {"half": factor, "one": dtype(1), "root": dtype(2**0.5)}
    model = parse(f"g ({name}[2] s) => (y) {{ {LAYERS['gelu'][0]} }}", 17, **constants)
    [y] = onnxjit.InferenceSession(model).run(None, {"s": np.array([8, 16], dtype)})
    assert y.tolist() == [16 * float(factor), 32 * float(factor)]

"""The loop that runs early layers image by image."""

import numpy as np
import pytest

import onnxjit
from tests.compilation import compile_and_run, normal
from tests.support import parse

WEIGHTS = {
    "first": normal(16, 3, 3, 3) / 5,
    "each": normal(16, 1, 3, 3) / 3,
    "gate": normal(16, 16, 1, 1) / 4,
    "heavy": normal(1200, 16, 4, 4) / 16,
    "half": np.float32(0.5),
    "zero": [0],
}
PADS = "pads = [1, 1, 1, 1]"
START = f"""s = Mul(x, half)  a = Conv<{PADS}>(s, first)  b = Relu(a)
    c = Conv<group = 16, {PADS}>(b, each)"""
# What follows the first two convolutions, and how many loops there are in all.
NETWORKS = {
    "a residual, then heavy weights": ("d = Add(b, c)  y = Conv<strides = [16, 16]>(d, heavy)", 1),
    "squeeze and excite": ("m = GlobalAveragePool(c)  g = Conv(m, gate)  y = Mul(c, g)", 1),
    "results that leave the loop together": (
        "p = MaxPool<kernel_shape = [2, 2]>(b)  q = Flatten(p)  r = Flatten(c) "
        "t = Concat<axis = 1>(q, r)  y = Softmax<axis = 0>(t)",
        1,
    ),
    "images that meet between two loops": (
        "m = ReduceMean(c, zero)  d = Sub(c, m)  e = Conv(d, gate) "
        "f = Add(e, b)  y = Conv(f, gate)",
        2,
    ),
}


def network(body, batch="N", inputs="", **constants):
    text = f"g (float[{batch}, 3, 56, 56] x{inputs}) => (float[] y) {{ {START} {body} }}"
    return parse(text, **WEIGHTS, **constants)


@pytest.mark.parametrize("name", NETWORKS)
def test_any_batch_matches_on_one_compilation(name):
    body, loops = NETWORKS[name]
    feeds = [{"x": normal(batch, 3, 56, 56)} for batch in (1, 2, 5)]
    compiled = compile_and_run(network(body), *feeds, intra_op_num_threads=2)
    assert (compiled.fired["tile_by_sample"], compiled.session.compilation_count) == (loops, 1)


def test_a_fixed_batch_with_a_constant_for_each_image():
    model = network("y = Add(c, own)", batch=3, own=normal(3, 16, 1, 1))
    compiled = compile_and_run(model, {"x": normal(3, 3, 56, 56)}, intra_op_num_threads=3)
    assert compiled.fired["tile_by_sample"] == 1


def test_a_failed_check_inside_the_loop_names_its_node():
    model = network("[lookup] y = GatherElements<axis = 1>(c, i)", inputs=", int64[N, 1, 56, 56] i")
    good = {"x": normal(4, 3, 56, 56), "i": np.full((4, 1, 56, 56), 15)}
    session = compile_and_run(model, good, intra_op_num_threads=2).session
    for image in range(4):
        bad = good | {"i": good["i"] + (np.arange(4) == image).reshape(4, 1, 1, 1)}
        with pytest.raises(onnxjit.InvalidArgument, match=r"lookup.*16"):
            session.run(None, bad)

"""What random graphs have found, in its smallest form. Each runs under guard pages too."""

import numpy as np
import pytest

from tests.differential import trial
from tests.differential.builds import Build
from tests.differential.case import Case
from tests.support import parse

f32, i8 = np.float32, np.int8
random = np.random.default_rng(0)


def normal(*shape, dtype=f32):
    return random.standard_normal(shape).astype(dtype)


def codes(*shape):
    return random.integers(-128, 128, shape, i8)


# The graph, its constants, then its feed.
FAULTS = {
    "one narrowed lane was stored at its old width": (
        "(float[3, 5] x) => (int8[3, 17] y) { p = MatMul(x, w) y = QuantizeLinear(p, s, z) }",
        {"w": np.eye(5, 17, dtype=f32), "s": f32(0.25), "z": i8(3)},
        {"x": normal(3, 5)},
    ),
    "one narrowed lane of a plain loop": (
        "(int64[17] x) => (int32[17] y, int8[17] z) { y = Cast<to=6>(x) z = Cast<to=3>(x) }",
        {},
        {"x": np.arange(17)},
    ),
    "a lane that does not exist chose the address of a shared read": (
        """(int8[2, 4, 1, 3] x) => (float[] y) {
            a = DequantizeLinear(x, s, z)  b = DequantizeLinear<axis=0>(w, ws, wz)
            c = Conv(a, b)  y = Conv<pads=[1, 1, 1, 1]>(c, v)
        }""",
        {"s": f32(0.5), "z": i8(-10), "w": codes(3, 4, 1, 1), "wz": codes(3)}
        | {"ws": f32([1, 2, 4]), "v": normal(2, 3, 3, 3)},
        {"x": codes(2, 4, 1, 3)},
    ),
    "a kernel wrote into a constant": (
        "(float[5, 2] x, int64[2] n) => (float[] y) { y = ReverseSequence(x, n) }",
        {},
        {"x": normal(5, 2), "n": np.array([4, 2])},
    ),
    "a default had more digits than an attribute can hold": (
        "(double[1, 2, 3] x) => (double[] y) { y = InstanceNormalization(x, s, s) }",
        {"s": np.ones(2)},
        {"x": normal(1, 2, 3, dtype=float) / 100},
    ),
    "a rewrite's guard was lost, so a plan for no columns served all": (
        "(float[2, 3] x, float[3, n] w, float[k] a, float[8] b) => (float[] y, float[] z) {"
        "y = MatMul(x, w)  z = Add(a, b) }",
        {},
        *({"x": normal(2, 3), "w": normal(3, n), "a": normal(8), "b": normal(8)} for n in (0, 5)),
    ),
    "merged loops brought back a division that their extents had removed": (
        """(float[n, 1, 10, m] x) => (float[] y) {
            a = Transpose<perm=[0, 1, 3, 2]>(x)  b = SpaceToDepth<blocksize=2>(a)
            y = Transpose<perm=[0, 3, 2, 1]>(b)
        }""",
        {},
        {"x": normal(2, 1, 10, 4)},
    ),
    "a sum of 384 equal terms drifted": (
        "(float[384, 32] x) => (float[] y) { y = ReduceSum(x, axis) }",
        {"axis": np.array([0])},
        {"x": np.tile(np.linspace(1, 2, 32, dtype=f32), (384, 1))},
    ),
    "a target size of 1 had no guard, so Expand never grew": (
        "(float[n, 2] x, float[m, 2] like) => (float[] y) { s = Shape(like) y = Expand(x, s) }",
        {},
        *({"x": normal(n, 2), "like": normal(m, 2)} for n, m in ((1, 1), (1, 3), (4, 1), (1, 5))),
    ),
    "the same for a target that is fed": (
        "(float[n] x, int64[1] s) => (float[] y) { y = Expand(x, s) }",
        {},
        *({"x": normal(n), "s": np.array([m])} for n, m in ((4, 1), (1, 3), (1, 1), (1, 5))),
    ),
    "an infinite scale was applied to the sum": (
        """(int8[1, 2] x) => (float[] y) {
            a = DequantizeLinear(x, s)  b = DequantizeLinear(w, one)  y = MatMul(a, b)
        }""",
        {"s": f32(np.inf), "one": f32(1), "w": i8([[1], [2]])},
        {"x": i8([[1, -1]])},
    ),
}


@pytest.mark.parametrize("optimized", [True, False])
@pytest.mark.parametrize("name", FAULTS)
def test_found_fault(name, optimized):
    text, constants, *feeds = FAULTS[name]
    case = Case(parse(f"m {text}", **constants), feeds)
    assert trial.fault(case, Build(optimized=optimized, guarded=True)) is None

"""Inputs that keep changing stop costing compilations, and steady ones keep their own code."""

import itertools
import math

import numpy as np
import pytest

import onnxjit
from onnxjit.api.config import IN_CHILD
from onnxjit.engine import jit
from onnxjit.runtime.workspace import Workspace
from tests.support import assert_close, node_model, parse

CALLS = 200


@pytest.fixture
def random():
    return np.random.default_rng(0)


def image(random, low=4, high=20, channels=2):
    return random.standard_normal((1, channels, *random.integers(low, high, 2)), np.float32)


def scales(random, count):
    """ONNX Runtime ignores scales that leave the shape as it is, so none is just above 1."""
    drawn = random.uniform(0.3, 2.7, count)
    return np.float32(drawn + 0.3 * (drawn > 1))


def settled(model, feeds, *, most=4, twin=None, tolerance=1e-5):
    """Compare every call with ONNX Runtime on the model or its twin, and bound the compilations."""
    import onnxruntime

    session = onnxjit.InferenceSession(model)
    peer = onnxruntime.InferenceSession((twin or model).SerializeToString())
    for feed in feeds:
        for got, expected in zip(session.run(None, feed), peer.run(None, feed), strict=True):
            assert_close(got, expected, tolerance)
    assert session.compilation_count <= most
    return session


def scaling(op_type="Resize", opset=21, **attributes):
    operands = [np.ones((1, 2, 1, 1), np.float32), *[None] * (opset > 10), np.ones(4, np.float32)]
    model, feed = node_model(op_type, *operands, opset=opset, dynamic=True, **attributes)
    return model, lambda x, *given: dict(zip(feed, (x, np.float32([1, 1, *given])), strict=True))


@pytest.mark.parametrize(
    "attributes",
    [
        {"mode": "linear"},
        {"mode": "cubic", "coordinate_transformation_mode": "asymmetric"},
        {"mode": "linear", "antialias": 1},
        {"mode": "linear", "coordinate_transformation_mode": "pytorch_half_pixel"},
        {"mode": "linear", "coordinate_transformation_mode": "align_corners"},
        {"mode": "linear", "opset": 10},
    ],
)
def test_random_scales(random, attributes):
    model, feed = scaling(**attributes)
    feeds = (feed(image(random), *scales(random, 2)) for _ in range(CALLS))
    settled(model, feeds, tolerance=1e-4)


@pytest.mark.parametrize(
    "attributes",
    [
        {},
        {"coordinate_transformation_mode": "tf_half_pixel_for_nn"},
        {"opset": 10},
        {"op_type": "Upsample", "opset": 9},
    ],
)
def test_random_scales_to_the_nearest(random, attributes):
    # Powers of two, since ONNX Runtime's floats would break ties at random. They include 1.
    lowest = 0 if "op_type" in attributes else -2
    model, feed = scaling(**attributes)
    feeds = (feed(image(random), *2.0 ** random.integers(lowest, 3, 2)) for _ in range(CALLS))
    settled(model, feeds)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_general_code_gives_what_special_code_does(random, mode):
    model, feed = scaling(mode=mode)
    session = onnxjit.InferenceSession(model)
    for _ in range(4):
        session.run(None, feed(image(random), *random.uniform(0.3, 3, 2)))
    x = random.standard_normal((1, 2, 10, 10), np.float32)
    x[0, 0, 3, 4], x[0, 1, 9, 0] = np.inf, np.nan
    count = session.compilation_count
    assert session.run(None, feed(x, 1, 1))[0].tobytes() == x.tobytes()
    assert session.run(None, feed(x, 0.7, 0.01))[0].shape == (1, 2, 7, 0)
    for pair in ((0.7, 1), (1, 2)):
        [special] = onnxjit.InferenceSession(model).run(None, feed(x, *pair))
        assert_close(session.run(None, feed(x, *pair))[0], special)
    assert session.compilation_count <= count + 1  # The empty result.


@pytest.mark.parametrize("scale", [0, -1.5, np.nan, np.inf, 1e9, 1e30])
def test_general_code_refuses_a_bad_scale(random, scale):
    model, feed = scaling()
    session = onnxjit.InferenceSession(model)
    for good in (1.5, 2.5, 3.5):
        session.run(None, feed(image(random), good, good))
    with pytest.raises(onnxjit.InvalidArgument, match=r"Resize.*positive"):
        session.run(None, feed(image(random), 2, scale))


def test_a_steady_case_keeps_its_own_plan(random, monkeypatch):
    model, feed = scaling()
    session, served, call = onnxjit.InferenceSession(model), [], Workspace.call

    def noting(workspace, linked, arrays):
        results = call(workspace, linked, arrays)
        served.extend([linked] * (results is not None))
        return results

    monkeypatch.setattr(Workspace, "call", noting)
    for scale in (2, 1.1, 1.2, 1.3, 1.4, 2):
        session.run(None, feed(image(random), scale, scale))
    assert served[-1] is served[0]
    assert served[-2] is served[2] is not served[0]


def test_scales_that_are_joined_from_a_fed_number(random):
    model = parse(
        """g (float[1, 2, h, w] x, float[1] scale) => (float[] y) {
            scales = Concat<axis = 0>(ones, scale, scale)
            y = Resize<mode = "linear">(x, , scales) }""",
        ones=np.float32([1, 1]),
    )
    feeds = ({"x": image(random), "scale": scales(random, 1)} for _ in range(CALLS))
    settled(model, feeds, tolerance=1e-4)


@pytest.mark.parametrize("policy", ["stretch", "not_larger", "not_smaller"])
def test_random_sizes(random, policy):
    model = parse(f"""g (float[1, 2, h, w] x, int64[2] sizes) => (float[] y) {{
        y = Resize<mode = "linear", axes = [2, 3], keep_aspect_ratio_policy = "{policy}">
            (x, , , sizes) }}""")
    feeds = [{"x": image(random, 5, 9), "sizes": random.integers(5, 9, 2)} for _ in range(CALLS)]
    session = onnxjit.InferenceSession(model)
    for call, feed in enumerate(feeds):
        [y] = session.run(None, feed)
        if call % 25 == 0:
            assert_close(y, onnxjit.InferenceSession(model).run(None, feed)[0])
    assert session.compilation_count <= 4
    if policy == "stretch":  # Otherwise ONNX Runtime rounds the sizes in float32.
        settled(model, feeds)


def test_random_crops(random):
    model = parse("""g (float[1, 2, h, w] x, float[8] roi, int64[4] sizes) => (float[] y) {
        y = Resize<mode = "linear", coordinate_transformation_mode = "tf_crop_and_resize">
            (x, roi, , sizes) }""")

    def feed():
        roi = [0, 0, *random.uniform(0, 0.4, 2), 1, 1, *random.uniform(0.5, 0.9, 2)]
        sizes = np.array([1, 2, *random.integers(1, 4, 2)])
        return {"x": image(random), "roi": np.float32(roi), "sizes": sizes}

    settled(model, (feed() for _ in range(CALLS)), tolerance=1e-4)


_TO_SIZES = """
    head{n} = Shape<end = 2>(big{n})  tail{n} = Shape<start = 2>(down{n})
    sizes{n} = Concat<axis = 0>(head{n}, tail{n})
    fitted{n} = Resize<mode = "linear">(big{n}, , , sizes{n})"""
# Older exporters divide the sizes.
_TO_SCALES = """
    from{n} = Shape(big{n})  to{n} = Shape(down{n})
    old{n} = Cast<to = 1>(from{n})  new{n} = Cast<to = 1>(to{n})  scales{n} = Div(new{n}, old{n})
    fitted{n} = Resize<mode = "linear">(big{n}, , scales{n})"""


def u_net(random, fitting):
    down = """c{n} = Conv<pads = [1, 1, 1, 1]>(down{n}, k)
        down{m} = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(c{n})"""
    up = f"big{{n}} = Resize(up{{m}}, , twice) {fitting} up{{n}} = Add(fitted{{n}}, c{{n}})"
    nodes = [
        *(down.format(n=n, m=n + 1) for n in range(4)),
        "up4 = Relu(down4)",
        *(up.format(n=n, m=n + 1) for n in reversed(range(4))),
    ]
    return parse(
        f"g (float[1, 2, h, w] down0) => (float[] up0) {{ {' '.join(nodes)} }}",
        k=random.standard_normal((2, 2, 3, 3), np.float32),
        twice=np.float32([1, 1, 2, 2]),
    )


def test_a_u_net_that_resizes_to_its_skip_connections(random):
    feeds = ({"down0": image(random, 16, 80)} for _ in range(CALLS))
    settled(u_net(random, _TO_SIZES), feeds, most=3)


def test_a_u_net_that_computes_its_scales(random):
    # ONNX Runtime's float32 scales would leave some sizes one short.
    model, twin = (u_net(np.random.default_rng(1), each) for each in (_TO_SCALES, _TO_SIZES))
    settled(model, ({"down0": image(random, 16, 80)} for _ in range(CALLS)), most=3, twin=twin)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.uint8, np.int64])
def test_random_depths(random, dtype):
    positions = np.array([0, 2, 5, 30])
    model, _ = node_model("OneHot", positions, dtype(1), np.float32([0, 1]), constants=[2])
    session = onnxjit.InferenceSession(model)
    for depth in [3.25, 3.5, 3.75, 3 - 1e-12, *random.uniform(1, 40, CALLS)]:
        [y] = session.run(None, {"x0": positions, "x1": np.array(dtype(depth))})
        assert_close(y, np.float32(positions[:, None] == np.arange(int(dtype(depth)))))
    assert session.compilation_count <= 4


def test_random_slices_and_pads(random):
    model = parse("""g (float[a, b] x, int64[2] from, int64[2] to, int64[2] step, int64[4] pads)
        => (float[] y) { p = Pad(x, pads) y = Slice(p, from, to, , step) }""")

    def feed():
        return {
            "x": image(random)[0, 0],
            "from": random.integers(-25, 25, 2),
            "to": random.integers(-25, 25, 2),
            "step": random.choice([-3, -1, 1, 2], 2),
            "pads": random.integers(-1, 3, 4),
        }

    settled(model, (feed() for _ in range(CALLS)))


def test_operands_that_broadcast_in_some_calls(random):
    model = parse("g (float[a, b] x, float[c, d] w) => (float[] y) { y = Add(x, w) }")

    def feed():
        full = random.integers(0, 20, 2)
        shapes = (np.where(random.random(2) < 0.5, 1, full) for _ in "xw")
        return dict(zip("xw", (random.standard_normal(s, np.float32) for s in shapes), strict=True))

    session = settled(model, (feed() for _ in range(CALLS)))
    with pytest.raises(onnxjit.Fail, match="do not broadcast"):
        session.run(None, {"x": np.ones((2, 3), np.float32), "w": np.ones((2, 2), np.float32)})


def test_sizes_of_one_name_that_differ(random):
    model = parse("g (float[n, n, n, n, n] x) => (float[] y) { y = Neg(x) }")
    shapes = random.integers(1, 4, (CALLS, 5))
    settled(model, ({"x": random.standard_normal(shape, np.float32)} for shape in shapes))


def test_huge_values_that_decide_a_branch(random):
    model = parse(
        """g (int64 time, float[3] x) => (float[3] y) { is_late = Greater(time, noon)
            y = If(is_late) <then_branch = t () => (float[3] a) { a = Neg(x) },
                             else_branch = e () => (float[3] b) { b = Abs(x) }> }""",
        noon=np.int64(1 << 41),
    )
    times = random.integers(1 << 40, 1 << 42, CALLS)
    x = np.float32([1, -2, 3])
    settled(model, ({"time": np.array(time), "x": x} for time in times), most=6)


def test_an_operator_that_needs_exact_values_moves_to_python(random):
    options = onnxjit.SessionOptions()

    @options.register_operator("com.microsoft", "Times")
    def times(x, factor):
        return x * factor.item()

    model = parse("""g (float[3] x, float k) => (float[3] y) {
        a = Abs(x) b = com.microsoft.Times(a, k) y = Neg(b) }""")
    session, x = onnxjit.InferenceSession(model, options), np.float32([1, -2, 3])
    for k in random.standard_normal(CALLS, np.float32):
        assert_close(session.run(None, {"x": x, "k": np.array(k)})[0], -abs(x) * k)
    # Three values, and then the nodes on either side.
    assert session.compilation_count == 5


def test_steps_that_vary_are_cut_apart():
    options, count = onnxjit.SessionOptions(), 6

    @options.register_operator("com.microsoft", "AddIfLong")
    def add_if_long(total, x, *, amount):
        return total + amount if x.shape[0] > 1 else total * 1

    nodes = (
        f"t{n + 1} = com.microsoft.AddIfLong<amount = {1 << n}>(t{n}, x{n})" for n in range(count)
    )
    inputs = ", ".join(f"float[n{n}] x{n}" for n in range(count))
    model = parse(f"g (int64 t0, {inputs}) => (int64 t{count}) {{ {' '.join(nodes)} }}")
    session = onnxjit.InferenceSession(model, options)
    for bits in range(1 << count):
        feed = {f"x{n}": np.ones(1 + (bits >> n & 1), np.float32) for n in range(count)}
        assert session.run(None, {"t0": np.array(0), **feed}) == [bits]
    # Four whole plans. Then a few for each step, against one for each of the 64 cases.
    assert session.compilation_count <= 4 + 3 * count


def test_a_step_in_python_is_not_traced_for_every_shape(random, monkeypatch):
    plans, plan = [], jit.Jit.plan
    monkeypatch.setattr(jit.Jit, "plan", lambda *x: plans.append(1) or plan(*x))
    model = parse("""g (float[a, b, c] x, int64[n] axes) => (float[] y) {
        y = ReduceSum(x, axes) }""")
    choices = itertools.cycle([[0], [1], [2], [0, 1], [1, 2], [0, 1, 2]])
    shapes = random.integers(2, 9, (CALLS, 3))
    feeds = (
        {"x": random.standard_normal(shape, np.float32), "axes": np.array(axes)}
        for shape, axes in zip(shapes, choices, strict=False)
    )
    settled(model, feeds)
    assert len(plans) <= 12


@pytest.mark.parametrize("in_child", [False, True])
def test_general_plans_come_back_from_the_cache(random, tmp_path, monkeypatch, in_child):
    monkeypatch.setenv("ONNXJIT_CACHE_DIR", str(tmp_path / "cache"))
    model, feed = scaling(mode="linear")
    (path := tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    options, counts = onnxjit.SessionOptions(), []
    options.add_session_config_entry(IN_CHILD, str(int(in_child)))
    for calls in (2, 10, 10):
        session = onnxjit.InferenceSession(path, options)
        for scale in random.uniform(1.1, 3, calls):
            [y] = session.run(None, feed(np.ones((1, 2, 1, 8), np.float32), 1, scale))
            assert_close(y, np.ones((1, 2, 1, math.floor(8 * scale)), np.float32))
        counts.append(session.compilation_count)
    assert counts == [2, 1, 0]

import threading

import numpy as np
import pytest

import onnxjit
from tests.support import assert_close, assert_like_onnxruntime, parse

RANDOM = np.random.default_rng(0)


def floats(*shape):
    return RANDOM.standard_normal(shape).astype(np.float32)


def modes(session, op_type):
    return [each.mode for each in session.get_placement() if each.op_type == op_type]


def looped(body, inputs="trips, go, x", outputs="y", declared="float[n] next"):
    """A loop over the state `s`, whose body must define `again` and `next`."""
    results = ", ".join(f"float[] {name}" for name in outputs.split(", "))
    return parse(f"""
        g (int64 trips, bool go, float[n] x) => ({results}) {{
            {outputs} = Loop({inputs}) <body = b (int64 i, bool on, float[] s)
                                                => (bool again, {declared}) {{
                limit = Constant<value = float {{20}}>()
                {body}
            }}>
        }}""")


def loop_feeds(*cases):
    return [{"trips": np.array(t), "go": np.array(go), "x": abs(floats(n))} for t, go, n in cases]


COUNTING = "f = Cast<to = 1>(i) t = Mul(s, x) next = Add(t, f)"
SMALL = "total = ReduceSum<keepdims = 0>(next) again = Less(total, limit)"
STACKING = {"outputs": "y, z", "declared": "float[] next, float[] row"}
LOOPS = {
    "counted": (looped(f"{COUNTING} again = Identity(on)"), "compiled"),
    "stacking": (looped(f"{COUNTING} again = Identity(on) row = Neg(t)", **STACKING), "compiled"),
    "while": (looped(f"next = Add(s, x) {SMALL}"), "compiled"),
    "while, without a count": (looped(f"next = Add(s, x) {SMALL}", '"", go, x'), "compiled"),
    "while, stacking": (looped(f"next = Add(s, x) row = Neg(s) {SMALL}", **STACKING), "host"),
    "growing": (
        looped("next = Concat<axis = 0>(s, x) again = Identity(on)", declared="float[] next"),
        "host",
    ),
    "branching on data": (
        looped(
            """total = ReduceSum<keepdims = 0>(s) small = Less(total, limit) again = Identity(on)
            next = If(small) <then_branch = t () => (float[] a) { a = Add(s, s) },
                              else_branch = e () => (float[] b) { b = Sqrt(s) }>"""
        ),
        "host",
    ),
    "nested": (
        looped(
            """again = Identity(on)
            next = Loop(trips, on, s) <body = c (int64 j, bool d, float[] u) => (bool e, float[] v)
                { e = Identity(d) k = Add(i, j) f = Cast<to = 1>(k) v = Sub(f, u) }>"""
        ),
        "compiled",
    ),
}


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_is_compiled_once(name):
    model, mode = LOOPS[name]
    session = assert_like_onnxruntime(model, *loop_feeds((9, True, 3), (4, True, 5)))
    assert set(modes(session, "Loop")) == {mode}
    count = session.compilation_count
    for feed in loop_feeds((1, True, 7), (30, True, 40)):
        session.run(None, feed)
    assert session.compilation_count == count <= 4


@pytest.mark.parametrize("name", ["counted", "stacking", "while", "growing"])
def test_a_loop_that_never_starts_passes_its_state_on(name):
    session = onnxjit.InferenceSession(LOOPS[name][0])
    for feed in loop_feeds((0, True, 3), (-2, True, 3), (5, False, 2)):
        state, *stacks = session.run(None, feed)
        assert_close(state, feed["x"])
        assert not np.shares_memory(state, feed["x"])
        assert all(stack.shape == (0, *feed["x"].shape) for stack in stacks)


def test_a_loop_without_a_condition_ignores_that_of_its_body():
    model = looped("next = Add(s, x) again = Not(on)", 'trips, "", x')
    [feed] = loop_feeds((4, True, 2))
    assert_close(onnxjit.InferenceSession(model).run(None, feed)[0], 5 * feed["x"])


@pytest.mark.parametrize("inputs", ['"", "", x', '"", yes, x'])
@pytest.mark.parametrize("again", ["Identity(on)", "Or(on, on)", "Identity(yes)"])
def test_an_endless_loop_is_refused(inputs, again):
    model = looped(f"next = Neg(s) again = {again}", inputs)
    model.graph.initializer.extend(parse("g () => () {}", yes=True).graph.initializer)
    with pytest.raises(onnxjit.InvalidGraph, match="never ends"):
        onnxjit.InferenceSession(model)


@pytest.mark.parametrize("name", ["counted", "branching on data"])
def test_terminate_stops_a_loop(name):
    session, options = onnxjit.InferenceSession(LOOPS[name][0]), onnxjit.RunOptions()
    short, long = loop_feeds((2, True, 3), (2**62, True, 3))
    [expected] = session.run(None, short)
    threading.Timer(0.2, setattr, (options, "terminate", True)).start()
    with pytest.raises(onnxjit.Fail, match="terminate"):
        session.run(None, long, options)
    assert_close(session.run(None, short)[0], expected)


def test_an_error_in_a_body_needs_an_iteration():
    model = looped("pair = Constant<value = float[2] {1, 2}>() next = Add(s, pair) again = Not(on)")
    session = onnxjit.InferenceSession(model)
    never, once, fitting = loop_feeds((0, True, 3), (1, True, 3), (1, True, 2))
    assert_close(session.run(None, never)[0], never["x"])
    with pytest.raises(onnxjit.Fail, match="broadcast"):
        session.run(None, once)
    assert_close(session.run(None, fitting)[0], fitting["x"] + np.float32([1, 2]))


def test_a_bad_index_in_a_body_needs_an_iteration():
    body = "far = Constant<value = int64 {5}>() at = Add(far, trips) one = Gather(x, at)"
    session = onnxjit.InferenceSession(looped(f"{body} next = Add(s, one) again = Identity(on)"))
    never, skipped, once = loop_feeds((0, True, 3), (1, False, 3), (1, True, 3))
    for feed in (never, skipped):
        assert_close(session.run(None, feed)[0], feed["x"])
    with pytest.raises(onnxjit.InvalidArgument, match="6"):
        session.run(None, once)


def test_a_scan_output_must_keep_its_shape():
    body = "next = Concat<axis = 0>(s, x) row = Neg(s) again = Identity(on)"
    with pytest.raises(onnxjit.Fail, match=r"\[2\] at first, and \[4\] in iteration 1"):
        onnxjit.InferenceSession(looped(body, **STACKING)).run(None, *loop_feeds((3, True, 2)))


SCAN_BODY = """body = b (float[] s, float[] p, float[] q) => (float[] next, float[] r, float[] t) {
    m = Mul(p, q) next = Add(s, m) r = Tanh(next) t = Sub(p, q) }"""


@pytest.mark.parametrize(
    "opset, attributes, second",
    [
        (9, "", "t, n"),
        (11, "scan_input_axes = [0, -1], scan_output_axes = [1, -2],", "n, t"),
        (25, "scan_input_directions = [1, 0], scan_output_directions = [0, 1],", "t, n"),
    ],
)
def test_scan(opset, attributes, second):
    model = parse(
        f"""g (float[n] h, float[t, n] a, float[{second}] b) => (float[] y, float[] u, float[] v) {{
            y, u, v = Scan<num_scan_inputs = 2, {attributes} {SCAN_BODY}>(h, a, b) }}""",
        opset,
    )
    feeds = [
        {"h": floats(n), "a": floats(t, n), "b": floats(*((t, n) if second[0] == "t" else (n, t)))}
        for t, n in ((4, 3), (1, 20), (17, 2))
    ]
    session = assert_like_onnxruntime(model, *feeds)
    assert (modes(session, "Scan"), session.compilation_count) == (["compiled"], 1)
    empty = {
        name: x[:0] if x.shape[0] == 4 else x[..., :0] if x.ndim > 1 else x
        for name, x in feeds[0].items()
    }
    state, _, differences = session.run(None, empty)
    assert_close(state, feeds[0]["h"])
    assert differences.shape == (0, 3)
    with pytest.raises(onnxjit.Fail, match=r'differ in length: \[17, 4\].*"a".*"b"'):
        session.run(None, {**feeds[0], "a": floats(17, 3)})


@pytest.mark.parametrize("lengths", ['""', "lengths"])
def test_scan_8_follows_the_length_of_each_row(lengths):
    model = parse(
        f"""g (int64[3] lengths, float[3, 2] h, float[3, 4, 2] a, float[3, 4, 2] b)
            => (float[] y, float[] u, float[] v) {{
            y, u, v = Scan<num_scan_inputs = 2, directions = [0, 1], {SCAN_BODY}>
                ({lengths}, h, a, b) }}""",
        8,
    )
    feed = {"h": floats(3, 2), "a": floats(3, 4, 2), "b": floats(3, 4, 2)}
    session = assert_like_onnxruntime(model, {**feed, "lengths": np.array([4, 1, 3])})
    if lengths == "lengths":
        with pytest.raises(onnxjit.InvalidArgument, match="sequence length 5"):
            session.run(None, {**feed, "lengths": np.array([4, 5, 3])})


def test_scan_over_strings():
    model = parse("""g (string[n] x) => (string[n] y) {
        y = Scan<num_scan_inputs = 1, scan_input_directions = [1],
                 body = b (string p) => (string q) { q = StringConcat(p, p) }>(x) }""")
    [y] = onnxjit.InferenceSession(model).run(None, {"x": ["a", "bc", ""]})
    assert y.tolist() == ["", "bcbc", "aa"]


def branching(condition):
    return parse(f"""g (float[n] x, float[m] w, bool flag) => (float[] y) {{
        total = ReduceSum<keepdims = 0>(x) zero = Constant<value = float {{0}}>()
        positive = Greater(total, zero)
        y = If({condition}) <then_branch = t () => (float[] a) {{ a = Add(x, w) }},
                             else_branch = e () => (float[] b) {{ b = Identity(w) }}> }}""")


@pytest.mark.parametrize("condition", ["flag", "positive"])
def test_an_error_in_a_branch_waits_until_it_is_taken(condition):
    def feed(taken, length):
        x = np.full(length, 1 if taken else -1, np.float32)
        return {"x": x, "w": floats(3), "flag": np.array(taken)}

    feeds = feed(False, 2), feed(True, 3), feed(False, 3)
    session = assert_like_onnxruntime(branching(condition), *feeds)
    with pytest.raises(onnxjit.Fail, match=r'node "a" \(Add\)'):
        session.run(None, feed(True, 2))
    assert not np.shares_memory(session.run(None, feeds[0])[0], feeds[0]["w"])


def test_a_bad_axis_in_a_branch_does_not_fail_the_load():
    model = parse("""g (float[n] x) => (float[] y) {
        size = Size(x) one = Constant<value = int64 {2}>() is_short = Less(size, one)
        y = If(is_short) <then_branch = t () => (float[] a) { a = Softmax<axis = 3>(x) },
                          else_branch = e () => (float[] b) { b = Neg(x) }> }""")
    session = onnxjit.InferenceSession(model)
    assert session.run(None, {"x": np.float32([1, 2])})[0].tolist() == [-1, -2]
    with pytest.raises(onnxjit.InvalidGraph, match="axis 3"):
        session.run(None, {"x": floats(1)})


def test_independent_branches_do_not_multiply_plans():
    count = 7
    nodes = " ".join(
        f"""x{n + 1} = If(c{n}) <then_branch = t () => (int64 a) {{
            k = Constant<value = int64 {{{1 << n}}}>() a = Add(x{n}, k) }},
            else_branch = e () => (int64 b) {{ b = Identity(x{n}) }}>"""
        for n in range(count)
    )
    flags = ", ".join(f"bool c{n}" for n in range(count))
    session = onnxjit.InferenceSession(
        parse(f"g (int64 x0, {flags}) => (int64 x{count}) {{ {nodes} }}")
    )
    for bits in [*range(1 << count)] * 2:
        feed = {f"c{n}": np.array(bool(bits >> n & 1)) for n in range(count)}
        assert session.run(None, {"x0": np.array(0), **feed}) == [bits]
    # Four whole paths, and then each side of each branch once, against 128 paths.
    assert session.compilation_count <= 4 + 2 * count

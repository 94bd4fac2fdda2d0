"""Functions, the order of nodes, and models that break the rules."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import onnxjit
from onnxjit import Fail, InvalidArgument, InvalidGraph
from onnxjit.engine import engine, host_eval
from onnxjit.frontend import ops, registry
from onnxjit.frontend.load import schemas
from onnxjit.frontend.program import control
from tests.support import assert_close, assert_like_onnxruntime, parse

X = np.float32([[1, -2, 3], [0.5, 4, -1]])
IMPORTS = 'opset_import: ["": 21, "local": 1]'


def with_functions(nodes, *functions):
    texts = [
        each if "<domain" in each else f'<domain: "local", {IMPORTS}> {each}' for each in functions
    ]
    graph = f"g (float[2, 3] x) => (float[] y) {{ {nodes} }}"
    return onnx.parser.parse_model(f"<ir_version: 10, {IMPORTS}> {graph} {' '.join(texts)}")


def run(model, **entries):
    options = onnxjit.SessionOptions()
    for key, value in entries.items():
        options.add_session_config_entry(f"session.function_expansion_{key}_limit", value)
    return onnxjit.InferenceSession(model, options).run(None, {"x": X})[0]


LEAKY = "Leaky<slope: float = 0.5>(p) => (q) { q = LeakyRelu<alpha: float = @slope>(p) }"
OUTER = "Outer<k>(p) => (q) { q = local.Leaky<slope: float = @k>(p) }"
CLIP = "Bound(p, low, high) => (q, r) { q = Clip(p, low, high) r = Neg(p) }"
OLD = '<domain: "local", opset_import: ["": 11]> Old(p) => (q) { q = Softmax<axis = 0>(p) }'
OVERLOAD = f'<domain: "local", overload: "flat", {IMPORTS}> Leaky(p) => (q) {{ q = Relu(p) }}'
CHOOSE = """Choose<body>(p) => (q) { yes = Constant<value = bool {1}>() x = Neg(p)
    q = If(yes) <then_branch: graph = @body, else_branch = e () => (float[] r) { r = Abs(x) }> }"""


@pytest.mark.parametrize(
    "nodes, expected",
    [
        ("y = local.Leaky(x)", np.where(X < 0, X / 2, X)),
        ("p = local.Leaky<slope = 2.0>(x) y = local.Leaky(p)", X),
        ("y = local.Outer<k = 3.0>(x)", np.where(X < 0, X * 3, X)),
        ("y = local.Outer(x)", np.where(X < 0, X / 2, X)),
        ("y = local.Leaky:flat(x)", np.maximum(X, 0)),
        ('two = Constant<value = float {2}>() y = local.Bound(x, "", two)', np.minimum(X, 2)),
        ('"", y = local.Bound(x)', -X),
        ("y = local.Old(x)", np.exp(X) / np.exp(X).sum()),
        ("y = local.Choose<body = t () => (float[] s) { s = Add(x, x) }>(x)", X + X),
    ],
)
def test_functions(nodes, expected):
    assert_close(run(with_functions(nodes, LEAKY, OUTER, CLIP, OLD, OVERLOAD, CHOOSE)), expected)


def doubling(levels):
    calls = [
        f"F{n}(p) => (q) {{ r = local.F{n + 1}(p) q = local.F{n + 1}(r) }}" for n in range(levels)
    ]
    return with_functions("y = local.F0(x)", *calls, f"F{levels}(p) => (q) {{ q = Neg(p) }}")


def chain(levels):
    calls = [f"F{n}(p) => (q) {{ q = local.F{n + 1}(p) }}" for n in range(levels)]
    return with_functions("y = local.F0(x)", *calls, f"F{levels}(p) => (q) {{ q = Neg(p) }}")


def test_function_limits():
    assert_close(run(doubling(4), node="46"), X)
    assert_close(run(chain(90)), -X)
    for model, entries, error, message in [
        (doubling(4), {"node": "45"}, Fail, '"F0" exceeds .*node_limit of 45'),
        (doubling(4), {"byte": "100"}, Fail, '"F0" exceeds .*byte_limit'),
        (doubling(60), {}, Fail, '"F0" exceeds'),
        (chain(2000), {}, Fail, "nested more than"),
        (doubling(1), {"node": "0"}, InvalidArgument, "positive integer"),
        (doubling(1), {"byte": "1e9"}, InvalidArgument, "positive integer"),
    ]:
        with pytest.raises(error, match=message):
            run(model, **entries)


def plain(nodes, opset=21):
    return parse(f"g (float[n, 3] x, int64[n] k) => (float[] y) {{ {nodes} }}", opset)


def branches(first, second="b = Neg(x)"):
    return plain(f"""c = Constant<value = bool {{0}}>()
        y = If(c) <then_branch = t () => (float[] a) {{ {first} }},
                   else_branch = e () => (float[] b) {{ {second} }}>""")


RECURSIVE = "A(p) => (q) { q = local.B(p) }", "B(p) => (q) { q = local.A(p) }"
BAD_MODELS = [
    (plain("a = Neg(y) y = Neg(a)"), InvalidGraph, "cycle"),
    (plain("y = Add(x, y)"), InvalidGraph, 'cycle through "y"'),
    (branches("a = Neg(y)"), InvalidGraph, "cycle"),
    (plain("y = Neg(x) y = Abs(x)"), InvalidGraph, '"y" is defined twice'),
    (plain("x = Neg(k) y = Abs(x)"), InvalidGraph, '"x" is defined twice'),
    (plain("y = Neg(ghost)"), InvalidGraph, '"ghost" is not an input'),
    (plain("z = Neg(x)"), InvalidGraph, '"y" is not an input'),
    (plain("y = Neg(x)", 30), Fail, "opset 30 .* too new"),
    (plain("y = Frobnicate(x)"), InvalidGraph, "Frobnicate"),
    (plain("y = Gelu(x)", 19), InvalidGraph, "opset 19 .* no Gelu"),
    (plain("y = com.microsoft.Frobnicate(x)"), Fail, "com.microsoft.*Frobnicate"),
    (plain("y = com.example.Neg(x)"), InvalidGraph, 'no opset of the domain "com.example"'),
    (plain("y = Neg(x, x)"), InvalidGraph, "2 inputs"),
    (plain("y, z = Neg(x)"), InvalidGraph, "2 outputs"),
    (plain("y = Neg<size = 1>(x)"), InvalidGraph, 'no attribute "size"'),
    (plain('y = Softmax<axis = "last">(x)'), InvalidGraph, '"axis" must be INT'),
    (plain("y = Softmax<axis = 2>(x)"), InvalidGraph, "axis 2"),
    (plain("y = Cast(x)"), InvalidGraph, '"to" is missing'),
    (plain("y = Add(x, k)"), InvalidGraph, '"x" is float and "k" is int64'),
    (plain("z = NonZero(x) y = Sqrt(z)"), InvalidGraph, '"z" is int64'),
    (branches("a = Sqrt(k)"), InvalidGraph, r'\(If\).*\(Sqrt\).*"k" is int64'),
    (branches("a = Neg(k)"), InvalidGraph, r"both tensor\(float\) and tensor\(int64\)"),
    (parse("g (float[2] x, float[3] w) => (float[] y) { y = Add(x, w) }"), Fail, '"x", "w"'),
    (with_functions("y = local.A(x)", *RECURSIVE), InvalidGraph, "recursive: A -> B -> A"),
    (with_functions("y = local.Leaky<k = 1>(x)", LEAKY), InvalidGraph, 'no attribute "k"'),
    (with_functions("y = local.Leaky(x, x)", LEAKY), InvalidGraph, "1 inputs, not 2"),
    (with_functions("y = local.F(x)", "F(p) => (q) { q = Neg(x) }"), InvalidGraph, '"x" is not'),
    (with_functions("y = local.Leaky(x)", LEAKY, LEAKY), InvalidGraph, "defined twice"),
]


@pytest.mark.parametrize("model, error, message", BAD_MODELS, ids=[x[2] for x in BAD_MODELS])
def test_a_bad_model_fails_at_load(model, error, message):
    with pytest.raises(error, match=message):
        onnxjit.InferenceSession(model)


def test_names_need_not_be_utf_8():
    model = parse("g (float[2, 3] x) => (float[] NAME) { NAME = Neg(x) }")
    model.graph.node[0].name = model.doc_string = "NAME"
    session = onnxjit.InferenceSession(model.SerializeToString().replace(b"NAME", b"caf\xe9"))
    assert_close(session.run([r"caf\xe9"], {"x": X})[0], -X)


def test_unsorted_nodes_are_sorted():
    model = branches("a = Neg(late)", "b = Abs(inner) inner = Add(late, x)")
    model.graph.node.append(helper.make_node("Exp", ["x"], ["late"]))
    model.graph.node.reverse()
    [y] = onnxjit.InferenceSession(model).run(None, {"x": X, "k": np.arange(2)})
    assert_close(y, abs(np.exp(X) + X))


def test_a_long_reversed_graph_needs_no_recursion():
    nodes = [helper.make_node("Identity", [f"v{n}"], [f"v{n + 1}"]) for n in range(5000)]
    model = parse("g (float[2, 3] x) => (float[2, 3] y) { v0 = Neg(x) y = Abs(v5000) }")
    model.graph.node.extend(reversed(nodes))
    assert_close(run(model), abs(X))


def test_an_error_names_the_inputs_that_gave_the_sizes():
    model = parse("""g (float[a, b] left, float[c, d] right, float[1] other) => (float[] y) {
        t = Relu(left) m = MatMul(t, right) y = Add(m, other) }""")
    feed = {"left": X, "right": np.ones((4, 5), np.float32), "other": X[0, :1]}
    with pytest.raises(Fail, match=r'inputs "left", "right" \(.*axis 1 of the input "left" is 3'):
        onnxjit.InferenceSession(model).run(None, feed)


def test_host_steps_are_gathered_between_regions():
    model = parse("""g (float[n, 3] x) => (int64[] y) {
        a = Relu(x) p = NonZero(a) i = Neg(p)
        b = Floor(x) q = NonZero(b) j = Neg(q)
        r = NonZero(x) y = Concat<axis = 1>(i, j, r) }""")
    assert assert_like_onnxruntime(model, {"x": X}, {"x": X[:1]}).compilation_count == 2


def test_a_step_on_strings_is_traced_once_for_each_shape(monkeypatch):
    traces, trace = [], host_eval.HostEvaluator._trace
    monkeypatch.setattr(host_eval.HostEvaluator, "_trace", lambda *x: traces.append(1) or trace(*x))
    model = parse("g (string[n] x, int64[m] k) => (string[m] y) { y = GatherElements(x, k) }")
    session = onnxjit.InferenceSession(model)
    for words, positions in (("abc", [0, 2]), ("xyz", [1, 1]), ("pqr", [-1, 0])):
        [y] = session.run(None, {"x": list(words), "k": positions})
        assert y.tolist() == [words[position] for position in positions]
    assert len(traces) == 1


def test_plans_are_bounded(monkeypatch):
    monkeypatch.setattr(engine, "MAX_PLANS", 2)
    model = parse("g (float[2, 3] x, int64[1] axes) => (float[] y) { y = Unsqueeze(x, axes) }")
    feeds = [{"x": X, "axes": np.array([axis])} for axis in (0, 1, 2, 2, 0)]
    session = assert_like_onnxruntime(model, *feeds)
    assert (session.plan_count, session.compilation_count) == (2, 4)


def test_outputs_share_no_memory():
    model = parse(
        """g (float[2, 3] x) => (float[] a, float[] b, float[] x, float[] w) {
            a = Neg(x) b = Identity(a) }""",
        w=X,
    )
    session = onnxjit.InferenceSession(model)
    for _ in range(2):
        for result, expected in zip(session.run(None, {"x": X}), (-X, -X, X, X), strict=True):
            assert_close(result, expected)
            assert not np.shares_memory(result, X)
            result[...] = 0


def test_a_sparse_initializer_is_an_operand():
    model = parse("g (float[2, 3] x) => (float[2, 3] y) { y = Add(x, w) }")
    values = numpy_helper.from_array(np.float32([10, 20]), "w")
    positions = numpy_helper.from_array(np.array([1, 5]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, positions, [2, 3]))
    assert_close(run(model), X + np.float32([[0, 10, 0], [0, 0, 20]]))


def test_an_initializer_is_overridden_only_where_it_is_fed():
    model = parse("g (float[2, 3] x, float[3] w) => (float[2, 3] y) { y = Mul(x, w) }", w=X[0])
    feeds = {"x": X}, {"x": X, "w": X[1]}, {"x": X}, {"x": X, "w": -X[1]}
    assert assert_like_onnxruntime(model, *feeds).compilation_count == 2


def test_every_schema_version_is_reviewed_and_defined():
    ops.load_all()
    missing = [
        f"{schema.domain or 'ai.onnx'}.{schema.name}-{schema.since_version}"
        for schema in onnx.defs.get_all_schemas_with_history()
        if schema.since_version > schemas.REVIEWED.get(schema.domain, 0)
        or not (
            (schema.domain, schema.name) in control.STRUCTURES
            or registry.find(schema.domain, schema.name, schema.since_version)
        )
    ]
    assert sorted(missing) == ["ai.onnx.preview.training.Gradient-1"]  # Training is not supported.

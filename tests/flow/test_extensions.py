import threading

import numpy as np
import pytest
from onnx import helper

import onnxjit
from onnxjit import ir
from onnxjit.api import custom_ops, providers
from onnxjit.ir.evaluator import evaluate
from tests.support import assert_close, parse

X = np.float32([[1, -2, 3], [0.5, 4, -1]])
CPU = "CPUExecutionProvider"


@pytest.fixture(autouse=True)
def forget_registrations(monkeypatch):
    monkeypatch.setattr(custom_ops.PROCESS, "custom_operators", [])
    monkeypatch.setattr(providers, "_REGISTERED", {})


def model_of(nodes, opset=21, custom=2):
    model = parse(f"g (float[n, 3] x) => (float[] y) {{ {nodes} }}", opset)
    model.opset_import.append(helper.make_opsetid("my", custom))
    return model


def run(model, options=None):
    return onnxjit.InferenceSession(model, options).run(None, {"x": X})[0]


def test_a_composed_operator_is_fused_with_its_neighbours():
    @onnxjit.register_operator("my", "Swish")
    def swish(x, *, beta=1.0):
        return x * ir.sigmoid(x * beta)

    model = model_of("a = Neg(x) b = my.Swish<beta = 2.0>(a) y = Abs(b)")
    session = onnxjit.InferenceSession(model, onnxjit.SessionOptions(enable_profiling=True))
    assert_close(session.run(None, {"x": X})[0], abs(X / (1 + np.exp(2 * X))))
    [[region]] = session._loaded.runner.engine.regions.values()
    assert len(region.linked.plan.commands) == 1


def test_a_numpy_operator_has_several_outputs_and_any_attributes():
    options = onnxjit.SessionOptions()

    @options.register_operator("my", "Above", numpy=True)
    def above(x, **attributes):
        return x[x > attributes["edge"]], x.max()

    model = model_of("a, b = my.Above<edge = 0.75>(x) y = Div(a, b)")
    assert_close(run(model, options), np.float32([1, 3, 4]) / 4)
    with pytest.raises(onnxjit.Fail, match="unknown operator"):
        run(model)


def test_versions_and_precedence():
    options = onnxjit.SessionOptions()
    onnxjit.register_operator("my", "Scale", until=2)(lambda x: x * 2)
    onnxjit.register_operator("my", "Scale", since=4)(lambda x: x * 4)
    options.register_operator("my", "Scale", since=5, until=5)(lambda x: x * 5)
    for opset, factor in ((2, 2), (4, 4), (5, 5), (6, 4)):
        assert_close(run(model_of("y = my.Scale(x)", custom=opset), options), X * factor)
    with pytest.raises(onnxjit.Fail, match="opset 3"):
        run(model_of("y = my.Scale(x)", custom=3))


def test_a_namesake_of_a_built_in_has_none_of_its_rules():
    onnxjit.register_operator("my", "Identity", numpy=True)(lambda x, y, *, k: x * y + k)
    assert_close(run(model_of("y = my.Identity<k = 1>(x, x)", custom=99)), X * X + 1)


@pytest.mark.parametrize("name", ["Relu", "Identity"])
def test_only_an_explicit_override_replaces_a_built_in(name):
    with pytest.raises(ValueError, match="override=True"):
        onnxjit.register_operator("ai.onnx", name)
    onnxjit.register_operator("", name, override=True)(lambda x, *, k: x + k)
    assert_close(run(model_of(f"y = {name}<k = 1.0>(x)", opset=99)), X + 1)


@pytest.mark.parametrize(
    "function, numpy, message",
    [
        (lambda x: 1 / 0, True, "ZeroDivisionError"),
        (lambda x: 1 / 0, False, "ZeroDivisionError"),
        (lambda x: x.sort(), True, "read-only"),
        (lambda x: "text", True, "returned str"),
        (lambda x: 3, False, "returned int"),
        (lambda x, *, k: x, False, '"k" is missing'),
    ],
)
def test_a_faulty_operator_is_named(function, numpy, message):
    onnxjit.register_operator("my", "Bad", numpy=numpy)(function)
    with pytest.raises(onnxjit.OnnxJitError, match=rf'node "y" \(Bad\): .*{message}'):
        run(model_of("y = my.Bad(x)"))


class Evaluating(onnxjit.Provider):
    """Runs its regions with NumPy."""

    def __init__(self, name, **operators):
        self.name, self.regions, self.lock = name, [], threading.Lock()
        self.operators = {("", op_type): versions for op_type, versions in operators.items()}
        onnxjit.register_provider(self)

    def refusal(self, node, input_types):
        return "it has no doubles" if "tensor(double)" in input_types else None

    def compile(self, region):
        self.regions.append(region)

        def run(arrays, sizes):
            with self.lock:
                for symbol, size in sizes.items():
                    symbol.hint = size
                known = {x.tensor: array for x, array in zip(region.inputs, arrays, strict=True)}
                return [np.array(y) for y in evaluate(region.outputs, known)]

        return run


def test_nodes_go_to_the_first_provider_that_takes_them():
    first = Evaluating("First", Neg=[13], Softmax=[1, 11])
    second = Evaluating("Second", Neg=[13], Abs=[13], Add=[14])
    model = model_of("""a = Neg(x) b = Abs(a) c = Neg(x) d = Add(b, c) e = Softmax(d)
        f = Cast<to = 11>(e) g = Neg(f) y = Cast<to = 1>(g)
        idle = Exp(x) k = Constant<value_int = 1>()""")
    session = onnxjit.InferenceSession(model, providers=["First", ("Second", {"id": 1})])
    assert session.get_provider_options() == {"First": {}, "Second": {"id": "1"}, CPU: {}}
    for x in (X, X[:1], X[:0]):
        weights = np.exp(abs(x) - x)
        assert_close(session.run(None, {"x": x})[0], -weights / weights.sum(1, keepdims=True))
    assert (len(first.regions), len(second.regions), session.compilation_count) == (1, 1, 1)

    placed = {each.node: each for each in session.get_placement()}
    assert [placed[name].provider for name in "abcdeg"] == [*["First", "Second"] * 2, CPU, CPU]
    assert "First: it does not declare version 13 of Softmax" in placed["e"].reason
    assert placed["g"].reason == "First: it has no doubles; Second: it has no doubles"
    assert [placed[name].mode for name in ("y", "idle", "k")] == ["compiled", "unused", "constant"]

    session.set_providers([CPU, "First"])
    assert (
        {each.provider for each in session.get_placement()} == {*session.get_providers()} == {CPU}
    )


def test_a_provider_gets_only_inputs_within_its_guards():
    provider = Evaluating("Only", Add=[14])
    model = parse("g (float[a] x, float[b] w) => (float[] y) { y = Add(x, w) }")
    options = onnxjit.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    session = onnxjit.InferenceSession(model, options, ["Only"])
    for x, w in ((X[0], X[1]), (X[0, :2], X[1, :2]), (X[0], X[1, :1])):
        assert_close(session.run(None, {"x": x, "w": w})[0], x + w)
    assert len(provider.regions) == 2
    with pytest.raises(onnxjit.Fail, match='node "y" would run on the CPU'):
        onnxjit.InferenceSession(model_of("y = Neg(x)"), options, ["Only"])


def test_wrong_results_of_a_provider_are_caught():
    Evaluating("Short", Neg=[13]).compile = lambda region: lambda arrays, sizes: [arrays[0][:1]]
    session = onnxjit.InferenceSession(model_of("y = Neg(x)"), providers=["Short"])
    with pytest.raises(onnxjit.EPFail, match="Short: expected results"):
        session.run(None, {"x": X})

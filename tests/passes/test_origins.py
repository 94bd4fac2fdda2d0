"""Profiles and errors name the model's own nodes. An unnamed node goes by its first output."""

import json
import random
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxjit
from onnxjit.api.profiling import split_origin
from onnxjit.base.errors import InvalidArgument
from onnxjit.ir import origins
from tests.compilation import normal
from tests.cuda.support import CPU, CUDA, device
from tests.support import parse

WIDTH = 32


def profiled(model, provider=CPU, **options):
    options = onnxjit.SessionOptions(enable_profiling=True, **options)
    return onnxjit.InferenceSession(model, options, [provider])


def kernels(model, feed, **options):
    """The title of each kernel, and the names of its nodes."""
    session = profiled(model, **options)
    session.run(None, feed)
    return [
        (split_origin(event.title)[0], [split_origin(each)[0] for each in event.origins])
        for event in session.get_profile()
        if event.kind != "run"
    ]


def perceptron(prefix=""):
    text = """g (float[n, 4, 32] x) => (@3) {
        @1 = MatMul(x, w1)  @r1 = Relu(@1)  @2 = MatMul(@r1, w2)  @r2 = Relu(@2)
        @3 = MatMul(@r2, w3)
    }"""
    weights = {f"w{number}": normal(WIDTH, WIDTH, seed=number) for number in (1, 2, 3)}
    return parse(text.replace("@", prefix + "p"), **weights), {"x": normal(2, 4, WIDTH)}


def perceptron_kernels(prefix=""):
    layers = [["p1", "pr1"], ["p2", "pr2"], ["p3"]]
    return [(prefix + names[0], [prefix + name for name in names]) for names in layers]


def test_each_product_of_a_perceptron_leads_its_own_kernel():
    assert kernels(*perceptron()) == perceptron_kernels()


def test_a_trace_names_a_kernel_after_its_anchor(tmp_path):
    model, feed = perceptron()
    session = profiled(model, profile_file_prefix=str(tmp_path / "p"))
    session.run(None, feed)
    events = json.loads(Path(session.end_profiling()).read_text())
    assert [(each["name"], each["args"]["op_name"]) for each in events[:3]] == [
        ("p1_kernel_time", "MatMul+Relu"),
        ("p2_kernel_time", "MatMul+Relu"),
        ("p3_kernel_time", "MatMul"),
    ]


def test_sessions_with_equal_graphs_keep_their_own_names():
    held, prefixes = profiled(perceptron("held")[0]), "abcd"
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda prefix: kernels(*perceptron(prefix)), prefixes))
    assert found == [perceptron_kernels(prefix) for prefix in prefixes]
    del held


def test_the_disk_cache_keeps_the_names(tmp_path, monkeypatch):
    monkeypatch.setenv("ONNXJIT_CACHE_DIR", str(tmp_path / "cache"))
    model, feed = perceptron()
    onnx.save(model, path := tmp_path / "model.onnx")
    assert kernels(path, feed) == perceptron_kernels()
    monkeypatch.setattr(origins.Origins, "__init__", None)  # Nothing may be compiled again.
    assert kernels(path, feed) == perceptron_kernels()


# Each goes from IN to OUT. Names that start with "view" or "size" compute nothing.
BLOCKS = {
    "relu": "OUT = Relu(IN)",
    "bias": "OUT = Add(IN, bias)",
    "gemm": "OUT = MatMul(IN, weights#)",
    "gelu": "a# = Div(IN, root2) b# = Erf(a#) c# = Add(b#, one) d# = Mul(IN, c#)"
    " OUT = Mul(d#, half)",
    "norm": "m# = ReduceMean(IN, last) c# = Sub(IN, m#) s# = Mul(c#, c#) v# = ReduceMean(s#, last)"
    " e# = Add(v#, half) r# = Sqrt(e#) OUT = Div(c#, r#)",
    "softmax": "t# = ReduceMax(IN, last) s# = Sub(IN, t#) e# = Exp(s#) z# = ReduceSum(e#, last)"
    " OUT = Div(e#, z#)",
    "attention": "q# = MatMul(IN, weights#) k# = MatMul(IN, others#)"
    " view# = Transpose<perm = [0, 2, 1]>(k#) s# = MatMul(q#, view#) h# = Mul(s#, half)"
    " p# = Softmax(h#) OUT = MatMul(p#, IN)",
    "duplicates": "a# = Tanh(IN) b# = Tanh(IN) OUT = Add(a#, b#)",
    "duplicates after a rewrite": "view# = Mul(IN, one) a# = MatMul(view#, weights#)"
    " b# = MatMul(IN, weights#) OUT = Mul(a#, b#)",
    "a value that all layers share": "size# = Shape<start = 1, end = 2>(IN)"
    " c# = CastLike(size#, IN) r# = Sqrt(c#) OUT = Div(IN, r#)",
    "views": "view# = Transpose<perm = [1, 0, 2]>(IN) a# = Sigmoid(view#)"
    " viewed# = Transpose<perm = [1, 0, 2]>(a#) OUT = Neg(viewed#)",
    "concat": "a# = Abs(IN) j# = Concat<axis = 2>(IN, a#) OUT = MatMul(j#, tall#)",
}


def layered_model(seed):
    """Each layer starts with a product. The names of its nodes end in `_LAYER_BLOCK`."""
    draw = random.Random(seed)
    dtype, declared = draw.choice([(np.float32, "float")] * 2 + [(np.float16, "float16")])
    constants = {"one": 1, "half": 0.5, "root2": 2**0.5, "bias": normal(WIDTH)}
    lines, latest = [], "x"
    for layer in range(draw.randint(2, 4)):
        for number, block in enumerate(["gemm", *draw.choices(list(BLOCKS), k=3)]):
            text = BLOCKS[block].replace("IN", latest).replace("OUT", "out#")
            lines.append(text.replace("#", suffix := f"_{layer}_{number}"))
            latest = f"out{suffix}"
            for name, rows in {"weights": WIDTH, "others": WIDTH, "tall": 2 * WIDTH}.items():
                if f"{name}#" in text:
                    constants[name + suffix] = normal(rows, WIDTH, seed=len(constants)) / 8
    text = f"g ({declared}[n, s, {WIDTH}] x) => ({latest}) {{ {' '.join(lines)} }}"
    arrays = {name: np.asarray(value, dtype) for name, value in constants.items()}
    return parse(text, last=np.array([-1]), **arrays), {"x": normal(2, 5, WIDTH).astype(dtype)}


@pytest.mark.parametrize("seed", range(24))
def test_every_computing_node_is_listed_in_its_own_layer(seed):
    model, feed = layered_model(seed)
    operators = {node.output[0]: node.op_type for node in model.graph.node}
    found = kernels(model, feed)
    listed = {name for _, names in found for name in names}
    assert [x for x in operators if x not in listed and not re.match("view|size", x)] == []
    for title, names in found:
        assert title in names
        assert len({name.split("_")[1] for name in names}) == 1, names
        if "MatMul" in map(operators.get, names):
            assert operators[title] == "MatMul"


def test_a_value_that_is_computed_once_for_several_nodes_lists_them_all():
    text = """g (float[n] x, float[n] m) => (y, z) {
        first = Exp(m)  y = Add(x, first)  second = Exp(m)  z = Mul(x, second)
    }"""
    found = kernels(parse(text), {"x": normal(4), "m": normal(4)})
    assert [names for _, names in found] == [["first", "second"], ["y"], ["z"]]


def test_a_branch_that_a_constant_rules_out_is_not_listed():
    text = """g (float[n] x) => (y) {
        kept = Exp(x)  dropped = Sin(x)  chosen = Where(yes, kept, dropped)  y = Neg(chosen)
    }"""
    assert kernels(parse(text, yes=True), {"x": normal(4)}) == [("y", ["kept", "y"])]


def test_a_copy_is_named_after_the_node_that_needs_it():
    text = """g (float[n, 8] x) => (t, j, same) {
        t = Transpose(x)  j = Concat<axis = 0>(x, x)  same = Identity(x)
    }"""
    found = kernels(parse(text), {"x": normal(3, 8)})
    assert [names for _, names in found] == [["t"], ["j"], ["j"], []]


def test_the_nodes_of_a_compiled_loop_are_listed():
    text = """g (float[4, 32] x) => (y) {
        start = Tanh(x)
        y = Loop(three, yes, start) <body = b (int64 i, bool c, float[4, 32] s) => (c, next) {
            p = MatMul(s, w)  next = Relu(p)
        }>
    }"""
    model = parse(text, three=3, yes=True, w=normal(WIDTH, WIDTH))
    found = kernels(model, {"x": normal(4, WIDTH)})
    assert found == [("start", ["start"]), ("p", ["p", "next"]), ("y", ["y"])]


def test_layers_that_run_image_by_image_keep_their_names():
    text = """g (float[n, 16, 64, 64] x) => (r_1, r_2) {
        c_1 = Conv(x, w)  r_1 = Relu(c_1)  c_2 = Conv(r_1, w)  r_2 = Relu(c_2)
    }"""
    session = profiled(parse(text, w=normal(16, 16, 1, 1)), intra_op_num_threads=1)
    session.run(None, {"x": normal(3, 16, 64, 64)})
    events = [event for event in session.get_profile() if event.kind != "run"]
    layers = [{split_origin(each)[0] for each in event.origins} for event in events]
    assert max(event.launches for event in events) == 3
    assert set().union(*layers) == {"c_1", "r_1", "c_2", "r_2"}
    assert all(len({name[-1] for name in names}) == 1 for names in layers)


@pytest.fixture(params=[CPU, CUDA])
def provider(request):
    if request.param == CPU:
        yield CPU
    else:
        with device():
            yield CUDA


def test_a_failed_check_names_its_node_in_every_layer(provider):
    text = """g (float[4, 8] x, int64[4] i, int64[4] j) => (y) {
        first = Gather(x, i)  r = Relu(first)  second = Gather(r, j)  y = Neg(second)
    }"""
    session = profiled(parse(text), provider)
    good, bad = np.arange(4), np.arange(4) + 1
    for name, indices in {"first": (bad, good), "second": (good, bad)}.items():
        with pytest.raises(InvalidArgument, match=rf': node "{name}" \(Gather\): the index 4'):
            session.run(None, {"x": normal(4, 8), **dict(zip("ij", indices, strict=True))})


@pytest.mark.parametrize(
    "rest",
    [
        "@ = Gather(x, bad)  y = Neg(@)",
        "@ = Gather(table, bad)  c = Cast<to = 1>(@)  y = Add(x, c)",
        "@ = Gather(table, bad)  y = Reshape(x, @)",
        "y = Identity(@)  @ = Gather(table, bad)",
    ],
)
def test_a_failed_check_of_constants_names_its_node_in_every_session(provider, rest):
    held = []
    for name in ("one", "another"):
        text = f"g (float[2] x) => (y) {{ {rest.replace('@', name)} }}"
        with pytest.raises(InvalidArgument) as failure:
            profiled(parse(text, table=np.array([1, 2]), bad=np.array([0, 7])), provider)
        held.append(failure)  # Its traceback keeps the first session's tensors.
        assert re.findall(r'node "(\w+)"', str(failure.value)) == [name]


def test_keeping_the_names_takes_work_in_proportion_to_the_graph():
    def calls(layers):
        blocks = [BLOCKS[x] for x in ("gelu", "a value that all layers share", "attention")]
        lines = [
            block.replace("IN", f"x{n}").replace("OUT", f"x{n + 1}").replace("#", str(n))
            for n, block in enumerate(blocks * layers)
        ]
        text = f"g (float[n, s, {WIDTH}] x0) => (x{len(lines)}) {{ {' '.join(lines)} }}"
        names = set(re.findall(r"(?:weights|others)\d+", text))
        arrays = {name: normal(WIDTH, WIDTH, seed=n) for n, name in enumerate(sorted(names))}
        scalars = {"one": 1, "half": 0.5, "root2": 2**0.5}
        model = parse(text, **arrays, **{name: np.float32(x) for name, x in scalars.items()})
        count = 0

        def note(frame, event, argument):
            nonlocal count
            count += frame.f_code.co_filename == origins.__file__

        sys.setprofile(note)
        try:
            onnxjit.InferenceSession(model)
        finally:
            sys.setprofile(None)
        return count

    assert 0 < calls(16) < 4.2 * calls(4)

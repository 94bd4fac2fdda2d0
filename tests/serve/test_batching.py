"""The proof that rows are independent, against ONNX Runtime running each part alone."""

import itertools
import re
from random import Random

import numpy as np
import pytest

import onnxjit
from onnxjit.base.dtypes import FLOAT32
from onnxjit.frontend.load import loader
from onnxjit.frontend.load.reader import read_model
from onnxjit.frontend.load.storage import Storage
from onnxjit.frontend.load.tensors import TensorReader
from onnxjit.frontend.program.builder import build_program
from onnxjit.ir.dims import Symbol
from onnxjit.ir.primitives import leaves
from onnxjit.ir.tensor import Primitive, Role, node
from onnxjit.passes.analysis.batch_independence import IndependenceProof, SamplesInteract
from onnxjit.passes.analysis.call_merging import analyze_batching
from tests.support import assert_close, parse, run_onnxruntime

RANDOM = np.random.default_rng(0)
WEIGHTS = {
    "matrix": RANDOM.standard_normal((4, 4)).astype("f"),
    "filters": RANDOM.standard_normal((3, 3, 3)).astype("f"),
    "gates": RANDOM.standard_normal((1, 16, 4)).astype("f"),
    "table": RANDOM.standard_normal((40, 3, 4)).astype("f"),
    "four": RANDOM.standard_normal(4).astype("f"),
    **{f"i{n}": np.int64(n) for n in range(3)},
    **{f"v{n}": np.int64([n]) for n in range(5)},
    "minus": np.int64(-1),
    "column": np.int64([-1, 1, 1]),
    "last": np.int64([-1]),
    "end": np.int64([2**62]),
    "start": np.int64([-(2**62)]),
    "by4": np.int64([-1, 4]),
    "by12": np.int64([-1, 12]),
    "by_rows": np.int64([-1, 3, 4]),
    "rows_inside": np.int64([3, -1, 4]),
    "rows_last": np.int64([12, -1]),
    "front": np.int64([1, 0, 0, 0, 0, 0]),
    "shift": np.int64([1, 0, 0, -1, 0, 0]),
    "inner_shift": np.int64([0, 1, 0, 0, -1, 0]),
}
COUNT = "@n = Shape<end = 1>(x) @c = Squeeze(@n)"
# Reads x at (@rows[a], 2 - b) for each a and b, as PyTorch exports an index by two ranges.
PAIRS = (
    "@s = Shape<end = 2>(x) @shape = Concat<axis = 0>(@s, v1) @r = Reshape(@rows, column) "
    "@k = Range(i2, minus, minus) @l = Unsqueeze(@k, v1) @a = Expand(@r, @shape) "
    "@b = Expand(@l, @shape) @i = Concat<axis = 2>(@a, @b) y = GatherND(x, @i)"
)
SWAP = "Transpose<perm = [1, 0, 2]>"

# Each block maps x to y, both [n, 3, 4]. Names that start with @ are local to it.
INDEPENDENT = {
    "scalar": "@a = Tanh(x) y = Add(@a, four)",
    "matmul": "y = MatMul(x, matrix)",
    "softmax": "y = Softmax<axis = 1>(x)",
    "normalize": "y = LayerNormalization<epsilon = 0.1>(x, four)",
    "reduce": "@a = ReduceMean(x, v1) y = Sub(x, @a)",
    "convolution": "y = Conv<pads = [1, 1]>(x, filters)",
    "pool": "y = MaxPool<kernel_shape = [3], pads = [1, 1]>(x)",
    "attention": "@k = Transpose<perm = [0, 2, 1]>(x) @s = MatMul(x, @k) "
    "@p = Softmax(@s) y = MatMul(@p, x)",
    "rows inside": f"@a = {SWAP}(x) @b = Reshape(@a, by4) @c = Add(@b, four) "
    f"@d = Reshape(@c, rows_inside) y = {SWAP}(@d)",
    "rows as columns": "@a = Reshape(x, by4) @b = Gemm<transB = 1>(matrix, @a) "
    "@c = Transpose(@b) y = Reshape(@c, by_rows)",
    "own shape": "@s = Shape(x) @a = Expand(four, @s) @b = Reshape(@a, by12) "
    "@c = Reshape(@b, @s) y = Mul(x, @c)",
    "scan": "y = CumSum(x, i2)",
    "flip": "y = Slice(x, last, start, v1, last)",
    "pad": "y = Pad(x, inner_shift)",
    "concat": "@a, @b = Split<axis = 2, num_outputs = 2>(x) y = Concat<axis = 2>(@b, @a)",
    "sort": "y, @i = TopK(x, v4)",
    "gather": "@v, @i = TopK(x, v4) y = GatherElements<axis = 2>(x, @i)",
    "own row by number": f"{COUNT} @rows = Range(i0, @c, i1) {PAIRS}",
    "scatter": "@v, @i = TopK(x, v4) @a = Sin(x) y = ScatterElements<axis = 2>(x, @i, @a)",
    "lookup": "@a = Reshape(x, by12) @i = ArgMax<axis = 1, keepdims = 0>(@a) y = Gather(table, @i)",
    "recurrent": f"@a = {SWAP}(x) @b = LSTM<hidden_size = 4>(@a, gates, gates) "
    f"@c = Squeeze(@b, v1) y = {SWAP}(@c)",
}
DEPENDENT = {
    "softmax": "y = Softmax<axis = 0>(x)",
    "reduce": "@a = ReduceMean(x, v0) y = Sub(x, @a)",
    "whole-tensor scale": "@q, @s, @z = DynamicQuantizeLinear(x) y = DequantizeLinear(@q, @s, @z)",
    "scan": "y = CumSum(x, i0)",
    "flip": "y = Slice(x, last, start, v0, last)",
    "first row": "@a = Gather(x, i0) y = Add(x, @a)",
    "shift": "y = Pad(x, shift)",
    "pad and cut": "@a = Pad(x, front) y = Slice(@a, v0, last, v0)",
    "pairs": "@a = Reshape(x, by12) @s = Gemm<transB = 1>(@a, @a) "
    "@b = MatMul(@s, @a) y = Reshape(@b, by_rows)",
    "false transpose": f"@a = Reshape(x, rows_inside) y = {SWAP}(@a)",
    "false reshape": f"@a = {SWAP}(x) y = Reshape(@a, by_rows)",
    "regrouped sum": "@a = Reshape(x, rows_last) @b = CumSum(@a, i0) y = Reshape(@b, by_rows)",
    "mismatched layouts": f"@a = {SWAP}(x) @b = Reshape(@a, by4) @c = Reshape(x, by4) "
    "@d = Add(@b, @c) y = Reshape(@d, by_rows)",
    "count": f"{COUNT} @f = Cast<to = 1>(@c) y = Div(x, @f)",
    "row number": f"{COUNT} @i = Range(i0, @c, i1) @t = Gather(table, @i) y = Add(x, @t)",
    "other row by number": f"{COUNT} @e = Sub(@c, i1) @rows = Range(@e, minus, minus) {PAIRS}",
    "slice of a constant": f"{COUNT} @t = Slice(table, v0, @n, v0) y = Add(x, @t)",
    "branch on the count": f"{COUNT} @one = Equal(@c, i1) y = If(@one) <"
    "then_branch = a () => (float[n,3,4] @p) { @p = Neg(x) }, "
    "else_branch = b () => (float[n,3,4] @q) { @q = Identity(x) }>",
    "other rows' data": "@v, @i = TopK<axis = 0>(x, v1) y = Add(x, @v)",
    "recurrent over rows": "@b = LSTM<hidden_size = 4>(x, gates, gates) y = Squeeze(@b, v1)",
}


def chain(*blocks):
    lines = []
    for number, block in enumerate(blocks):
        names = {"x": f"t{number}", "y": f"t{number + 1}"}
        lines.append(
            re.sub(r"\b[xy]\b", lambda name: names[name[0]], block).replace("@", f"b{number}_")
        )
    signature = f"g (float[n,3,4] t0) => (float[n,3,4] t{len(blocks)})"
    return parse(f"{signature} {{ {' '.join(lines)} }}", **WEIGHTS)


def run_merged_and_apart(model, run):
    random = np.random.default_rng(1)
    parts = [random.standard_normal((rows, 3, 4)).astype("f") for rows in (1, 3, 1, 2)]
    apart = np.concatenate([run_onnxruntime(model, {"t0": part})[0] for part in parts])
    return run({"t0": np.concatenate(parts)})[0], apart


@pytest.mark.parametrize("name", INDEPENDENT)
def test_independent_rows_are_proved(name):
    model = chain(INDEPENDENT[name])
    session = onnxjit.InferenceSession(model)
    assert session.analyze_batching().refusal is None
    assert_close(*run_merged_and_apart(model, lambda feed: session.run(None, feed)))


@pytest.mark.parametrize("name", DEPENDENT)
def test_dependent_rows_are_refused(name):
    model = chain(DEPENDENT[name])
    merged, apart = run_merged_and_apart(model, lambda feed: run_onnxruntime(model, feed))
    assert not np.allclose(merged, apart, atol=1e-4)
    batching = analyze(model)
    assert batching.refusal
    assert not batching.admits({"t0": (2, 3, 4)})


def analyze(model):
    """Without compiling, so that many graphs take little time."""
    with Storage(model.SerializeToString()) as storage:
        return analyze_batching(
            build_program(read_model(loader.parse(storage), TensorReader(storage, {})))
        )


_MOVES = [
    *(f"y = Transpose<perm = {list(order)}>(x)" for order in itertools.permutations(range(3))),
    *(f"y = Softmax<axis = {axis}>(x)" for axis in range(3)),
    *(f"y = CumSum(x, i{axis})" for axis in range(3)),
    *(f"y = Slice(x, last, start, v{axis}, last)" for axis in range(3)),
    *(f"@a = ReduceMax(x, v{axis}) y = Sub(x, @a)" for axis in range(3)),
    *(
        f"@s = Constant<value_ints = {list(shape)}>() y = Reshape(x, @s)"
        for sizes in [(-1, 3, 4), (-1, 2, 2), (-1, 1, 6), (-1, 1, 1)]
        for shape in sorted(set(itertools.permutations(sizes)))
    ),
    "@a = Transpose<perm = [0, 2, 1]>(x) @s = MatMul(x, @a) y = MatMul(@s, x)",
]


def test_whatever_is_proved_of_random_graphs_is_true():
    """The moves scramble the batch axis, and the proof must keep track of where it went."""
    random, proved, refuted = Random(0), 0, 0
    for _ in range(400):
        blocks = [*random.choices(_MOVES, k=random.randint(1, 5)), "y = Reshape(x, by_rows)"]
        model = chain(*blocks)
        merged, apart = run_merged_and_apart(model, lambda feed: run_onnxruntime(model, feed))
        agree = np.allclose(merged, apart, rtol=1e-3, atol=1e-4)
        is_proved = analyze(model).samples_are_independent
        assert agree or not is_proved, blocks
        proved, refuted = proved + is_proved, refuted + (not agree)
    assert proved > 50 and refuted > 50


@pytest.mark.parametrize(
    "text, reason",
    [
        ("g (float[1,2] x) => (float[1,2] y) { y = Neg(x) }", '"x" has no first axis of free size'),
        ("g (float[n] x, float s) => (float[n] y) { y = Mul(x, s) }", '"s" has no first axis'),
        ("g (float[n,2] x) => (float[2,n] y) { y = Transpose(x) }", '"y" does not have one row'),
        ("g (float[n,2] x) => (float[n,2] y) { y = RandomUniformLike(x) }", "runs in Python"),
        ("g (float[n] x) => (int64[1,m] y) { y = NonZero(x) }", "NonZero"),
        ("g (float[n,2] x) => (float[n,2] y) { y = Softmax<axis = 0>(x) }", "Softmax"),
    ],
)
def test_reasons(text, reason):
    assert reason in analyze(parse(text)).refusal


def test_a_primitive_without_a_rule_is_refused():
    rows = Symbol("rows", hint=7)
    x = leaves.placeholder(FLOAT32, (rows.dim, 4), "x")
    with pytest.raises(SamplesInteract, match="uses novel"):
        IndependenceProof(rows).follow(
            [node(Primitive("novel", Role.ANCHOR), [x], x.dtype, x.shape)]
        )


@pytest.mark.parametrize(
    "x, y, admitted",
    [
        ((2, 5), (2, 5), True),
        ((2, 5), (1, 5), False),
        ((2, 5), (2, 1), False),
        ((0, 5), (0, 5), False),
    ],
)
def test_the_proof_covers_only_shapes_that_pass_its_guards(x, y, admitted):
    model = parse("g (float[a,b] x, float[c,d] y) => (float[e,f] z) { z = Add(x, y) }")
    assert analyze(model).admits({"x": x, "y": y}) == admitted

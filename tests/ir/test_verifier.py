"""The verifier accepts what the builders make, and refuses each way of damaging it."""

import importlib
import pkgutil
import random

import numpy as np
import pytest

from onnxjit import ir
from onnxjit.base.dtypes import BOOL, COMPLEX64, FLOAT16, FLOAT32, INT8, INT32, INT64, UINT8, UINT32
from onnxjit.ir import primitives
from onnxjit.ir.dims import Symbol
from onnxjit.ir.origins import Origins, TracedNode
from onnxjit.ir.primitives import (
    elementwise,
    leaves,
    linalg,
    loops,
    nms,
    quantized,
    reductions,
    trees,
    views,
)
from onnxjit.ir.tensor import Primitive, node, topological
from onnxjit.ir.verifier import SPECIFICATIONS, verify


class Guards(list):
    def assume(self, expression, relation):
        self.append((expression, relation))

    def specializes(self, question, answer, reach):
        return True


def given(*shape, dtype=FLOAT32):
    return leaves.placeholder(dtype, shape, object())


def examples(seed, guards):
    """Graphs of random sizes that hold every primitive. Odd seeds have symbolic sizes too."""
    generator = random.Random(seed)
    b, m, k, n = (generator.randint(3, 7) for _ in range(4))
    if seed % 2:
        b, m = Symbol("b", hint=b, scope=guards).dim, Symbol("m", hint=m, scope=guards).dim
    x, whole, axis = given(b, m, k), given(b, m, k, dtype=INT32), generator.randrange(3)
    for op in elementwise.BY_NAME.values():
        if op is not elementwise.WHERE:
            operand = whole if op in elementwise.BITWISE else x
            yield elementwise.apply(op, *[operand] * (1 if op in elementwise.UNARY else 2))
    yield ir.where(x > ir.constant(np.ones(k, np.float32)), x, 0).cast(FLOAT16).cast(INT8)
    yield x.bitcast(INT32).reshape((b * m, k)).transposed
    yield ir.take(x, ir.check_index(given(n, dtype=INT64) + ir.arange(n), x.shape[axis]), axis)
    yield views.store(ir.concat([x, ir.pad(x, [(n * (a == axis), 0) for a in range(3)])], axis))
    yield ir.scatter(x, given(b, n, k), lambda i, _, j: (i, given(n, 1, dtype=INT64), j), "add")
    yield from (x.sum(axis), ir.softmax(x, axis), reductions.log_softmax(x, axis))
    yield from (ir.normalize(x, axis, 1e-5), ir.scan("add", x, axis))
    yield from (ir.arg_reduce(x, axis), ir.top_k(x, 2, axis), x @ given(b, k, n))
    yield quantized.integer_matmul(given(m, k, dtype=UINT8), None, given(k, n, dtype=INT8), None)
    window = {name: [generator.randint(1, 2), 1] for name in ("strides", "dilations")}
    window["pads"] = [(generator.randint(1, 2), 1), (0, 2)]
    yield ir.convolution(given(b, 2 * k, m + 3, 4), given(2 * n, k, 3, 2), groups=2, **window)
    image, filters = given(b, k, m + 3, 4, dtype=UINT8), given(n, k, 3, 2, dtype=INT8)
    yield quantized.integer_convolution(image, None, filters, None, **window)
    packed = given(n, k, 8, dtype=UINT8)
    yield quantized.block_matmul(given(m, 16 * k), packed, given(n, k), 8, bits=4, int8=False)
    inputs = [x, given(b, n, k), given(b, n, 9), given(b, m, n)]
    steps = (linalg.ScoreStep(elementwise.ADD, (None, 3)),)
    yield node(linalg.ATTENTION, inputs, FLOAT32, (b, m, 9), steps=steps, drop_nan=False)
    eligible, limit = given(b, k, m, dtype=BOOL), given(dtype=INT64)
    yield nms.suppress(given(b, m, 4), given(b, k, m), eligible, limit, given(), m)
    tests = trees.Tests(np.array([0]), np.array([1]), np.uint32([5]), np.array([[~0, ~1]]))
    votes = trees.Votes(np.zeros(2), np.float32([[1], [2]]), 1, "add")
    yield trees.Forest(tests, votes)(given(b, k, dtype=UINT32))
    looped = ir.loop(n, [x], lambda i, state: ir.Iteration([state[0] * 2], [i + 1]))
    yield from (*looped.state, *looped.stacked)


def is_legal(tensor):
    """Judges this node alone."""
    try:
        verify([tensor], Origins(), set(tensor.inputs))
    except AssertionError:
        return False
    return True


def changed(x, *, inputs=None, dtype=None, shape=None, attrs=None):
    parts = zip((inputs, dtype, shape, attrs), (x.inputs, x.dtype, x.shape, x.attrs), strict=True)
    inputs, dtype, shape, attrs = (old if new is None else new for new, old in parts)
    return node(x.op, inputs, dtype, shape, **attrs)


def with_input(x, number, replacement):
    return changed(x, inputs=[*x.inputs[:number], replacement, *x.inputs[number + 1 :]])


@pytest.fixture(scope="module", params=range(4))
def nodes(request):
    return topological(examples(request.param, Guards()))


def test_every_primitive_is_specified_and_has_an_example(nodes):
    listed = pkgutil.iter_modules(primitives.__path__, f"{primitives.__name__}.")
    values = [x for module in listed for x in vars(importlib.import_module(module.name)).values()]
    assert {x for x in values if isinstance(x, Primitive)} == set(SPECIFICATIONS)
    assert {x.op for x in nodes} == set(SPECIFICATIONS)


@pytest.mark.parametrize("seed", range(12))
def test_built_graphs_and_their_expansions_are_legal_without_guards(seed):
    guards = Guards()
    graph = topological(examples(seed, guards))
    graph += [x.op.expand(x) for x in graph if x.op.expand]
    count, verified = len(guards), set()
    verify(graph, Origins(), verified)
    assert (len(guards), verified) == (count, set(topological(graph)))


def accepted(damaged):
    return {x.op.name for x in damaged if is_legal(x)}


def test_a_wrong_type_is_refused(nodes):
    # An input or a state may have any type, and a loop has no value.
    assert accepted(changed(x, dtype=COMPLEX64) for x in nodes) == {"input", "carried", "loop"}
    damaged = (
        with_input(x, number, given(*operand.shape, dtype=COMPLEX64))
        for x in nodes
        for number, operand in enumerate(x.inputs)
    )
    # These take any type for stacked values, a step's operands and zero points.
    assert accepted(damaged) == {"loop", "attention", "block_matmul"}


def test_a_wrong_shape_is_refused(nodes):
    damaged = (
        changed(x, shape=[size + (axis == grown) for axis, size in enumerate(x.shape)])
        for x in nodes
        for grown in range(x.rank)
    )
    # These state a size of their own: for `top_k` the count, and for `forest` the targets.
    assert accepted(damaged) == {"input", "carried", "index", "view", "loop", "top_k", "forest"}
    assert not accepted(changed(x, shape=(*x.shape, -1)) for x in nodes)
    assert not is_legal(given(np.int64(2)))


def test_an_input_of_a_wrong_rank_is_refused(nodes):
    damaged = (
        with_input(x, number, given(*operand.shape, 2, dtype=operand.dtype))
        for x in nodes
        for number, operand in enumerate(x.inputs)
    )
    assert accepted(damaged) == {"loop"}  # It stacks values of any shape.


def test_a_missing_input_or_attribute_is_refused(nodes):
    assert accepted(changed(x, inputs=x.inputs[:-1]) for x in nodes if x.inputs) == {"loop"}
    damaged = (
        changed(x, attrs={name: value for name, value in x.attrs.items() if name != missing})
        for x in nodes
        for missing in x.attrs
    )
    assert not accepted(damaged)


@pytest.mark.parametrize(
    "name, value",
    [
        ("axis", -1),
        ("axis", 3),
        ("axes", (3,)),
        ("axes", (1, 0)),
        ("combine", "mean"),
        ("source", (leaves.AXES[9].dim,)),
        ("value", leaves.AXES[9].dim),
        ("target", (0, 0, 0)),
        ("before", (-1, 0, 0)),
        ("before", (99, 0, 0, 0)),
        ("pads", ((-1, 1), (0, 2))),
        ("window", linalg.Window((0, 1), (1, 1))),
        ("window", linalg.Window((1,), (1,))),
        ("bits", 3),
        ("steps", (linalg.ScoreStep(linalg.MATMUL, (None, 3)),)),
        ("room", 99),
        ("states", 2),
        ("while_state", 0),
    ],
)
def test_a_wrong_attribute_is_refused(nodes, name, value):
    having = [x for x in nodes if name in x.attrs and x.op is not leaves.INPUT]
    assert having
    assert not accepted(changed(x, attrs={**x.attrs, name: value}) for x in having)


def test_a_result_must_be_one_of_its_loop(nodes):
    results = [x for x in nodes if x.op is loops.RESULT]
    assert not accepted(changed(x, attrs={"position": p}) for x in results for p in (-1, 2))


def test_a_negative_width_crops_and_leaves_a_legal_pad():
    padded = ir.pad(ir.constant([[1, 2, 3], [4, 5, 6]]), [(0, -1), (-1, 2)], 9)
    verify([padded], Origins())
    assert padded.array().tolist() == [[2, 3, 9, 9]]


def test_the_message_names_the_problem_the_node_and_its_origin():
    a, b = given(2, 3), given(4, 5)
    wrong = node(linalg.MATMUL, [a, b], FLOAT32, (2, 5))
    origins = Origins([TracedNode("the layer", [a, b], [wrong], [None, None])])
    with pytest.raises(AssertionError) as raised:
        verify([-wrong], origins)
    assert str(raised.value) == (
        "float32[4, 5] should have the shape [3, 5]: "
        "matmul(float32[2, 3], float32[4, 5]): float32[2, 5], from the layer"
    )

"""What every `Tensor` promises, and what `onnxjit.ir` says of itself."""

import ast
import inspect
import operator
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

from onnxjit import ir
from onnxjit.base.dtypes import INT64
from onnxjit.base.errors import Unsupported
from onnxjit.ir.dims import Symbol
from onnxjit.ir.evaluator import evaluate
from onnxjit.ir.primitives import leaves


@pytest.mark.parametrize("name", [*ir.Tensor.__annotations__, "origin"])
def test_no_field_can_be_set_or_deleted(name):
    x = ir.arange(3) + 1
    with pytest.raises(AttributeError):
        setattr(x, name, None)
    with pytest.raises(AttributeError):
        delattr(x, name)


def test_attributes_cannot_be_changed():
    with pytest.raises(TypeError):
        ir.arange(3).sum().attrs["axes"] = ()


@pytest.mark.parametrize("key", [None, "a key of this test"])
def test_a_constant_cannot_be_written_to(key):
    array = np.float32([1, 2, 3])
    with pytest.raises(ValueError, match="read-only"):
        ir.constant(array, key=key).array()[0] = 7
    assert array.flags.writeable


def test_writing_to_the_array_of_a_constant_changes_no_tensor():
    array = np.float32([1, 2, 3])
    first = ir.constant(array)
    array[0] = 7
    assert ir.constant(np.float32([1, 2, 3])) is first
    assert first.array().tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    "name", ["add", "sub", "mul", "and_", "or_", "xor", "lshift", "rshift", "lt", "le", "gt", "ge"]
)
def test_an_operator_takes_a_number_or_a_size_on_either_side(name):
    function, values = getattr(operator, name), np.int64([0, 1, 3, 5])
    x, size = ir.constant(values), Symbol("n", hint=3, scope=object()).dim
    for other in (3, size):
        np.testing.assert_array_equal(evaluate([function(x, other)])[0], function(values, 3))
        np.testing.assert_array_equal(evaluate([function(other, x)])[0], function(3, values))


@pytest.mark.parametrize(
    "build, message",
    [
        (lambda: ir.exp(ir.arange(3)), "exp is not defined on int64"),
        (lambda: ir.constant(np.float32(1)) & 1, "and is not defined on float32"),
        (lambda: ir.softmax(ir.arange(3), 0), "softmax is not defined on int64"),
        (lambda: ir.scan("maximum", ir.arange(3), 0), "cannot accumulate int64 by 'maximum'"),
        (lambda: ir.scatter(ir.arange(3), ir.arange(3), lambda i: [i], "mean"), "by 'mean'"),
    ],
)
def test_an_operation_that_has_no_meaning_is_refused_by_name(build, message):
    with pytest.raises(Unsupported, match=message):
        build()


@pytest.mark.parametrize("length", [0, 1, 5])
def test_evaluating_with_other_sizes_leaves_the_hints(length):
    size = Symbol("n", hint=3, scope=object())
    x = leaves.placeholder(INT64, [size.dim], object())
    [total] = ir.loop(size.dim, [x], lambda i, state: ir.Iteration([state[0] + i])).state
    values = np.arange(length) * 10
    [result] = evaluate([total + ir.arange(size.dim) * size.dim], {x: values}, {size: length})
    np.testing.assert_array_equal(result, values + sum(range(length)) + np.arange(length) * length)
    assert size.hint == 3


def documented_variables():
    """The names whose assignment a docstring follows."""
    for path in Path(ir.__file__).parent.glob("*.py"):
        for statement, following in pairwise(ast.parse(path.read_bytes()).body):
            if isinstance(statement, ast.AnnAssign) and isinstance(following, ast.Expr):
                yield statement.target.id


def test_everything_public_has_a_docstring():
    variables = set(documented_variables())
    public = {name: getattr(ir, name) for name in ir.__all__ if name not in variables}
    for owner in [value for value in public.values() if inspect.isclass(value)]:
        members = ((name, x) for name, x in vars(owner).items() if not name.startswith("_"))
        public |= {name: x for name, x in members if callable(x) or isinstance(x, property)}
    assert [name for name, value in public.items() if not value.__doc__] == []

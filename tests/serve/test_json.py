"""JSON in and out. Long bodies take another way through the parser, so cases run in both forms."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnxjit import ValueType
from onnxjit.base import dtypes
from onnxjit.serve.errors import RequestError
from onnxjit.serve.json.encoding import dumps, encodable
from onnxjit.serve.json.parse import parse, parse_tensors
from onnxjit.serve.json.tensors import decode_inputs
from tests.serve.harness import as_bytes

BY_NAME = {dtype.server_name: dtype for dtype in dtypes.ALL}


def decode(value, dtype="float32", shape=None):
    body = as_bytes(value if isinstance(value, str) else {"x": value})
    declared = ValueType("tensor", BY_NAME[dtype], shape)
    return decode_inputs(parse_tensors(body), {"x": declared}, {})["x"]


def refusal(*arguments):
    with pytest.raises(RequestError) as raised:
        decode(*arguments)
    return raised.value.status, str(raised.value)


@pytest.fixture(params=[1, 1000], ids=["short", "long"])
def copies(request):
    return request.param


@pytest.mark.parametrize(
    "dtype, given, expected",
    [
        ("float32", [0.1, 1, 3.4028235e38], [0.10000000149011612, 1.0, 3.4028234663852886e38]),
        ("float32", [2, True, False], [2.0, 1.0, 0.0]),
        ("float64", [1e300, 10**25], [1e300, 1e25]),
        ("float16", [65519, 2049, 2051], [65504.0, 2048.0, 2052.0]),
        # Rounded directly this would be 2050, but float32 makes it a tie first.
        ("float16", [2049.00001], [2048.0]),
        ("bfloat16", [0.1], [0.10009765625]),
        ("float8e4m3fn", [448, -0.3], [448.0, -0.3125]),
        ("float8e4m3fnuz", [240], [240.0]),
        ("float8e5m2", [57344, 1.3], [57344.0, 1.25]),
        ("float8e5m2fnuz", [-1.5], [-1.5]),
        ("float8e8m0", [8, 0.25], [8.0, 0.25]),
        ("float6e2m3", [7.5, -0.125, 1.06], [7.5, -0.125, 1.0]),
        ("float6e3m2", [28, 0.0625, -4.9], [28.0, 0.0625, -5.0]),
        ("float4e2m1", [6, -0.5, 2.5], [6.0, -0.5, 2.0]),
        ("int64", [2**63 - 1, -(2**63)], [2**63 - 1, -(2**63)]),
        ("int64", [2.0, 2**53 + 1], [2, 2**53 + 1]),
        ("uint64", [1, 2**64 - 1, 1e19], [1, 2**64 - 1, 10**19]),
        ("int8", [-128, 127, True, 1e2], [-128, 127, 1, 100]),
        ("int4", [-8, 7], [-8, 7]),
        ("uint4", [15], [15]),
        ("int2", [-2, 1], [-2, 1]),
        ("uint2", [3.0], [3]),
        ("boolean", [True, False], [True, False]),
        ("string", ["a\0b", "[{", "é"], ["a\0b", "[{", "é"]),
    ],
)
def test_elements_come_back(dtype, given, expected, copies):
    array = decode(given * copies, dtype)
    assert array.dtype == BY_NAME[dtype].numpy
    assert repr(json.loads(dumps(encodable(array)))) == repr(expected * copies)


@pytest.mark.parametrize(
    "dtype, value, status, message",
    [
        ("int8", 300, 400, "Input x holds 300, which does not fit int8"),
        ("uint8", -1, 400, "holds -1,"),
        ("int32", 1.9, 400, "holds 1.9,"),
        ("int64", 2**63, 400, f"holds {2**63},"),
        ("int64", float(2**63), 400, "does not fit int64"),
        ("uint64", 2**64, 400, "does not fit uint64"),
        ("uint64", -1, 400, "holds -1,"),
        ("int4", 8, 400, "holds 8,"),
        ("uint2", 4, 400, "holds 4,"),
        ("float32", 1e39, 400, "holds 1e+39, which does not fit float32"),
        ("float16", 65520, 400, "does not fit float16"),
        ("bfloat16", 3.4e38, 400, "does not fit bfloat16"),
        ("float8e4m3fn", 500, 400, "does not fit"),
        ("float6e2m3", -9, 400, "does not fit"),
        ("float4e2m1", 100, 400, "does not fit"),
        ("complex64", 1, 400, "Not supported type: complex64"),
        ("float32", "1", 500, "holds a string ('1') where it needs a number"),
        ("float32", None, 500, "holds null where"),
        ("int32", {"a": 1}, 500, "holds an object"),
        ("boolean", 1, 500, "holds a number (1) where it needs true or false"),
        ("string", 1, 500, "where it needs a string"),
    ],
)
def test_elements_that_do_not_fit(dtype, value, status, message, copies):
    found, text = refusal([1] * copies + [value], dtype)
    assert (found, message in text) == (status, True), text


@pytest.mark.parametrize(
    "last", [[1], [1, 2, 3], [], 5, [1, [2]], [[1], [2]], [[], [1, 2]], [1, []]], ids=str
)
def test_ragged_nesting(last, copies):
    for rows in ([[1, 2]] * copies + [last], [last] + [[1, 2]] * copies):
        status, text = refusal(rows, "float32", ("n", 2))
        assert (status, "ragged" in text) == (400, True)


@pytest.mark.parametrize(
    "value, dtype, declared, shape",
    [
        ([1, 2, 3], "float32", ("a", "b", "c"), (3, 1, 1)),
        ([1, 2, 3], "float32", (1, 3), (3, 1)),
        ([[1], [2]], "float32", ("a",), (2,)),
        (5, "float32", (), ()),
        ([5], "float32", (), ()),
        ("5", "string", None, None),
        ([[1, 2]], "float32", None, (1, 2)),
        ([[], []], "float32", ("a", "b"), (2, 0)),
        ([], "float32", ("a", 3, 4, 5), (0, 3, 4, 5)),
        ([True] * 4, "boolean", ("n", 2), (2, 2)),
        ([True] * 3, "boolean", ("n", 2), (3, 1)),
        ([1, 2], "float32", (), None),
        (5, "float32", (1,), None),
    ],
)
def test_shapes(value, dtype, declared, shape):
    if shape is None:
        assert refusal(value, dtype, declared)[0] == 400
    else:
        assert decode(value, dtype, declared).shape == shape


def test_the_last_of_duplicate_keys_wins(copies):
    body = json.dumps({"x": [1] * copies, "y": [2] * copies}).replace('"y"', '"x"')
    assert decode(body).tolist() == [2] * copies


@pytest.mark.parametrize("depth, accepted", [(63, True), (64, False), (5000, False)])
def test_depth_counts_in_ignored_keys_too(depth, accepted, copies):
    body = f'{{"x": {[1] * copies}, "other": {"[" * depth}1{"]" * depth}}}'
    if accepted:
        assert decode(body).size == copies
    else:
        assert refusal(body) == (400, "The JSON is nested more than 64 levels deep")


def test_long_arrays_become_no_python_objects():
    tensor = {"shape": [2, 500], "data": [[0.5] * 500] * 2}
    document = parse_tensors(as_bytes({"id": "7", "inputs": [tensor]}))
    assert document["inputs"][0]["data"].shape == (2, 500)
    assert document["inputs"][0]["shape"] == [2, 500]


def _plain(value):
    if isinstance(value, np.ndarray):
        return value.tolist()
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    return [_plain(each) for each in value] if isinstance(value, list) else value


_TEXT = st.text('a[{"\0é', max_size=2)
_DOCUMENTS = st.recursive(
    st.sampled_from([None, True, 1, 0.5, 2**64 - 1, [1] * 70, [0.5] * 70]) | _TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_TEXT, inner, max_size=3),
    max_leaves=8,
)


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(_DOCUMENTS)
def test_both_parsers_agree_with_the_standard_library(document):
    body = json.dumps(document).encode() + b" " * 2000
    assert _plain(parse_tensors(body)) == parse(body) == document


@pytest.mark.parametrize("shape", [(70_000,), (3, 40_000), (20_000, 2, 2), (2, 0), (), (17,)])
def test_outputs_keep_their_nesting(shape):
    array = np.random.default_rng(0).standard_normal(shape).astype("f")
    assert json.loads(dumps(encodable(array))) == array.tolist()


def test_complex_outputs():
    assert dumps(encodable(np.complex64([1 + 2j]))) == b'[{"imag":2.0,"real":1.0}]'

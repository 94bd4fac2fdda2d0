"""JSON tensors. The server reads them as the standard `json` module and plain Python do."""

import contextlib
import json
import math

import numpy as np

from onnxjit import ValueType
from onnxjit.base import dtypes
from onnxjit.serve.errors import RequestError
from onnxjit.serve.json.parse import MAX_DEPTH, parse_tensors
from onnxjit.serve.json.tensors import decode_inputs
from tests.fuzz.mutations import mutate

QUICK_CASES = 2000
TYPES = "float32 float64 float16 int8 uint8 int32 int64 uint64 boolean string".split()  # noqa: SIM905
BY_NAME = {dtype.server_name: dtype for dtype in dtypes.ALL}
ODD_LEAVES = [
    *(True, None, "1", "[{", "ab", {}, {"a": 1, "b": 2}, [], [1], [1, 2], [[1]], -1, 2.0, 0.5, 300),
    *(2**53 + 1, 2**63 - 1, 2**63, -(2**63), 2**64 - 1, 2**64, 10**30, 1e19, 1e39, -3e38, 5e-324),
]
WORDS = b'[ ] [] ],[ { } " , : - . e 0 null true NaN 1e999 \\ud800 \\u0000 "x":1, \xff \0'.split()
REFUSED = None


def make_value(random, name):
    def leaf():
        if random.random() < oddness:
            return random.choice(ODD_LEAVES)
        if name in ("boolean", "string"):
            return random.choice((True, False) if name == "boolean" else ("", "é", "a\0b"))
        return random.uniform(-9, 9) if "float" in name else random.randrange(128)

    def nest(shape):
        return [nest(shape[1:]) for _ in range(shape[0])] if shape else leaf()

    shape = [random.choice((1, 1, 2, 2, 3, 0)) for _ in range(random.randrange(4))]
    shape.insert(random.randint(0, len(shape)), random.choice((1, 2, 70, 70)))
    oddness = random.choice((0, 1, 2)) / max(1, math.prod(shape))
    return nest(shape)


def read_document(body):
    """Raises ValueError for what strict JSON, or the limit on depth, forbids."""

    def finite(text):
        if not math.isfinite(float(text)):
            raise ValueError(text)
        return float(text)

    def integer(text):
        return int(text) if -(2**63) <= int(text) < 2**64 else finite(text)

    def members(pairs):
        json.dumps(pairs, ensure_ascii=False).encode()  # No lone surrogates.
        return dict(pairs)

    def depth(value):
        inner = list(value.values()) if type(value) is dict else value
        return 1 + max(map(depth, inner), default=-1) if type(inner) is list else 0

    hooks = {"parse_float": finite, "parse_constant": finite, "parse_int": integer}
    document = json.loads(body.decode("utf-8-sig"), object_pairs_hook=members, **hooks)
    if depth(document) > MAX_DEPTH:
        raise ValueError("too deep")
    return document


def read_leaf(leaf, name):
    if name in ("boolean", "string"):
        return leaf if type(leaf) is (bool if name == "boolean" else str) else REFUSED
    if type(leaf) not in (int, float, bool):
        return REFUSED
    if "int" in name:
        fits = leaf == int(leaf) and np.iinfo(name).min <= leaf <= np.iinfo(name).max
        return int(leaf) if fits else REFUSED
    with np.errstate(over="ignore"):
        rounded = float(leaf if name == "float64" else np.float32(float(leaf)).astype(name))
    return rounded if math.isfinite(rounded) else REFUSED


def expect(body, name):
    """The shape and the elements of the input x, or `REFUSED`."""
    try:
        document = read_document(body)
    except (ValueError, RecursionError):
        return REFUSED
    if type(document) is not dict:
        return REFUSED
    shape, level = [], [document.get("x")]
    while level and all(type(row) is list and len(row) == len(level[0]) for row in level):
        shape.append(len(level[0]))
        level = [inner for row in level for inner in row]
    elements = [read_leaf(leaf, name) for leaf in level]
    return REFUSED if REFUSED in elements else (shape, elements)


def check(random):
    name = random.choice(TYPES)
    document = {"x": make_value(random, name), "other": random.choice(ODD_LEAVES)}
    body = json.dumps(document, separators=(",", ":")).encode()
    body = mutate(random, body, WORDS) if random.random() < 0.5 else body
    expected, declared = expect(body, name), {"x": ValueType("tensor", BY_NAME[name])}
    for padding in (b"", b" " * 5000):  # Long bodies go to another parser.
        try:
            x = decode_inputs(parse_tensors(body + padding), declared, {})["x"]
        except RequestError as error:
            assert expected is REFUSED, (error, name, body)
        else:
            assert x.dtype == BY_NAME[name].numpy
            assert (list(x.shape), x.ravel().tolist()) == expected, (name, body)
    return "refused" if expected is REFUSED else "read"


def start():
    return contextlib.nullcontext(check)

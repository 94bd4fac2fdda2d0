"""Holds each function to the error bound in its docstring, on each instruction set."""

from functools import cache

import llvmlite.binding as llvm
import numpy as np
import pytest
from mpmath import mp
from scipy import special

from onnxjit.base import dtypes
from onnxjit.codegen.isa import target
from onnxjit.codegen.math import vecmath
from onnxjit.codegen.math.casts import cast
from tests.codegen.lanes import (
    LEVELS,
    any_bits,
    apply,
    assert_identical,
    compile_map,
    pairs,
    special_values,
    ulp_errors,
)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
FLOATS = [np.float32, np.float64]
INTEGERS = [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]


def wider(x):
    return x.astype(np.float64 if x.dtype == np.float32 else np.longdouble)


def erf(x):
    if x.dtype == np.float64:
        return special.erf(x)
    with mp.workdps(25):
        exact = [np.longdouble(str(mp.erf(float(each)))) for each in np.clip(x, -9, 9)]
    return np.copysign(exact, x)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def gelu_tanh(x):
    return x * sigmoid(np.sqrt(x.dtype.type(8) / np.pi) * (x + 0.044715 * x**3))


# The exact function, and the bound in ULP.
FUNCTIONS = {
    "exp": (np.exp, 1.5),
    "expm1": (np.expm1, 2),
    "log": (np.log, 1.5),
    "log1p": (np.log1p, 2),
    "sin": (np.sin, 3),
    "cos": (np.cos, 3),
    "atan": (np.arctan, 3),
    "tanh": (np.tanh, 3),
    "erf": (erf, 5),
    "sigmoid": (sigmoid, 4),
    "exp_not_positive": (np.exp, 3),
    "gelu": (lambda x: 0.5 * x * (1 + erf(x / np.sqrt(x.dtype.type(2)))), 3),
    "gelu_tanh": (gelu_tanh, 2),
}


@cache
def sweep(name, dtype):
    count = 600 if dtype is np.float64 and name in ("erf", "gelu") else 20_000
    random, reach = np.random.default_rng(0), np.log(np.finfo(dtype).max) * 1.2
    ranges = [random.uniform(-limit, limit, count) for limit in (1, 3, 8, reach, 2e6)]
    quarter_turns = np.arange(count) * (np.pi / 2)
    parts = [special_values(dtype), any_bits(dtype, count), quarter_turns, *ranges]
    x = np.concatenate(parts, dtype=dtype)
    x = -np.abs(x) if name == "exp_not_positive" else x
    return x, FUNCTIONS[name][0](wider(x))


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_error_bound(name, dtype, level):
    x, exact = sweep(name, dtype)
    got = apply(level, getattr(vecmath, name), x)
    errors = ulp_errors(got, exact, x if "gelu" in name else None)
    if name in ("sigmoid", "exp_not_positive"):
        is_flushed = (got == 0) & (exact < np.finfo(dtype).tiny * 1.001)
        errors = np.where(is_flushed, 0, errors - 1.5 * np.clip(np.nan_to_num(-x), 0, 1000))
    worst = errors.argmax()
    assert errors[worst] <= FUNCTIONS[name][1], (x[worst], got[worst], exact[worst])
    if name in ("tanh", "erf", "sigmoid"):
        assert np.nanmax(np.abs(got)) == 1


@pytest.mark.parametrize("level", LEVELS)
def test_softmax_weights_are_exact_at_the_ends(level):
    x = np.float32([0, -0.0, -np.inf, -3e38, -1e4, -90, np.nan])
    got = apply(level, vecmath.exp_not_positive, x)
    assert_identical(got, np.float32([1, 1, 0, 0, 0, 0, np.nan]))


def test_the_float64_nearest_to_a_quarter_turn():
    x = np.array([6381956970095103 * 2.0**797])
    assert ulp_errors(apply(LEVELS[0].values[0], vecmath.cos, x), np.cos(wider(x))).max() <= 3


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("dtype", FLOATS)
def test_power(dtype, level):
    random, reach = np.random.default_rng(0), np.log(np.finfo(dtype).max) * 1.1
    bases = np.concatenate([np.abs(any_bits(dtype, 9000)), random.uniform(0.5, 2, 20_000)])
    exponents = random.uniform(-reach, reach, bases.size) / np.log(bases)
    cases = [pairs(special_values(dtype)), pairs(np.arange(-40, 41) / 2), (bases, exponents)]
    x, y = (np.concatenate(each, dtype=dtype) for each in zip(*cases, strict=True))
    got, exact = apply(level, vecmath.power, x, y), np.power(wider(x), wider(y))
    assert ulp_errors(got, exact).max() <= 1
    is_held = exact.astype(dtype) == exact
    is_held[-bases.size :] = False
    assert_identical(got[is_held], exact[is_held].astype(dtype))


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("dtype", FLOATS)
def test_float_remainder_is_exact(dtype, level):
    random, tiny = np.random.default_rng(0), np.finfo(dtype).tiny
    cases = [
        pairs(special_values(dtype)),
        pairs(np.arange(-50, 50) * 0.1),
        pairs(random.uniform(0, 2, 50) ** 9 * tiny),
        (any_bits(dtype, 20_000, seed=1), any_bits(dtype, 20_000, seed=2)),
    ]
    a, b = (np.concatenate(each, dtype=dtype) for each in zip(*cases, strict=True))
    assert_identical(apply(level, vecmath.remainder, a, b), np.fmod(a, b))


def integers_of_all_sizes(dtype, count):
    info = np.iinfo(dtype)
    ends = np.array([0, 1, 2, 3, info.max, info.max - 1, info.min, info.min + 1], dtype)
    spread = any_bits(dtype, count) >> (np.arange(count) % info.bits).astype(dtype)
    return np.concatenate([ends, -ends, spread])


def truncating_division(a, b):
    rest = np.fmod(a, b)
    return (a - rest) // b, rest


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integer_division_is_exact(dtype, level):
    a, b = pairs(integers_of_all_sizes(dtype, 128))
    # Multiples of the divisor and their neighbours are where an estimate goes wrong.
    multiples = a - np.fmod(a, b)
    a, b = np.concatenate([a, multiples, multiples - 1, multiples + 1]), np.tile(b, 4)
    quotient, rest = truncating_division(a, b)
    assert_identical(apply(level, vecmath.divide, a, b), quotient)
    assert_identical(apply(level, vecmath.remainder, a, b), rest)


@pytest.mark.parametrize("divisor", [1, 7, 64, -1, -8, 0, 1_000_003, 2**31 - 1])
@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.uint64])
def test_division_by_a_constant_is_exact(dtype, divisor):
    a, b = integers_of_all_sizes(np.dtype(dtype), 5000), np.array(divisor).astype(dtype)
    for function, expected in zip(
        (vecmath.divide, vecmath.remainder), truncating_division(a, b), strict=True
    ):
        got = apply(LEVELS[0].values[0], lambda x: function(x, x.like(int(b))), a)
        assert_identical(got, expected)


@pytest.mark.parametrize("level", LEVELS)
def test_integer_power(level):
    x, y = pairs(np.array([*range(-5, 70), 2**63 - 1, -(2**63)]))
    expected = [
        pow(a, b, 2**64) if b >= 0 or abs(a) == 1 else 0
        for a, b in zip(x.tolist(), y.tolist(), strict=True)
    ]
    assert_identical(apply(level, vecmath.power, x, y), np.uint64(expected).astype(np.int64))


@pytest.mark.parametrize("dtype", [dtypes.FLOAT32, dtypes.FLOAT64], ids=str)
def test_aarch64_code_calls_no_library(dtype):
    def everything(x, y):
        unary = sum(getattr(vecmath, name)(x) for name in FUNCTIONS)
        whole = vecmath.divide(cast(x, dtypes.INT64), cast(y, dtypes.INT64))
        single = cast(whole, dtypes.FLOAT32)
        for narrow in (dtypes.FLOAT16, dtypes.BFLOAT16, dtypes.FLOAT8E5M2):
            single = cast(cast(single, narrow), dtypes.FLOAT32) * 3
        return unary + vecmath.power(x, y) + vecmath.remainder(x, y) + cast(single, dtype)

    code, _ = compile_map(target.NEON, everything, [dtype, dtype], target.NEON.lanes(dtype))
    assert undefined_symbols(code) == 0


def undefined_symbols(code):
    """Count the entries of an ELF symbol table that have a name and no section."""
    sections = llvm.ObjectFileRef.from_data(code).sections()
    [table] = [each.data() for each in sections if each.name() == b".symtab"]
    symbols = np.frombuffer(table, "u4, u2, u2, u8, u8")
    return np.count_nonzero((symbols["f0"] != 0) & (symbols["f2"] == 0))

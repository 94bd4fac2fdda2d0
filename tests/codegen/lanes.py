"""Compiles one function of `Value`s, and maps it over arrays."""

import ctypes

import llvmlite.binding as llvm
import numpy as np
import pytest

from onnxjit.base import dtypes
from onnxjit.codegen.isa import target as targets
from onnxjit.codegen.llvm.builder import Address, Builder, Module
from onnxjit.codegen.llvm.object_code import assemble
from onnxjit.passes.dump import Dump
from onnxjit.runtime import native

RUNNABLE = targets.runnable()
# Each instruction set at its full width, and the best one without vectors.
LEVELS = [
    *(pytest.param((each, each.vector_bytes), id=name) for name, each in RUNNABLE.items()),
    pytest.param((targets.current(), 0), id="scalar"),
]


def compile_map(target, function, types, lanes):
    """Return the object code of `run(count, output, *inputs)`, and the output's type."""
    module = Module(target)
    parameters = [dtypes.INT64, Address(dtypes.UINT8), *map(Address, types)]
    with Builder(module, "run", parameters) as builder:
        count, output, *inputs = builder.arguments
        with builder.loop(0, count, lanes) as position:
            result = function(*((each + position).load(lanes) for each in inputs))
            (output.cast(result.dtype) + position).store(result)
    return assemble(module, "test", Dump()).code, result.dtype


def apply(level, function, *arrays):
    """The code is linked against nothing, so a call into any library fails the test."""
    target, vector_bytes = level
    lanes = max(1, vector_bytes // max(x.itemsize for x in arrays))
    code, dtype = compile_map(target, function, [dtypes.from_numpy(x.dtype) for x in arrays], lanes)
    jit = native.create_jit()
    library = llvm.JITLibraryBuilder().add_object_img(code).export_symbol("run").link(jit, "test")
    size = arrays[0].size
    padded = [np.resize(x, size + lanes) for x in arrays]
    output = np.empty(size + lanes, dtype.numpy)
    run = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * (len(arrays) + 2))(library["run"])
    run(size, *(x.ctypes.data for x in (output, *padded)))
    return output[:size]


def special_values(dtype):
    info = np.finfo(dtype)
    sizes = [0, info.smallest_subnormal, info.tiny, 0.5, 1, 2, 3, 2.5, info.max, np.inf, np.nan]
    return np.array([*sizes, *(-float(size) for size in sizes)], dtype)


def any_bits(dtype, count, seed=0):
    """Values spread evenly over all bit patterns."""
    size = np.dtype(dtype).itemsize
    return np.frombuffer(np.random.default_rng(seed).bytes(count * size), dtype)


def pairs(values):
    return [grid.ravel() for grid in np.meshgrid(values, values)]


def assert_identical(got, expected):
    """Equal, with NaN in the same places and zeros of the same sign."""
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    if "float" in got.dtype.name:
        with np.errstate(invalid="ignore"):
            got, expected = got.astype(np.float64), expected.astype(np.float64)
        np.testing.assert_array_equal(np.signbit(got[got == 0]), np.signbit(expected[got == 0]))
    np.testing.assert_array_equal(got, expected)


def ulp_errors(got, exact, size=None):
    """The errors in units of the last place of `size`, which is by default the exact result."""
    with np.errstate(all="ignore"):
        rounded = exact.astype(got.dtype)
        size = np.abs(rounded if size is None else size)
        unit = np.spacing(np.minimum(size, np.finfo(got.dtype).max * 0.75))
        # Infinity counts as the next number after the largest.
        limit = exact.dtype.type(2) ** np.finfo(got.dtype).maxexp
        difference = np.clip(got.astype(exact.dtype), -limit, limit) - np.clip(exact, -limit, limit)
        errors = np.nan_to_num(np.abs(difference) / unit, nan=np.inf)
    wrong_zero = (got == 0) & (exact == 0) & (np.signbit(got) != np.signbit(exact))
    return np.where(np.isnan(got) & np.isnan(exact), 0, np.where(wrong_zero, np.inf, errors))

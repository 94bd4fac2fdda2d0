"""Compares generated conversions with those of NumPy and ml_dtypes, on each instruction set."""

import numpy as np
import pytest

from onnxjit.base import dtypes
from onnxjit.base.dtypes import FLOAT8E8M0, FLOAT32, FLOAT64, INT8
from onnxjit.codegen.math.casts import cast
from tests.codegen.lanes import LEVELS, any_bits, apply, assert_identical, special_values

pytestmark = [
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
    pytest.mark.parametrize("level", LEVELS),
]
NARROW_FLOATS = [each for each in dtypes.ALL if each.is_narrow and each.is_float]
NARROW_INTEGERS = [each for each in dtypes.ALL if each.is_narrow and each.is_integer]
INTEGERS = [each for each in dtypes.ALL if each.has_arithmetic and each.is_integer]


def every_value(dtype):
    return np.arange(1 << dtype.bits, dtype=f"u{dtype.itemsize}").view(dtype.numpy)


@pytest.mark.parametrize("dtype", NARROW_FLOATS, ids=str)
def test_every_narrow_float_widens(dtype, level):
    x = every_value(dtype)
    assert_identical(apply(level, lambda v: cast(v, FLOAT32), x), x.astype(np.float32))


@pytest.mark.parametrize(
    "dtype", [each for each in NARROW_FLOATS if each is not FLOAT8E8M0], ids=str
)
def test_narrowing_rounds_to_even(dtype, level):
    # Every tie of every format, and the numbers on both sides of it.
    ties = np.arange(1 << 20, dtype=np.uint32)[:: 1 if dtype.bits == 16 else 8] << 12
    x = np.concatenate([ties - 1, ties, ties + 1]).view(np.float32)
    assert_identical(apply(level, lambda v: cast(v, dtype), x), x.astype(dtype.numpy))


@pytest.mark.parametrize("dtype", NARROW_INTEGERS, ids=str)
def test_narrow_integers_wrap(dtype, level):
    x = np.arange(-128, 128, dtype=np.int8)
    narrow = apply(level, lambda v: cast(v, dtype), x)
    assert narrow.tobytes() == x.astype(dtype.numpy).tobytes()
    assert_identical(apply(level, lambda v: cast(v, INT8), narrow), narrow.astype(np.int8))


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
@pytest.mark.parametrize("source", [FLOAT32, FLOAT64], ids=str)
def test_floats_saturate_as_integers(source, dtype, level):
    ends = np.array([dtype.lowest, dtype.highest], source.numpy)
    near = [ends, ends - 1, ends + 1, np.nextafter(ends, 0), np.nextafter(ends, ends * 2)]
    spread = any_bits(dtype.numpy, 200).astype(source.numpy) * 1.5
    x = np.concatenate([special_values(source.numpy), spread, *near])
    expected = [min(max(v, dtype.lowest), dtype.highest) if v == v else 0 for v in x.tolist()]
    got = apply(level, lambda v: cast(v, dtype), x)
    assert got.tolist() == [int(value) for value in expected]

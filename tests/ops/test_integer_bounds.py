"""Bounds on integers hold, and the rewrites that use them keep every result and every error."""

import operator

import numpy as np
import pytest

import onnxjit
from onnxjit import ir
from onnxjit.base.dtypes import BOOL, INT8, INT16, UINT8
from onnxjit.ir.analysis.intervals import interval_of
from onnxjit.ir.evaluator import evaluate
from onnxjit.ir.primitives import leaves
from tests.support import parse

OPERATIONS = [
    *(operator.add, operator.sub, operator.mul, operator.and_, operator.or_, operator.xor),
    *(operator.rshift, ir.remainder, ir.minimum, ir.maximum),
    lambda a, b: ir.where(a < b, a, b),
    lambda a, b: a.cast(BOOL).cast(a.dtype) + b,
]


def test_random_expressions_stay_within_their_bounds():
    random = np.random.default_rng(0)
    x, values = leaves.placeholder(INT8, [256], "x"), np.arange(-128, 128, dtype=np.int8)
    narrowed = 0
    for _ in range(300):
        terms = [x, *(ir.constant(random.integers(-9, 40), INT8) for _ in range(2))]
        for _ in range(6):
            dtype = random.choice([INT8, UINT8, INT16])
            operands = (terms[number].cast(dtype) for number in random.choice(len(terms), 2))
            terms.append(random.choice(OPERATIONS)(*operands))
        for term, array in zip(terms, evaluate(terms, {x: values}), strict=True):
            low, high = interval_of(term)
            assert low <= array.min() and array.max() <= high
            narrowed += not term.foldable and high - low < 255
    assert narrowed > 100


def look_up(buckets, mask):
    model = parse(
        """g (int64[n] x) => (float[n] y) {
            masked = BitwiseAnd(x, mask)
            bucket = Mod(masked, buckets)
            y = Gather(table, bucket)
        }""",
        table=np.arange(7, dtype=np.float32),
        buckets=buckets,
        mask=mask,
    )
    x = np.array([*range(-20, 20), 2**31, 2**32 - 1, 2**32, -(2**63)])
    [y] = onnxjit.InferenceSession(model).run(None, {"x": x})
    np.testing.assert_array_equal(y, (x & mask) % buckets % 7)


@pytest.mark.parametrize("mask", [2**32 - 1, 2**33 - 1, -1])
@pytest.mark.parametrize("buckets", [7, -7])
def test_hashed_look_up(buckets, mask):
    look_up(buckets, mask)


def test_one_bucket_too_many_is_still_an_error():
    with pytest.raises(onnxjit.InvalidArgument, match="index 7"):
        look_up(8, 255)

"""`Region.match` gives the symbols' values for the inputs that fit a region, and only for those."""

import numpy as np
import pytest

from onnxjit.base.dtypes import FLOAT32, INT64
from onnxjit.ir.dims import Symbol
from onnxjit.ir.primitives.leaves import placeholder
from onnxjit.ir.region import ELEMENT_LIMIT, Region, RegionInput

N, V = Symbol("n", hint=4), Symbol("v", hint=3)
REGION = Region(
    [
        RegionInput(placeholder(FLOAT32, [N.dim, 2], "x"), (N.dim, 2)),
        RegionInput(placeholder(INT64, [2], "elements"), (2,), elements=(N.dim, -V.dim)),
        RegionInput(placeholder(INT64, [1], "exact"), (1,), exact=np.int64([7])),
    ],
    [(N.dim - 2, ">="), (V.dim - 5, "!=")],
    [],
)


def inputs(shape=(6, 2), elements=(6, -9), exact=(7,), dtype=np.float32):
    return [np.zeros(shape, dtype), np.int64(elements), np.int64(exact)]


def test_sizes_and_elements_define_symbols():
    assert REGION.match(inputs()) == {N: 6, V: 9}


@pytest.mark.parametrize(
    "change",
    [
        {"dtype": np.float64},
        {"shape": (6, 2, 1)},
        {"shape": (6, 3)},
        {"shape": (5, 2)},
        {"shape": (1, 2), "elements": (1, -9)},
        {"elements": (6, -5)},
        {"elements": (6, 9)},
        {"elements": (6, -ELEMENT_LIMIT)},
        {"elements": (6,)},
        {"exact": (8,)},
        {"exact": 7},
    ],
    ids=str,
)
def test_other_inputs_are_refused(change):
    assert REGION.match(inputs(**change)) is None


def test_a_sequence_is_refused():
    x, *others = inputs()
    assert REGION.match([[x], *others]) is None


def test_a_symbol_without_a_value_keeps_its_traced_one():
    assert REGION.guards_hold({V: 1})
    assert not REGION.guards_hold({N: 1})

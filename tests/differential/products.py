"""How far each element of a product or convolution may lie from its exact value.

A float sum may be reordered, and no more. So an element is judged by its own terms, whatever the
size of its neighbours.
"""

import math
from functools import cached_property

import ml_dtypes
import numpy as np

from tests.differential.specification import OPERATORS, Undefined

PRODUCTS = ("Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul")
# Of the sum of the magnitudes of an element's terms. For float64 it is as many ULP.
_SHARE = 1e-5


def _sum_type(dtype):
    return np.finfo(np.float64 if dtype == np.float64 else np.float32)


class Product:
    """A node on floats, with its operands."""

    def __init__(self, op_type, operands, attributes):
        self._operator, self._attributes = OPERATORS[op_type], attributes
        self._operands = [x if x is None else x.astype(np.float64) for x in operands]
        self.dtype = operands[0].dtype
        self.exact = self._sum(lambda x: x)

    def _sum(self, change):
        """Each element's sum of terms, after a change to every factor."""
        operands = [x if x is None else np.asarray(change(x), np.float64) for x in self._operands]
        scales = {
            name: float(change(self._attributes[name]))
            for name in self._attributes.keys() & {"alpha", "beta"}
        }
        return np.asarray(self._operator(*operands, **self._attributes | scales))

    def check(self):
        """Raise `Undefined` if the order of the terms could decide whether a sum overflows."""
        limit = float(_sum_type(self.dtype).max) / 8
        sizes = [_magnitude(x) for x in self._operands if x is not None]
        ceiling = math.prod(max(1.0, float(x.sum())) for x in sizes)
        if ceiling > limit and self._sum(_magnitude).max(initial=0) > limit:
            raise Undefined("a sum may overflow")

    @cached_property
    def bound(self):
        """The largest error of each element, before it is rounded to its type."""
        sums, magnitudes = _sum_type(self.dtype), self._sum(_magnitude)
        share = _SHARE * float(sums.eps) / float(np.finfo(np.float32).eps)
        terms = self._sum(lambda x: x != 0)
        is_whole = terms == self._sum(lambda x: (x != 0) & (x == np.round(x)))
        # No order gives a larger partial sum than all the terms of one sign.
        largest = (magnitudes + np.abs(self.exact)) / 2
        fits = largest <= 2 / float(ml_dtypes.finfo(self.dtype).eps)
        underflow = terms * float(sums.smallest_subnormal)
        is_exact = (is_whole & fits) | ~np.isfinite(self.exact)
        return np.where(is_exact, 0, share * magnitudes + underflow)

    def admits(self, got):
        low, high, got = (
            np.asarray(x).astype(self.dtype).astype(np.float64)
            for x in (self.exact - self.bound, self.exact + self.bound, got)
        )
        return ((low <= got) & (got <= high)) | (np.isnan(got) & np.isnan(self.exact))

    def disturbed(self, noise, reach):
        """A result within `reach` of the bound. Half of its elements are at that limit."""
        steps = np.clip(noise.uniform(-2, 2, self.exact.shape), -1, 1)
        y = self.exact + steps * reach * self.bound
        # Zero is among the values within the bound, but no draw would land on it.
        return np.where((y * self.exact < 0) & (noise.random(y.shape) < 0.5), 0, y)


def _magnitude(x):
    return np.where(np.isfinite(x), np.abs(x), 0)

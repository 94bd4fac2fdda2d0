"""The built-in example: a classifier with random weights, and the same sums in NumPy."""

from __future__ import annotations

import numpy as np

from onnxjit.base.dtypes import Array
from onnxjit.frontend.example import SHAPES, classifier


class Example:
    def __init__(self) -> None:
        random = np.random.default_rng(0)
        self._weights = {
            name: random.standard_normal(shape, np.float32) / 8 for name, shape in SHAPES.items()
        }
        self.model = classifier(self._weights)

    def expected(self, features: Array) -> Array:
        w1, b1, w2, b2 = (weight.astype(np.float64) for weight in self._weights.values())
        powers = np.exp(np.maximum(features @ w1 + b1, 0) @ w2 + b2)
        return powers / powers.sum(axis=1, keepdims=True)

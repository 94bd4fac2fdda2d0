"""The built-in example: a classifier with random weights, and the same arithmetic in NumPy."""

from __future__ import annotations

import numpy as np

from onnxjit.base.dtypes import Array
from onnxjit.frontend.load.text_format import serialize_text

__all__ = ["Example"]

_CLASSIFIER = """
<ir_version: 10, opset_import: ["" : 21]>
classifier (float[batch, 64] features) => (float[batch, 10] probabilities) {
    hidden = Gemm(features, w1, b1)
    active = Relu(hidden)
    scores = Gemm(active, w2, b2)
    probabilities = Softmax(scores)
}
"""
_SHAPES = {"w1": (64, 128), "b1": (128,), "w2": (128, 10), "b2": (10,)}


class Example:
    """Two dense layers and a softmax. `model` is the contents of its file."""

    def __init__(self) -> None:
        random = np.random.default_rng(0)
        self._weights = {
            name: random.standard_normal(shape, np.float32) / 8 for name, shape in _SHAPES.items()
        }
        self.model = serialize_text(_CLASSIFIER, self._weights)

    def expected(self, features: Array) -> Array:
        """The probabilities for `features`, computed in float64."""
        w1, b1, w2, b2 = (weight.astype(np.float64) for weight in self._weights.values())
        powers = np.exp(np.maximum(features @ w1 + b1, 0) @ w2 + b2)
        return powers / powers.sum(axis=1, keepdims=True)

"""A small model that needs no file."""

from __future__ import annotations

from collections.abc import Mapping

import onnx

from onnxjit.base.dtypes import Array

_CLASSIFIER = """
<ir_version: 10, opset_import: ["" : 21]>
classifier (float[batch, 64] features) => (float[batch, 10] probabilities) {
    hidden = Gemm(features, w1, b1)
    active = Relu(hidden)
    scores = Gemm(active, w2, b2)
    probabilities = Softmax(scores)
}
"""
SHAPES = {"w1": (64, 128), "b1": (128,), "w2": (128, 10), "b2": (10,)}


def classifier(weights: Mapping[str, Array]) -> bytes:
    """Two dense layers and a softmax, with float32 `weights` of the `SHAPES`."""
    model = onnx.parser.parse_model(_CLASSIFIER)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(weights[x], x) for x in SHAPES)
    return model.SerializeToString()

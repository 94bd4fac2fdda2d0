"""Models that are written in ONNX's text format."""

from __future__ import annotations

from collections.abc import Mapping

import onnx

from onnxjit.base.dtypes import Array


def serialize_text(text: str, initializers: Mapping[str, Array]) -> bytes:
    """The contents of an .onnx file for the model that `text` describes, with these weights."""
    model = onnx.parser.parse_model(text)
    for name, array in initializers.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model.SerializeToString()

"""Fills in the types of a model's outputs where its file omits them."""

from __future__ import annotations

import contextlib
import dataclasses

import onnx

from onnxjit.base.errors import Fail
from onnxjit.base.signature import ValueInfo, ValueType
from onnxjit.frontend.load import reader
from onnxjit.frontend.load.loader import dimensions


def infer_outputs(proto: onnx.ModelProto, *, strict: bool) -> tuple[ValueInfo, ...]:
    """The outputs, with what the file omits filled in. Changes `proto`, whose nodes are valid."""
    declared = reader.read_values(proto.graph.output)
    if not strict and all(_is_complete(value.type) for value in declared):
        return tuple(declared)
    sizes = list(dimensions([*proto.graph.input, *proto.graph.output, *proto.graph.value_info]))
    for size in sizes:
        if size.dim_value < 0:
            size.ClearField("dim_value")
    # Inference is incomplete, so its failure only matters where the user has asked for its verdict.
    errors = (onnx.shape_inference.InferenceError, onnx.checker.ValidationError)
    try:
        with contextlib.suppress(ValueError, RuntimeError, IndexError):
            proto = onnx.shape_inference.infer_shapes(proto, strict_mode=strict)
    except errors as error:
        if strict:
            raise Fail(f"the declared types contradict inference: {error}") from None
    names = {size.dim_param for size in sizes}
    for size in dimensions(proto.graph.output):
        if size.dim_param not in names | {""}:
            size.ClearField("dim_param")  # Inference has invented this name.
    inferred = reader.read_values(proto.graph.output)
    return tuple(
        old if _is_complete(old.type) else dataclasses.replace(old, type=new.type)
        for old, new in zip(declared, inferred, strict=True)
    )


def _is_complete(declared: ValueType) -> bool:
    if declared.kind == "tensor":
        return bool(declared.dtype) and declared.shape is not None and None not in declared.shape
    return declared.kind != "unknown"

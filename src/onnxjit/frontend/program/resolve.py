"""Finds what a node means, and which provider runs it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from onnxjit.base import dtypes
from onnxjit.base.errors import Fail, InvalidGraph, RuntimeException, Unsupported
from onnxjit.frontend import ops, registry
from onnxjit.frontend.extensions import DeviceProvider, Provider
from onnxjit.frontend.load import schemas
from onnxjit.frontend.load.graph import Node
from onnxjit.frontend.load.schemas import Schema, TypeName
from onnxjit.frontend.ops.contrib import common, refused
from onnxjit.frontend.registry import Definition, TraceFunction
from onnxjit.ir import Tensor
from onnxjit.ir.dims import hint
from onnxjit.runtime.abi import MAX_SIZE

# Where the schema leaves an operator's output type open, one of these gives its number.
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")


def opset_of(node: Node, opsets: Mapping[str, int]) -> int:
    if node.domain == common.DOMAIN:
        # ONNX Runtime assumes this import, and its optimizer sometimes leaves it out.
        return opsets.get(node.domain, 1)
    if node.domain not in opsets:
        raise InvalidGraph(f'the model imports no opset of the domain "{node.domain}"')
    return opsets[node.domain]


def checked_schema(node: Node, opset: int) -> Schema | None:
    """The schema of a built-in operator, once the node is found to follow it."""
    latest = schemas.REVIEWED.get(node.domain, opset)
    if opset > latest:
        domain = node.domain or "ai.onnx"
        raise Fail(f'opset {opset} of "{domain}" is too new: the latest one supported is {latest}')
    schema = schemas.find(node.domain, node.op_type, opset)
    if schema:
        schema.check_node(node)
    return schema


def built_in(node: Node, opset: int, schema: Schema | None) -> Definition:
    ops.load_all()
    definition = registry.find(node.domain, node.op_type, opset)
    if definition:
        return definition
    if schema:
        raise Unsupported(f"version {schema.version} of {node.op_type} is not implemented")
    if reason := refused.reason(node.domain, node.op_type):
        raise Unsupported(reason)
    error = InvalidGraph if node.domain in schemas.REVIEWED else Fail
    domain = node.domain or "ai.onnx"
    raise error(f'unknown operator: opset {opset} of "{domain}" has no {node.op_type}')


def output_types(node: Node, schema: Schema | None, types: Sequence[TypeName]) -> list[TypeName]:
    """Check the inputs' types, and infer what can be of the outputs' without tracing."""
    if schema is None:
        return [None] * len(node.outputs)
    inferred = schema.infer_types(node, types)
    if inferred == [None]:
        numbers = [node.attributes.get(name) for name in _TYPE_ATTRIBUTES]
        named = [dtype.tensor_type for dtype in dtypes.ALL if dtype.number in numbers]
        if isinstance(value := node.attributes.get("value"), np.ndarray):
            named.append(dtypes.from_numpy(value.dtype).tensor_type)
        elif node.op_type in _CONTAINER_OUTPUT_TYPES and types and types[0]:
            named.append(_CONTAINER_OUTPUT_TYPES[node.op_type](types[0]))
        return [next((name for name in named if name in schema.outputs[0].types), None)]
    return inferred


def _element_type(name: str) -> str:
    return name.partition("(")[2].removesuffix(")")


# The type of the output, from that of the first input.
_CONTAINER_OUTPUT_TYPES: dict[str, Any] = {
    "SequenceConstruct": "seq({})".format,
    "SplitToSequence": "seq({})".format,
    "SequenceAt": _element_type,
    "ConcatFromSequence": _element_type,
    "OptionalGetElement": lambda name: _element_type(name) if name.startswith("opt") else name,
}


def checked(function: TraceFunction, node: Node, schema: Schema | None) -> TraceFunction:
    """Check the types that were not known at load, and that every output is computed."""

    # A trace sees an optional tensor as the tensor itself.
    takes_optional = node.op_type in ("OptionalHasElement", "OptionalGetElement")

    def trace(*inputs: Tensor | None) -> Sequence[Tensor | None]:
        if schema and not takes_optional:
            schema.infer_types(node, [None if x is None else x.dtype.tensor_type for x in inputs])
        results = function(*inputs)
        if not (isinstance(results, Sequence) and all(map(_is_result, results))):
            raise RuntimeException(f"the function returned {type(results).__name__}, not tensors")
        for number, name in enumerate(node.outputs):
            if name and (number >= len(results) or results[number] is None):
                raise Unsupported(f'output {number} ("{name}") is not implemented')
        for result in results:
            # NumPy cannot describe an empty array whose other sizes overflow, either.
            if result is not None and math.prod(hint(n) or 1 for n in result.shape) > MAX_SIZE:
                raise Fail(f"its result, {result}, is too large: the limit is 2^47 elements")
        return results

    return trace


def _is_result(value: Any) -> bool:
    return value is None or isinstance(value, Tensor)


def choose_provider(
    providers: Sequence[Provider], node: Node, version: int, types: Sequence[TypeName]
) -> tuple[Provider | None, str]:
    """The first provider that takes the node, and why those before it did not."""
    reasons: list[str] = []
    for provider in providers:
        if isinstance(provider, DeviceProvider):
            return provider, "; ".join(reasons)
        versions = provider.operators.get((node.domain, node.op_type), ())
        if version in versions:
            refusal = provider.refusal(node, types)
        else:
            refusal = f"it does not declare version {version} of {node.op_type}"
        if refusal is None:
            return provider, "; ".join(reasons)
        reasons.append(f"{provider.name}: {refusal}")
    return None, "; ".join(reasons)

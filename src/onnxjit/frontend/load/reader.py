"""Turns protobuf messages into `frontend.load.graph` objects."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import onnx
from onnx import AttributeProto

from onnxjit.base import dtypes
from onnxjit.base.errors import InvalidGraph, OnnxJitError
from onnxjit.base.signature import ModelMetadata, ValueInfo, ValueType
from onnxjit.frontend.load.graph import AttributeReference, Graph, LocalFunction, Model, Node
from onnxjit.frontend.load.tensors import TensorReader


def read_model(proto: onnx.ModelProto, tensors: TensorReader) -> Model:
    functions = {}
    for each in proto.functions:
        key = _domain(each.domain), _text(each.name), _text(each.overload)
        if key in functions:
            raise InvalidGraph(f'the function "{each.name}" is defined twice')
        functions[key] = _read_function(each, tensors)
    graph, metadata = _read_graph(proto.graph, tensors), _read_metadata(proto)
    return Model(graph, _read_opsets(proto), proto.ir_version, metadata, functions)


def _read_opsets(proto: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    return {_domain(entry.domain): entry.version for entry in proto.opset_import}


def _read_function(proto: onnx.FunctionProto, tensors: TensorReader) -> LocalFunction:
    inputs, outputs = (
        [ValueInfo(_text(name), ValueType("unknown")) for name in names]
        for names in (proto.input, proto.output)
    )
    body = Graph([_read_node(node, tensors) for node in proto.node], inputs, outputs, {})
    defaults = {_text(each.name): _read_attribute(each, tensors) for each in proto.attribute_proto}
    attributes = dict.fromkeys(map(_text, proto.attribute)) | defaults
    return LocalFunction(body, _read_opsets(proto), attributes, proto.ByteSize())


def _read_metadata(proto: onnx.ModelProto) -> ModelMetadata:
    return ModelMetadata(
        producer_name=_text(proto.producer_name),
        graph_name=_text(proto.graph.name),
        graph_description=_text(proto.graph.doc_string),
        domain=_text(proto.domain),
        description=_text(proto.doc_string),
        version=proto.model_version,
        custom_metadata_map={_text(each.key): _text(each.value) for each in proto.metadata_props},
    )


def _text(field: str | bytes) -> str:
    """Protobuf hands over a text that is not UTF-8 as bytes."""
    return field if isinstance(field, str) else field.decode(errors="backslashreplace")


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else _text(name)


def read_values(protos: Iterable[onnx.ValueInfoProto]) -> list[ValueInfo]:
    return [ValueInfo(_text(value.name), _read_type(value.type)) for value in protos]


def _read_graph(proto: onnx.GraphProto, tensors: TensorReader) -> Graph:
    dense = {_text(each.name): tensors.read_initializer(each) for each in proto.initializer}
    sparse = {_text(x.values.name): tensors.read_sparse(x) for x in proto.sparse_initializer}
    return Graph(
        [_read_node(node, tensors) for node in proto.node],
        read_values(proto.input),
        read_values(proto.output),
        dense | sparse,
    )


def _read_node(proto: onnx.NodeProto, tensors: TensorReader) -> Node:
    inputs, outputs = tuple(map(_text, proto.input)), tuple(map(_text, proto.output))
    node = Node(_domain(proto.domain), _text(proto.op_type), _text(proto.name), inputs, outputs, {})
    node.overload = _text(proto.overload)
    for entry in proto.attribute:
        try:
            if _text(entry.name) in node.attributes:
                raise InvalidGraph("it is given twice")
            node.attributes[_text(entry.name)] = _read_attribute(entry, tensors)
        except OnnxJitError as error:
            raise error.within(f'{node}: attribute "{entry.name}"') from None
    return node


# The field that holds each type of attribute.
_FIELDS = {
    AttributeProto.FLOAT: "f",
    AttributeProto.INT: "i",
    AttributeProto.STRING: "s",
    AttributeProto.TENSOR: "t",
    AttributeProto.SPARSE_TENSOR: "sparse_tensor",
    AttributeProto.GRAPH: "g",
    AttributeProto.TYPE_PROTO: "tp",
    AttributeProto.FLOATS: "floats",
    AttributeProto.INTS: "ints",
    AttributeProto.STRINGS: "strings",
    AttributeProto.TENSORS: "tensors",
    AttributeProto.SPARSE_TENSORS: "sparse_tensors",
    AttributeProto.GRAPHS: "graphs",
    AttributeProto.TYPE_PROTOS: "type_protos",
}


def _read_attribute(proto: AttributeProto, tensors: TensorReader) -> Any:
    if proto.ref_attr_name:
        return AttributeReference(_text(proto.ref_attr_name))
    name = _FIELDS[proto.type] if proto.type else _find_filled_field(proto)
    value = getattr(proto, name)
    return tuple(value) if name in ("floats", "ints") else _read_value(value, tensors)


def _find_filled_field(proto: AttributeProto) -> str:
    """The first IR version did not record an attribute's type."""
    for field, _ in proto.ListFields():
        if field.name in _FIELDS.values():
            return field.name
    raise InvalidGraph("it has no type and no value")


def _read_value(value: Any, tensors: TensorReader) -> Any:
    match value:
        case int() | float():
            return value
        case bytes():
            # Custom operators keep binary data in strings, which this decoding does not lose.
            return value.decode(errors="surrogateescape")
        case onnx.TensorProto():
            return tensors.read(value)
        case onnx.SparseTensorProto():
            return tensors.read_sparse(value)
        case onnx.GraphProto():
            return _read_graph(value, tensors)
        case onnx.TypeProto():
            return _read_type(value)
    return tuple(_read_value(each, tensors) for each in value)


def _read_type(proto: onnx.TypeProto) -> ValueType:
    match proto.WhichOneof("value"):
        case "tensor_type":
            tensor = proto.tensor_type
            dtype = dtypes.from_number(tensor.elem_type) if tensor.elem_type else None
            shape = tuple(map(_read_size, tensor.shape.dim)) if tensor.HasField("shape") else None
            return ValueType("tensor", dtype, shape)
        case "sequence_type":
            return ValueType("seq", element=_read_type(proto.sequence_type.elem_type))
        case "optional_type":
            return ValueType("optional", element=_read_type(proto.optional_type.elem_type))
        case "map_type":
            key = dtypes.from_number(proto.map_type.key_type)
            return ValueType("map", key, element=_read_type(proto.map_type.value_type))
    return ValueType("unknown")


def _read_size(proto: onnx.TensorShapeProto.Dimension) -> int | str | None:
    if proto.HasField("dim_value"):
        return proto.dim_value if proto.dim_value >= 0 else None
    return _text(proto.dim_param) or None

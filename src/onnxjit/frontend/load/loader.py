"""Opens a model: parses it without its weights, and applies what the session's options ask."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import onnx
from google.protobuf.message import DecodeError

from onnxjit.base.errors import Fail, InvalidArgument, InvalidGraph, InvalidProtobuf
from onnxjit.base.signature import ValueType
from onnxjit.frontend.load import reader, wire
from onnxjit.frontend.load.storage import INLINE, Storage


def parse(storage: Storage) -> onnx.ModelProto:
    """Return a model whose large tensors are all external data, for `storage` to read."""
    if storage.size == 0:
        raise InvalidArgument("No graph was found in the protobuf: the model is empty")
    try:
        proto = onnx.ModelProto.FromString(wire.externalize_weights(storage.stream, storage.size))
        if not proto.HasField("graph"):
            raise InvalidProtobuf("it has no graph")
    except (DecodeError, InvalidProtobuf) as error:
        found = error.detail if isinstance(error, InvalidProtobuf) else "protobuf parsing failed"
        reason = storage.describe_wrong_model() or found
        raise InvalidProtobuf(f"this is not a usable ONNX model: {reason}") from None
    if proto.ir_version > onnx.IR_VERSION:
        raise Fail(f"the IR version is {proto.ir_version}; the newest known is {onnx.IR_VERSION}")
    if not proto.opset_import and proto.ir_version >= 3:
        raise Fail("the model imports no opset; the file may be cut off")
    if not proto.opset_import:
        proto.opset_import.add(domain="", version=1)
    names = [value.name for value in proto.graph.input]
    if len(set(names)) < len(names):
        raise InvalidGraph(f"the graph declares an input twice: {names}")
    for value in reader.read_values(proto.graph.input):
        if value.type.element == ValueType("unknown"):
            raise InvalidGraph(f'the input "{value.name}" does not declare what it holds')
    return proto


def external_tensors(message: Any) -> Iterator[onnx.TensorProto]:
    if isinstance(message, onnx.TensorProto):
        if message.data_location == onnx.TensorProto.EXTERNAL:
            yield message
        return
    for field, value in message.ListFields():
        if field.message_type:
            for child in [value] if hasattr(value, "ListFields") else value:
                yield from external_tensors(child)


def external_locations(proto: onnx.ModelProto) -> list[str]:
    entries = (entry for tensor in external_tensors(proto) for entry in tensor.external_data)
    return sorted({entry.value for entry in entries if entry.key == "location"} - {INLINE})


def dimensions(values: Sequence[onnx.ValueInfoProto]) -> Iterator[onnx.TensorShapeProto.Dimension]:
    return (size for value in values for size in value.type.tensor_type.shape.dim)


def fix_sizes(
    proto: onnx.ModelProto, by_name: Mapping[str, int], by_denotation: Mapping[str, int]
) -> None:
    """Give the free dimensions of the inputs the sizes that their names or denotations select."""
    for size in dimensions(proto.graph.input):
        asked = {by_name.get(size.dim_param), by_denotation.get(size.denotation.lower())}
        sizes = {each for each in asked if each is not None}
        if sizes and size.HasField("dim_value") and size.dim_value >= 0:
            sizes.add(size.dim_value)
        if len(sizes) > 1:
            label = size.dim_param or size.denotation
            raise InvalidArgument(f'the dimension "{label}" is given the sizes {sorted(sizes)}')
        if sizes:
            size.dim_value = sizes.pop()
    for size in dimensions(proto.graph.output):
        if size.dim_param in by_name:
            size.dim_value = by_name[size.dim_param]


def add_outputs(proto: onnx.ModelProto, names: Sequence[str]) -> None:
    graph = proto.graph
    known = {name for node in graph.node for name in node.output if name}
    known.update((each.name for each in graph.input), (each.name for each in graph.initializer))
    present = {value.name for value in graph.output}
    declared = {value.name: value for value in (*graph.value_info, *graph.input)}
    for name in dict.fromkeys(names):
        if name not in known and name not in present:
            raise InvalidArgument(f'the main graph has no tensor named "{name}"')
        if name not in present:
            graph.output.append(declared.get(name, onnx.ValueInfoProto(name=name)))

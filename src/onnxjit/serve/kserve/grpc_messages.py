"""The protobuf messages of the Open Inference Protocol, built at import from a table.

They live in a pool of their own, so a client library in the same process can define them too.
"""

from __future__ import annotations

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

PACKAGE = "inference"

# Each field is "type name", numbered from 1. "type[]" repeats, and "type{}" is a map from strings.
_NAMED = ["string name", "string version"]
_TENSOR = ["string name", "string datatype", "int64[] shape"]
_INFERENCE = ["string model_name", "string model_version", "string id", "Parameter{} parameters"]
_REPOSITORY_MODEL = ["string repository_name", "string model_name", "Parameter{} parameters"]
_MESSAGES = {
    "Parameter": [],  # Only the names of parameters matter to us.
    "Contents": [
        "bool[] bool_contents",
        "int32[] int_contents",
        "int64[] int64_contents",
        "uint32[] uint_contents",
        "uint64[] uint64_contents",
        "float[] fp32_contents",
        "double[] fp64_contents",
        "bytes[] bytes_contents",
    ],
    "Tensor": [*_TENSOR, "Parameter{} parameters", "Contents contents"],
    "TensorMetadata": _TENSOR,
    "RequestedOutput": ["string name", "Parameter{} parameters"],
    "ModelIndex": [*_NAMED, "string state", "string reason"],
    "ServerLiveRequest": [],
    "ServerLiveResponse": ["bool live"],
    "ServerReadyRequest": [],
    "ServerReadyResponse": ["bool ready"],
    "ServerMetadataRequest": [],
    "ServerMetadataResponse": [*_NAMED, "string[] extensions"],
    "ModelReadyRequest": _NAMED,
    "ModelReadyResponse": ["bool ready"],
    "ModelMetadataRequest": _NAMED,
    "ModelMetadataResponse": [
        "string name",
        "string[] versions",
        "string platform",
        "TensorMetadata[] inputs",
        "TensorMetadata[] outputs",
        "string{} properties",
    ],
    "ModelInferRequest": [
        *_INFERENCE,
        "Tensor[] inputs",
        "RequestedOutput[] outputs",
        "bytes[] raw_input_contents",
    ],
    "ModelInferResponse": [*_INFERENCE, "Tensor[] outputs", "bytes[] raw_output_contents"],
    "RepositoryIndexRequest": ["string repository_name", "bool ready"],
    "RepositoryIndexResponse": ["ModelIndex[] models"],
    "RepositoryModelLoadRequest": _REPOSITORY_MODEL,
    "RepositoryModelLoadResponse": [],
    "RepositoryModelUnloadRequest": _REPOSITORY_MODEL,
    "RepositoryModelUnloadResponse": [],
}

_FieldProto = descriptor_pb2.FieldDescriptorProto


def _add_field(message: Any, number: int, kind: str, name: str) -> None:
    if kind.endswith("{}"):
        entry = message.nested_type.add(name=f"{name.title()}Entry")
        entry.options.map_entry = True
        _add_field(entry, 1, "string", "key")
        _add_field(entry, 2, kind.removesuffix("{}"), "value")
        kind = f"{message.name}.{entry.name}[]"
    label = _FieldProto.LABEL_REPEATED if kind.endswith("[]") else _FieldProto.LABEL_OPTIONAL
    field, kind = message.field.add(name=name, number=number, label=label), kind.removesuffix("[]")
    if kind.islower():
        field.type = _FieldProto.Type.Value(f"TYPE_{kind.upper()}")
    else:
        field.type, field.type_name = _FieldProto.TYPE_MESSAGE, f".{PACKAGE}.{kind}"


def _build() -> dict[str, Any]:
    file = descriptor_pb2.FileDescriptorProto(
        name="inference.proto", package=PACKAGE, syntax="proto3"
    )
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for number, field in enumerate(fields, 1):
            _add_field(message, number, *field.split())
    classes = message_factory.GetMessages([file], descriptor_pool.DescriptorPool())
    return {name: classes[f"{PACKAGE}.{name}"] for name in _MESSAGES}


MESSAGES = _build()

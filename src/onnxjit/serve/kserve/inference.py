"""The Open Inference Protocol (KServe v2), apart from how REST and gRPC spell its messages."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxjit import ValueType, __version__
from onnxjit.base import dtypes
from onnxjit.base.dtypes import BOOL, STRING, Array, DType
from onnxjit.serve.errors import BadRequest, NoSuchResource, brief
from onnxjit.serve.json.tensors import decode_elements
from onnxjit.serve.models.model import ServedModel, sizes_of, type_string
from onnxjit.serve.models.queues import Feed
from onnxjit.serve.service import Service

SERVER_METADATA = {
    "name": "onnxjit",
    "version": __version__,
    "extensions": ["binary_tensor_data", "model_repository"],
}
# Extensions that change what a request means, so that ignoring them would give a wrong answer.
_UNSUPPORTED = frozenset(["classification", "shared_memory_region", "sequence_id", "config"])
_LENGTH = struct.Struct("<I")
_MAX_ELEMENTS = 1 << 48


def _datatype(dtype: DType) -> str:
    special = {BOOL: "BOOL", STRING: "BYTES", dtypes.BFLOAT16: "BF16"}
    return special.get(dtype) or dtype.server_name.upper().replace("FLOAT", "FP")


# The protocol has no names for the types below 16 bits. Ours follow its pattern.
DATATYPES = {dtype: _datatype(dtype) for dtype in dtypes.ALL}


@dataclass(slots=True)
class InputTensor:
    """`data` is a memoryview of raw bytes, or elements that `decode_elements` takes."""

    name: str
    datatype: str
    shape: Sequence[int]
    data: Any


def find(service: Service, name: str, version: str) -> ServedModel:
    """Without a version, the latest that is loaded."""
    store = service.store
    model = store.models.get((name, version or store.latest.get(name, "")))
    if model is None:
        which = f" in version {brief(version)}" if version else ""
        raise NoSuchResource(f"The model {brief(name)} is not loaded{which}")
    return model


def model_metadata(service: Service, name: str, version: str) -> dict[str, Any]:
    model = find(service, name, version)
    refusal = model.batching.refusal
    if not refusal and service.config.max_batch == 1:
        refusal = "--max-batch is 1"
    return {
        "name": name,
        "versions": service.store.versions(name),
        "platform": "onnx_onnxv1",
        "inputs": [_describe(*each) for each in model.inputs.items()],
        "outputs": [_describe(*each) for each in model.outputs.items()],
        "properties": {"batching": "off", "batching_reason": refusal}
        if refusal
        else {"batching": "on"},
    }


def _describe(name: str, declared: ValueType) -> dict[str, Any]:
    dtype = declared.dtype if declared.kind == "tensor" else None
    datatype = DATATYPES[dtype] if dtype else type_string(declared)
    return {"name": name, "datatype": datatype, "shape": sizes_of(declared)}


def check_parameters(parameters: Iterable[str]) -> None:
    for name in parameters:
        if name in _UNSUPPORTED or name.startswith("file:"):
            raise BadRequest(f"The parameter {brief(name)} is not supported")


async def index(service: Service, *, only_ready: bool) -> list[dict[str, str]]:
    stored = set() if only_ready else await service.converter.run(service.store.stored)
    loaded = service.store.models.keys()
    return [
        {"name": name, "version": version}
        | (
            {"state": "READY"}
            if (name, version) in loaded
            else {"state": "UNAVAILABLE", "reason": "unloaded"}
        )
        for name, version in sorted(stored | loaded)
    ]


async def load(service: Service, name: str) -> None:
    """Load the latest version that has a file, and replace those loaded with their files."""
    store = service.store
    stored = await service.converter.run(store.stored_versions, name)
    loaded = [store.models[name, version] for version in store.versions(name)]
    wanted = {version: store.options(name, version) for version in stored[-1:]}
    for model in loaded:
        if not model.is_upload and (model.version in stored or model.options.path):
            wanted[model.version] = model.options
    if not wanted:
        raise NoSuchResource(f"The model {brief(name)} has no file in the model folder")
    for version, options in wanted.items():
        await store.load(name, version, options, replace=True)


def unload(service: Service, name: str) -> None:
    """Unload every version. It is no error if there is none."""
    for version in service.store.versions(name):
        service.store.remove(name, version)


def conversion_size(model: ServedModel, raw_size: int) -> int:
    """How many of a request's raw bytes take work to read. Numbers are used where they lie."""
    return raw_size if any(each.dtype is STRING for each in model.inputs.values()) else 0


def read_feed(model: ServedModel, inputs: Iterable[InputTensor], wanted: Iterable[str]) -> Feed:
    """Check a request against its model. `wanted` names outputs."""
    model.count_execution()
    for name in wanted:
        if name not in model.outputs:
            raise BadRequest(f"There is no output {brief(name)}; there are {list(model.outputs)}")
    feed: Feed = dict.fromkeys(model.inputs)
    for each in inputs:
        declared = model.inputs.get(each.name) or model.overridable.get(each.name)
        if declared is None:
            raise BadRequest(
                f"There is no input {brief(each.name)}; there are {list(model.inputs)}"
            )
        if feed.get(each.name) is not None:
            raise BadRequest(f"Input {each.name} is given twice")
        feed[each.name] = _read_tensor(each, declared)
    for name, declared in model.inputs.items():
        if feed[name] is None and declared.kind != "optional":
            raise BadRequest(f"Input {name} is missing")
    return feed


def _read_tensor(given: InputTensor, declared: ValueType) -> Array:
    name, shape = given.name, given.shape
    if declared.kind == "optional" and declared.element:
        declared = declared.element
    dtype = declared.dtype
    if declared.kind != "tensor" or dtype is None:
        raise _not_a_tensor(f"Input {name}")
    if given.datatype != DATATYPES[dtype]:
        raise BadRequest(f"Input {name} is {DATATYPES[dtype]}, not {brief(given.datatype)}")
    valid = len(shape) <= 64 and all(type(size) is int and size >= 0 for size in shape)
    if not valid or math.prod(filter(None, shape)) > _MAX_ELEMENTS:
        raise BadRequest(f"Input {name} cannot have the shape {brief(shape)}")
    if type(given.data) is memoryview:
        elements = _from_bytes(name, given.data, dtype)
    else:
        elements = decode_elements(name, given.data, dtype)
    if elements.size != math.prod(shape):
        raise BadRequest(
            f"Input {name} has {elements.size} elements, and its shape {list(shape)} "
            f"needs {math.prod(shape)}"
        )
    if elements.ndim > 1 and elements.size and list(elements.shape) != list(shape):
        raise BadRequest(f"Input {name} is nested as {list(elements.shape)}, not as {list(shape)}")
    return elements.reshape(shape)


def _from_bytes(name: str, raw: memoryview, dtype: DType) -> Array:
    if dtype is STRING:
        return np.array(decode_texts(name, _split_strings(name, raw)), object)
    if len(raw) % dtype.itemsize:
        raise BadRequest(f"Input {name} has {len(raw)} bytes: not a whole number of elements")
    if dtype is BOOL:
        return np.frombuffer(raw, np.uint8) != 0
    if dtype.bits < 8:  # Each takes a byte, of which only the low bits count.
        mask = (1 << dtype.bits) - 1
        return (np.frombuffer(raw, np.uint8) & mask).view(dtype.numpy)
    return np.frombuffer(raw, dtype.numpy)


def _split_strings(name: str, raw: memoryview) -> list[memoryview]:
    strings, position = [], 0
    while position + _LENGTH.size <= len(raw):
        start = position + _LENGTH.size
        position = start + _LENGTH.unpack_from(raw, position)[0]
        strings.append(raw[start:position])
    if position != len(raw):
        raise BadRequest(f"Input {name} is not a run of strings, each after its 4-byte length")
    return strings


def decode_texts(name: str, strings: Iterable[bytes | memoryview]) -> list[str]:
    try:
        return [str(string, "utf-8") for string in strings]
    except UnicodeDecodeError as error:
        raise BadRequest(f"Input {name} holds {brief(error.object)}, which is not UTF-8") from None


def pick_outputs(
    model: ServedModel, outputs: list[Any], wanted: Iterable[str]
) -> Mapping[str, Array]:
    """The outputs that were asked for, or else all that are present."""
    by_name = dict(zip(model.outputs, outputs, strict=True))
    picked = {name: by_name[name] for name in wanted} or by_name
    for name, value in picked.items():
        if not isinstance(value, np.ndarray | None):
            raise _not_a_tensor(f"Output {name}")
    return {name: value for name, value in picked.items() if value is not None}


def _not_a_tensor(subject: str) -> BadRequest:
    return BadRequest(f"{subject} is not a tensor, so only the sessions API can carry it")


def describe_output(name: str, array: Array) -> dict[str, Any]:
    datatype = DATATYPES[dtypes.from_numpy(array.dtype)]
    return {"name": name, "datatype": datatype, "shape": array.shape}


def to_bytes(array: Array) -> bytes:
    if not array.dtype.hasobject:
        return array.tobytes()
    strings = (text.encode() for text in array.ravel())
    return b"".join([_LENGTH.pack(len(string)) + string for string in strings])

"""The Open Inference Protocol over gRPC."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Coroutine
from typing import Any
from urllib.parse import unquote

import grpc
import numpy as np
from google.protobuf.message import DecodeError

from onnxjit.serve.errors import BadRequest, ClientGone, NoSuchResource, TooSlow, brief, for_client
from onnxjit.serve.json.encoding import describe
from onnxjit.serve.json.parse import Parse
from onnxjit.serve.kserve import inference
from onnxjit.serve.kserve.grpc_messages import MESSAGES, PACKAGE
from onnxjit.serve.kserve.inference import InputTensor
from onnxjit.serve.models.model import ServedModel
from onnxjit.serve.models.queues import Feed
from onnxjit.serve.service import Service
from onnxjit.serve.transport.promises import as_future

# Takes the request's message, and returns the fields of the response.
RpcMethod = Callable[[Service, Any], Coroutine[Any, Any, dict[str, Any]]]

_HEALTH_METHODS = ("ServerLive", "ServerReady")
# The field of `Contents` for each datatype that has one, with its NumPy type.
_CONTENTS = {
    "BOOL": ("bool_contents", "bool"),
    **dict.fromkeys(["INT8", "INT16", "INT32"], ("int_contents", "int32")),
    **dict.fromkeys(["UINT8", "UINT16", "UINT32"], ("uint_contents", "uint32")),
    "INT64": ("int64_contents", "int64"),
    "UINT64": ("uint64_contents", "uint64"),
    "FP32": ("fp32_contents", "float32"),
    "FP64": ("fp64_contents", "float64"),
}


async def listen(service: Service, address: str) -> tuple[grpc.aio.Server, int]:
    """Start a server. Returns it with its port."""
    config = service.config
    options = {
        "grpc.max_receive_message_length": min(config.request_payload_limit, (1 << 31) - 1),
        "grpc.max_allowed_incoming_connections": config.max_connections,
        "grpc.max_concurrent_streams": config.max_queue + config.workers,
        "grpc.server_handshake_timeout_ms": int(config.max_read_seconds * 1000),
        # By default a second server could share the port unnoticed.
        "grpc.so_reuseport": 0,
    }
    server = grpc.aio.server(options=list(options.items()))
    handlers = {name: _handler(service, name, method) for name, method in _METHODS.items()}
    name = f"{PACKAGE}.GRPCInferenceService"
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(name, handlers)])
    try:
        port = server.add_insecure_port(address)
    except RuntimeError:
        raise OSError(f"gRPC cannot bind {address}") from None
    await server.start()
    return server, port


def _handler(service: Service, name: str, method: RpcMethod) -> Any:
    request_type, response_type = MESSAGES[f"{name}Request"], MESSAGES[f"{name}Response"]

    async def handle(_: Any, context: Any) -> bytes:
        started, status = time.perf_counter(), 200
        try:
            given = dict(context.invocation_metadata())
            if "origin" in given:  # A browser cannot speak to this port, but a proxy may for it.
                service.sites.check_origin(given["origin"])
            if service.config.api_key and name not in _HEALTH_METHODS:
                service.check_key_headers(
                    given.get("authorization", "").encode(), given.get("x-api-key", "").encode()
                )
            request = await _receive(context, request_type, service.config.max_read_seconds)
            return response_type(**await as_future(method(service, request))).SerializeToString()
        except asyncio.CancelledError:
            status = ClientGone.status
            raise
        except Exception as error:
            failure = for_client(error)
            status = failure.inference_status
            context.set_code(grpc.StatusCode[failure.grpc_code])
            context.set_details(describe(failure)[:2000])  # It travels in a header.
            return b""
        finally:
            service.metrics.replies["grpc", status] += 1
            if service.logs.has_access_log:
                peer = unquote(context.peer().partition(":")[2])
                service.logs.access(peer, f"GRPC {name} status: {status}", started)

    # On the wire this is a unary method. Reading the request ourselves lets us limit the wait.
    return grpc.stream_unary_rpc_method_handler(handle)


async def _receive(context: Any, request_type: Any, seconds: float) -> Any:
    try:
        async with asyncio.timeout(seconds):
            data = await context.read()
        if data is grpc.aio.EOF:
            raise BadRequest("The call has no request message")
        return request_type.FromString(data)
    except TimeoutError:
        raise TooSlow(f"The request did not arrive within {seconds:g} seconds") from None
    except DecodeError:
        raise BadRequest(f"The message is not a {request_type.__name__}") from None


def _constant(fields: dict[str, Any]) -> RpcMethod:
    async def method(service: Service, request: Any) -> dict[str, Any]:
        return fields

    return method


async def _model_ready(service: Service, request: Any) -> dict[str, Any]:
    try:
        inference.find(service, request.name, request.version)
    except NoSuchResource:
        return {"ready": False}
    return {"ready": True}


async def _model_metadata(service: Service, request: Any) -> dict[str, Any]:
    return inference.model_metadata(service, request.name, request.version)


async def _index(service: Service, request: Any) -> dict[str, Any]:
    return {"models": await inference.index(service, only_ready=request.ready)}


async def _load(service: Service, request: Any) -> dict[str, Any]:
    inference.check_parameters(request.parameters)
    await inference.load(service, request.model_name)
    return {}


async def _unload(service: Service, request: Any) -> dict[str, Any]:
    inference.unload(service, request.model_name)
    return {}


async def _infer(service: Service, request: Any) -> dict[str, Any]:
    model = inference.find(service, request.model_name, request.model_version)
    tensors, raw = request.inputs[:], request.raw_input_contents[:]
    wanted = [output.name for output in request.outputs]

    def read(_: Parse) -> tuple[ServedModel, Feed]:
        for holder in (request, *tensors, *request.outputs):
            inference.check_parameters(holder.parameters)
        if raw and len(raw) != len(tensors):
            raise BadRequest(f"There are {len(tensors)} inputs and {len(raw)} raw_input_contents")
        contents = [memoryview(each) for each in raw] or [_contents(each) for each in tensors]
        inputs = [
            InputTensor(each.name, each.datatype, each.shape[:], data)
            for each, data in zip(tensors, contents, strict=True)
        ]
        return model, inference.read_feed(model, inputs, wanted)

    def write(model: ServedModel, outputs: list[Any]) -> dict[str, Any]:
        picked = inference.pick_outputs(model, outputs, wanted)
        return {
            "model_name": model.name,
            "model_version": model.version,
            "id": request.id,
            "outputs": [inference.describe_output(*each) for each in picked.items()],
            "raw_output_contents": [inference.to_bytes(array) for array in picked.values()],
        }

    size = inference.conversion_size(model, sum(map(len, raw))) if raw else request.ByteSize()
    return await service.infer(size, read, write)


def _contents(tensor: Any) -> Any:
    if tensor.datatype == "BYTES":
        return inference.decode_texts(tensor.name, tensor.contents.bytes_contents)
    if tensor.datatype not in _CONTENTS:
        raise BadRequest(f"Input {brief(tensor.name)} must be sent in raw_input_contents")
    field, dtype = _CONTENTS[tensor.datatype]
    return np.array(getattr(tensor.contents, field), dtype)


_METHODS: dict[str, RpcMethod] = {
    "ServerLive": _constant({"live": True}),
    "ServerReady": _constant({"ready": True}),
    "ServerMetadata": _constant(inference.SERVER_METADATA),
    "ModelReady": _model_ready,
    "ModelMetadata": _model_metadata,
    "ModelInfer": _infer,
    "RepositoryIndex": _index,
    "RepositoryModelLoad": _load,
    "RepositoryModelUnload": _unload,
}

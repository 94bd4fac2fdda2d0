"""The sessions API of onnxruntime-server, which HTTP and TCP both carry. Replies are JSON."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any

from onnxjit.serve.errors import BadRequest
from onnxjit.serve.json.encoding import dumps, encodable
from onnxjit.serve.json.parse import Parse
from onnxjit.serve.json.tensors import decode_inputs
from onnxjit.serve.models.model import ServedModel, type_string
from onnxjit.serve.models.queues import Feed
from onnxjit.serve.service import Service
from onnxjit.serve.sessions_api.options import DATA_FOLDER, ModelOptions


def names_in(request: Any) -> tuple[str, str]:
    match request:
        case {"model": str(name), "version": str(version)}:
            return name, version
    raise BadRequest(
        "Invalid session task. Must be a JSON object with model(string) and version(string) fields"
    )


def list_all(service: Service) -> bytes:
    return dumps([_describe(model) for _, model in sorted(service.store.models.items())])


def get(service: Service, name: str, version: str) -> bytes:
    return dumps(_describe(service.store.find(name, version)))


def destroy(service: Service, name: str, version: str) -> bytes:
    service.store.remove(name, version)
    return b"true"


async def create(
    service: Service, request: Any, upload: Callable[[], bytes] | None = None
) -> bytes:
    name, version = names_in(request)
    service.store.check_absent(name, version)
    options = ModelOptions(request.get("option"), is_from_client=True)
    if upload:
        options.path = ""
        if DATA_FOLDER in options.config_entries:
            raise BadRequest("An uploaded model cannot have external data")
    options.check_client(service.config)
    return dumps(_describe(await service.store.load(name, version, options, upload=upload)))


def execute(service: Service, name: str, version: str, body: bytes) -> Awaitable[bytes]:
    def read(parse: Parse) -> tuple[ServedModel, Feed]:
        data = parse(body)
        if type(data) is str:  # Some clients encode the object twice.
            data = parse(data.encode())
        return read_feed(service.store.find(name, version), data)

    return service.infer(len(body), read, write_outputs)


def read_feed(model: ServedModel, data: Any) -> tuple[ServedModel, Feed]:
    model.count_execution()
    return model, decode_inputs(data, model.inputs, model.overridable)


def write_outputs(model: ServedModel, outputs: list[Any]) -> bytes:
    document = {}
    for position, name in enumerate(model.outputs):
        document[name] = encodable(outputs[position])
    return dumps(document)


def _describe(model: ServedModel) -> dict[str, Any]:
    described = {
        "model": model.name,
        "version": model.version,
        "created_at": model.created_at,
        "last_executed_at": int(model.last_executed_at),
        "execution_count": model.execution_count,
        "inputs": {name: type_string(declared) for name, declared in model.inputs.items()},
        "outputs": {name: type_string(declared) for name, declared in model.outputs.items()},
        "option": model.options.echo(model.session),
    }
    if model.options.warnings:
        described["warnings"] = model.options.warnings
    return described

"""The Open Inference Protocol over HTTP, with its binary and repository extensions."""

from __future__ import annotations

from typing import Any, TypeVar

from onnxjit.serve.errors import BadRequest, NoSuchResource, brief
from onnxjit.serve.json.encoding import dumps, encodable
from onnxjit.serve.json.parse import Parse
from onnxjit.serve.kserve import inference
from onnxjit.serve.kserve.inference import InputTensor
from onnxjit.serve.models.model import ServedModel
from onnxjit.serve.models.queues import Feed
from onnxjit.serve.service import Service
from onnxjit.serve.transport.messages import Reply, Request

T = TypeVar("T")

_JSON_LENGTH = b"Inference-Header-Content-Length"
_JSON_NAMES = {
    dict: "an object",
    list: "an array",
    str: "a string",
    int: "an integer",
    bool: "a boolean",
}


async def answer(service: Service, method: str, path: list[str], request: Request) -> Reply:
    """`path` is what follows /v2."""
    match method, path:
        case _, ["models", name, "versions", version, *action]:
            return await _answer_model(service, method, name, version, action, request)
        case _, ["models", name, *action]:
            return await _answer_model(service, method, name, "", action, request)
        case "GET", []:
            return Reply(dumps(inference.SERVER_METADATA))
        case "GET", ["health", "live" | "ready" as state]:
            return Reply(dumps({state: True}))
        case "POST", ["repository", "index"]:
            ready = _field(await service.parse(request.body or b"{}"), "ready", bool, False)
            return Reply(dumps(await inference.index(service, only_ready=ready)))
        case "POST", ["repository", "models", name, "load"]:
            _parameters(await service.parse(request.body or b"{}"))
            await inference.load(service, name)
            return Reply(b"{}")
        case "POST", ["repository", "models", name, "unload"]:
            inference.unload(service, name)
            return Reply(b"{}")
    raise _no_route(request)


async def _answer_model(
    service: Service, method: str, name: str, version: str, action: list[str], request: Request
) -> Reply:
    match method, action:
        case "POST", ["infer"]:
            exchange = _InferenceExchange(inference.find(service, name, version), request)
            return await service.infer(exchange.size, exchange.read, exchange.write)
        case "GET", []:
            return Reply(dumps(inference.model_metadata(service, name, version)))
        case "GET", ["ready"]:
            inference.find(service, name, version)
            return Reply(dumps({"name": name, "ready": True}))
    raise _no_route(request)


def _no_route(request: Request) -> NoSuchResource:
    return NoSuchResource(f"There is no {request.method} {brief(request.target)}")


class _InferenceExchange:
    """One inference: its request says how to write its reply."""

    def __init__(self, model: ServedModel, request: Request) -> None:
        self._model, self._body = model, request.body
        self._json_size = len(request.body)
        if (length := request.headers.get(_JSON_LENGTH.lower())) is not None:
            if not (
                length.strip().isdigit() and len(length) < 20 and int(length) <= self._json_size
            ):
                raise BadRequest(
                    f"{_JSON_LENGTH.decode()} is {brief(length.decode('latin-1'))}, "
                    f"and the body has {self._json_size} bytes"
                )
            self._json_size = int(length)
        raw_size = len(request.body) - self._json_size
        self.size = self._json_size + inference.conversion_size(model, raw_size)

    def read(self, parse: Parse) -> tuple[ServedModel, Feed]:
        document = parse(self._body[: self._json_size])
        self._id = _field(document, "id", str, "")
        self._binary = _field(_parameters(document), "binary_data_output", bool, False)
        self._wanted = {
            _field(each, "name", str): _field(_parameters(each), "binary_data", bool, self._binary)
            for each in _field(document, "outputs", list, [])
        }
        inputs, raw = [], memoryview(self._body)[self._json_size :]
        for each in _field(document, "inputs", list):
            name, data = _field(each, "name", str), each.get("data")
            size = _field(_parameters(each), "binary_data_size", int, -1)
            if size > len(raw):
                raise BadRequest(
                    f"Input {brief(name)} claims {size} bytes of binary data, and {len(raw)} remain"
                )
            if size >= 0:
                data, raw = raw[:size], raw[size:]
            elif data is None:
                raise BadRequest(f"Input {brief(name)} has neither data nor binary_data_size")
            shape = list(map(_whole, _field(each, "shape", list)))
            inputs.append(InputTensor(name, _field(each, "datatype", str), shape, data))
        if raw:
            raise BadRequest(f"{len(raw)} bytes of binary data belong to no input")
        return self._model, inference.read_feed(self._model, inputs, self._wanted)

    def write(self, model: ServedModel, outputs: list[Any]) -> Reply:
        described, raw = [], []
        for name, array in inference.pick_outputs(model, outputs, self._wanted).items():
            entry = inference.describe_output(name, array)
            if self._wanted.get(name, self._binary):
                raw.append(inference.to_bytes(array))
                entry["parameters"] = {"binary_data_size": len(raw[-1])}
            else:
                entry["data"] = encodable(array.ravel())
            described.append(entry)
        document = {"model_name": model.name, "model_version": model.version, "outputs": described}
        json = dumps(document | {"id": self._id} if self._id else document)
        if not raw:
            return Reply(json)
        header = b"%b: %d\r\n" % (_JSON_LENGTH, len(json))
        return Reply(b"".join([json, *raw]), "application/octet-stream", headers=header)


def _field(holder: Any, key: str, kind: type[T], default: T | None = None) -> T:
    """A member of a JSON object. It is required unless it has a default."""
    if type(holder) is not dict:
        raise BadRequest(f'Expected an object with "{key}", and got {brief(holder)}')
    value = holder.get(key)
    value = default if value is None else _whole(value)
    if type(value) is not kind:
        found = "missing" if value is None else brief(value)
        raise BadRequest(f'"{key}" must be {_JSON_NAMES[kind]}, and is {found}')
    return value


def _whole(value: Any) -> Any:
    """Some encoders write 2.0 for every number."""
    return int(value) if type(value) is float and value.is_integer() else value


def _parameters(holder: Any) -> dict[str, Any]:
    parameters = _field(holder, "parameters", dict, {})
    inference.check_parameters(parameters)
    return parameters

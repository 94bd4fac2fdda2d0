"""A Ray Serve application whose replicas each answer the HTTP APIs of `onnxjit serve`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from ray import serve
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from onnxjit.serve.config import Config, read_config
from onnxjit.serve.errors import ConfigError, Conflict, TooLarge
from onnxjit.serve.observability.logs import Logs
from onnxjit.serve.routes import Router, error_reply
from onnxjit.serve.service import Service
from onnxjit.serve.sessions_api.options import ModelOptions
from onnxjit.serve.sessions_api.prepare import ModelEntry
from onnxjit.serve.transport.messages import Reply, Request, read_headers
from onnxjit.serve.transport.promises import as_future

# The server's flags that mean something behind Ray's proxy, which owns the connections.
_FLAGS = (
    "allowed_hosts",
    "allowed_origins",
    "api_key",
    "log_level",
    "max_batch",
    "max_output_bytes",
    "max_queue",
    "max_run_seconds",
    "model_dir",
    "prepare_model",
    "request_payload_limit",
    "workers",
)
_REPLICA_DEFAULTS = {"replicas": 1, "threads": 1}


def application(arguments: Mapping[str, Any]) -> serve.Application:
    """Return a Ray Serve application whose replicas answer both HTTP APIs of the server.

    Each replica loads every version of every model in `model_dir`, or only those of
    `prepare_model`, and refuses to load or unload others. `replicas` is their number, and `threads`
    the cores that each reserves and computes on; both default to 1. The other `arguments` are flags
    of `onnxjit serve`, spelled with underscores. One that has no meaning behind Ray's proxy raises
    `ValueError`.
    """
    if unknown := sorted(arguments.keys() - {*_FLAGS, *_REPLICA_DEFAULTS}):
        raise ValueError(f"unknown arguments {unknown}; there are {[*_REPLICA_DEFAULTS, *_FLAGS]}")
    replicas, threads = (
        _count(name, arguments.get(name, n)) for name, n in _REPLICA_DEFAULTS.items()
    )
    flags = {name: _as_flag(arguments[name]) for name in _FLAGS if name in arguments}
    # Replicas need not share our working directory.
    flags["model_dir"] = os.path.abspath(flags.get("model_dir", Config.model_dir))
    deployment = serve.deployment(
        name="onnxjit",
        num_replicas=replicas,
        ray_actor_options={"num_cpus": threads},
        # Ray's default of 5 would leave too few requests in a replica to be merged.
        max_ongoing_requests=2 * Config.max_batch,
        max_queued_requests=Config.max_queue,
    )
    return deployment(_Replica).bind(flags, threads)


def _as_flag(value: Any) -> str:
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


def _count(name: str, value: Any) -> int:
    if not (str(value).isdecimal() and int(value) > 0):
        raise ValueError(f"{name} must be a positive integer, not {value!r}")
    return int(value)


class _Replica:
    # Ray awaits this, on the event loop that later carries the requests.
    async def __init__(self, flags: Mapping[str, str], threads: int) -> None:  # type: ignore[misc]
        words = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
        # Nothing listens here, and Ray's proxy may do so on any interface.
        words += ["--http-port=0", "--host=0.0.0.0"]
        config = read_config("onnxjit", words, os.environ, takes_files=False)
        service = Service(config, Logs(config))
        self._router, self._limit = Router(service), config.request_payload_limit
        stored = [ModelEntry(name, version, {}) for name, version in sorted(service.store.stored())]
        if not (entries := config.prepare_model or stored):
            raise ConfigError(f"{config.model_dir} holds no MODEL/VERSION/model.onnx")
        for name, version, option in entries:
            session = {"intra_op_num_threads": threads, **option.get("session_options", {})}
            options = ModelOptions({**option, "session_options": session})
            await as_future(service.store.load(name, version, options))

    async def __call__(self, incoming: HttpRequest) -> Response:
        scope = incoming.scope
        # The path as it was sent, less the application's prefix. The router decodes it.
        segments = scope["raw_path"].decode("latin-1").split("/")[1:]
        path = "/" + "/".join(segments[scope["root_path"].count("/") :])
        request = Request(incoming.method, path, read_headers(scope["headers"]), b"", b"")
        try:
            _refuse_changes(request)
            request.body = await self._read_body(incoming)
            return _as_response(await as_future(self._router.answer(request)))
        except Exception as error:
            return _as_response(error_reply(request, error))

    async def _read_body(self, incoming: HttpRequest) -> bytes:
        body = bytearray()
        async for chunk in incoming.stream():
            body += chunk
            if len(body) > self._limit:
                raise TooLarge(f"The body is larger than the limit of {self._limit} bytes")
        return bytes(body)


def _refuse_changes(request: Request) -> None:
    """A request reaches one replica, so a change would make it differ from the others."""
    match request.method, request.segments:
        case ("POST", ["api", "sessions"] | ["v2", "repository", "models", *_]) | (
            "DELETE",
            ["api", "sessions", *_],
        ):
            raise Conflict("The replicas serve a fixed set of models; deploy again to change it")


def _as_response(reply: Reply) -> Response:
    lines = (line.partition(": ") for line in reply.headers.decode("latin-1").splitlines())
    headers = {"Content-Type": reply.content_type} | {name: value for name, _, value in lines}
    return Response(reply.body, reply.status, headers)

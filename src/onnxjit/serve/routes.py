"""Maps HTTP requests to the two APIs, the metrics and the docs page."""

from __future__ import annotations

from importlib import metadata

from onnxjit import compat
from onnxjit.serve import docs
from onnxjit.serve.errors import for_client
from onnxjit.serve.json.encoding import describe, dump_error, dumps
from onnxjit.serve.kserve import rest_routes
from onnxjit.serve.observability import metrics
from onnxjit.serve.service import Service
from onnxjit.serve.sessions_api import sessions
from onnxjit.serve.transport.messages import JSON, TEXT, Reply, Request, decompress, segments_of

HEALTH_PATHS = (("health",), ("v2", "health", "live"), ("v2", "health", "ready"))
_NOT_FOUND = Reply(b"Not Found", TEXT, 404)


class Router:
    def __init__(self, service: Service) -> None:
        self._service = service
        pages = docs.pages(service.config.swagger_url_path)
        self._pages = {segments_of(path): reply for path, reply in pages.items()}
        # Clients expect the version of the runtime that we stand in for.
        [emulated] = metadata.distributions(name="onnxruntime", path=[compat.SITE])
        self._version = emulated.version.encode()

    async def answer(self, request: Request) -> Reply:
        service, headers = self._service, request.headers
        service.sites.check(headers, is_tls=request.is_tls)
        path = segments_of(request.target)
        method = "GET" if request.method == "HEAD" else request.method
        if path == ("health",):
            return Reply(b"OK", TEXT)
        if method == "GET" and path in self._pages:
            return self._pages[path]
        if service.config.api_key and path not in HEALTH_PATHS:
            service.check_key_headers(
                headers.get(b"authorization", b""), headers.get(b"x-api-key", b"")
            )
        if b"content-encoding" in headers:
            encoding, limit = headers[b"content-encoding"], service.config.request_payload_limit
            request.body = await service.converter.run(decompress, request.body, encoding, limit)
        match method, path:
            case "POST", ["api", "sessions", name, version] if name and version:
                return Reply(await sessions.execute(service, name, version, request.body))
            case "GET", ["api", "sessions", name, version] if name and version:
                return Reply(sessions.get(service, name, version))
            case "DELETE", ["api", "sessions", name, version] if name and version:
                return Reply(sessions.destroy(service, name, version))
            case "POST", ["api", "sessions"]:
                return Reply(await sessions.create(service, await service.parse(request.body)))
            case "GET", ["api", "sessions"]:
                return Reply(sessions.list_all(service))
            case "GET", ["api", "version"]:
                return Reply(self._version, TEXT)
            case "GET", ["metrics"]:
                return Reply(service.metrics.render(), metrics.CONTENT_TYPE)
            case _, ["v2", *rest]:
                return await rest_routes.answer(service, method, rest, request)
        return _NOT_FOUND


def error_reply(request: Request, error: Exception) -> Reply:
    failure = for_client(error)
    if request.segments[0] == "v2":
        return Reply(dumps({"error": describe(failure)}), JSON, failure.inference_status)
    return Reply(dump_error(failure), JSON, failure.status)

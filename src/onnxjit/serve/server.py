"""Starts the listeners, and stops them gracefully."""

from __future__ import annotations

import asyncio
import contextlib
import ipaddress
import logging
import os
import signal
import socket
import ssl
from collections.abc import Callable
from functools import partial
from typing import Any

import uvloop

from onnxjit.serve.config import Config
from onnxjit.serve.errors import ConfigError, RequestError, for_client
from onnxjit.serve.observability.logs import Logs
from onnxjit.serve.process import tune_process
from onnxjit.serve.routes import Router
from onnxjit.serve.service import Service
from onnxjit.serve.sessions_api.options import ModelOptions
from onnxjit.serve.transport.connections import Connections
from onnxjit.serve.transport.http import HttpConnection
from onnxjit.serve.transport.promises import as_future
from onnxjit.serve.transport.tcp import TcpConnection

_log = logging.getLogger("SERVER")


def serve(config: Config) -> int:
    """Take over the process until SIGTERM or SIGINT. Returns the exit status."""
    tls = _tls_context(config) if config.https_port is not None else None
    logs = Logs(config)
    tune_process(config)
    try:
        return uvloop.run(_run(config, logs, tls))
    finally:
        logs.close()


def _tls_context(config: Config) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.set_alpn_protocols(["http/1.1"])
    try:
        context.load_cert_chain(config.https_cert, config.https_key, password="")
    except OSError as error:
        files = f"{config.https_cert!r} and {config.https_key!r}"
        raise ConfigError(f"cannot use {files} as a PEM certificate and key: {error}") from None
    return context


async def _run(config: Config, logs: Logs, tls: ssl.SSLContext | None) -> int:
    server = _Server(Service(config, logs), tls)
    running = asyncio.create_task(server.run())
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, running.cancel)
    status = 0
    try:
        await running
    except asyncio.CancelledError:
        _log.info("shutting down")
    except (RequestError, OSError) as error:
        _log.critical("cannot start: %s", error)
        status = 1
    if not await server.stop():
        # Python would wait for the threads, and one of them cannot be interrupted.
        logs.close()
        os._exit(status)
    return status


class _Server:
    def __init__(self, service: Service, tls: ssl.SSLContext | None) -> None:
        self._service, self._config, self._tls = service, service.config, tls
        self._connections = Connections(service)
        self._listeners: list[asyncio.Server] = []
        self._grpc: Any = None

    async def run(self) -> None:
        """Load the models, open the ports, and wait to be cancelled."""
        config, connections, router = self._config, self._connections, Router(self._service)
        for warning in config.warnings:
            _log.warning("%s", warning)
        for name, version, option in config.prepare_model:
            try:
                await as_future(self._service.store.load(name, version, ModelOptions(option)))
            except Exception as error:
                raise RequestError(f"{name}:{version}: {for_client(error)}") from None
        address = self._resolve()
        await self._listen("TCP", address, config.tcp_port, partial(TcpConnection, connections))
        for scheme, port in (("http", config.http_port), ("https", config.https_port)):
            factory = partial(HttpConnection, connections, router, scheme)
            port = await self._listen(scheme.upper(), address, port, factory)
            if port and (docs := config.swagger_url_path):
                _log.info("API docs: %s://%s%s/", scheme, _join(address, port), docs.rstrip("/"))
        if config.grpc_port is not None:
            from onnxjit.serve.kserve import grpc_service  # Slow to import, and it starts threads.

            self._grpc, port = await grpc_service.listen(
                self._service, _join(address, config.grpc_port)
            )
            _log.info("GRPC Server ready on port: %d", port)
        await asyncio.Event().wait()

    def _resolve(self) -> str:
        """One address for all listeners. IPv4 comes first, since a name may have both."""
        try:
            found = socket.getaddrinfo(self._config.host, 0, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            raise OSError(f"--host {self._config.host!r}: {error}") from None
        address = str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])
        if not (ipaddress.ip_address(address).is_loopback or self._config.api_key):
            _log.warning("other machines can reach %s, and there is no --api-key", address)
        return address

    async def _listen(
        self, name: str, address: str, port: int | None, factory: Callable[[], asyncio.Protocol]
    ) -> int | None:
        if port is None:
            return None
        seconds = self._config.max_read_seconds
        tls: dict[str, Any] = {
            "ssl": self._tls,
            "ssl_handshake_timeout": seconds,
            "ssl_shutdown_timeout": seconds,
        }
        listener = await asyncio.get_running_loop().create_server(
            factory, address, port, backlog=4096, **(tls if name == "HTTPS" else {})
        )
        self._listeners.append(listener)
        port = listener.sockets[0].getsockname()[1]
        _log.info("%s Server ready on port: %d", name, port)
        return port

    async def stop(self) -> bool:
        """Let requests finish, within the deadline. Returns whether every thread is idle."""
        seconds = self._config.max_shutdown_seconds
        for listener in self._listeners:
            listener.close()
        self._connections.close_idle()
        grpc_stopped = [self._grpc.stop(seconds)] if self._grpc else []
        await asyncio.gather(_until(lambda: not len(self._connections), seconds), *grpc_stopped)
        if len(self._connections):
            _log.warning("%d connections did not finish in time", len(self._connections))
        self._service.scheduler.stop_runs()
        await _until(lambda: not self._service.is_busy, 0.5)
        self._service.store.close()
        return not self._service.is_busy


async def _until(condition: Callable[[], bool], seconds: float) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            while not condition():
                await asyncio.sleep(0.01)


def _join(address: str, port: int) -> str:
    return f"[{address}]:{port}" if ":" in address else f"{address}:{port}"

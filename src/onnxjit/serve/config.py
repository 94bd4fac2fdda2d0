"""The server's flags. Each field of `Config` is a flag and an environment variable."""

from __future__ import annotations

import argparse
import dataclasses
import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

from onnxjit.serve.errors import ConfigError
from onnxjit.serve.sessions_api.prepare import ModelEntry, entry_for_file, parse_entries
from onnxjit.serve.transport.sites import Sites, read_hosts, read_origins

_PREFIX = "ONNX_SERVER_"
_LISTENERS = ("tcp_port", "http_port", "https_port", "grpc_port")


def _integer(minimum: int, maximum: float = math.inf) -> Callable[[str], int]:
    def read(text: str) -> int:
        if not (text.strip().isdecimal() and minimum <= int(text) <= maximum):
            span = (
                f"of at least {minimum}" if maximum == math.inf else f"from {minimum} to {maximum}"
            )
            raise ValueError(f"expected an integer {span}, and got {text!r}")
        return int(text)

    return read


def _seconds(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ValueError(f"expected a positive number of seconds, and got {text!r}")
    return float(text)


def _paths(text: str) -> tuple[str, ...]:
    return tuple(os.path.realpath(path) for path in text.split(os.pathsep) if path)


def _flag(default: Any, read: Callable[[str], Any], meaning: str) -> Any:
    return field(default=default, metadata={"read": read, "help": meaning})


_port, _count, _size = _integer(0, 65535), _integer(1), _integer(0)


@dataclass(frozen=True)
class Config:
    host: str = _flag("127.0.0.1", str, "address that every listener binds")
    tcp_port: int | None = _flag(None, _port, "port for the TCP protocol; 0 picks a free one")
    http_port: int | None = _flag(None, _port, "port for HTTP")
    https_port: int | None = _flag(None, _port, "port for HTTPS")
    grpc_port: int | None = _flag(None, _port, "port for the Open Inference Protocol over gRPC")
    https_cert: str = _flag("", str, "PEM certificate chain")
    https_key: str = _flag("", str, "PEM private key")
    api_key: str = _flag("", str, "key that clients of every listener must present")
    allowed_hosts: tuple[str, ...] = _flag(
        (), read_hosts, "further names by which clients or a proxy call the server; * is any"
    )
    allowed_origins: tuple[str, ...] = _flag(
        (), read_origins, "other sites whose pages may send requests, as https://app.example.com"
    )
    swagger_url_path: str = _flag("", str, "path of the API docs page, such as /docs")

    model_dir: str = _flag("models", str, "folder of MODEL/VERSION/model.onnx files")
    prepare_model: tuple[ModelEntry, ...] = _flag(
        (), parse_entries, "models to load first, as 'model:version(option=value, ...) ...'"
    )
    model_upload_dir: str = _flag("", str, "where uploads wait, instead of in memory")
    client_read_paths: tuple[str, ...] = _flag(
        (), _paths, "files and folders that a client's options may read, as in PATH"
    )
    client_write_paths: tuple[str, ...] = _flag(
        (), _paths, "files and folders that a client's options may write, as in PATH"
    )

    workers: int = _flag(4, _count, "inferences that may run at once")
    request_payload_limit: int = _flag(10 << 20, _size, "most bytes in a request")
    model_upload_limit: int = _flag(2 << 30, _size, "most bytes in an upload; 0 allows none")
    max_output_bytes: int = _flag(256 << 20, _count, "most bytes of tensors in a reply")
    max_memory_bytes: int = _flag(0, _size, "most memory, if not the machine's or the container's")
    max_connections: int = _flag(1024, _count, "most open connections")
    max_queue: int = _flag(1024, _count, "most requests that wait for a worker")
    max_batch: int = _flag(32, _count, "most requests in one run; 1 turns batching off")
    max_read_seconds: float = _flag(30.0, _seconds, "time for a request to arrive")
    max_run_seconds: float = _flag(300.0, _seconds, "time for one inference")
    max_shutdown_seconds: float = _flag(25.0, _seconds, "time for requests to end after a signal")

    log_level: str = _flag("info", str, "debug, info, warn, error or fatal")
    log_file: str = _flag("", str, "file to append the log to, instead of stdout")
    access_log_file: str = _flag("", str, f"likewise for the access log; {os.devnull} is off")

    warnings: tuple[str, ...] = ()  # About the flags themselves, for the log once it is open.

    def sites(self) -> Sites:
        has_key = bool(self.api_key)
        return Sites(self.host, self.allowed_hosts, self.allowed_origins, has_key=has_key)


_FLAGS = {each.name: each for each in dataclasses.fields(Config) if each.metadata}


def _spelling(name: str) -> str:
    return "--" + name.replace("_", "-")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ConfigError(message)


def _parser(program: str, *, takes_files: bool) -> _Parser:
    parser = _Parser(
        prog=program,
        usage=f"%(prog)s [flags]{' [MODEL.onnx ...]' * takes_files}",
        description="Serve ONNX models over HTTP, HTTPS, TCP and gRPC.",
        epilog=f"A flag such as --http-port can also be set as {_PREFIX}HTTP_PORT. The flag wins, "
        f"unless {_PREFIX}CONFIG_PRIORITY is env.",
    )
    meaning = "files to serve, by default on port 8080 with the docs page at /docs/"
    parser.add_argument(
        "files", nargs="*", metavar="MODEL.onnx", help=meaning if takes_files else argparse.SUPPRESS
    )
    for name, flag in _FLAGS.items():
        meaning = flag.metadata["help"] + (f" (default {flag.default})" if flag.default else "")
        metavar = name.rpartition("_")[2].upper()
        parser.add_argument(_spelling(name), action="append", metavar=metavar, help=meaning)
    return parser


def read_config(
    program: str, arguments: Sequence[str], environment: Mapping[str, str], *, takes_files: bool
) -> Config:
    """Without `takes_files`, positional arguments are ignored, and `--` follows default flags."""
    parse = _parser(program, takes_files=takes_files).parse_intermixed_args
    defaults = {}
    if "--" in arguments and not takes_files:
        end = arguments.index("--")
        defaults, arguments = vars(parse(arguments[:end])), arguments[end + 1 :]
    given = {name: texts or defaults.get(name) for name, texts in vars(parse(arguments)).items()}
    files = given.pop("files")
    values, warnings = _merge(given, environment)
    if files and takes_files:
        entries = (*values.get("prepare_model", ()), *map(entry_for_file, files))
        values = {"swagger_url_path": "/docs", "model_dir": "", **values, "prepare_model": entries}
        if not values.keys() & _LISTENERS:
            values["http_port"] = 8080
    elif files:
        warnings.append(f"ignoring the arguments {files}")
    config = Config(**values, warnings=tuple(warnings))
    _check(config)
    return config


def _merge(
    flags: Mapping[str, list[str] | None], environment: Mapping[str, str]
) -> tuple[dict[str, Any], list[str]]:
    variables_win = environment.get(f"{_PREFIX}CONFIG_PRIORITY") == "env"
    values, warnings = {}, []
    for name, texts in flags.items():
        flag, variable = _spelling(name), _PREFIX + name.upper()
        if texts and len(texts) > 1:
            raise ConfigError(f"{flag} is given more than once")
        sources = [(flag, text) for text in texts or ()]
        if variable in environment:
            sources.insert(0 if variables_win else 1, (variable, environment[variable]))
        if not sources:
            continue
        source, text = sources[0]
        if text != sources[-1][1]:
            warnings.append(f"{flag} and {variable} disagree; using {source}")
        try:
            values[name] = _FLAGS[name].metadata["read"](text)
        except ValueError as error:
            raise ConfigError(f"{source}: {error}") from None
    return values, warnings


def _check(config: Config) -> None:
    if all(getattr(config, name) is None for name in _LISTENERS):
        raise ConfigError(f"give at least one of {', '.join(map(_spelling, _LISTENERS))}")
    if not config.host:
        raise ConfigError("--host is empty; 0.0.0.0 stands for every IPv4 interface")
    if config.https_port is not None and not (config.https_cert and config.https_key):
        raise ConfigError("--https-port needs --https-cert and --https-key")
    for name in ("model_dir", "model_upload_dir"):
        if (path := getattr(config, name)) and not os.path.isdir(path):
            raise ConfigError(f"{_spelling(name)}: there is no folder {path!r}")
    if docs := config.swagger_url_path:
        taken = docs.startswith(("/api/", "/health", "/v2/")) or docs in ("/v2", "/metrics")
        if taken or not (docs.startswith("/") and docs.isascii() and docs.isprintable()):
            raise ConfigError(
                f"--swagger-url-path is {docs!r}; it must begin with a slash, and stay clear of "
                "/api/, /health, /v2 and /metrics"
            )
    keys = [f"{entry.model}:{entry.version}" for entry in config.prepare_model]
    if repeated := sorted({key for key in keys if keys.count(key) > 1}):
        raise ConfigError(f"{', '.join(repeated)} would be loaded more than once")

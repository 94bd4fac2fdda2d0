"""The ways in which a request fails, with the status that each protocol gives them."""

from __future__ import annotations

import logging
import reprlib
from typing import ClassVar

from onnxjit import Fail, InvalidArgument, OnnxJitError

_log = logging.getLogger("SERVER")
# Unlike `repr`, this does a bounded amount of work, however large or deep the value is.
_REPR = reprlib.Repr()
_REPR.maxstring = _REPR.maxother = 80
_REPR.maxlevel, _REPR.maxlist = 3, 16


class RequestError(Exception):
    """A failure whose message is for the client."""

    status: ClassVar[int] = 500
    error_type: ClassVar[str] = "runtime_error"
    grpc_code: ClassVar[str] = "INTERNAL"

    @property
    def inference_status(self) -> int:
        """The HTTP status under the Open Inference Protocol."""
        return self.status


class LegacyClientError(RequestError):
    """The client's fault. Clients of the sessions API expect a 500 for it all the same."""

    grpc_code = "INVALID_ARGUMENT"

    @property
    def inference_status(self) -> int:
        return 400


class BadRequest(RequestError):
    status, error_type, grpc_code = 400, "bad_request_error", "INVALID_ARGUMENT"


class Unauthorized(RequestError):
    status, error_type, grpc_code = 401, "unauthorized_error", "UNAUTHENTICATED"


class Forbidden(RequestError):
    status, error_type, grpc_code = 403, "forbidden_error", "PERMISSION_DENIED"


class NoSuchResource(RequestError):
    status, error_type, grpc_code = 404, "not_found_error", "NOT_FOUND"


class TooSlow(RequestError):
    status, error_type, grpc_code = 408, "timeout_error", "DEADLINE_EXCEEDED"


class Conflict(RequestError):
    status, error_type, grpc_code = 409, "conflict_error", "ALREADY_EXISTS"


class TooLarge(BadRequest):
    status, grpc_code = 413, "RESOURCE_EXHAUSTED"


class HeadersTooLarge(TooLarge):
    status = 431


class UnknownCoding(BadRequest):
    status = 501


class ClientGone(RequestError):
    """Only the logs and the metrics see this. The status is the one that nginx gives it."""

    status, grpc_code = 499, "CANCELLED"

    def __init__(self) -> None:
        super().__init__("The client has gone")


class Overloaded(RequestError):
    status, error_type, grpc_code = 503, "unavailable_error", "UNAVAILABLE"


class QueueFull(Overloaded):
    def __init__(self, limit: int) -> None:
        super().__init__(f"{limit} requests are waiting; try again later")


class TimedOut(RequestError):
    status, error_type, grpc_code = 504, "timeout_error", "DEADLINE_EXCEEDED"


class ConfigError(Exception):
    """The server cannot start with these flags and variables."""


def for_client(error: Exception) -> RequestError:
    """What to tell the client about any exception."""
    if isinstance(error, RequestError):
        return error
    if isinstance(error, InvalidArgument | Fail):
        return LegacyClientError(error.detail)
    if isinstance(error, OnnxJitError):
        return RequestError(error.detail)
    if isinstance(error, MemoryError):
        return Overloaded("The server is out of memory; try again later")
    _log.error("a request failed unexpectedly", exc_info=error)
    return RequestError(f"{type(error).__name__}: {error}")


def brief(value: object) -> str:
    """A client's value as it appears in a message."""
    text = _REPR.repr(value)
    return text if len(text) <= 80 else f"{text[:77]}..."

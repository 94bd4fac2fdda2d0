"""An HTTP request and its reply, apart from the connection that carries them."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from urllib.parse import unquote

from onnxjit.serve.errors import BadRequest, TooLarge, brief

JSON, TEXT = "application/json", "text/plain"
Segments = tuple[str, ...]


@dataclass(slots=True)
class Request:
    method: str
    target: str
    headers: Mapping[bytes, bytes]  # Names are in lower case.
    body: bytes
    connection: bytes  # The reply's `Connection` header line, if it needs one.
    is_tls: bool = False

    @property
    def segments(self) -> Segments:
        return segments_of(self.target)


@dataclass(slots=True)
class Reply:
    body: bytes
    content_type: str = JSON
    status: int = 200
    headers: bytes = b""  # Further lines, each with its CRLF.


def read_headers(fields: Iterable[Sequence[bytes]]) -> dict[bytes, bytes]:
    """A repeated header means the list of its values, so none can hide another."""
    headers: dict[bytes, bytes] = {}
    for spelling, padded in fields:
        name, value = spelling.lower(), padded.rstrip()
        headers[name] = b"%b, %b" % (headers[name], value) if name in headers else value
    return headers


def split_target(target: str) -> tuple[str, str]:
    """The host and the path. Only a request that was meant for a proxy names the host here."""
    path = target.partition("?")[0]
    if path.startswith("/"):
        return "", path
    host, _, rest = path.partition("://")[2].partition("/")
    return host, f"/{rest}"


@lru_cache(256)
def segments_of(target: str) -> Segments:
    """They are decoded after the split, so `%2F` is a slash inside one of them."""
    return tuple(map(unquote, split_target(target)[1].split("/")[1:]))


def decompress(body: bytes, encoding: bytes, limit: int) -> bytes:
    name = encoding.strip().lower().decode("latin-1")
    if name in ("", "identity", "utf-8"):  # The last is a common mistake, and harmless.
        return body
    if name not in ("gzip", "deflate"):
        raise BadRequest(f"Content-Encoding is {brief(name)}; only gzip and deflate are supported")
    inflater = zlib.decompressobj(32 + zlib.MAX_WBITS)  # Either header.
    try:
        plain = inflater.decompress(body, limit + 1)
    except zlib.error as error:
        raise BadRequest(f"The body is not valid {name}: {error}") from None
    if len(plain) > limit:
        raise TooLarge(f"The body expands to more than the limit of {limit} bytes")
    if not inflater.eof:
        raise BadRequest(f"The {name} body is cut short")
    return plain

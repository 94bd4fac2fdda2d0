"""Keeps web pages of other sites away from the server.

A browser lets any page send a POST anywhere, and names the page's site in `Origin`. A site can
also point its own name at our address (DNS rebinding). Then only `Host` gives it away.
"""

from __future__ import annotations

import ipaddress
import re
import socket
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from functools import lru_cache

from onnxjit.serve.errors import BadRequest, Forbidden, brief

_AUTHORITY = re.compile(r"(\[[\w:.%-]+\]|[\w.~%!$&'()*+;=-]+)(?::\d*)?", re.ASCII)
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}
# No outside site can own these. The last is how a container calls the machine that it runs on.
_OWN_NAMES = ("localhost", "*.localhost", "*.internal")
# Nor these, or a name without a dot, though another machine of the local network can.
_LOCAL_NAMES = ("*.local", "*.svc", "*.home.arpa")


class Sites:
    """Judges the `Host` and `Origin` of requests to a server that listens on `host`."""

    def __init__(
        self,
        host: str,
        allowed_hosts: Sequence[str],
        allowed_origins: Sequence[str],
        *,
        has_key: bool,
    ) -> None:
        self._is_on_network = not _is_loopback(host)
        self._names = [*allowed_hosts, *_OWN_NAMES, host.lower(), socket.gethostname().lower()]
        if self._is_on_network:
            self._names += _LOCAL_NAMES
        self._origins = allowed_origins
        self._has_list, self._has_key = bool(allowed_hosts), has_key
        self._is_ours = lru_cache(256)(self._matches)

    def check(self, headers: Mapping[bytes, bytes], *, is_tls: bool) -> None:
        host = headers.get(b"host")
        # A page that has rebound its name lacks the key, and our certificate does not name it.
        is_open = (self._has_key or is_tls) and not self._has_list
        if not (host is None or is_open or self._is_ours(host)):
            raise Forbidden(f"The host {brief(host_name(host))} is not in --allowed-hosts")
        origin = headers.get(b"origin")
        if origin is not None and not _is_same_origin(origin, headers):
            self.check_origin(origin.decode("latin-1"))

    def check_origin(self, origin: str) -> None:
        """Refuse a page of another site, unless it is listed."""
        if not any(fnmatchcase(origin.lower(), _pattern(each)) for each in self._origins):
            raise Forbidden(f"The origin {brief(origin)} is not in --allowed-origins")

    def _matches(self, host: bytes) -> bool:
        name = host_name(host)
        is_address = name.startswith("[") or name.rpartition(".")[2].isdecimal()
        if is_address or (self._is_on_network and "." not in name):
            return True
        return any(fnmatchcase(name, each) for each in self._names)


def _pattern(origin: str) -> str:
    """The brackets of an IPv6 address are no set of characters."""
    return origin.replace("[", "[[]")


def _is_same_origin(origin: bytes, headers: Mapping[bytes, bytes]) -> bool:
    # No page can set this header, and it stays true behind a proxy that rewrites `Host`.
    if site := headers.get(b"sec-fetch-site"):
        return site == b"same-origin"
    return origin.partition(b"://")[2].lower() == headers.get(b"host", b"?").lower()


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def host_name(authority: bytes) -> str:
    """The name in a `Host` header, without its port."""
    text = authority.decode("latin-1")
    if not (found := _AUTHORITY.fullmatch(text)):
        raise BadRequest(f"Bad HTTP: Host must name one host, and is {brief(text)}")
    return found[1].lower().removesuffix(".")


def read_hosts(text: str) -> tuple[str, ...]:
    words = _words(text)
    for word in words:
        if not _AUTHORITY.fullmatch(word):
            raise ValueError(f"expected names such as models.example.com, and got {word!r}")
    return tuple(host_name(word.encode()) for word in words)


def read_origins(text: str) -> tuple[str, ...]:
    """As browsers spell them."""
    origins = []
    for word in _words(text):
        scheme, _, authority = (origin := word.removesuffix("/")).partition("://")
        if not (origin in ("*", "null") or _AUTHORITY.fullmatch(authority)):
            raise ValueError(f"expected origins such as https://app.example.com, and got {word!r}")
        origins.append(origin.removesuffix(_DEFAULT_PORTS.get(scheme, "")))
    return tuple(origins)


def _words(text: str) -> list[str]:
    return text.lower().replace(",", " ").split()

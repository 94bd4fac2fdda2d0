"""Finds out whether a client that waits for a reply is still there.

A client that has gone looks just like one that has only closed its sending side, until something
is sent to it: its system answers that with a reset. So the first bytes of the reply, which are
known beforehand, are sent early and one at a time. A proxy in between takes several to notice.
"""

from __future__ import annotations

import asyncio
import select
import time
from collections.abc import Callable

_CHECK_SECONDS = 0.05
# A quicker reply is sent whole. Each further byte waits twice as long.
_FIRST_PROBE_SECONDS = 0.2
_HALF_CLOSED = getattr(select, "POLLRDHUP", 0)  # Only Linux has it.


class HangUpWatch:
    """For a transport that is not reading, and so would notice nothing itself."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self.has_seen_end = False  # Whether the client has closed its sending side.
        self._sent = b""  # The bytes of the next reply that were sent early.
        self._transport = transport
        self._poll = select.poll()
        self._poll.register(transport.get_extra_info("socket").fileno(), _HALF_CLOSED)
        self._is_on = False
        self._due = 0.0

    def start(self, opening: Callable[[], bytes | None]) -> None:
        """`opening` gives the bytes that the awaited reply starts with, or None to stop."""
        if not self._is_on:
            self._due = time.perf_counter() + _FIRST_PROBE_SECONDS
            self._check_later(opening)

    def _check_later(self, opening: Callable[[], bytes | None]) -> None:
        self._is_on = True
        asyncio.get_running_loop().call_later(_CHECK_SECONDS, self._check, opening)

    def _check(self, opening: Callable[[], bytes | None]) -> None:
        self._is_on, transport = False, self._transport
        if transport.is_closing() or (known := opening()) is None:
            return
        events = sum(each for _, each in self._poll.poll(0))
        is_half_closed = self.has_seen_end or events & _HALF_CLOSED
        is_tls = not transport.can_write_eof()  # There, neither side closes alone.
        if events & ~_HALF_CLOSED or (is_half_closed and is_tls):
            transport.abort()
            return
        count, now = len(self._sent), time.perf_counter()
        if is_half_closed and now >= self._due and count < len(known):
            self._sent, self._due = known[: count + 1], now + _FIRST_PROBE_SECONDS * 2**count
            transport.write(self._sent[count:])
        self._check_later(opening)

    def take_sent(self) -> bytes:
        """What has been sent of the reply that is ready now."""
        sent, self._sent = self._sent, b""
        self._due = time.perf_counter() + _FIRST_PROBE_SECONDS
        return sent

"""Messages between a process and its child. Each is announced on a pipe by its length."""

from __future__ import annotations

import mmap
import os
import select
import sys
from collections.abc import Callable, Sequence
from typing import IO, Any

_LENGTH_BYTES = 8

Bytes = bytes | memoryview


def pipes_to_parent() -> tuple[IO[bytes], IO[bytes]]:
    """A child's incoming and outgoing pipe. What it prints from now on goes to stderr."""
    outgoing = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    return sys.stdin.buffer, outgoing


class Channel:
    """A message follows its length through the pipe, into a new buffer from `allocate`."""

    def __init__(
        self, incoming: IO[bytes], outgoing: IO[bytes], allocate: Callable[[int], Any] = bytearray
    ) -> None:
        self._incoming: Any = incoming  # `IO` does not declare `readinto`.
        self._outgoing, self._allocate = outgoing, allocate

    def send(self, *parts: Bytes) -> None:
        """Send the parts as one message."""
        size = sum(map(len, parts))
        self._outgoing.writelines([size.to_bytes(_LENGTH_BYTES), *self._store(parts, size)])
        self._outgoing.flush()

    def receive(self) -> memoryview:
        """Wait for a message. Raises `EOFError` if the other process is gone."""
        length = self._incoming.read(_LENGTH_BYTES)
        if len(length) < _LENGTH_BYTES:
            raise EOFError
        return self._load(int.from_bytes(length))

    def has_message(self) -> bool:
        """Whether the pipe holds more than `receive` has read ahead, or has been closed."""
        poll = select.poll()
        poll.register(self._incoming, select.POLLIN)
        return bool(poll.poll(0))

    def _store(self, parts: Sequence[Bytes], size: int) -> Sequence[Bytes]:
        """Returns the parts that must go through the pipe."""
        return parts

    def _load(self, size: int) -> memoryview:
        message = memoryview(self._allocate(size))
        if self._incoming.readinto(message) < size:
            raise EOFError
        return message


class SharedMemoryChannel(Channel):
    """Keeps the message in a file that both processes map, which is faster than a pipe.

    The two must take turns: the next `send` of either overwrites what `receive` returned.
    """

    def __init__(self, incoming: IO[bytes], outgoing: IO[bytes], file: IO[bytes]) -> None:
        super().__init__(incoming, outgoing)
        self._file = file
        self._mapped = memoryview(bytearray())

    def _store(self, parts: Sequence[Bytes], size: int) -> Sequence[Bytes]:
        if size > os.fstat(self._file.fileno()).st_size:
            self._file.truncate(size)
        free = self._load(size)
        for part in parts:
            free[: len(part)] = part
            free = free[len(part) :]
        return ()

    def _load(self, size: int) -> memoryview:
        if size > len(self._mapped):
            self._mapped = memoryview(mmap.mmap(self._file.fileno(), size))
        return self._mapped[:size]

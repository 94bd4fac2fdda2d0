"""The TCP protocol of onnxruntime-server: a header, JSON, and for uploads a model."""

from __future__ import annotations

import contextlib
import enum
import io
import struct
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from typing import IO, Any

from onnxjit.serve.errors import BadRequest, RequestError, TooLarge, for_client
from onnxjit.serve.json.encoding import dump_error
from onnxjit.serve.json.parse import Parse, parse
from onnxjit.serve.models.model import ServedModel
from onnxjit.serve.models.queues import Feed
from onnxjit.serve.sessions_api import sessions
from onnxjit.serve.transport.connections import Connection, Connections

# The type, the total length, the length of the JSON, the length of the binary part.
_HEADER = struct.Struct(">hqqq")
_ERROR = -1
# Each chunk of an upload may take as long to arrive as a whole request may.
_UPLOAD_CHUNK_BYTES = 1 << 20


class Task(enum.IntEnum):
    CREATE_SESSION = 1
    EXECUTE_SESSION = 5
    DESTROY_SESSION = 9
    LIST_SESSION = 21
    GET_SESSION = 22


# The type, and the zeros of any length below a terabyte.
_RUN_OPENING = _HEADER.pack(Task.EXECUTE_SESSION, 0, 0, 0)[:5]


@dataclass(slots=True)
class Frame:
    task: int
    json_size: int
    binary_left: int
    json: bytes | None = None
    upload: IO[bytes] | None = None


class TcpConnection(Connection[Frame]):
    def __init__(self, connections: Connections) -> None:
        super().__init__(connections)
        self._buffer = bytearray()
        self._frame: Frame | None = None
        self._has_shown_key = not self.config.api_key

    def data_received(self, data: bytes) -> None:
        if self.is_ending:
            return
        self._buffer += data
        try:
            while self._buffer and not self.is_ending and self._read_frame():
                pass
        except Exception as error:
            self.fail(for_client(error))

    def _read_frame(self) -> bool:
        """Consume what has arrived of a frame. Returns whether that completed it."""
        buffer, frame = self._buffer, self._frame
        if frame is None:
            if self.is_spare:
                raise self.overloaded()
            self.deadline = min(self.deadline, time.perf_counter() + self.config.max_read_seconds)
            if len(buffer) < _HEADER.size:
                return False
            frame = self._frame = self._check_header(*_HEADER.unpack_from(buffer))
            del buffer[: _HEADER.size]
        if frame.json is None:
            if len(buffer) < frame.json_size:
                return False
            frame.json = bytes(memoryview(buffer)[: frame.json_size]) or b"{}"
            del buffer[: frame.json_size]
            if frame.task == Task.CREATE_SESSION and frame.binary_left:
                frame.upload = self._start_upload(frame.json)
        if frame.binary_left:
            self._read_binary(frame)
            if frame.binary_left:
                return False
        self._frame = None
        self.enqueue(frame)
        return True

    def _check_header(self, task: int, total: int, json_size: int, binary_size: int) -> Frame:
        if min(json_size, binary_size) < 0 or total != json_size + binary_size:
            raise BadRequest(
                f"invalid protocol header: the total length is {total}, with {json_size} bytes "
                f"of JSON and {binary_size} of binary data"
            )
        limit = self.config.request_payload_limit
        binary_limit = self.config.model_upload_limit if task == Task.CREATE_SESSION else limit
        for part, size, maximum in (
            ("JSON", json_size, limit),
            ("binary", binary_size, binary_limit),
        ):
            if size > maximum:
                raise TooLarge(f"The {part} part has {size} bytes, and the limit is {maximum}")
        return Frame(task, json_size, binary_size)

    def _start_upload(self, json: bytes) -> IO[bytes]:
        if not self._has_shown_key:
            self._check_key(parse(json))
        if not self.config.model_upload_dir:
            return io.BytesIO()  # The weights may be secret, so a disk must be asked for.
        try:
            # The file has no name, so nothing can reach it and nothing is left after a crash.
            return tempfile.TemporaryFile(dir=self.config.model_upload_dir)
        except OSError as error:
            raise _cannot_store(error) from None

    def _read_binary(self, frame: Frame) -> None:
        chunk = self._buffer[: frame.binary_left]
        del self._buffer[: len(chunk)]
        before, frame.binary_left = frame.binary_left, frame.binary_left - len(chunk)
        if frame.upload is None:
            return
        try:
            frame.upload.write(chunk)
        except (OSError, MemoryError) as error:
            raise _cannot_store(error) from None
        if before // _UPLOAD_CHUNK_BYTES != frame.binary_left // _UPLOAD_CHUNK_BYTES:
            self.deadline = time.perf_counter() + self.config.max_read_seconds

    def _check_key(self, request: Any) -> None:
        """One frame with the key vouches for the rest of its connection."""
        if not self._has_shown_key:
            key = request.get("api_key") if type(request) is dict else None
            self.service.check_key(key.encode() if type(key) is str else b"")
            self._has_shown_key = True

    async def answer(self, request: Frame) -> None:
        started = time.perf_counter()
        self.opening = _RUN_OPENING if request.task == Task.EXECUTE_SESSION else b""
        try:
            reply = await self._perform(request)
        except Exception as error:
            self._write_failure(for_client(error))
        else:
            self._write_frame(request.task, reply, 200)
            if self.service.logs.has_access_log:
                self.service.logs.access(self.peer, Task(request.task).name, started)
        finally:
            self.discard(request)

    async def _perform(self, frame: Frame) -> bytes:
        service, json, upload = self.service, frame.json or b"", frame.upload
        if frame.task == Task.EXECUTE_SESSION:
            return await service.infer(
                len(json), partial(self._read_feed, json), sessions.write_outputs
            )
        request = await service.parse(json)
        self._check_key(request)
        match frame.task:
            case Task.CREATE_SESSION:
                read = partial(_read, upload) if upload else None
                return await sessions.create(service, request, read)
            case Task.DESTROY_SESSION:
                return sessions.destroy(service, *sessions.names_in(request))
            case Task.LIST_SESSION:
                return sessions.list_all(service)
            case Task.GET_SESSION:
                return sessions.get(service, *sessions.names_in(request))
        raise BadRequest("Invalid task type")

    def _read_feed(self, json: bytes, parser: Parse) -> tuple[ServedModel, Feed]:
        request = parser(json)
        self._check_key(request)
        names = sessions.names_in(request)
        if type(request.get("data")) is not dict:
            raise BadRequest("Invalid session task. Must be a JSON object with data(object) field")
        return sessions.read_feed(self.service.store.find(*names), request["data"])

    def write_error(self, error: RequestError) -> None:
        self._drop_partial_frame()
        self._write_failure(error)

    def _write_failure(self, error: RequestError) -> None:
        self._write_frame(_ERROR, dump_error(error), error.status)

    def _write_frame(self, task: int, json: bytes, status: int) -> None:
        self.write(_HEADER.pack(task, len(json), len(json), 0) + json)
        self.service.metrics.replies["tcp", status] += 1

    def discard(self, request: Frame) -> None:
        if request.upload:
            with contextlib.suppress(OSError):  # Closing flushes, and the disk may be full.
                request.upload.close()

    def _drop_partial_frame(self) -> None:
        if self._frame:
            self.discard(self._frame)
        self._frame, self._buffer = None, bytearray()

    def connection_lost(self, error: Exception | None) -> None:
        super().connection_lost(error)
        self._drop_partial_frame()


def _read(upload: IO[bytes]) -> bytes:
    upload.seek(0)
    return upload.read()


def _cannot_store(error: OSError | MemoryError) -> RequestError:
    cause = error.strerror if isinstance(error, OSError) else "out of memory"
    return RequestError(f"Cannot store the upload: {cause}")

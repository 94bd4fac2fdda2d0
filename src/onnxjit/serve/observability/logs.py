"""The log and the access log. A thread does the writing, so a stalled disk stalls no request."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
import threading
import time
from collections import deque
from datetime import datetime

from onnxjit.serve.config import Config
from onnxjit.serve.errors import ConfigError

_LEVELS = {
    "debug": logging.DEBUG,
    "info": logging.INFO,
    "warn": logging.WARNING,
    "error": logging.ERROR,
    "fatal": logging.CRITICAL,
}
_LEVEL_NAMES = {level: name.title() for name, level in _LEVELS.items()}
# Control characters are spelled out, so that no client can forge a line.
_ESCAPES = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0))}
_MAX_WAITING_LINES = 100_000
_GATHERING_SECONDS = 0.02


class LogFile:
    """Appends lines to a file, or to stdout. If it falls far behind, it drops the oldest."""

    def __init__(self, path: str) -> None:
        try:
            self._file = open(path or sys.stdout.fileno(), "ab", 0, closefd=bool(path))  # noqa: SIM115
        except OSError as error:
            raise ConfigError(f"cannot open the log {path!r}: {error.strerror}") from None
        self._lines: deque[tuple[float, str, str, str]] = deque(maxlen=_MAX_WAITING_LINES)
        self._wake = threading.Event()
        self._closing = False
        self._thread = threading.Thread(target=self._write, name="log", daemon=True)
        self._thread.start()

    def add(self, heading: str, text: str, time_separator: str = ":") -> None:
        self._lines.append((time.time(), time_separator, heading, text))
        if not self._wake.is_set():
            self._wake.set()

    def close(self) -> None:
        self._closing = True
        self._wake.set()
        self._thread.join(1)

    def _write(self) -> None:
        while self._lines or not self._closing:
            if not self._closing:
                self._wake.wait()
                time.sleep(_GATHERING_SECONDS)
                self._wake.clear()
            lines = [_format(*self._lines.popleft()) for _ in range(len(self._lines))]
            data = "".join(lines).encode(errors="backslashreplace")
            with contextlib.suppress(OSError):
                while data:
                    data = data[self._file.write(data) :]


def _format(moment: float, time_separator: str, heading: str, text: str) -> str:
    timestamp = (
        datetime.fromtimestamp(moment).isoformat(" ", "milliseconds").replace(":", time_separator)
    )
    return f"{timestamp} {heading} {text if text.isprintable() else text.translate(_ESCAPES)}\n"


class Logs(logging.Handler):
    """Takes over the process's `logging`. A logger's name is the tag of its lines."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self._files = {config.log_file: LogFile(config.log_file)}
        self._main = self._files[config.log_file]
        path = config.access_log_file
        self.has_access_log = path != os.devnull
        if path not in self._files:
            self._files[path] = LogFile(path)
        self._access = self._files[path]
        self._access_style = ("[Info]", "-") if path else ("[Info] (ACCESS)", ":")
        level = _LEVELS.get(config.log_level, logging.INFO)
        logging.basicConfig(level=level, handlers=[self], format="%(message)s", force=True)
        logging.captureWarnings(True)

    def emit(self, record: logging.LogRecord) -> None:
        level = _LEVEL_NAMES.get(record.levelno, "Info")
        self._main.add(f"[{level}] ({record.name})", self.format(record))

    def access(self, peer: str, task: str, started: float) -> None:
        """`started` is a reading of `time.perf_counter`."""
        microseconds = int((time.perf_counter() - started) * 1e6)
        heading, time_separator = self._access_style
        self._access.add(heading, f"{peer} task: {task} duration: {microseconds}", time_separator)

    def close(self) -> None:
        while self._files:
            self._files.popitem()[1].close()
        super().close()

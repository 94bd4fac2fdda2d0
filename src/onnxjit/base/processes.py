"""Runs one of our modules as a child process."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import threading
import weakref


class Child:
    """The module reads `requests` as its standard input, and writes `answers` as its output.

    Its arguments are the descriptors in `shared_files`. It is killed when this object is dropped.
    """

    def __init__(self, module: str, *shared_files: int) -> None:
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", module, *map(str, shared_files)],
            pass_fds=shared_files,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            process_group=0,  # Ctrl-C is for the parent to handle.
        )
        assert self.process.stdin and self.process.stdout
        self.requests, self.answers = self.process.stdin, self.process.stdout
        threading.Thread(target=self.process.wait, daemon=True).start()  # Leaves no zombie.
        weakref.finalize(self, _close, self.process, os.getpid())


def _close(process: subprocess.Popen[bytes], parent: int) -> None:
    if parent == os.getpid():
        process.kill()
    for stream in filter(None, (process.stdin, process.stdout)):
        with contextlib.suppress(OSError):
            stream.close()

"""Keeps each runtime in a process of its own, which is frozen while the others are timed.

So no runtime's spinning threads can slow the next, and none has to be told not to spin.
"""

import multiprocessing
import os
import signal
import statistics
from functools import partial

from benchmarks.models.runtimes import OPENERS, count_operations
from onnxjit.tools.timing import time_calls


class WorkerFailed(Exception):
    """A runtime has raised an error, or its process has ended."""


class Worker:
    def __init__(self, runtime, path, threads, precision):
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(
            target=_serve, args=(theirs, runtime, path, threads, precision)
        )
        self._process.start()
        theirs.close()

    def ask(self, method, *arguments):
        os.kill(self._process.pid, signal.SIGCONT)
        try:
            self._pipe.send((method, arguments))
            answer = self._pipe.recv()
        except (EOFError, OSError):
            raise WorkerFailed("its process ended") from None
        os.kill(self._process.pid, signal.SIGSTOP)
        if isinstance(answer, WorkerFailed):
            raise answer
        return answer

    def close(self):
        self._process.kill()
        self._process.join()


class _Subject:
    def __init__(self, runtime, path, threads, precision):
        self.runtime, self.path, self.threads, self.precision = runtime, path, threads, precision

    def open(self):
        self.run = OPENERS[self.runtime](self.path, self.threads, self.precision)

    def answer(self, feed):
        return self.run(feed)

    def choose_feed(self, feed):
        self.feed = feed

    def operations(self):
        return count_operations(self.path, self.feed, self.precision)

    def time(self, seconds):
        """The median time of a call. A first, untimed part wakes the threads and fills caches."""
        call = partial(self.run, self.feed)
        time_calls(call, seconds / 3)
        return statistics.median(time_calls(call, seconds))


def _serve(pipe, *arguments):
    subject = _Subject(*arguments)
    while True:
        method, arguments = pipe.recv()
        try:
            answer = getattr(subject, method)(*arguments)
        except Exception as error:
            answer = WorkerFailed(" ".join(str(error).split())[:160])
        pipe.send(answer)

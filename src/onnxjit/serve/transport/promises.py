"""Runs coroutines without asyncio's tasks.

A task and its futures cost two turns of the event loop and more time than a small model takes.
Here a handler starts at once, and resumes inside the call that completes what it waits for.
"""

from __future__ import annotations

import asyncio
import weakref
from collections.abc import Callable, Coroutine, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Generic, Self, TypeVar

from onnxjit.serve.errors import ClientGone

T = TypeVar("T")


class Promise(Generic[T]):
    """The only thing that a handler may await. It is completed later, on the event loop."""

    __slots__ = ("_result", "waiter")
    _result: T
    waiter: Handler

    def __await__(self) -> Generator[Self, None, T]:
        yield self
        return self._result

    def resolve(self, result: T) -> None:
        self._result = result
        waiter = self.waiter
        del self.waiter
        waiter.advance()

    def reject(self, error: BaseException) -> None:
        waiter = self.waiter
        del self.waiter
        waiter.advance(error)

    def abandon(self) -> None:
        """Nobody wants the result. Work that can be given up is rejected with `ClientGone`."""


class Handler:
    """Starts a coroutine, and runs it until it ends or awaits a promise."""

    __slots__ = ("_awaited", "_coroutine", "_is_abandoned")

    def __init__(self, coroutine: Coroutine[Any, Any, None]) -> None:
        self._coroutine, self._is_abandoned = coroutine, False
        self.advance()

    def advance(self, error: BaseException | None = None) -> None:
        self._awaited: Promise[Any] | None = None
        try:
            promise = self._coroutine.send(None) if error is None else self._coroutine.throw(error)
        except StopIteration:
            return
        self._awaited, promise.waiter = promise, self
        if self._is_abandoned:
            promise.abandon()

    def abandon(self) -> None:
        """Give up what the coroutine waits for, now and from now on."""
        self._is_abandoned = True
        if self._awaited is not None:
            self._awaited.abandon()


def as_future(coroutine: Coroutine[Any, Any, T]) -> asyncio.Future[T]:
    """Let a task await a handler. Cancelling the future abandons the handler."""
    future: asyncio.Future[T] = asyncio.get_running_loop().create_future()

    async def relay() -> None:
        try:
            result = await coroutine
        except Exception as error:
            if not future.done():
                future.set_exception(error)
        else:
            if not future.done():
                future.set_result(result)

    handler = Handler(relay())
    future.add_done_callback(lambda _: handler.abandon())
    return future


class _Droppable(Promise[T]):
    __slots__ = ("_work",)

    def __init__(self, work: Future[T]) -> None:
        self._work = weakref.ref(work)  # It refers back to us, and a cycle would keep its result.

    def abandon(self) -> None:
        if work := self._work():
            work.cancel()  # This does nothing once a thread has begun.


class Threads:
    """Does work that would stall the event loop. With `may_drop`, only while it is wanted."""

    def __init__(self, name: str, count: int, *, may_drop: bool = False) -> None:
        self.pending = 0
        self._loop = asyncio.get_running_loop()
        self._executor = ThreadPoolExecutor(count, name)
        self._may_drop = may_drop

    def run(self, function: Callable[..., T], *arguments: Any) -> Promise[T]:
        work = self._executor.submit(function, *arguments)
        promise: Promise[T] = _Droppable(work) if self._may_drop else Promise()
        self.pending += 1
        work.add_done_callback(
            lambda done: self._loop.call_soon_threadsafe(self._complete, promise, done)
        )
        return promise

    def _complete(self, promise: Promise[T], done: Future[T]) -> None:
        self.pending -= 1
        if error := ClientGone() if done.cancelled() else done.exception():
            promise.reject(error)
        else:
            promise.resolve(done.result())

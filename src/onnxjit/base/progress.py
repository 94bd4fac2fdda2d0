"""Tells whoever waits for a load or a compilation how far it is."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar

_LISTENER: ContextVar[Callable[[str], None] | None] = ContextVar("listener", default=None)
_AROUND: ContextVar[Callable[[], AbstractContextManager[None]]] = ContextVar(
    "around", default=nullcontext
)


def report(state: str) -> None:
    if listener := _LISTENER.get():
        listener(state)


@contextmanager
def listening(listener: Callable[[str], None]) -> Iterator[None]:
    """Pass on the reports of this thread's work."""
    token = _LISTENER.set(listener)
    try:
        yield
    finally:
        _LISTENER.reset(token)


def compiling() -> AbstractContextManager[None]:
    """Encloses what a run does to get code that it lacks. Enter it before taking any lock."""
    return _AROUND.get()()


@contextmanager
def around_compiling(make: Callable[[], AbstractContextManager[None]]) -> Iterator[None]:
    """Have this thread's runs compile inside `make()`, which may raise to end the run instead."""
    token = _AROUND.set(make)
    try:
        yield
    finally:
        _AROUND.reset(token)

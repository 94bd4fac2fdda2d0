"""Tells the exceptions that a program throws into our code, as a time limit does, from failures.

They may have any class. `TimeoutError`, the usual one, is even an `OSError`.
"""

from __future__ import annotations

import inspect
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from types import FrameType

_PACKAGE = "onnxjit"
_LIBRARIES = {"PIL", "cuda", "google", "llvmlite", "ml_dtypes", "numpy", "onnx", "re2"}


def is_interruption(error: BaseException) -> bool:
    """Whether a signal handler raised it, or another thread with `PyThreadState_SetAsyncExc`."""
    frames = [*_frames(error)]
    if any(_is_handler(frame, caller) for caller, frame in pairwise(frames)):
        return True
    # A user's operator may raise anything, but code that we know raises only what we know.
    is_timeout = isinstance(error, TimeoutError) and error.errno is None
    is_ctrl_c = isinstance(error, KeyboardInterrupt)
    is_foreign = is_timeout or is_ctrl_c or not _is_known(type(error).__module__)
    return is_foreign and all(_is_known(_module(frame)) for frame in frames)


def let_through(error: BaseException) -> None:
    """Raise `error` if it is an interruption, or the one that our code has wrapped in it."""
    while not is_interruption(error):
        wrapped = error.__context__
        # One that the caller is handling is in the chain too, but we have not caught that.
        if not (wrapped and wrapped.__traceback__ and _is_ours(wrapped.__traceback__.tb_frame)):
            return
        error = wrapped
    raise error from error.__cause__


@contextmanager
def ignoring(*classes: type[Exception]) -> Iterator[None]:
    """Like `contextlib.suppress`, except for interruptions."""
    try:
        yield
    except classes as error:
        let_through(error)


class _Rescuer:
    def __init__(self) -> None:
        self.previous = sys.unraisablehook
        self.rescued: list[BaseException] = []

    def __call__(self, report: sys.UnraisableHookArgs) -> None:
        error = report.exc_value
        if error is not None and _is_main_thread() and is_interruption(error):
            self.rescued.append(error)
        else:
            self.previous(report)


@contextmanager
def rescuing() -> Iterator[None]:
    """Python drops an interruption that falls within a finalizer, and a compilation runs many.

    This raises it at the end of the innermost such block.
    """
    if not _is_main_thread():
        yield
        return
    hook = sys.unraisablehook
    rescuer = hook if isinstance(hook, _Rescuer) else _Rescuer()
    try:
        sys.unraisablehook = rescuer
        yield
    finally:
        if sys.unraisablehook is rescuer:
            sys.unraisablehook = hook
        if rescuer.rescued:
            raise rescuer.rescued.pop()


def _is_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


def _frames(error: BaseException) -> Iterator[FrameType]:
    entry = error.__traceback__
    while entry:
        yield entry.tb_frame
        entry = entry.tb_next


def _is_handler(frame: FrameType, interrupted: FrameType) -> bool:
    """A handler is given the frame that it interrupts. It may have deleted that argument since."""
    if _is_ours(frame):
        return False
    names, variadic_name, _, values = inspect.getargvalues(frame)
    arguments = [values.get(name) for name in names]
    if isinstance(variadic := values.get(variadic_name or ""), tuple):
        arguments += variadic
    if any(each is interrupted for each in arguments):
        return True
    handlers = map(signal.getsignal, signal.valid_signals())
    return any(getattr(each, "__code__", None) is frame.f_code for each in handlers)


def _module(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "")


def _is_ours(frame: FrameType) -> bool:
    return _module(frame).partition(".")[0] == _PACKAGE


def _is_known(module: str) -> bool:
    package = module.partition(".")[0]
    return package == _PACKAGE or package in _LIBRARIES or package in sys.stdlib_module_names

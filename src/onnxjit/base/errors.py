"""The exceptions that users see. Names, codes and prefixes are onnxruntime's."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import ClassVar, Self

from onnxjit.base.interruptions import let_through, rescuing


class OnnxJitError(Exception):
    """The base of our errors."""

    code: ClassVar[int] = 1
    label: ClassVar[str] = "FAIL"

    @property
    def detail(self) -> str:
        """The message without its prefix."""
        return str(self.args[0]) if self.args else ""

    def __str__(self) -> str:
        return f"[ONNXRuntimeError] : {self.code} : {self.label} : {self.detail}"

    def within(self, place: str) -> Self:
        """Put the file, node or input where the error arose in front of the message."""
        self.args = (f"{place}: {self.detail}",)
        return self


class Fail(OnnxJitError):
    """Shapes do not fit, a run was stopped, or no other class applies."""


class InvalidArgument(OnnxJitError):
    """The caller passed something that the model cannot take."""

    code, label = 2, "INVALID_ARGUMENT"


class NoSuchFile(OnnxJitError):
    """A file that is needed does not exist."""

    code, label = 3, "NO_SUCHFILE"


class NoModel(OnnxJitError):
    """Never raised. It exists so that programs written for onnxruntime can name it."""

    code, label = 4, "NO_MODEL"


class EngineError(OnnxJitError):
    """The child process that compiles could not start, or has died."""

    code, label = 5, "ENGINE_ERROR"


class RuntimeException(OnnxJitError):
    """An operator, such as a custom one, raised an exception or returned no valid value."""

    code, label = 6, "RUNTIME_EXCEPTION"


class InvalidProtobuf(OnnxJitError):
    """The file is not an ONNX model."""

    code, label = 7, "INVALID_PROTOBUF"


class ModelLoaded(OnnxJitError):
    """Never raised. It exists so that programs written for onnxruntime can name it."""

    code, label = 8, "MODEL_LOADED"


class NotImplemented(OnnxJitError):
    """The model is valid, and the gap is ours."""

    code, label = 9, "NOT_IMPLEMENTED"


class InvalidGraph(OnnxJitError):
    """The model breaks the ONNX specification."""

    code, label = 10, "INVALID_GRAPH"


class EPFail(OnnxJitError):
    """An execution provider, such as CUDA's, has failed."""

    code, label = 11, "EP_FAIL"


class NotFound(OnnxJitError):
    """Never raised. It exists so that programs written for onnxruntime can name it."""

    code, label = 14, "NOT_FOUND"


# The name to use inside the package, where the other would hide Python's own constant.
Unsupported = NotImplemented


def translated(error: Exception) -> OnnxJitError:
    """Ours for any exception, even one that an operator's own code did not foresee."""
    if isinstance(error, OnnxJitError):
        return error
    if isinstance(error, OverflowError):
        return Fail("a size or another number is too large for its type")
    if isinstance(error, MemoryError):
        return Fail(f"out of memory: {error}")
    return RuntimeException(f"{type(error).__name__}: {error}")


class Bailout(Exception):
    """Not an error: it tells a caller within the compiler to go another way."""


@contextmanager
def error_context(place: object = None) -> Iterator[None]:
    """Make one of our errors of whatever goes wrong within, and name `place` in it.

    An interruption, such as the exception of a signal handler, comes out as itself.
    """
    try:
        with rescuing():
            yield
    except Bailout:
        raise
    except Exception as error:
        let_through(error)
        ours = translated(error).within(str(place)) if place else translated(error)
        if ours is error:
            raise
        raise ours from error

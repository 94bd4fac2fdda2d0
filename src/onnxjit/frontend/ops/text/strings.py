"""The standard operators on strings."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from operator import truth

import numpy as np

from onnxjit.base.dtypes import Array
from onnxjit.base.errors import InvalidArgument, InvalidGraph, Unsupported
from onnxjit.frontend.ops.text.common import CHARACTER, compile_pattern, padded, strings
from onnxjit.frontend.registry import host_op
from onnxjit.ir.primitives.views import broadcast_shapes, hints

_ONE_REPEAT = re.compile(rf"{CHARACTER}*({CHARACTER}[*+?]{CHARACTER}{{0,16}})?", re.ASCII)


def _joint_shape(x: Array, y: Array) -> tuple[int, ...]:
    is_alike = strings(x).shape == strings(y).shape
    return x.shape if is_alike else hints(broadcast_shapes(x.shape, y.shape))


@host_op("Equal", since=19, fresh=True)
def equal_strings(x: Array, y: Array) -> Array:
    return np.equal(x, y, out=np.empty(_joint_shape(x, y), bool))


@host_op("StringConcat", since=20, fresh=True)
def string_concat(x: Array, y: Array) -> Array:
    return np.add(x, y, out=np.empty(_joint_shape(x, y), object))


@host_op("StringSplit", since=20, fresh=True)
def string_split(x: Array, *, delimiter: str = "", maxsplit: int = -1) -> tuple[Array, Array]:
    texts = strings(x).ravel().tolist()
    if delimiter:
        rows = [text.split(delimiter, maxsplit) for text in texts]
    else:
        rows = [text.rstrip().split(None, maxsplit) for text in texts]
    counts = np.fromiter(map(len, rows), np.int64, len(rows))
    return padded(rows, x.shape, ""), counts.reshape(x.shape)


@host_op("RegexFullMatch", since=20, fresh=True)
class RegexFullMatch:
    def __init__(self, *, pattern: str = "") -> None:
        import re2

        # A set of one pattern answers in half the time, since it builds no match object.
        patterns = re2.Set.FullMatchSet(compile_pattern(pattern).options)
        patterns.Add(pattern)
        patterns.Compile()
        self._match: Callable[[str], object] = lambda text: patterns.Match(text.encode())
        if _ONE_REPEAT.fullmatch(pattern):
            self._match = re.compile(pattern, re.ASCII).fullmatch

    def __call__(self, x: Array) -> Array:
        matches = map(self._match, strings(x).ravel().tolist())
        return np.frombuffer(bytearray(map(truth, matches)), bool).reshape(x.shape)


def _upper(text: str) -> str:
    """One character for each, as in the C library: "ß" does not become "SS"."""
    result = text.upper()
    if len(result) == len(text):
        return result
    return "".join(c.upper() if len(c.upper()) == 1 else c for c in text)


_CASES: dict[str, Callable[[str], str]] = {"NONE": str, "LOWER": str.lower, "UPPER": _upper}
# Their dotted and dotless "i" change case in a way of their own.
_TURKIC_LOCALE = re.compile(r"(tr|az|turkish|azeri)([^a-z]|$)", re.IGNORECASE)


@host_op("StringNormalizer", since=10, fresh=True)
class StringNormalizer:
    """Case follows Unicode's rules, whichever locales the system has."""

    def __init__(
        self,
        *,
        case_change_action: str = "NONE",
        is_case_sensitive: int = 0,
        locale: str = "",
        stopwords: Sequence[str] = (),
    ) -> None:
        if case_change_action not in _CASES:
            raise InvalidGraph(f'case_change_action "{case_change_action}" is not in {[*_CASES]}')
        if _TURKIC_LOCALE.match(locale):
            raise Unsupported(f'the case rules of the locale "{locale}" are not implemented')
        self._change = _CASES[case_change_action]
        self._fold = _CASES["NONE" if is_case_sensitive else "LOWER"]
        self._stopwords = frozenset(map(self._fold, stopwords))

    def __call__(self, x: Array) -> Array:
        if strings(x).shape[:-1] not in ((), (1,)) or not x.ndim:
            raise InvalidArgument(f"the input's shape must be [C] or [1, C], not {list(x.shape)}")
        texts = x.ravel().tolist()
        if self._stopwords:
            texts = [text for text in texts if self._fold(text) not in self._stopwords]
        is_ascii = self._change is _upper and "".join(texts).isascii()
        texts = [*map(str.upper if is_ascii else self._change, texts)] or [""]
        return np.fromiter(texts, object, len(texts)).reshape((*x.shape[:-1], -1))

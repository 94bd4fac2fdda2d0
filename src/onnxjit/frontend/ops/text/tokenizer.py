"""The contrib operators that scikit-learn's text and hashing steps convert to."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import repeat

import numpy as np

from onnxjit import ir
from onnxjit.base.dtypes import INT32, UINT32, UINT64, Array
from onnxjit.base.errors import InvalidArgument, InvalidGraph
from onnxjit.frontend.ops.contrib.common import DOMAIN, contrib
from onnxjit.frontend.ops.text.common import CHARACTER, compile_pattern, padded, strings
from onnxjit.frontend.registry import host_op
from onnxjit.ir import Tensor
from onnxjit.ir.evaluator import evaluate

Cutter = Callable[[str], list[str]]

# Only the last character repeats, and nothing after it can fail. So the first match is the longest.
_PLAIN = re.compile(rf"(\\b)?{CHARACTER}*({CHARACTER}\+?|\\w\+\\b)", re.ASCII)


def _spans(pattern: str) -> Callable[[bytes], Iterator[tuple[int, int]]]:
    matches = compile_pattern(pattern, longest=True).finditer
    return lambda text: (match.span() for match in matches(text))


def _finder(pattern: str) -> Cutter:
    """The function that lists the matches in a text."""
    spans = _spans(pattern)
    if _PLAIN.fullmatch(pattern):
        return re.compile(pattern, re.ASCII).findall

    def find(text: str) -> list[str]:
        data = text.encode()
        return [data[start:end].decode(errors="replace") for start, end in spans(data)]

    return find


def _splitter(pattern: str) -> Cutter:
    """The function that lists what lies between the matches in a text."""
    spans = _spans(pattern)
    if _PLAIN.fullmatch(pattern):
        return re.compile(pattern, re.ASCII).split

    def split(text: str) -> list[str]:
        data = text.encode()
        cuts = [0, *(cut for span in spans(data) if span[0] < span[1] for cut in span), len(data)]
        pieces = zip(cuts[::2], cuts[1::2], strict=True)
        return [data[start:end].decode(errors="replace") for start, end in pieces]

    return split


@host_op("Tokenizer", domain=DOMAIN, fresh=True)
class Tokenizer:
    def __init__(
        self,
        *,
        mark: int,
        mincharnum: int,
        pad_value: str,
        separators: Sequence[str] = (),
        tokenexp: str = "",
    ) -> None:
        if not (separators or tokenexp) or mincharnum < 1:
            raise InvalidGraph("separators or tokenexp must be given, and mincharnum be positive")
        self._cutters: list[Cutter]
        if list(separators) == [""] or (not separators and tokenexp == "."):
            self._cutters = [list]
        else:
            self._cutters = [*map(_splitter, separators)] or [_finder(tokenexp)]
        self._mark, self._shortest, self._filler = mark, mincharnum, pad_value

    def __call__(self, x: Array) -> Array:
        if strings(x).ndim not in (1, 2):
            raise InvalidArgument(f"the input's shape must be [C] or [N, C], not {list(x.shape)}")
        rows = [self._tokens(text) for text in x.ravel().tolist()]
        if self._mark and any(rows):
            rows = [["\x02", *row, "\x03"] for row in rows]
        return padded(rows, x.shape, self._filler)

    def _tokens(self, text: str) -> list[str]:
        pieces, shortest = [text], self._shortest
        if len(self._cutters) == shortest == 1:
            return [*filter(None, self._cutters[0](text))]
        for cut in self._cutters:
            pieces = [token for piece in pieces for token in cut(piece) if len(token) >= shortest]
        return pieces


def _rotate(x: Tensor, count: int) -> Tensor:
    return (x << count) | (x >> (32 - count))


@contrib("MurmurHash3", widen=False)
def murmur_hash(x: Tensor, *, seed: int = 0, positive: int = 1) -> Tensor:
    """The 32-bit hash of each element's little-endian bytes."""
    if x.dtype.bits not in (32, 64) or not x.dtype.has_arithmetic:
        raise InvalidGraph(f"the operator takes strings and numbers of 32 or 64 bits, not {x}")
    if x.dtype.bits == 32:
        words = [x.bitcast(UINT32)]
    else:
        words = [(x.bitcast(UINT64) >> shift).cast(UINT32) for shift in (0, 32)]
    state = ir.constant(seed % (1 << 32), UINT32)
    for word in words:
        scrambled = _rotate(word * 0xCC9E2D51, 15) * 0x1B873593
        state = _rotate(state ^ scrambled, 13) * 5 + 0xE6546B64
    state ^= x.dtype.itemsize
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        state = (state ^ (state >> shift)) * factor
    return (state ^ (state >> 16)).bitcast(UINT32 if positive else INT32)


@host_op("MurmurHash3", domain=DOMAIN)
def murmur_hash_text(x: Array, *, seed: int = 0, positive: int = 1) -> Array:
    import mmh3

    if isinstance(x, np.ndarray) and not x.dtype.hasobject:
        hashed = murmur_hash(ir.constant(x, key=object()), seed=seed, positive=positive)
        return evaluate([hashed])[0]
    texts = strings(x).ravel().tolist()
    "".join(texts).encode()  # mmh3 encodes each text itself, but does not check that it can.
    hashes = np.fromiter(map(mmh3.hash, texts, repeat(seed % (1 << 32))), np.int32, x.size)
    return hashes.view(np.uint32 if positive else np.int32).reshape(x.shape)

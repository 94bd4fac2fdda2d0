"""Parses JSON requests. Long arrays of numbers never become Python objects."""

from __future__ import annotations

import codecs
import contextlib
import math
import re
from collections.abc import Callable
from itertools import chain
from typing import Any

import numpy as np
import orjson
import simdjson

from onnxjit.base.dtypes import Array
from onnxjit.serve.errors import BadRequest, LegacyClientError

Parse = Callable[[bytes], Any]

MAX_DEPTH = 64
# Below these sizes, Python objects are the quicker way.
_MIN_BYTES, _MIN_NUMBERS = 1024, 65
_EXACT_BELOW = 2.0**53
_CHUNK_BYTES = 1 << 16
_SPECIAL = re.compile("NaN|-?Infinity")


def parse(body: bytes) -> Any:
    """Strict JSON as Python objects. Of keys that repeat, the last wins."""
    try:
        document = orjson.loads(body)
    except orjson.JSONDecodeError as error:
        if body.startswith(codecs.BOM_UTF8):
            return parse(_without_byte_order_mark(body))
        raise _explain(error, body) from None
    if len(body) > 2 * MAX_DEPTH and _count_openings(body) > MAX_DEPTH:
        _check_depth(document)
    return document


def parse_tensors(body: bytes | memoryview) -> Any:
    """Like `parse`, but the document may hold int64 and float64 arrays in place of lists."""
    if len(body) >= _MIN_BYTES:
        converter = _Converter()
        try:
            document = converter.convert(simdjson.Parser().parse(body), 0)
        except (_Irregular, TypeError, ValueError, RuntimeError):
            pass  # `parse` copes, or says what is wrong.
        else:
            # The converter skips the leaves. Only a count shows that no container hides among them.
            if converter.containers == _count_openings(body):
                return document
    return parse(bytes(body))


class _Irregular(Exception):
    """The document needs the general parser."""


class _Converter:
    """Turns simdjson's lazy document into Python objects and arrays, counting its containers."""

    def __init__(self) -> None:
        self.containers = 0

    def convert(self, value: Any, depth: int) -> Any:
        if depth >= MAX_DEPTH:
            raise _Irregular
        if type(value) is simdjson.Array:
            return self._convert_array(value, depth)
        if type(value) is not simdjson.Object:
            return value
        keys = set(value) if len(value) <= _MIN_BYTES else ()  # Each look-up is a search.
        if len(keys) != len(value):
            raise _Irregular
        self.containers += 1
        try:
            return {key: self.convert(value[key], depth + 1) for key in value}
        except KeyError:
            raise _Irregular from None  # A key with a NUL in it.

    def _convert_array(self, array: Any, depth: int) -> Any:
        shape, first = [], array
        while type(first) is simdjson.Array:
            shape.append(len(first))
            first = first[0] if shape[-1] else None
        if depth + len(shape) >= MAX_DEPTH:
            raise _Irregular
        if type(first) in (int, float) and math.prod(shape) >= _MIN_NUMBERS:
            self._check_even_nesting(array, shape)
            return _read_numbers(array, first).reshape(shape)
        self.containers += 1
        if len(shape) > 1 or type(first) is simdjson.Object:
            return [self.convert(element, depth + 1) for element in array]
        return array.as_list()

    def _check_even_nesting(self, array: Any, shape: list[int]) -> None:
        """simdjson flattens any nesting. A number where a list belongs raises TypeError."""
        for depth, size in enumerate(shape):
            lists: Any = [array]
            for _ in range(depth):
                lists = chain.from_iterable(lists)
            if set(map(len, lists)) != {size}:
                raise _Irregular
            self.containers += math.prod(shape[:depth])


def _read_numbers(array: Any, first: float) -> Array:
    """Raises TypeError for a leaf that is no number."""
    if type(first) is int:
        with contextlib.suppress(TypeError, ValueError):
            return np.frombuffer(array.as_buffer(of_type="i"), np.int64)
    numbers = np.frombuffer(array.as_buffer(of_type="d"), np.float64)
    sizes = np.abs(numbers)
    if sizes[sizes.argmax()] >= _EXACT_BELOW and np.any(sizes[sizes >= _EXACT_BELOW] <= 2.0**64):
        raise _Irregular  # An integer may have been rounded.
    return numbers


def _count_openings(body: bytes | memoryview) -> int:
    """How many of the bytes are [ or {, inside strings or not."""
    if len(body) < 4096:
        return sum(map(bytes(body).count, b"[{"))
    characters = np.frombuffer(body, np.uint8)
    # The two differ in one bit. Chunks keep the temporary arrays in the cache.
    chunks = (
        characters[at : at + _CHUNK_BYTES] | 0x20 for at in range(0, len(characters), _CHUNK_BYTES)
    )
    return sum(int(np.count_nonzero(chunk == ord("{"))) for chunk in chunks)


def _check_depth(document: Any) -> None:
    values = [document]
    for _ in range(MAX_DEPTH + 1):
        values = [
            inner
            for outer in values
            if type(outer) is list or type(outer) is dict
            for inner in (outer.values() if isinstance(outer, dict) else outer)
        ]
        if not values:
            return
    raise _too_deep()


def _too_deep() -> BadRequest:
    return BadRequest(f"The JSON is nested more than {MAX_DEPTH} levels deep")


def _without_byte_order_mark(body: bytes) -> bytes:
    rest = body.removeprefix(codecs.BOM_UTF8)
    if rest.startswith(codecs.BOM_UTF8):
        raise LegacyClientError("The body starts with more than one byte-order mark")
    return rest


def _explain(error: orjson.JSONDecodeError, body: bytes) -> Exception:
    if "depth" in error.msg or "recursion" in error.msg:
        return _too_deep()
    if not body.strip():
        return LegacyClientError("The body is empty; expected JSON")
    if body.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0" in body[:2]:
        return LegacyClientError("The body is in UTF-16; send JSON as UTF-8")
    if special := _SPECIAL.match(error.doc, error.pos):
        return LegacyClientError(
            f"Invalid JSON: {special[0]} at line {error.lineno} column {error.colno} is not a JSON "
            "number. Only the binary tensors of the v2 API can carry it."
        )
    near = error.doc[max(0, error.pos - 20) : error.pos + 20]
    return LegacyClientError(f"Invalid JSON: {error}" + (f", near {near!r}" if near else ""))

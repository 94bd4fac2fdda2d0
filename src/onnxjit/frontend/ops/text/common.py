"""What the operators on strings share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxjit.base.dtypes import Array
from onnxjit.base.errors import InvalidGraph

# One character of a set, in the syntax that means the same to RE2 and to `re` with its ASCII flag.
# `re` is several times quicker to call, and safe where a pattern gives it little to backtrack over.
CHARACTER = r"""(?:\[\^?(?:\w-\w|\\[wd]|[\w ,.;:!?'"#@])++\]|[\w ,.;:!'"#@-]|\\[.?wd])"""


def strings(x: object) -> Array:
    if not isinstance(x, np.ndarray) or not x.dtype.hasobject:
        found = x.dtype if isinstance(x, np.ndarray) else type(x).__name__
        raise InvalidGraph(f"the input must be a tensor of strings, not {found}")
    return x


def padded(rows: Sequence[list[str]], shape: Sequence[int], filler: str) -> Array:
    """Put a list for each element of `shape` on a new last axis."""
    width = max(map(len, rows), default=0)
    flat: list[str] = []
    for row in rows:
        flat += row
        flat += [filler] * (width - len(row))
    return np.fromiter(flat, object, len(flat)).reshape((*shape, width))


def compile_pattern(pattern: str, *, longest: bool = False) -> Any:
    """Compile with RE2, which matches in linear time. The result takes UTF-8."""
    import re2

    options = re2.Options()
    options.log_errors, options.longest_match, options.never_capture = False, longest, True
    try:
        return re2.compile(pattern.encode(), options)
    except re2.error as error:
        reason = error.args[0].decode(errors="replace")
        raise InvalidGraph(f"{pattern!r} is not a regular expression of RE2: {reason}") from None

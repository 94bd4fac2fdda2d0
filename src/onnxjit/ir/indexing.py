"""Symbolic indices, for asking where a view or a kernel reads."""

from __future__ import annotations

from collections.abc import Sequence

from onnxjit.ir import dims
from onnxjit.ir.dims import Dim, Symbol


def fresh_index(shape: Sequence[Dim], prefix: str = "j") -> tuple[Dim, ...]:
    """An index of new symbols that know their extents, so that divisions of them simplify."""
    return tuple(
        0 if size == 1 else Symbol(f"{prefix}{axis}", extent=size).dim
        for axis, size in enumerate(shape)
    )


def symbols_of(index: Sequence[Dim]) -> list[Symbol]:
    return [symbol for entry in index for symbol in dims.symbols(entry)]


def strides(offset: Dim, index: Sequence[Dim]) -> list[Dim] | None:
    """How far `offset` moves along each axis of a `fresh_index`, or None if that varies."""
    found: list[Dim] = []
    for entry in index:
        stride = dims.coefficient(offset, *dims.symbols(entry)) if entry != 0 else 0
        if stride is None or any(symbol.extent is not None for symbol in dims.symbols(stride)):
            return None
        found.append(stride)
    return found

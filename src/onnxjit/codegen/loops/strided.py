"""Vectors whose elements lie a few apart in memory: whole loads and shuffles beat a gather."""

from __future__ import annotations

from collections.abc import Iterator

from onnxjit.base.dtypes import BOOL
from onnxjit.codegen.llvm.values import Pointer, Value

SHORT_STRIDES = (-1, 2, 3, 4)


def _pieces(stride: int, lanes: int) -> Iterator[tuple[int, dict[int, int]]]:
    """Cover the elements with vectors that reach past neither end.

    Yields the offset of each, and the position in it of each lane that it supplies.
    """
    offsets = {lane: lane * stride for lane in range(lanes)}
    last = max(offsets.values()) - lanes + 1
    while offsets:
        start = min(*offsets.values(), last)
        positions = {
            lane: offset - start for lane, offset in offsets.items() if offset < start + lanes
        }
        offsets = {lane: offset for lane, offset in offsets.items() if lane not in positions}
        yield start, positions


def _spread(vector: Value, positions: dict[int, int]) -> Value:
    """Move lanes to their positions, with zeros between them."""
    lanes = {position: lane for lane, position in positions.items()}
    zeros = vector.builder.constant(0, vector.dtype, vector.lanes)
    return vector.shuffle(
        [lanes.get(position, vector.lanes) for position in range(vector.lanes)], zeros
    )


def load_strided(first: Pointer, stride: int, lanes: int, mask: Value | None) -> Value:
    result = None
    for start, positions in _pieces(stride, lanes):
        piece = (first + start).load(lanes, None if mask is None else _spread(mask, positions))
        picks = [lanes + positions[lane] if lane in positions else lane for lane in range(lanes)]
        result = (piece if result is None else result).shuffle(picks, piece)
    assert result is not None
    return result


def store_strided(first: Pointer, stride: int, value: Value, mask: Value | None) -> None:
    written = value.builder.constant(1, BOOL, value.lanes) if mask is None else mask
    for start, positions in _pieces(stride, value.lanes):
        is_whole = mask is None and len(positions) == value.lanes
        (first + start).store(
            _spread(value, positions), None if is_whole else _spread(written, positions)
        )

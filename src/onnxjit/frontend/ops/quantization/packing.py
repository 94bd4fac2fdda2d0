"""Operators on quantized values that are packed into bytes or words."""

from __future__ import annotations

import math
from collections.abc import Sequence

from onnxjit import ir
from onnxjit.base import dtypes
from onnxjit.base.dtypes import UINT8, UINT32, UINT64, DType
from onnxjit.base.errors import InvalidArgument, InvalidGraph
from onnxjit.frontend.ops.quantization import gguf
from onnxjit.frontend.registry import op
from onnxjit.ir import Dim, Tensor, dims


@op("DequantizePacked", since=29, widen=False)
class DequantizePacked:
    def __init__(self, *, format: str, shape: Sequence[int], output_dtype: int = 1) -> None:
        family, _, name = format.partition(":")
        if family != "gguf" or name not in gguf.FORMATS:
            raise InvalidGraph(f'"{format}" is not one of the formats that ONNX defines')
        self.format, self.shape = gguf.FORMATS[name], shape
        self.dtype = dtypes.from_number(output_dtype)
        if not shape or min(shape) < 0 or shape[-1] % self.format.values:
            raise InvalidGraph(
                f"the shape {list(shape)} must end in a multiple of {self.format.values}, "
                "and have no negative size"
            )
        if not self.dtype.is_float or self.dtype.bits < 16:
            raise InvalidGraph(f"output_dtype must be a float of 16 bits or more, not {self.dtype}")

    def __call__(self, x: Tensor) -> Tensor:
        blocks = math.prod(self.shape) // self.format.values
        length = blocks * self.format.bytes
        if x.rank != 1 or not dims.same(x.shape[0], length):
            raise InvalidArgument(f"the shape {list(self.shape)} takes uint8[{length}], not {x}")
        values = self.format.decode(gguf.Blocks(x.reshape((blocks, self.format.bytes))))
        return values.reshape(self.shape).cast(self.dtype)


class Grouping:
    """`size` digits of base `radix` make one number, of `width` bits."""

    def __init__(self, bits: int | None, radix: int | None, size: int | None) -> None:
        if bits is not None and radix is None and size is None and 1 <= bits <= 8:
            radix, size = 1 << bits, 1
        elif bits is not None or radix is None or size is None:
            raise InvalidGraph("give either bits, from 1 to 8, or both radix and group_size")
        if not (2 <= radix <= 256 and 0 < size < 63 and radix**size < 1 << 63):
            raise InvalidGraph(
                f"the radix {radix} must be from 2 to 256, and its power {size} a positive int64"
            )
        self.radix, self.size = radix, size
        self.width = (radix**size - 1).bit_length()
        self.dtype = UINT32 if self.width <= 32 else UINT64
        self.powers = ir.constant([radix**index for index in range(size)], self.dtype)

    def word_count(self, count: Dim, word: DType) -> Dim:
        return dims.ceildiv(dims.ceildiv(count, self.size) * self.width, word.bits)


def _resized(x: Tensor, length: Dim) -> Tensor:
    """Cut the last axis to `length`, or fill it with zeros."""
    missing = dims.maximum(length - x.shape[-1], 0)
    return ir.pad(x, [*[(0, 0)] * (x.rank - 1), (0, missing)]).slice(-1, 0, length)


def _recut(x: Tensor, old: int, new: int, count: Dim, dtype: DType) -> Tensor:
    """Read the last axis as a stream of `old`-bit numbers, and cut it into `new`-bit ones."""
    # The two cuts fall together after each period.
    period = math.lcm(old, new)
    periods = dims.ceildiv(count, period // new)
    x = _resized(x, periods * (period // old)).reshape((*x.shape[:-1], periods, period // old))
    wide = UINT32 if max(old, new) <= 32 else UINT64
    starts = ir.arange(period // new) * new
    result = ir.full((*x.shape[:-1], period // new), 0, wide)
    for piece in range(-(-(new + old - math.gcd(old, new)) // old)):
        positions = starts / old + piece
        part, shift = ir.take(x, positions, -1).cast(wide), positions * old - starts
        part = part << ir.maximum(shift, 0).cast(wide) >> ir.maximum(-shift, 0).cast(wide)
        result |= part
    result &= (1 << new) - 1
    merged = result.reshape((*x.shape[:-2], periods * (period // new)))
    return merged.slice(-1, 0, count).cast(dtype)


@op("Pack", since=29)
def pack(
    x: Tensor,
    *,
    axis: int = -1,
    bits: int | None = None,
    radix: int | None = None,
    group_size: int | None = None,
    output_type: int = UINT8.number,
) -> Tensor:
    group, word = Grouping(bits, radix, group_size), dtypes.from_number(output_type)
    if word not in (UINT8, UINT32):
        raise InvalidGraph(f"output_type must be uint8 or uint32, not {word}")
    x = x.move_axis(axis, -1)
    *rows, count = x.shape
    numbers = x
    if group.size > 1:
        groups = dims.ceildiv(count, group.size)
        digits = _resized(x, groups * group.size).reshape((*rows, groups, group.size))
        numbers = (digits.cast(group.dtype) * group.powers).sum(-1)
    words = _recut(numbers, group.width, word.bits, group.word_count(count, word), word)
    return words.move_axis(-1, axis)


@op("Unpack", since=29)
def unpack(
    x: Tensor,
    count: Tensor,
    *,
    axis: int = -1,
    bits: int | None = None,
    radix: int | None = None,
    group_size: int | None = None,
) -> Tensor:
    group, length = Grouping(bits, radix, group_size), count.dim()
    words = x.move_axis(axis, -1)
    if length < 0 or not dims.same(words.shape[-1], group.word_count(length, x.dtype)):
        raise InvalidArgument(f"axis {axis} of {x} does not hold {dims.hint(length)} codes")
    groups = dims.ceildiv(length, group.size)
    values = _recut(words, x.dtype.bits, group.width, groups, group.dtype)
    if group.size > 1:
        digits = ir.remainder(values.unsqueeze(-1) / group.powers, group.radix)
        values = digits.reshape((*words.shape[:-1], groups * group.size)).slice(-1, 0, length)
    return values.cast(UINT8).move_axis(-1, axis)

"""A stable sort of integer keys that carry positions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from onnxjit.base.dtypes import INT64, DType
from onnxjit.codegen.llvm.builder import Address, Builder, Module
from onnxjit.codegen.llvm.values import Pointer, Value

_DIGIT_BITS = 8
_DIGITS = 1 << _DIGIT_BITS


@dataclass(frozen=True)
class Sort:
    """Sorts by falling key. Takes keys, positions and a count; both arrays hold twice the count."""

    key_type: DType
    position_type: DType

    @property
    def name(self) -> str:
        return f"onnxjit_sort_{self.key_type}_{self.position_type}"

    def emit(self, module: Module) -> None:
        parameters = (Address(self.key_type), Address(self.position_type), INT64)
        max_ranked = module.target.tuning.sort.max_rank_sort_length
        with Builder(module, self.name, parameters) as builder:
            *arrays, count = builder.arguments
            # Each pass moves the elements to the other half of the arrays.
            start = builder.variable(0)

            def halves() -> tuple[list[Pointer], list[Pointer]]:
                old = start.get()
                start.set(count - old)
                return [x + old for x in arrays], [x + (count - old) for x in arrays]

            with builder.if_then(count <= max_ranked):
                _move_by_rank(builder, *halves(), count)
            with builder.if_then(count > max_ranked):
                varying = _varying_bits(builder, arrays[0], count)
                with builder.loop(0, self.key_type.bits, _DIGIT_BITS) as bit:
                    shift = bit.convert(self.key_type)
                    with builder.if_then(((varying >> shift) & (_DIGITS - 1)).not_equals(0)):
                        _move_by_digit(builder, *halves(), count, shift)
            with builder.loop(0, start.get()) as index:
                _move([x + count for x in arrays], index, arrays, index)


def _move(
    old: Sequence[Pointer], source: Value, new: Sequence[Pointer], destination: Value
) -> None:
    for array, other in zip(old, new, strict=True):
        other[destination] = array[source]


def _varying_bits(builder: Builder, keys: Pointer, count: Value) -> Value:
    first, found = keys[0], builder.variable(0, keys.dtype)
    with builder.loop(1, count) as index:
        found.set(found.get() | (keys[index] ^ first))
    return found.get()


def _move_by_rank(builder: Builder, old: list[Pointer], new: list[Pointer], count: Value) -> None:
    """Count the keys that go before each, for a vector of keys at a time."""
    keys = old[0]
    lanes, size = builder.target.lanes(keys.dtype), count.convert(keys.dtype)
    spilled = builder.stack(keys.dtype, lanes)
    with builder.loop(0, count, lanes) as first:
        indices = builder.vector(range(lanes), keys.dtype) + first.convert(keys.dtype)
        own, ranks = (keys + first).load(lanes, indices < size), builder.variable(indices.like(0))
        with builder.loop(0, count) as other:
            key = keys[other]
            precedes = (key > own) | (key.equals(own) & (other.convert(keys.dtype) < indices))
            ranks.set(ranks.get() + precedes.convert(keys.dtype))
        spilled.store(ranks.get())
        with builder.loop(first, (first + lanes).min(count)) as index:
            _move(old, index, new, spilled[index - first].convert(INT64))


def _move_by_digit(
    builder: Builder, old: list[Pointer], new: list[Pointer], count: Value, shift: Value
) -> None:
    """One pass of a radix sort."""
    keys, starts, lanes = old[0], builder.stack(INT64, _DIGITS), builder.target.lanes(INT64)

    def digit(index: Value) -> Value:
        """Flipping all bits but the sign makes larger keys come first."""
        return (((keys[index] ^ keys.dtype.highest) >> shift) & (_DIGITS - 1)).convert(INT64)

    with builder.loop(0, _DIGITS, lanes) as first:
        (starts + first).store(builder.constant(0, INT64, lanes))
    with builder.loop(0, count) as index:
        starts[digit(index)] += 1
    total = builder.variable(0)
    with builder.loop(0, _DIGITS) as each:
        found, starts[each] = starts[each], total.get()
        total.set(total.get() + found)
    with builder.loop(0, count) as index:
        bucket = digit(index)
        destination = starts[bucket]
        starts[bucket] = destination + 1
        _move(old, index, new, destination)

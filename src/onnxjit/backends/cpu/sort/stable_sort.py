"""A stable sort of integer keys that carry positions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from onnxjit.base.dtypes import INT64, DType
from onnxjit.codegen.llvm.builder import Address, Builder, Module
from onnxjit.codegen.llvm.values import Pointer, Value

_DIGIT_BITS = 8
_DIGITS = 1 << _DIGIT_BITS
# Up to here, comparing every pair costs less than counting digits.
_MAX_RANKED = 48


@dataclass(frozen=True)
class Sort:
    """(keys, positions, count): sort by falling key. Both arrays have room for twice `count`."""

    key_type: DType
    position_type: DType

    @property
    def name(self) -> str:
        return f"onnxjit_sort_{self.key_type}_{self.position_type}"

    def emit(self, module: Module) -> None:
        parameters = (Address(self.key_type), Address(self.position_type), INT64)
        with Builder(module, self.name, parameters) as code:
            *arrays, count = code.arguments
            # Each pass moves the elements to the other half of the arrays.
            start = code.variable(0)

            def halves() -> tuple[list[Pointer], list[Pointer]]:
                old = start.get()
                start.set(count - old)
                return [x + old for x in arrays], [x + (count - old) for x in arrays]

            with code.if_then(count <= _MAX_RANKED):
                _move_by_rank(code, *halves(), count)
            with code.if_then(count > _MAX_RANKED):
                varying = _varying_bits(code, arrays[0], count)
                with code.loop(0, self.key_type.bits, _DIGIT_BITS) as bit:
                    shift = bit.convert(self.key_type)
                    with code.if_then(((varying >> shift) & (_DIGITS - 1)).not_equals(0)):
                        _move_by_digit(code, *halves(), count, shift)
            with code.loop(0, start.get()) as place:
                _move([x + count for x in arrays], place, arrays, place)


def _move(old: Sequence[Pointer], source: Value, new: Sequence[Pointer], target: Value) -> None:
    for array, other in zip(old, new, strict=True):
        other[target] = array[source]


def _varying_bits(code: Builder, keys: Pointer, count: Value) -> Value:
    first, found = keys[0], code.variable(0, keys.dtype)
    with code.loop(1, count) as place:
        found.set(found.get() | (keys[place] ^ first))
    return found.get()


def _move_by_rank(code: Builder, old: list[Pointer], new: list[Pointer], count: Value) -> None:
    """Count the keys that go before each, for a vector of keys at a time."""
    keys = old[0]
    lanes, size = code.target.lanes(keys.dtype), count.convert(keys.dtype)
    spilled = code.stack(keys.dtype, lanes)
    with code.loop(0, count, lanes) as first:
        places = code.vector(range(lanes), keys.dtype) + first.convert(keys.dtype)
        own, ranks = (keys + first).load(lanes, places < size), code.variable(places.like(0))
        with code.loop(0, count) as other:
            key = keys[other]
            leads = (key > own) | (key.equals(own) & (other.convert(keys.dtype) < places))
            ranks.set(ranks.get() + leads.convert(keys.dtype))
        spilled.store(ranks.get())
        with code.loop(first, (first + lanes).min(count)) as place:
            _move(old, place, new, spilled[place - first].convert(INT64))


def _move_by_digit(
    code: Builder, old: list[Pointer], new: list[Pointer], count: Value, shift: Value
) -> None:
    keys, starts, lanes = old[0], code.stack(INT64, _DIGITS), code.target.lanes(INT64)

    def digit(place: Value) -> Value:
        """Flipping all bits but the sign makes larger keys come first."""
        return (((keys[place] ^ keys.dtype.highest) >> shift) & (_DIGITS - 1)).convert(INT64)

    with code.loop(0, _DIGITS, lanes) as first:
        (starts + first).store(code.constant(0, INT64, lanes))
    with code.loop(0, count) as place:
        starts[digit(place)] += 1
    total = code.variable(0)
    with code.loop(0, _DIGITS) as each:
        found, starts[each] = starts[each], total.get()
        total.set(total.get() + found)
    with code.loop(0, count) as place:
        bucket = digit(place)
        target = starts[bucket]
        starts[bucket] = target + 1
        _move(old, place, new, target)

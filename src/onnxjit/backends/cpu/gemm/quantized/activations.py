"""Quantizes the left side of a GEMM to bytes, with a scale and a zero point for each group."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum
from functools import reduce
from operator import or_

import numpy as np

from onnxjit.backends.cpu.template import KernelWriter, template
from onnxjit.base.dtypes import FLOAT32, INT32, UINT32
from onnxjit.codegen.isa import dot
from onnxjit.codegen.isa.target import Target
from onnxjit.codegen.llvm.builder import Address, Builder, Module
from onnxjit.codegen.llvm.shuffles import transpose
from onnxjit.codegen.llvm.values import Value
from onnxjit.codegen.loops.emitter import ExprEmitter, VectorChunk
from onnxjit.ir import Tensor, dims
from onnxjit.ir.dims import Symbol
from onnxjit.ir.indexing import fresh_index
from onnxjit.ir.primitives.quantized import ACTIVATION_LEVELS, MIN_ACTIVATION_SCALE
from onnxjit.ir.tensor import Primitive, Role, node

# Adding this rounds a small float, and leaves the integer in the low bits. The other way round, an
# integer sum that starts from its bits is a float already.
ROUNDER = 1.5 * 2**23
# Less this, the sum of the products of a column's paired weights fits in int16.
PAIR_BIAS = 1 << 14
ONES = 0x01010101
SIGNS = -0x7F7F7F80  # The highest bit of each byte.
# The routine's result for one group, with its padding.
_PADDED_WORDS = 16

# float32 [M, groups, group size] as int32 [groups, M, words]: signed bytes, then the metadata.
QUANTIZE_ACTIVATIONS = Primitive("quantize_activations", Role.ANCHOR, takes_epilogue=False)


class GroupField(IntEnum):
    """The metadata that follows the bytes of a group."""

    SCALE = 0  # A float.
    # Two int16, to multiply by a column's sum of weights and by its zero point. If all weights
    # have one zero point, the starts account for it, and the second is -1.
    FACTORS = 1
    START = 2  # Of the accumulator.
    PAIRED_START = 3  # The same, less the products of the bytes that are paired.


def group_words(group_size: int) -> int:
    return group_size // 4 + len(GroupField)


def can_pair(bits: int, target: Target) -> bool:
    """Whether it pays to multiply each even word together with the next."""
    return bits <= 4 and target.tuning.has_separate_fadd_pipes and dot.has_byte_dot(target)


def quantize_activations(x: Tensor, group_size: int, bits: int, weight_zero: int | None) -> Tensor:
    rows, groups = x.shape[0], x.shape[1] // group_size
    shape = (groups, rows, group_words(group_size))
    quantizer = _Quantizer(group_size, bits, weight_zero)
    grouped = x.reshape((rows, groups, group_size))
    return node(QUANTIZE_ACTIVATIONS, [grouped], INT32, shape, quantizer=quantizer)


@template(QUANTIZE_ACTIVATIONS)
def write_quantized_activations(writer: KernelWriter) -> None:
    """A task gathers a vector's worth of groups, and has them quantized together."""
    [x], lanes = writer.anchor.inputs, writer.target.lanes(FLOAT32)
    group_size, count = dims.hint(x.shape[2]), x.shape[0] * x.shape[1]
    row, group = fresh_index(x.shape[:2])
    k = Symbol("k", extent=group_size)
    element = writer.read(x, (row, group, k.dim))
    destination = writer.result((group, row, 0)).destination
    quantizer = writer.use(writer.anchor.attrs["quantizer"])
    with writer.phase() as phase, phase.tasks(dims.ceildiv(count, lanes), x.size // 2) as task:
        values = phase.stack(FLOAT32, lanes * group_size)
        words = phase.stack(INT32, lanes * _PADDED_WORDS)
        present = phase.materialize(dims.minimum(lanes, count - task * lanes))

        def at_group(number: dims.Dim) -> ExprEmitter:
            overall = phase.materialize(task * lanes + number)
            digits = phase.split(overall, writer.anchor.shape[:2])
            return ExprEmitter.of(phase, (group, row), digits)

        with phase.repeat(present) as number:
            emitter = at_group(number)
            for start in range(0, group_size, lanes):
                value = emitter.along(k, VectorChunk(start, lanes)).value(element)
                (values + (number * group_size + start)).store(value.splat(lanes))
        phase.call(quantizer, None, values, words)
        first, length = at_group(0).pointer(destination), group_words(group_size)
        with phase.repeat(present) as number:
            (first + number * length).store((words + number * _PADDED_WORDS).load(length))


@dataclass(frozen=True)
class _Quantizer:
    """Quantizes as many groups as a vector has lanes, one in each lane."""

    group_size: int
    bits: int
    weight_zero: int | None

    @property
    def name(self) -> str:
        return f"quantize_{self.group_size}_{self.bits}_{self.weight_zero}"

    def emit(self, module: Module) -> None:
        with Builder(module, self.name, [Address(FLOAT32), Address(INT32)]) as builder:
            builder.align_spills()
            source, destination = builder.arguments
            lanes = builder.target.lanes(FLOAT32)
            values = []
            for start in range(0, self.group_size, lanes):
                rows = [
                    (source + (row * self.group_size + start)).load(lanes) for row in range(lanes)
                ]
                values += transpose(rows)
            words = self._words(values)
            words += words[-1:] * (-len(words) % lanes)  # Only whole squares are transposed.
            for start in range(0, len(words), lanes):
                for row, part in enumerate(transpose(words[start : start + lanes])):
                    (destination + (row * _PADDED_WORDS + start)).store(part)

    def _words(self, values: list[Value]) -> list[Value]:
        # Compared as integers, a NaN is an extreme, and so reaches the result through the scale.
        above = _largest([x.as_bits() for x in values]).max(0).bitcast(FLOAT32)
        # As unsigned integers, negative floats are above the others, and grow with their size.
        lowest = _largest([x.bitcast(UINT32) for x in values]).max(1 << 31)
        below = -lowest.bitcast(FLOAT32)
        scale = (below / ACTIVATION_LEVELS + above / ACTIVATION_LEVELS).max(MIN_ACTIVATION_SCALE)
        inverse = 1 / scale
        rounded_zero = below.fma(inverse, ROUNDER)
        rounded = [x.fma(inverse, rounded_zero).min(ROUNDER + ACTIVATION_LEVELS) for x in values]
        # They go in the order in which masks take the weights out of a word.
        planes = 8 // self.bits
        words = [
            _joined(rounded[start + plane : start + 4 * planes : planes]) ^ SIGNS
            for start in range(0, self.group_size, 4 * planes)
            for plane in range(planes)
        ]
        scale_bits = scale.as_bits()
        signed_zero = (rounded_zero.as_bits() & 255) - 128
        return [*words, scale_bits, *self._corrections(words, signed_zero)]

    def _corrections(self, words: list[Value], zero: Value) -> list[Value]:
        """The fields of the metadata that follow the scale."""
        # The sum of the bytes, each less the zero point.
        total = dot.ByteSum(zero * -self.group_size, 1)
        for word in words:
            total.add(word.like(ONES), word)
        pairs = zero.like(PAIR_BIAS)
        if can_pair(self.bits, zero.builder.target):
            for even, odd in zip(words[::2], words[1::2], strict=True):
                pairs = dot.byte_dot(pairs, even ^ SIGNS, odd)
        start = zero.like(int(np.float32(ROUNDER).view(np.int32)))
        factor = -total.total()
        if self.weight_zero is not None:
            start, factor = start + factor * self.weight_zero, zero.like(-1)
        factors = (-zero & 0xFFFF) | (factor << 16)
        return [factors, start, start - pairs]


def _largest(values: list[Value]) -> Value:
    half = len(values) // 2
    return _largest(values[:half]).max(_largest(values[half:])) if half else values[0]


def _joined(rounded: list[Value]) -> Value:
    """The low bytes of four floats, as one word."""
    return reduce(or_, ((x.as_bits() & 0xFF) << (8 * n) for n, x in enumerate(rounded)))

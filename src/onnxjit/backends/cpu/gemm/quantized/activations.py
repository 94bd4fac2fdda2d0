"""Rounds the left side of a block product to bytes, in runs that each have their own range."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum
from functools import reduce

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
from onnxjit.ir.primitives.quantized import MIN_STEP, ROUNDED_STEPS
from onnxjit.ir.tensor import Primitive, Role, node
from onnxjit.passes.schedule.layout import fresh_index

# Adding this rounds a small float, and leaves the integer in the low bits. The other way round, an
# integer sum that starts from its bits is a float already.
ROUNDER = 1.5 * 2**23
# Less this, the sum of the products of a column's paired codes fits in int16.
PAIR_BIAS = 1 << 14
ONES = 0x01010101
SIGNS = -0x7F7F7F80  # The highest bit of each byte.

# float32 [rows, runs, run] as int32 [runs, rows, words]: signed codes, then the notes.
ROUND_RUNS = Primitive("round_runs", Role.ANCHOR, takes_epilogue=False)


class GroupField(IntEnum):
    """What follows the codes of a run."""

    STEP = 0  # A float.
    # Two int16, to multiply by a column's sum of codes and by its zero point. If all weights have
    # one zero point, the starts account for it, and the second is -1.
    FACTORS = 1
    START = 2  # Of the sum.
    PAIRED_START = 3  # The same, less the products of the codes that are paired.


def group_words(run: int) -> int:
    return run // 4 + len(GroupField)


def can_pair(bits: int, target: Target) -> bool:
    """Whether it pays to multiply each even word together with the next."""
    return bits <= 4 and target.has_separate_fadd_pipes and dot.has_byte_dot(target)


def quantize_activations(x: Tensor, run: int, bits: int, weight_zero: int | None) -> Tensor:
    rows, runs = x.shape[0], x.shape[1] // run
    shape = (runs, rows, group_words(run))
    rounder = _Rounder(run, bits, weight_zero)
    return node(ROUND_RUNS, [x.reshape((rows, runs, run))], INT32, shape, rounder=rounder)


@template(ROUND_RUNS)
def write_rounded_runs(writer: KernelWriter) -> None:
    [x], lanes = writer.anchor.inputs, writer.target.lanes(FLOAT32)
    run, count = dims.hint(x.shape[2]), x.shape[0] * x.shape[1]
    index, place = fresh_index(x.shape[:2]), Symbol("place", extent=run)
    element, target = writer.read(x, (*index, place.dim)), writer.result((*index[::-1], 0)).place
    rounder = writer.use(writer.anchor.attrs["rounder"])
    with writer.phase() as phase, phase.tasks(dims.ceildiv(count, lanes), x.size // 2) as task:
        values, words = phase.stack(FLOAT32, lanes * run), phase.stack(INT32, lanes * 16)
        present = phase.materialize(dims.minimum(lanes, count - task * lanes))

        def position(number: dims.Dim) -> ExprEmitter:
            digits = phase.split(phase.materialize(task * lanes + number), x.shape[1::-1])
            return ExprEmitter.of(phase, index[::-1], digits)

        with phase.repeat(present) as number:
            at = position(number)
            for start in range(0, run, lanes):
                value = at.along(place, VectorChunk(start, lanes)).value(element)
                (values + (number * run + start)).store(value.splat(lanes))
        phase.call(rounder, None, values, words)
        first, length = position(0).pointer(target), group_words(run)
        with phase.repeat(present) as number:
            (first + number * length).store((words + number * 16).load(length))


@dataclass(frozen=True)
class _Rounder:
    """Rounds as many runs as a vector has lanes, one in each lane. Each result takes 16 words."""

    run: int
    bits: int
    weight_zero: int | None

    @property
    def name(self) -> str:
        return f"round_runs_{self.run}_{self.bits}_{self.weight_zero}"

    def emit(self, module: Module) -> None:
        with Builder(module, self.name, [Address(FLOAT32), Address(INT32)]) as code:
            code.align_spills()
            (source, target), lanes = code.arguments, code.target.lanes(FLOAT32)
            values = []
            for start in range(0, self.run, lanes):
                rows = [(source + (row * self.run + start)).load(lanes) for row in range(lanes)]
                values += transpose(rows)
            words = self._words(values)
            words += words[-1:] * (-len(words) % lanes)
            for start in range(0, len(words), lanes):
                for row, part in enumerate(transpose(words[start : start + lanes])):
                    (target + (row * 16 + start)).store(part)

    def _words(self, values: list[Value]) -> list[Value]:
        # Compared as integers, a NaN is an extreme, and so reaches the result through the step.
        above = _largest([x.as_bits() for x in values]).max(0).bitcast(FLOAT32)
        lowest = _largest([x.bitcast(UINT32) for x in values]).max(1 << 31)
        below = -lowest.bitcast(FLOAT32)
        step = (below / ROUNDED_STEPS + above / ROUNDED_STEPS).max(MIN_STEP)
        inverse = 1 / step
        rounded_zero = below.fma(inverse, ROUNDER)
        codes = [x.fma(inverse, rounded_zero).min(ROUNDER + ROUNDED_STEPS) for x in values]
        # They go in the order in which masks take the weights out of a word.
        planes = 8 // self.bits
        words = [
            _joined(codes[start + plane : start + 4 * planes : planes]) ^ SIGNS
            for start in range(0, self.run, 4 * planes)
            for plane in range(planes)
        ]
        return [*words, step.as_bits(), *self._notes(words, (rounded_zero.as_bits() & 255) - 128)]

    def _notes(self, words: list[Value], zero: Value) -> list[Value]:
        total = dot.ByteSum(zero * -self.run, 1)
        for word in words:
            total.add(word.like(ONES), word)
        pairs = zero.like(PAIR_BIAS)
        if can_pair(self.bits, zero.builder.target):
            for even, odd in zip(words[::2], words[1::2], strict=True):
                pairs = dot.byte_dot(pairs, even ^ SIGNS, odd)
        start, factor = zero.like(int(np.float32(ROUNDER).view(np.int32))), -total.total()
        if self.weight_zero is not None:
            start, factor = start + factor * self.weight_zero, zero.like(-1)
        return [-zero & 0xFFFF | factor << 16, start, start - pairs]


def _largest(values: list[Value]) -> Value:
    half = len(values) // 2
    return _largest(values[:half]).max(_largest(values[half:])) if half else values[0]


def _joined(rounded: list[Value]) -> Value:
    """The low bytes of four floats, as one word."""
    return reduce(Value.__or__, ((x.as_bits() & 0xFF) << 8 * n for n, x in enumerate(rounded)))

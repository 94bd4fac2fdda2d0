"""Products that keep the adders busy too, by Winograd's inner-product identity (1968):

    a0*b0 + a1*b1 = (a0 + b1) * (a1 + b0) - a0*a1 - b0*b1

The last two terms are summed once for a row and once for a column. Of every three places of the
depth, two go through the identity and one is multiplied plainly. That is two additions and two
multiply-adds in place of three multiply-adds: 1.5 times the rate where each has its own pipelines.

The identity is as accurate as a plain sum only if both sides are of one size. So rows and weights
are scaled by powers of two, which is exact. A row that is then not filled with terms near 1, since
it is sparse, has outliers or is not finite, is multiplied plainly. It depends on no other row.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import reduce
from operator import add
from typing import ClassVar, NamedTuple

import numpy as np

from onnxjit import ir
from onnxjit.backends.cpu.gemm import conditioning
from onnxjit.backends.cpu.gemm.conditioning import (
    MAX_STRENGTH,
    MIN_TERMS,
    ROUNDING,
    TOLERANCE,
    inverse,
)
from onnxjit.backends.cpu.gemm.micro_kernel import MAX_ROWS, Accumulators, Method, MicroKernelType
from onnxjit.backends.cpu.gemm.rules import GEMM, addressable, packed_gemm
from onnxjit.backends.cpu.gemm.weight_facts import remembered
from onnxjit.backends.cpu.template import KernelWriter, LoweringContext, Phase, template
from onnxjit.base.dtypes import BOOL, FLOAT32, INT32, Array
from onnxjit.codegen.isa.target import Target
from onnxjit.codegen.llvm.shuffles import fold_lanes
from onnxjit.codegen.llvm.values import Pointer, Value
from onnxjit.codegen.loops.emitter import ExprEmitter, vector_chunks
from onnxjit.codegen.loops.expressions import TARGET
from onnxjit.ir import Tensor, dims
from onnxjit.ir.evaluator import evaluate
from onnxjit.ir.primitives import views
from onnxjit.ir.tensor import Primitive, Role, node
from onnxjit.passes.rewrite.engine import Declined, Outcome, rule
from onnxjit.passes.schedule.layout import fresh_index

# Below these sizes, scaling the rows costs more than the identity saves.
_MIN_DEPTH, _MIN_COLUMNS, _MIN_ROWS = 96, 128, 5
# Beyond this, the row's own sum of pairs rounds too much.
_MAX_DEPTH = 1 << 14
# The worst error of millions of results, in roundings of the sum of both sides' squares.
# tests/cpu/test_accuracy.py checks it.
_TAIL_FACTOR = 1.5
# Pairs that do not cancel make the accumulator grow, which costs this much more than squares do.
_DRIFT_FACTOR = 8
# A scaled row after a ReLU or GELU has about this much bulk for each place, and this many squares.
_USUAL_BULK, _USUAL_SQUARES = 0.3, 1.0
# The low cap suits short rows, and the high one sparse rows, whose values exceed their scale.
_BULK_CAPS = (1, 4)
_EXPONENT = 0x7F800000
# A plain row beyond the first is divided by the second, since balanced weights exceed real ones.
_HUGE, _HUGE_SCALE = 2.0**100, 2.0**24


class RowField(IntEnum):
    """What comes just before a scaled row, by its distance."""

    PAIRS = 1  # The sum of a0*a1.
    SCALE = 2  # Undoes the scaling.
    IS_PAIRED = 3  # 1 or 0.


class Limits(NamedTuple):
    """A scaled row is paired if `its noise + noise <= slope * its bulk`.

    The bulk is the sum of the row's magnitudes, each counted up to a cap, less that many caps as
    there are `ignored` places. So it does not rest on outliers, whose weights may be tiny.
    """

    noise: float
    slope: float
    ignored: int


@dataclass(frozen=True)
class PairedWeights:
    depth_scales: Array
    column_scales: Array
    pairs: Array  # The sum of b0*b1 in each balanced column.
    limits: Limits


# [*rows, *depth] and factors for [*depth] give [rows, a vector that ends in the notes + the
# scaled and padded depth + a vector of zeros].
SCALED_ROWS = Primitive("scale_rows", Role.ANCHOR, in_memory=(0,), takes_epilogue=False)


def _padded(depth: int, lanes: int) -> int:
    return -(-depth // (3 * lanes)) * 3 * lanes


@dataclass(frozen=True)
class Paired(MicroKernelType):
    span: ClassVar[int] = 3

    def step(self, lefts: Sequence[Pointer], right: Pointer, sums: Accumulators) -> None:
        lanes, vectors = sums[0][0].lanes, len(sums[0])
        first, second = (
            [self.load_right(right + (row * vectors + v) * lanes, lanes) for v in range(vectors)]
            for row in range(2)
        )
        for left, totals in zip(lefts, sums, strict=True):
            a0, a1 = left[0].splat(lanes), left[1].splat(lanes)
            for b0, b1, total in zip(first, second, totals, strict=True):
                total.set((a0 + b1).fma(a1 + b0, total.get()))
        super().step([left + 2 for left in lefts], right + 2 * vectors * lanes, sums)

    def _step_plainly(self, lefts: Sequence[Pointer], right: Pointer, sums: Accumulators) -> None:
        width = len(sums[0]) * sums[0][0].lanes
        for place in range(self.span):
            super().step([left + place for left in lefts], right + place * width, sums)

    def methods(self, rows: Sequence[Pointer]) -> list[Method]:
        is_paired = [row.cast(INT32)[-RowField.IS_PAIRED].not_equals(0) for row in rows]
        return [Method(self.step, is_paired), Method(self._step_plainly, [~x for x in is_paired])]

    def most_rows(self, vectors: int, target: Target) -> int:
        return max(1, min(MAX_ROWS, (target.registers - 2 * vectors - 4) // vectors))


@rule(GEMM)
def multiply_in_pairs(tensor: Tensor, machine: LoweringContext) -> Outcome:
    (left, right), depth_rank, target = tensor.inputs, tensor.attrs["depth_rank"], machine.target
    if (
        not (target.pairing_pays and target.has_fma and machine.settings.optimize)
        or machine.uses_bfloat16
    ):
        return None
    if tensor.dtype is not FLOAT32 or not right.foldable or dims.product(right.shape[:-2]) != 1:
        return None
    depth, columns = views.hints(right.shape[-2:])
    rows = dims.product(tensor.shape[:-1])
    if depth < _MIN_DEPTH or columns < _MIN_COLUMNS or dims.known_at_most(rows + 1, _MIN_ROWS):
        return Declined("the product is too small")
    if depth > _MAX_DEPTH:
        return Declined("the product is too deep")
    if not dims.is_static(left.shape[-depth_rank:]) or dims.hint(left.shape[-1]) < target.lanes(
        FLOAT32
    ):
        return Declined("the depth is read in short pieces")
    right = right.reshape((depth, columns))
    weights = _study(right)
    if isinstance(weights, Declined):
        return weights
    left = addressable(left, depth_rank, machine, dense=True)
    return _multiply(left, right, weights, depth_rank, machine).reshape(tensor.shape)


def _multiply(
    left: Tensor, right: Tensor, weights: PairedWeights, depth_rank: int, machine: LoweringContext
) -> Tensor:
    depth, lanes = dims.hint(right.shape[0]), machine.target.lanes(FLOAT32)
    shape = (dims.product(left.shape[:-depth_rank]), _padded(depth, lanes) + 2 * lanes)
    factors = ir.as_tensor(1, FLOAT32)
    if (weights.depth_scales != 1).any():
        factors = ir.constant(weights.depth_scales).reshape(left.shape[-depth_rank:])
        right = right * ir.constant(inverse(weights.depth_scales)[:, None])
    inputs = [left, factors.broadcast(left.shape[-depth_rank:])]
    scaled = node(SCALED_ROWS, inputs, FLOAT32, shape, limits=weights.limits)
    right = ir.pad(right * ir.constant(inverse(weights.column_scales)), [(0, -depth % 3), (0, 0)])
    triples = scaled.slice(1, lanes, -(-depth // 3), 3)
    total = packed_gemm(triples, right, machine, arithmetic=Paired(FLOAT32, FLOAT32, FLOAT32))
    pairs, scale, is_paired = (scaled.slice(1, lanes - note, 1) for note in RowField)
    total = total - pairs - ir.constant(weights.pairs) * is_paired
    # A scale of 0 stands for a row or column of zeros, whose plain sum is never -0.
    return total * (ir.constant(weights.column_scales) * scale) + 0.0


@remembered
def _study(right: Tensor) -> PairedWeights | Declined:
    [weights] = evaluate([right])
    measured, depth = conditioning.measure(weights[None]), len(weights)
    if isinstance(measured, Declined):
        return measured
    by_depth, by_column = (
        inverse(scales.astype(np.float64))
        for scales in (measured.channel_scales, measured.column_scales)
    )
    first, second = slice(0, depth - 1, 3), slice(1, depth, 3)
    products = np.multiply(weights[first], weights[second], dtype=np.float64)
    pairs = (by_depth[first] * by_depth[second]) @ products * by_column**2
    # In coarse steps, so that products that read one tensor can share its scaled rows.
    strength = MAX_STRENGTH * math.floor(8 * measured.strength / MAX_STRENGTH) / 8
    limits = Limits(
        noise=depth * math.ceil(1 + _DRIFT_FACTOR * abs(pairs).max() / depth),
        slope=strength * TOLERANCE / (_TAIL_FACTOR * ROUNDING),
        ignored=MIN_TERMS * math.ceil(1 + measured.weak_count / MIN_TERMS),
    )
    usual_bulk = _USUAL_BULK * np.count_nonzero(by_depth) - limits.ignored
    if _USUAL_SQUARES * depth + limits.noise > limits.slope * usual_bulk:
        return Declined("the weights are too uneven for most rows to be accurate")
    return PairedWeights(
        measured.channel_scales, measured.column_scales, pairs.astype(np.float32), limits
    )


@template(SCALED_ROWS)
def write_scaled_rows(writer: KernelWriter) -> None:
    (x, factors), (rows, stride) = writer.anchor.inputs, writer.anchor.shape
    lanes, depth = writer.target.lanes(FLOAT32), dims.hint(factors.size)
    index, padded = fresh_index(x.shape), _padded(depth, lanes)
    element, factor = writer.read(x, index), writer.read(factors, index[-factors.rank :])
    [last], length = dims.symbols(index[-1]), x.shape[-1]
    with writer.phase() as phase, phase.tasks(rows, rows * (depth * 4 // lanes + 80)) as number:
        row = phase.buffer(TARGET) + (number * stride + lanes)
        zero = phase.constant(0, FLOAT32, lanes)
        for start in range(depth // lanes * lanes, padded + lanes, lanes):
            (row + start).store(zero)
        total, top = phase.variable(zero), phase.variable(zero)
        with phase.repeat(depth // length) as line:
            outer = (
                *phase.split(number, x.shape[: -factors.rank]),
                *phase.split(line, factors.shape[:-1]),
            )
            for step in vector_chunks(phase, length, lanes):
                at = ExprEmitter.of(phase, index[:-1], outer).along(last, step)
                value = (at.value(element) * at.value(factor)).splat(lanes)
                (row + (line * length + step.start)).store(value, step.mask)
                total.set(total.get() + abs(value))
                top.set(top.get().max(abs(value)))
        sizes = fold_lanes(total.get(), add), fold_lanes(top.get(), Value.max)
        _scale_row(phase, row, depth, writer.anchor.attrs["limits"], *sizes)


def _scale_row(
    phase: Phase, row: Pointer, depth: int, limits: Limits, total: Value, top: Value
) -> None:
    lanes = phase.target.lanes(FLOAT32)
    # About the root mean square, but an outlier must not grow so large that its square dominates.
    size = (total * (2 / depth)).min(top).max(top * (1 / 16))
    scale = (size.max(2.0**-126).min(2.0**126).as_bits() & _EXPONENT).bitcast(FLOAT32)
    pairs, squares, *sums = _measure_row(phase, row, _padded(depth, lanes), _reciprocal(scale))
    bulks = (total - cap * limits.ignored for total, cap in zip(sums, _BULK_CAPS, strict=True))
    noise = abs(pairs).fma(_DRIFT_FACTOR, squares) + limits.noise
    # Padding often leaves rows of zeros. Their scale of 0 clears the identity's error.
    is_zero = total.equals(0)
    is_paired = ((noise <= reduce(Value.max, bulks) * limits.slope) & (top < _HUGE)) | is_zero
    scale = is_paired.select(scale, (top < _HUGE).select(top.like(1), _HUGE_SCALE))
    with phase.repeat(dims.ceildiv(depth, lanes)) as vector:
        place = row + vector * lanes
        place.store(place.load(lanes) * _reciprocal(scale))
    row[-RowField.PAIRS] = is_paired.select(pairs, 0)
    row[-RowField.SCALE] = is_zero.select(0, scale)
    row[-RowField.IS_PAIRED] = is_paired.convert(FLOAT32)


def _reciprocal(power_of_two: Value) -> Value:
    return ((254 << 23) - power_of_two.as_bits()).bitcast(FLOAT32)


def _measure_row(phase: Phase, row: Pointer, length: int, factor: Value) -> list[Value]:
    """For the row times `factor`, the sums of a0*a1, of squares, and of magnitudes for each cap."""
    lanes = phase.target.lanes(FLOAT32)
    zero = phase.constant(0, FLOAT32, lanes)
    # Triples line up with vectors again after three of them.
    sums = [[phase.variable(zero) for _ in range(2 + len(_BULK_CAPS))] for _ in range(3)]
    with phase.repeat(length // (3 * lanes)) as group:
        for number, (pairs, squares, *capped) in enumerate(sums):
            place = row + (group * 3 + number) * lanes
            value, following = place.load(lanes) * factor, (place + 1).load(lanes) * factor
            leads = phase.vector([(number * lanes + lane) % 3 == 0 for lane in range(lanes)], BOOL)
            pairs.set(leads.select(value.fma(following, pairs.get()), pairs.get()))
            squares.set(value.fma(value, squares.get()))
            for total, cap in zip(capped, _BULK_CAPS, strict=True):
                total.set(total.get() + abs(value).min(cap))
    return [fold_lanes(a.get() + b.get() + c.get(), add) for a, b, c in zip(*sums, strict=True)]

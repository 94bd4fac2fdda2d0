"""GEMMs that keep the adders busy too, by Winograd's inner-product identity (1968):

    a0*b0 + a1*b1 = (a0 + b1) * (a1 + b0) - a0*a1 - b0*b1

The last two terms are summed once for a row and once for a column. Of every three values along K,
two go through the identity and one is multiplied plainly. That is two additions and two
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
from operator import add, or_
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
from onnxjit.backends.cpu.gemm.kernel_type import MicroKernelType
from onnxjit.backends.cpu.gemm.packing import addressable
from onnxjit.backends.cpu.gemm.rules import GEMM, packed_gemm
from onnxjit.backends.cpu.gemm.tile import Accumulators, Tile
from onnxjit.backends.cpu.gemm.weight_facts import weight_fact
from onnxjit.backends.cpu.template import KernelWriter, LoweringContext, Phase, template
from onnxjit.base.dtypes import BOOL, FLOAT32, INT32, Array
from onnxjit.codegen.isa.target import Target
from onnxjit.codegen.llvm.shuffles import fold_lanes
from onnxjit.codegen.llvm.values import Pointer, Value
from onnxjit.codegen.loops.emitter import ExprEmitter, vector_chunks
from onnxjit.codegen.loops.expressions import TARGET
from onnxjit.ir import Tensor, dims
from onnxjit.ir.evaluator import evaluate
from onnxjit.ir.indexing import fresh_index
from onnxjit.ir.primitives import views
from onnxjit.ir.tensor import Primitive, Role, node
from onnxjit.passes.rewrite.engine import Declined, Outcome, rule

# Beyond this, the row's own sum of pairs rounds too much.
_MAX_K = 1 << 14
# The worst error of millions of results, in roundings of the sum of both sides' squares.
# tests/cpu/test_accuracy.py checks it.
_TAIL_FACTOR = 1.5
# Pairs that do not cancel make the accumulator grow, which costs this much more than squares do.
_DRIFT_FACTOR = 8
# After a ReLU or GELU, each value adds about this much to a row's bulk (see `Limits`) and squares.
_USUAL_BULK, _USUAL_SQUARES = 0.3, 1.0
# The low cap suits short rows, and the high one sparse rows, whose values exceed their scale.
_BULK_CAPS = (1, 4)
_EXPONENT = 0x7F800000
# Balanced weights exceed real ones, and could make a huge row overflow. So that is scaled down.
_HUGE, _HUGE_SCALE = 2.0**100, 2.0**24


class RowField(IntEnum):
    """The metadata of a scaled row, each at so many elements before the row's start."""

    PAIRS = 1  # The sum of a0*a1.
    SCALE = 2  # Undoes the scaling.
    IS_PAIRED = 3  # 1 or 0.


class Limits(NamedTuple):
    """A scaled row is paired if `its noise + noise <= slope * its bulk`.

    The bulk is the sum of the row's magnitudes, each counted up to a cap, less one cap for each of
    the `ignored` values. So it does not rest on outliers, whose weights may be tiny.
    """

    noise: float
    slope: float
    ignored: int


@dataclass(frozen=True)
class PairedWeights:
    k_scales: Array
    column_scales: Array
    pairs: Array  # The sum of b0*b1 in each balanced column.
    limits: Limits


# [*M, *K] and factors for [*K] give M rows. Each has a vector that ends in its metadata, then its
# scaled and padded values, and then a vector of zeros.
SCALED_ROWS = Primitive("scale_rows", Role.ANCHOR, in_memory=(0,), takes_epilogue=False)


def _padded(k: int, lanes: int) -> int:
    return -(-k // (3 * lanes)) * 3 * lanes


@dataclass(frozen=True)
class Paired(MicroKernelType):
    k_unroll: ClassVar[int] = 3

    def operand_registers(self, vectors: int, target: Target) -> int:
        """Two rows of the panel, two elements of the left side, and the identity's two sums."""
        return 2 * vectors + 4

    def emit_tile(self, tile: Tile) -> None:
        """A tile that has both kinds of row is computed twice, and each row keeps its own way."""
        is_paired = [row.cast(INT32)[-RowField.IS_PAIRED].not_equals(0) for row in tile.lefts]
        is_plain = [~flag for flag in is_paired]
        for step, row_mask in ((self.step, is_paired), (self._step_plainly, is_plain)):
            with tile.builder.if_then(reduce(or_, row_mask)):
                accumulators = tile.new_accumulators()
                with tile.k_steps() as (lefts, right):
                    step(lefts, right, accumulators)
                tile.store(accumulators, row_mask)

    def step(self, lefts: Sequence[Pointer], right: Pointer, accumulators: Accumulators) -> None:
        lanes, vectors = accumulators[0][0].lanes, len(accumulators[0])
        first, second = (
            [self.load_right(right + (row * vectors + v) * lanes, lanes) for v in range(vectors)]
            for row in range(2)
        )
        for left, row_accumulators in zip(lefts, accumulators, strict=True):
            a0, a1 = left[0].splat(lanes), left[1].splat(lanes)
            for b0, b1, accumulator in zip(first, second, row_accumulators, strict=True):
                accumulator.set((a0 + b1).fma(a1 + b0, accumulator.get()))
        super().step([left + 2 for left in lefts], right + 2 * vectors * lanes, accumulators)

    def _step_plainly(
        self, lefts: Sequence[Pointer], right: Pointer, accumulators: Accumulators
    ) -> None:
        width = len(accumulators[0]) * accumulators[0][0].lanes
        for k in range(self.k_unroll):
            super().step([left + k for left in lefts], right + k * width, accumulators)


@rule(GEMM)
def multiply_in_pairs(tensor: Tensor, context: LoweringContext) -> Outcome:
    left, right = tensor.inputs
    k_rank, target = tensor.attrs["k_rank"], context.target
    tuning = target.tuning.gemm
    pays = target.tuning.pairing_pays and target.has_fma
    if not (pays and context.settings.optimize) or context.uses_bfloat16:
        return None
    if tensor.dtype is not FLOAT32 or not right.foldable or dims.product(right.shape[:-2]) != 1:
        return None
    k, n = views.hints(right.shape[-2:])
    has_few_rows = dims.known_at_most(dims.product(tensor.shape[:-1]) + 1, tuning.min_paired_m)
    if k < tuning.min_paired_k or n < tuning.min_paired_n or has_few_rows:
        return Declined("the GEMM is too small")
    if k > _MAX_K:
        return Declined("K is too long")
    lanes = target.lanes(FLOAT32)
    if not dims.is_static(left.shape[-k_rank:]) or dims.hint(left.shape[-1]) < lanes:
        return Declined("K is read in short stretches")
    right = right.reshape((k, n))
    weights = weight_fact(_study, right, context)
    if isinstance(weights, Declined):
        return weights
    left = addressable(left, k_rank, context, dense=True)
    return _multiply(left, right, weights, k_rank, context).reshape(tensor.shape)


def _multiply(
    left: Tensor, right: Tensor, weights: PairedWeights, k_rank: int, context: LoweringContext
) -> Tensor:
    k, lanes = dims.hint(right.shape[0]), context.target.lanes(FLOAT32)
    shape = (dims.product(left.shape[:-k_rank]), _padded(k, lanes) + 2 * lanes)
    factors = ir.as_tensor(1, FLOAT32)
    if (weights.k_scales != 1).any():
        factors = ir.constant(weights.k_scales).reshape(left.shape[-k_rank:])
        right = right * ir.constant(inverse(weights.k_scales)[:, None])
    inputs = [left, factors.broadcast(left.shape[-k_rank:])]
    scaled = node(SCALED_ROWS, inputs, FLOAT32, shape, limits=weights.limits)
    right = ir.pad(right * ir.constant(inverse(weights.column_scales)), [(0, -k % 3), (0, 0)])
    triples = scaled.slice(1, lanes, -(-k // 3), 3)
    result = packed_gemm(triples, right, context, kernel_type=Paired(FLOAT32, FLOAT32, FLOAT32))
    pairs, scale, is_paired = (scaled.slice(1, lanes - field, 1) for field in RowField)
    result = result - pairs - ir.constant(weights.pairs) * is_paired
    # A scale of 0 stands for a row or column of zeros, whose plain sum is never -0.
    return result * (ir.constant(weights.column_scales) * scale) + 0.0


def _study(right: Tensor) -> PairedWeights | Declined:
    [weights] = evaluate([right])
    measured, k = conditioning.measure(weights[None]), len(weights)
    if isinstance(measured, Declined):
        return measured
    by_k, by_column = (
        inverse(scales.astype(np.float64))
        for scales in (measured.channel_scales, measured.column_scales)
    )
    first, second = slice(0, k - 1, 3), slice(1, k, 3)
    products = np.multiply(weights[first], weights[second], dtype=np.float64)
    pairs = (by_k[first] * by_k[second]) @ products * by_column**2
    # In coarse steps, so that GEMMs that read one tensor can share its scaled rows.
    strength = MAX_STRENGTH * math.floor(8 * measured.strength / MAX_STRENGTH) / 8
    limits = Limits(
        noise=k * math.ceil(1 + _DRIFT_FACTOR * abs(pairs).max() / k),
        slope=strength * TOLERANCE / (_TAIL_FACTOR * ROUNDING),
        ignored=MIN_TERMS * math.ceil(1 + measured.weak_count / MIN_TERMS),
    )
    usual_bulk = _USUAL_BULK * np.count_nonzero(by_k) - limits.ignored
    if _USUAL_SQUARES * k + limits.noise > limits.slope * usual_bulk:
        return Declined("the weights are too uneven for most rows to be accurate")
    return PairedWeights(
        measured.channel_scales, measured.column_scales, pairs.astype(np.float32), limits
    )


@template(SCALED_ROWS)
def write_scaled_rows(writer: KernelWriter) -> None:
    x, factors = writer.anchor.inputs
    rows, stride = writer.anchor.shape
    lanes, k = writer.target.lanes(FLOAT32), dims.hint(factors.size)
    index, padded = fresh_index(x.shape), _padded(k, lanes)
    element, factor = writer.read(x, index), writer.read(factors, index[-factors.rank :])
    [last_axis] = dims.symbols(index[-1])
    length = x.shape[-1]
    with writer.phase() as phase, phase.tasks(rows, rows * (k * 4 // lanes + 80)) as number:
        row = phase.buffer(TARGET) + (number * stride + lanes)
        zero = phase.constant(0, FLOAT32, lanes)
        for start in range(k // lanes * lanes, padded + lanes, lanes):
            (row + start).store(zero)
        total, largest = phase.variable(zero), phase.variable(zero)
        with phase.repeat(k // length) as line:
            outer = (
                *phase.split(number, x.shape[: -factors.rank]),
                *phase.split(line, factors.shape[:-1]),
            )
            for chunk in vector_chunks(phase, length, lanes):
                emitter = ExprEmitter.of(phase, index[:-1], outer).along(last_axis, chunk)
                value = (emitter.value(element) * emitter.value(factor)).splat(lanes)
                (row + (line * length + chunk.start)).store(value, chunk.mask)
                total.set(total.get() + abs(value))
                largest.set(largest.get().max(abs(value)))
        sizes = fold_lanes(total.get(), add), fold_lanes(largest.get(), Value.max)
        _scale_row(phase, row, k, writer.anchor.attrs["limits"], *sizes)


def _scale_row(
    phase: Phase, row: Pointer, k: int, limits: Limits, total: Value, largest: Value
) -> None:
    """Scale a row in place and write its metadata, given its sum of magnitudes and the largest."""
    lanes = phase.target.lanes(FLOAT32)
    # About the root mean square, but an outlier must not grow so large that its square dominates.
    size = (total * (2 / k)).min(largest).max(largest * (1 / 16))
    scale = (size.max(2.0**-126).min(2.0**126).as_bits() & _EXPONENT).bitcast(FLOAT32)
    pairs, squares, *sums = _measure_row(phase, row, _padded(k, lanes), _reciprocal(scale))
    bulks = (total - cap * limits.ignored for total, cap in zip(sums, _BULK_CAPS, strict=True))
    noise = abs(pairs).fma(_DRIFT_FACTOR, squares) + limits.noise
    # Padding often leaves rows of zeros. Their scale of 0 clears the identity's error.
    is_zero = total.equals(0)
    is_paired = ((noise <= reduce(Value.max, bulks) * limits.slope) & (largest < _HUGE)) | is_zero
    scale = is_paired.select(scale, (largest < _HUGE).select(largest.like(1), _HUGE_SCALE))
    with phase.repeat(dims.ceildiv(k, lanes)) as vector:
        pointer = row + vector * lanes
        pointer.store(pointer.load(lanes) * _reciprocal(scale))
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
            pointer = row + (group * 3 + number) * lanes
            value, following = pointer.load(lanes) * factor, (pointer + 1).load(lanes) * factor
            is_first_of_triple = [(number * lanes + lane) % 3 == 0 for lane in range(lanes)]
            leads = phase.vector(is_first_of_triple, BOOL)
            pairs.set(leads.select(value.fma(following, pairs.get()), pairs.get()))
            squares.set(value.fma(value, squares.get()))
            for total, cap in zip(capped, _BULK_CAPS, strict=True):
                total.set(total.get() + abs(value).min(cap))
    return [fold_lanes(a.get() + b.get() + c.get(), add) for a, b, c in zip(*sums, strict=True)]

"""A micro-kernel for another kind of instruction plugs in with one class and one rule."""

from dataclasses import dataclass
from functools import reduce
from operator import add

import numpy as np
import pytest

from onnxjit import ir
from onnxjit.backends.cpu import compiler
from onnxjit.backends.cpu.gemm.kernel_type import MicroKernelType
from onnxjit.backends.cpu.gemm.packing import pack_panels, pad_to_multiple
from onnxjit.backends.cpu.gemm.rules import packed_gemm
from onnxjit.base.dtypes import INT8, INT32, UINT8
from onnxjit.ir.primitives import quantized, views
from onnxjit.passes.rewrite.engine import RuleSet, rule
from tests.compilation import compile_and_run
from tests.support import parse


def matrix_instruction(left, right):
    """2 rows of 8 bytes times some columns of 8 bytes, as a vector with one row in each half."""
    cells = [(row, column) for row in range(2) for column in range(right.lanes // 8)]
    products = (
        left.shuffle([8 * row + k for row, _ in cells]).convert(INT32)
        * right.shuffle([8 * column + k for _, column in cells]).convert(INT32)
        for k in range(8)
    )
    return reduce(add, products)


@dataclass(frozen=True)
class TwoRowsAtOnce(MicroKernelType):
    """Like Arm's i8mm: both sides are packed in small matrices, and a register holds two rows."""

    k_unroll = 8
    row_multiple = 2

    def pack(self, left, right, k_rank, context):
        padded = pad_to_multiple(pad_to_multiple(left, 0, 2), 1, 8)
        steps, n = padded.shape[1] // 8, right.shape[1]
        pairs = views.store(padded.reshape((padded.shape[0] // 2, 2, steps, 8)).move_axis(1, 2))
        left = ir.reindex(pairs, (left.shape[0], steps), lambda m, step: (m // 2, step, m % 2, 0))
        columns = pad_to_multiple(right, 0, 8).reshape((steps, 8, n)).move_axis(1, 2)
        width = self.panel_width(n, context.target)
        panels = pack_panels(columns, width, item_rank=1)
        return left, panels.reshape((panels.shape[0], steps * 8, width))

    def best_vectors(self, n, target):
        return 1

    def max_rows(self, vectors, target):
        return 4

    def emit_tile(self, tile):
        builder = tile.builder
        lanes = builder.target.lanes(INT32)
        half, zero = lanes // 2, builder.constant(0, INT32, lanes)
        # For each pair of rows, the first and the second half of the columns.
        blocks = [[builder.variable(zero) for _ in range(2)] for _ in tile.lefts[::2]]
        with tile.k_steps() as (lefts, right):
            for left, halves in zip(lefts[::2], blocks, strict=True):
                for number, block in enumerate(halves):
                    columns = (right + number * half * 8).load(half * 8)
                    block.set(block.get() + matrix_instruction(left.load(16), columns))
        accumulators = tile.new_accumulators()
        for row, [accumulator] in enumerate(accumulators):
            first, second = (block.get() for block in blocks[row // 2])
            own = [row % 2 * half + column for column in range(half)]
            accumulator.set(first.shuffle([*own, *(lanes + lane for lane in own)], second))
        tile.store(accumulators)


@rule(quantized.INTEGER_MATMUL)
def multiply_two_rows_at_once(tensor, context):
    return packed_gemm(*tensor.inputs, context, kernel_type=TwoRowsAtOnce(UINT8, INT8, INT32))


@pytest.mark.parametrize("declared, counts", [("M", [1, 2, 3, 6, 9, 50, 437]), (11, [11])])
def test_a_matrix_instruction_needs_no_change_to_the_driver(target, declared, counts, monkeypatch):
    rules = RuleSet(multiply_two_rows_at_once, *compiler.CPU_RULES.rules)
    monkeypatch.setattr(compiler, "CPU_RULES", rules)
    # K takes several blocks on every target, and neither K nor N fills its last step or panel.
    k, n, random = 10_003, 21, np.random.default_rng(0)
    weights = random.integers(-128, 128, (k, n), np.int8)
    bias = random.integers(-(10**6), 10**6, n, np.int32)
    model = parse(
        f"g (uint8[{declared}, {k}] x) => (int32[] y) {{ p = MatMulInteger(x, w)  y = Add(p, b) }}",
        w=weights,
        b=bias,
    )
    feeds = [{"x": random.integers(0, 256, (m, k), np.uint8)} for m in counts]
    compiled = compile_and_run(model, feeds[0], tolerance=None, intra_op_num_threads=2)
    assert compiled.fired["multiply_two_rows_at_once"] == 1
    for feed in feeds:
        [got] = compiled.session.run(None, feed)
        np.testing.assert_array_equal(got, feed["x"] @ weights.astype(np.float64) + bias)

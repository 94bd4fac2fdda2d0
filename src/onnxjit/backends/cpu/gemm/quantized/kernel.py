"""The kernel of a GEMM with block-quantized weights."""

from __future__ import annotations

from onnxjit.backends.cpu.gemm.blocking import cut_rows
from onnxjit.backends.cpu.gemm.driver import GemmDriver
from onnxjit.backends.cpu.gemm.quantized.float_kernel import FloatKernel
from onnxjit.backends.cpu.gemm.quantized.integer_kernel import IntegerKernel
from onnxjit.backends.cpu.gemm.quantized.rules import QUANTIZED_GEMM
from onnxjit.backends.cpu.gemm.quantized.weights import BlockFormat, prefetch_panel_start
from onnxjit.backends.cpu.template import KernelWriter, template
from onnxjit.base.dtypes import BOOL, FLOAT32
from onnxjit.ir import Tensor, dims
from onnxjit.ir.dims import Dim
from onnxjit.ir.indexing import fresh_index, strides


@template(QUANTIZED_GEMM)
def write_quantized_gemm(writer: KernelWriter) -> None:
    anchor, target = writer.anchor, writer.target
    left, *weights = anchor.inputs
    block_format: BlockFormat = anchor.attrs["format"]
    is_int8: bool = anchor.attrs["int8"]
    _, weight_blocks, width = weights[1].shape
    groups = weight_blocks * block_format.groups_per_block
    k = groups * block_format.group_size
    driver = GemmDriver(writer, 0, dims.hint(width), k)

    row_start = writer.read(left, (0, driver.row.dim, 0) if is_int8 else (driver.row.dim, 0))
    left_stride = _first_stride(writer, left)
    panel_starts = [driver.panel_start(x) for x in weights]

    kernel_class = IntegerKernel if is_int8 else FloatKernel
    heights = kernel_class.all_heights(target)
    block_rows = dims.hint(dims.round_up(target.tuning.gemm.quantized_block_rows, heights[0]))
    blocks = cut_rows(driver.m, dims.ceildiv(driver.m, block_rows), heights[0], block_rows)
    work = (driver.m + 6) * driver.panels * (k // 4 if is_int8 else k)

    with writer.phase() as phase:
        phase.operations = 2 * anchor.size * k
        results = phase.memory(FLOAT32, block_rows * width)
        is_first_task = phase.variable(True, BOOL)
        with driver.tasks(phase, blocks, work) as task:
            words, scales, *zeros = map(task.emitter.pointer, panel_starts)
            with phase.if_then(is_first_task.get()):
                prefetch_panel_start(words, scales)
                is_first_task.set(False)
            first_row = task.emitter.at({driver.row: task.first_row}).pointer(row_start)
            # Where all weights have one zero point, the last argument is not read.
            panel = (words, scales, *(zeros or [words]))
            arguments = (first_row, left_stride, task.rows, groups, results, *panel)
            rows = phase.index(task.rows)
            for min_rows, max_rows, used in _variants(driver.m, heights, block_rows):
                with phase.if_then((rows >= min_rows) & (rows <= max_rows)):
                    phase.call(writer.use(kernel_class(block_format, used)), None, *arguments)
            task.write(results, 0, task.rows)


def _first_stride(writer: KernelWriter, x: Tensor) -> Dim:
    index = fresh_index(x.shape[:1])
    offset = writer.read(x, (*index, *[0] * (x.rank - 1))).indices[0]
    [stride] = strides(offset, index) or [0]
    return stride


def _variants(
    m: Dim, heights: list[int], block_rows: int
) -> list[tuple[int, int, tuple[int, ...]]]:
    """For each micro-kernel: the fewest and most rows that it takes, and its tiles' heights."""
    if not isinstance(m, int):
        # A single row, as in decoding, has a leaner one.
        return [(1, 1, (1,)), (2, block_rows, tuple(heights))]
    used, rest = [], m
    for height in heights:
        if rest >= height:
            used.append(height)
        rest %= height
    return [(1, block_rows, tuple(used))]

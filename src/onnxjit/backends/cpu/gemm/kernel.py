"""The kernel of a GEMM whose tiles a `MicroKernelType` computes."""

from __future__ import annotations

from onnxjit.backends.cpu.gemm.blocking import cut_rows
from onnxjit.backends.cpu.gemm.driver import GemmDriver
from onnxjit.backends.cpu.gemm.k_blocks import k_loops_of
from onnxjit.backends.cpu.gemm.kernel_type import MicroKernelType
from onnxjit.backends.cpu.gemm.panels import PanelGemm
from onnxjit.backends.cpu.gemm.rules import PACKED_GEMM
from onnxjit.backends.cpu.template import KernelWriter, template
from onnxjit.base.dtypes import INT64
from onnxjit.codegen.loops.expressions import Access
from onnxjit.ir import dims
from onnxjit.ir.dims import Dim
from onnxjit.ir.indexing import fresh_index
from onnxjit.passes.analysis.size_estimates import typical


@template(PACKED_GEMM)
def write_packed_gemm(writer: KernelWriter) -> None:
    anchor, target = writer.anchor, writer.target
    left, packed = anchor.inputs
    kernel_type: MicroKernelType = anchor.attrs["kernel_type"]
    k, width = packed.shape[-2], dims.hint(packed.shape[-1])
    driver = GemmDriver(writer, packed.rank - 3, width, k)

    k_shape = left.shape[-anchor.attrs["k_rank"] :]
    k_index = fresh_index(k_shape, "k")
    element = writer.read(left, (*driver.row_index, *k_index))
    assert isinstance(element, Access)
    k_loops = k_loops_of(element.offset, k_index, k_shape)
    row_start = writer.read(left, (*driver.row_index, *[0] * len(k_shape)))
    panel_start = driver.panel_start(packed)

    vectors = width // driver.lanes
    tile_rows = kernel_type.max_rows(vectors, target)
    block_rows = target.tuning.gemm.block_rows // tile_rows * tile_rows
    blocks = cut_rows(driver.m, _count_blocks(driver, block_rows), tile_rows, block_rows)
    all_vectors = dims.product(driver.batch_shape) * driver.panels * vectors
    work = all_vectors * (driver.m + 4) * (k + 8) // 2

    with writer.phase() as phase:
        phase.operations = 2 * anchor.size * k * kernel_type.k_per_element
        max_terms = anchor.attrs["max_sequential_terms"]
        gemm = PanelGemm(writer, phase, kernel_type, width, k_loops, blocks.heights, max_terms)
        results = phase.memory(kernel_type.accumulator, block_rows * width)
        row_addresses = phase.memory(INT64, block_rows)
        with driver.tasks(phase, blocks, work) as task:
            with phase.repeat(task.rows) as row:
                row_addresses[row] = task.at_row(row).pointer(row_start).address()
            panel = task.emitter.pointer(panel_start)
            gemm.emit(row_addresses, task.rows, panel, results, epilogue=task)


def _count_blocks(driver: GemmDriver, block_rows: int) -> Dim:
    """Threads that keep to their own rows also keep them in their own caches, from one kernel to
    the next. But each then reads all the weights, which must be worth that."""
    anchor, tuning = driver.writer.anchor, driver.writer.target.tuning.gemm
    needed, threads = dims.ceildiv(driver.m, block_rows), anchor.attrs["threads"]
    if threads == 1 or dims.product(driver.batch_shape) != 1:
        return needed
    packed = anchor.inputs[1]
    if typical(packed.size) * packed.dtype.itemsize > tuning.max_light_weight_bytes:
        min_rows = tuning.min_thread_rows_for_heavy_weights
    else:
        min_rows = tuning.min_thread_rows_for_light_weights
    balanced = dims.minimum(dims.round_up(needed, threads), driver.m // min_rows)
    return dims.maximum(needed, balanced)

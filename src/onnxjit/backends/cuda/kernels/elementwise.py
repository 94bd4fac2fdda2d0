"""The schedule of kernels without an anchor: a thread for each element, or for a vector of four."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack

from onnxjit.backends.cuda.kernels.template import KernelWriter, likely, template
from onnxjit.base.dtypes import BOOL, UINT8
from onnxjit.codegen.llvm.values import Pointer, Value
from onnxjit.codegen.loops.emitter import ExprEmitter
from onnxjit.codegen.loops.expressions import Access, Result
from onnxjit.codegen.loops.loop_nest import LoopNest, extent
from onnxjit.ir import dims
from onnxjit.ir.dims import Dim, Symbol
from onnxjit.ir.indexing import fresh_index, symbols_of
from onnxjit.passes.analysis.size_estimates import typical

VECTOR_WIDTH = 4
# The float32 elements that memory delivers at once.
_SECTOR = 8
# Fewer elements than this leave the GPU with threads to spare.
_MIN_ELEMENTS_FOR_VECTORS = 1 << 16
# Past this, arithmetic and not memory bounds a kernel.
_MAX_OPERATIONS_FOR_VECTORS = 128


@template(None)
def write_loops(writer: KernelWriter) -> None:
    index = fresh_index(writer.kernel.value.shape)
    write_elements(writer, index, writer.result(index))


def write_elements(writer: KernelWriter, index: Sequence[Dim], result: Result) -> None:
    """Add a phase that writes `result` at every value of a `fresh_index`."""
    nest = LoopNest(
        [result.value, result.destination], [(symbols_of(index), result.destination.offset)]
    )
    [axes] = nest.groups
    counts = [extent(axis) for axis in axes]
    uses_vectors = (
        not dims.known_at_most(dims.product(counts), _MIN_ELEMENTS_FOR_VECTORS)
        and counts[-1] % VECTOR_WIDTH == 0
        and writer.alignment == VECTOR_WIDTH
        and nest.operations <= _MAX_OPERATIONS_FOR_VECTORS
        and _is_aligned_vector(nest, result.destination, axes[-1])
    )
    if uses_vectors:
        counts[-1] //= VECTOR_WIDTH
    across = _transposed_axis(nest, axes)
    if across is not None:
        counts[across] = dims.ceildiv(counts[across], _SECTOR)
        counts.append(_SECTOR)
    with (
        writer.phase() as phase,
        phase.threads(dims.product(counts)) as number,
        ExitStack() as stack,
    ):
        digits = phase.split(number, counts)
        if across is not None:
            # That axis was cut into tiles, and the last digit counts within a tile.
            row = phase.index(digits[across] * _SECTOR + digits.pop())
            rows = extent(axes[across])
            stack.enter_context(phase.if_then(row < rows))
            digits[across] = phase.as_dim(row, rows)
        emitter = ExprEmitter(phase, dict(zip(axes, digits, strict=True)), axes=nest.index)
        if uses_vectors:
            _write_vector(nest, emitter, axes[-1], result)
        else:
            emitter.write(result)


def _transposed_axis(nest: LoopNest, axes: Sequence[Symbol]) -> int | None:
    """An outer axis along which a read has its neighbours. A warp then covers a tile of both."""
    for read in (expr for expr in nest.exprs if isinstance(expr, Access)):
        for number, axis in enumerate(axes[:-1]):
            if likely(extent(axis)) >= _SECTOR and nest.stride(read, axis) == 1:
                stride = nest.stride(read, axes[-1])
                if stride is not None and typical(stride) >= _SECTOR:
                    return number
    return None


def _is_aligned_vector(nest: LoopNest, access: Access, axis: Symbol) -> bool:
    if access.conditions or access.dtype.itemsize > 8 or nest.stride(access, axis) != 1:
        return False
    start = dims.substitute(dims.substitute(access.offset, nest.index), {axis: 0})
    return start % VECTOR_WIDTH == 0


def _write_vector(nest: LoopNest, start: ExprEmitter, axis: Symbol, result: Result) -> None:
    """Memory moves in vectors. Arithmetic stays scalar, as it is on the chip."""
    lanes = [
        start.at({axis: start.index[axis] * VECTOR_WIDTH + lane}) for lane in range(VECTOR_WIDTH)
    ]
    reads = [
        expr for expr in nest.exprs if isinstance(expr, Access) and expr is not result.destination
    ]
    for read in reversed(reads):
        if _is_aligned_vector(nest, read, axis):
            vector = _stored(lanes[0].pointer(read)).load(VECTOR_WIDTH)
            for lane, emitter in enumerate(lanes):
                emitter.supply(read, vector.lane(lane).convert(read.dtype))
    target = _stored(lanes[0].pointer(result.destination))
    target.store(_join([emitter.value(result.value).convert(target.dtype) for emitter in lanes]))


def _stored(pointer: Pointer) -> Pointer:
    return pointer.cast(UINT8) if pointer.dtype is BOOL else pointer


def _join(values: Sequence[Value]) -> Value:
    vector = values[0].splat(VECTOR_WIDTH)
    for lane, value in enumerate(values[1:], 1):
        vector = vector.shuffle(
            [VECTOR_WIDTH if n == lane else n for n in range(VECTOR_WIDTH)],
            value.splat(VECTOR_WIDTH),
        )
    return vector

"""Runs a large batch in parts, each through the whole plan on one thread.

That keeps activations in the cache, bounds the scratch memory, and keeps threads from meeting.
A part is a call of its own, with its own frame, so its guards are checked like any other's.
"""

from __future__ import annotations

from collections.abc import Sequence

from onnxjit.backends.cpu.native import executor
from onnxjit.backends.cpu.native.thread_pool import CELLS
from onnxjit.backends.cpu.size_function import ArgumentTable
from onnxjit.base.dtypes import INT64, UINT8
from onnxjit.codegen.llvm.builder import Address, Builder, Module
from onnxjit.codegen.llvm.values import Pointer, Value
from onnxjit.ir import dims
from onnxjit.ir.dims import Dim, Symbol
from onnxjit.ir.primitives import views
from onnxjit.ir.region import Region
from onnxjit.passes.analysis.batch_independence import IndependenceProof, SamplesInteract
from onnxjit.passes.schedule.schedule import Kernel, Loop
from onnxjit.runtime import abi
from onnxjit.runtime.abi import CallContext, GuardResult, PlanHeader, PortField, Slot

_PREPARE = "onnxjit_prepare_part"
# Each part reads all the weights again. With this many cycles of work, that is hidden.
_WORK_PER_64_WEIGHT_BYTES = 96
# And it repeats the work that does not depend on the rows, which must be a small share.
_WORK_PER_REPEATED_WORK = 24
_MIN_WORK, _MIN_SCRATCH_BYTES = 200_000, 256 << 10
_MAX_PARTS = 4096
_WHOLE = -1  # In place of the bytes of a row, for an input that every part reads whole.


def independent_rows(region: Region) -> Symbol | None:
    """The size of a first axis along which the inputs may be cut and the outputs joined."""
    sizes = {x.shape[0] if x.rank else 0 for x in region.outputs}
    found = [symbol for size in sizes for symbol in dims.symbols(size) if size == symbol.dim]
    if len(sizes) != 1 or not found:
        return None
    [rows] = found
    for each in region.inputs:
        is_read = each.exact is not None or each.elements is not None
        others = (*each.sizes[0 if is_read else 1 :], *(each.elements or ()))
        if any(rows in dims.symbols(size) for size in others):
            return None
    try:
        IndependenceProof(rows).follow(region.outputs)
    except SamplesInteract:
        return None
    return rows


def describe(
    frame: ArgumentTable, region: Region, rows: Symbol, items: Sequence[Kernel | Loop], work: Dim
) -> None:
    """Fill in the cells that say how to cut a call."""
    ports = [*(each.tensor for each in region.inputs), *region.outputs]
    frame.assign(Slot.ROWS, [rows.dim])
    frame.assign(Slot.ROW_BYTES, [first := frame.add(len(ports))])
    for cell, x in enumerate(ports, first):
        is_cut = x.shape[:1] == (rows.dim,)
        frame.assign(cell, [dims.product(x.shape[1:]) * x.dtype.itemsize if is_cut else _WHOLE])
    repeated = dims.substitute(work, {rows: 0}) * _WORK_PER_REPEATED_WORK
    weights = _weight_bytes(items, rows) * _WORK_PER_64_WEIGHT_BYTES // 64
    frame.estimate(Slot.MIN_PART_WORK, dims.maximum(repeated, weights) + _MIN_WORK)


def _weight_bytes(items: Sequence[Kernel | Loop], rows: Symbol) -> Dim:
    total: Dim = 0
    for item in items:
        if isinstance(item, Loop):
            total += _weight_bytes(item.body, rows) * item.trips
        elif item.anchor is not None:
            operands, stored = enumerate(item.anchor.inputs), item.anchor.op.in_memory
            for x in (views.base(operand) for number, operand in operands if number in stored):
                total += 0 if rows in dims.symbols(x.size) else x.size * x.dtype.itemsize
    return total


def emit(module: Module) -> None:
    _emit_prepare(module)
    with Builder(module, executor.PARTS, [CELLS, CELLS, INT64, INT64, Address(UINT8)]) as code:
        context, _, begin, end, memory = code.arguments
        frame, table = (
            context[f].as_pointer(INT64) for f in (CallContext.FRAME, CallContext.TABLE)
        )
        own, _ = executor.private_context(code, context, memory)
        with code.loop(begin, end) as number:
            first, last = (frame[Slot.ROWS] * n / frame[Slot.PARTS] for n in (number, number + 1))
            code.call(_PREPARE, INT64, own, context, first, last - first)
            code.call(executor.STEPS, None, own, 1, table[PlanHeader.STEP_COUNT])


def choose(code: Builder, context: Pointer, spare: Pointer) -> Value:
    """Decide how many parts a call has. Returns the bytes that one needs, or 0 if there are none.

    `spare` has room for a context and a frame.
    """
    frame, table = (context[f].as_pointer(INT64) for f in (CallContext.FRAME, CallContext.TABLE))
    rows, threads, room = frame[Slot.ROWS], context[CallContext.THREADS], code.variable(0)
    most = (frame[Slot.WORK] / frame[Slot.MIN_PART_WORK].max(1)).min(rows)
    # Threads with unequal numbers of rows would lose more than the parts gain.
    is_level = (rows + threads - 1) / threads * threads * 16 <= rows * 17
    with code.if_then((most > 1) & is_level):
        scratch = code.variable(0)
        with code.loop(0, table[PlanHeader.SCRATCH_COUNT]) as number:
            scratch.set(scratch.get() + frame[table[PlanHeader.FIRST_SCRATCH] + number].max(0))
        most = most.min(scratch.get() / _MIN_SCRATCH_BYTES).min(_MAX_PARTS).max(1)
        count = rows / ((rows + most - 1) / most) / threads * threads
        with code.if_then(count > 1):
            heights = (rows / count, (rows + count - 1) / count)
            low, high = (code.call(_PREPARE, INT64, spare, context, 0, n) for n in heights)
            room.set((low.min(high) > 0).select(low.max(high), 0))
            frame[Slot.PARTS] = (room.get() > 0).select(count, 0)
    return room.get()


def _emit_prepare(module: Module) -> None:
    """Make the frame of some rows, and place its scratch. Returns 0 if they fail the guards."""
    with Builder(module, _PREPARE, [CELLS, CELLS, INT64, INT64], INT64) as code:
        own, context, first, rows = code.arguments
        whole, table = (
            context[f].as_pointer(INT64) for f in (CallContext.FRAME, CallContext.TABLE)
        )
        frame = executor.frame_of(own)
        code.call(
            "memcpy", INT64, frame, table[PlanHeader.FRAME], table[PlanHeader.FRAME_CELLS] * 8
        )
        row_bytes = whole + whole[Slot.ROW_BYTES]
        for ports, count in (
            (PlanHeader.INPUTS, PlanHeader.INPUT_COUNT),
            (PlanHeader.OUTPUTS, PlanHeader.OUTPUT_COUNT),
        ):
            with code.loop(0, table[count]) as number:
                port = table[ports].as_pointer(INT64) + number * len(PortField)
                cell = port[PortField.CELL]
                with code.loop(cell, cell + 1 + port[PortField.RANK]) as each:
                    frame[each] = whole[each]
                with code.if_then(row_bytes[number].not_equals(_WHOLE)):
                    frame[cell], frame[cell + 1] = whole[cell] + first * row_bytes[number], rows
            row_bytes += table[count]
        with code.if_then(
            code.call(table[PlanHeader.SIZES], INT64, frame).not_equals(GuardResult.FITS)
        ):
            code.ret(0)
        seat = executor.aligned(frame[Slot.THREAD_BYTES]) + abi.WORKER_SLOT_BYTES
        total = code.variable(executor.head_bytes(table) + seat)
        executor.place_scratch(own, table, total, 0, table[PlanHeader.SCRATCH_COUNT])
        code.ret(total.get())

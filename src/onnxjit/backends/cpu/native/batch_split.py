"""Runs a large batch in micro-batches, each through the whole plan on one thread.

That keeps activations in the cache, bounds the scratch memory, and keeps threads from waiting for
each other. A micro-batch has an argument table of its own, and its guards are checked as usual.
"""

from __future__ import annotations

from collections.abc import Sequence

from onnxjit.backends.cpu.native import executor, thread_pool, workspace
from onnxjit.backends.cpu.native.workspace import STRUCT, arguments_of, header_of
from onnxjit.backends.cpu.size_function import ArgumentTable
from onnxjit.base.dtypes import INT64
from onnxjit.codegen.isa.tuning import BatchSplitTuning
from onnxjit.codegen.llvm.builder import Builder, Module
from onnxjit.codegen.llvm.values import Pointer, Value
from onnxjit.ir import dims
from onnxjit.ir.dims import Dim, Symbol
from onnxjit.ir.primitives import views
from onnxjit.ir.region import Region
from onnxjit.passes.analysis.batch_independence import IndependenceProof, SamplesInteract
from onnxjit.passes.schedule.schedule import Kernel, Loop
from onnxjit.runtime.abi import ArgumentSlot, CallContext, GuardResult, PlanHeader, PortField

_PREPARE_MICRO_BATCH = "onnxjit_prepare_micro_batch"
_MAX_MICRO_BATCHES = 4096
_WHOLE = -1  # In place of the bytes of a sample, for an input that every micro-batch reads whole.


def independent_batch_size(region: Region) -> Symbol | None:
    """The size of a first axis along which the inputs may be cut and the outputs joined."""
    sizes = {x.shape[0] if x.rank else 0 for x in region.outputs}
    found = [symbol for size in sizes for symbol in dims.symbols(size) if size == symbol.dim]
    if len(sizes) != 1 or not found:
        return None
    [samples] = found
    for each in region.inputs:
        # An input whose elements the guards read cannot be cut, even along its first axis.
        is_guarded = each.exact is not None or each.elements is not None
        uncut_sizes = each.sizes if is_guarded else each.sizes[1:]
        if any(samples in dims.symbols(size) for size in (*uncut_sizes, *(each.elements or ()))):
            return None
    try:
        IndependenceProof(samples).follow(region.outputs)
    except SamplesInteract:
        return None
    return samples


def describe(
    table: ArgumentTable,
    region: Region,
    samples: Symbol,
    items: Sequence[Kernel | Loop],
    work: Dim,
    tuning: BatchSplitTuning,
) -> None:
    """Fill in the argument slots that say how to cut a call."""
    ports = [*(each.tensor for each in region.inputs), *region.outputs]
    first_slot = table.add(len(ports))
    table.assign(ArgumentSlot.SAMPLES, [samples.dim])
    table.assign(ArgumentSlot.SAMPLE_BYTES, [first_slot])
    for slot, x in enumerate(ports, first_slot):
        is_cut = x.shape[:1] == (samples.dim,)
        table.assign(slot, [dims.product(x.shape[1:]) * x.dtype.itemsize if is_cut else _WHOLE])
    repeated = dims.substitute(work, {samples: 0}) * tuning.work_per_repeated_work
    weights = _weight_bytes(items, samples) * tuning.work_per_64_weight_bytes // 64
    min_work = dims.maximum(repeated, weights) + tuning.min_work
    table.estimate(ArgumentSlot.MIN_MICRO_BATCH_WORK, min_work)


def _weight_bytes(items: Sequence[Kernel | Loop], samples: Symbol) -> Dim:
    total: Dim = 0
    for item in items:
        if isinstance(item, Loop):
            total += _weight_bytes(item.body, samples) * item.trips
        elif item.anchor is not None:
            operands, stored = enumerate(item.anchor.inputs), item.anchor.op.in_memory
            for x in (views.base(operand) for number, operand in operands if number in stored):
                total += 0 if samples in dims.symbols(x.size) else x.size * x.dtype.itemsize
    return total


def emit(module: Module) -> None:
    _emit_prepare_micro_batch(module)
    _emit_run_micro_batches(module)


def choose(builder: Builder, context: Pointer, spare: Pointer) -> Value:
    """Decide how many micro-batches a call has. Returns the bytes that one needs, or 0 for none.

    `spare` has room for a context and an argument table.
    """
    arguments, header = arguments_of(context), header_of(context)
    samples, threads = arguments[ArgumentSlot.SAMPLES], context[CallContext.THREADS]
    needed = builder.variable(0)
    min_work = arguments[ArgumentSlot.MIN_MICRO_BATCH_WORK].max(1)
    max_count = (arguments[ArgumentSlot.WORK] / min_work).min(samples)
    # If some threads got over a sixteenth more than their share, the others would wait too long.
    is_balanced = _divide_up(samples, threads) * threads * 16 <= samples * 17
    with builder.if_then((max_count > 1) & is_balanced):
        scratch_sizes = arguments + header[PlanHeader.FIRST_SCRATCH_SLOT]
        scratch = builder.variable(0)
        with builder.loop(0, header[PlanHeader.SCRATCH_COUNT]) as number:
            scratch.set(scratch.get() + scratch_sizes[number].max(0))
        useful_count = scratch.get() / builder.target.tuning.batch_split.min_scratch_bytes
        max_count = max_count.min(useful_count).min(_MAX_MICRO_BATCHES).max(1)
        min_samples = _divide_up(samples, max_count)
        count = samples / min_samples / threads * threads
        with builder.if_then(count > 1):
            # Micro-batches differ by at most one sample, and both sizes must pass the guards.
            smaller, larger = (
                builder.call(_PREPARE_MICRO_BATCH, INT64, spare, context, 0, size)
                for size in (samples / count, _divide_up(samples, count))
            )
            with builder.if_then(smaller.min(larger) > 0):
                needed.set(smaller.max(larger))
                arguments[ArgumentSlot.MICRO_BATCHES] = count
    return needed.get()


def _divide_up(dividend: Value, divisor: Value) -> Value:
    return (dividend + divisor - 1) / divisor


def _emit_run_micro_batches(module: Module) -> None:
    """A kernel whose tasks are micro-batches."""
    with Builder(module, executor.RUN_MICRO_BATCHES, thread_pool.KERNEL_PARAMETERS) as builder:
        context, _, begin, end, thread_memory = builder.arguments
        arguments = arguments_of(context)
        command_count = header_of(context)[PlanHeader.COMMAND_COUNT]
        samples, count = arguments[ArgumentSlot.SAMPLES], arguments[ArgumentSlot.MICRO_BATCHES]
        private, _ = workspace.private_context(builder, context, thread_memory)
        with builder.loop(begin, end) as number:
            start, stop = samples * number / count, samples * (number + 1) / count
            builder.call(_PREPARE_MICRO_BATCH, INT64, private, context, start, stop - start)
            # The first command is the SPLIT that launched this kernel.
            builder.call(executor.RUN_COMMANDS, None, private, 1, command_count)


def _emit_prepare_micro_batch(module: Module) -> None:
    """Makes the argument table for some samples, and places their scratch buffers.

    It returns the bytes of their private area, or 0 if they fail the guards.
    """
    with Builder(module, _PREPARE_MICRO_BATCH, [STRUCT, STRUCT, INT64, INT64], INT64) as builder:
        private, context, first_sample, samples = builder.arguments
        header, whole, arguments = header_of(context), arguments_of(context), arguments_of(private)
        workspace.reset_arguments(builder, private, header)
        sample_bytes = whole + whole[ArgumentSlot.SAMPLE_BYTES]
        for ports, port_count in (
            (PlanHeader.INPUTS, PlanHeader.INPUT_COUNT),
            (PlanHeader.OUTPUTS, PlanHeader.OUTPUT_COUNT),
        ):
            with builder.loop(0, header[port_count]) as number:
                port = workspace.port_of(header, ports, number)
                slot = port[PortField.SLOT]
                with builder.loop(slot, slot + 1 + port[PortField.RANK]) as each:
                    arguments[each] = whole[each]
                with builder.if_then(sample_bytes[number].not_equals(_WHOLE)):
                    arguments[slot] = whole[slot] + first_sample * sample_bytes[number]
                    arguments[slot + 1] = samples
            sample_bytes += header[port_count]
        guard_result = builder.call(header[PlanHeader.SIZE_FUNCTION], INT64, arguments)
        with builder.if_then(guard_result.not_equals(GuardResult.FITS)):
            builder.ret(0)
        head, stride = workspace.head_bytes(header), workspace.worker_slot_stride(arguments)
        used = builder.variable(head + stride)
        workspace.place_scratch(private, header, used, 0, header[PlanHeader.SCRATCH_COUNT])
        builder.ret(used.get())

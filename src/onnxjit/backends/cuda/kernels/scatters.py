"""Templates for scatters. Where updates meet, the last one wins, as it does on the CPU."""

from __future__ import annotations

from collections.abc import Sequence

from onnxjit import ir
from onnxjit.backends.cuda.kernels.elementwise import write_elements
from onnxjit.backends.cuda.kernels.phase import Phase
from onnxjit.backends.cuda.kernels.template import KernelWriter, LoweringContext, template
from onnxjit.base.dtypes import BOOL, INT64
from onnxjit.codegen.llvm.values import Pointer, Value
from onnxjit.codegen.loops.emitter import ExprEmitter
from onnxjit.codegen.loops.expressions import Result
from onnxjit.codegen.loops.loop_nest import extent
from onnxjit.codegen.math import elementwise
from onnxjit.ir import dims
from onnxjit.ir.dims import Dim, Symbol
from onnxjit.ir.indexing import fresh_index, symbols_of
from onnxjit.ir.primitives import leaves, views
from onnxjit.ir.primitives.scatters import SCATTER
from onnxjit.ir.tensor import Primitive, Role, Tensor, node
from onnxjit.passes.rewrite.engine import Outcome, rule

# Like `SCATTER`, with the updates joined in any order.
ATOMIC_SCATTER = Primitive("atomic_scatter", Role.ANCHOR, takes_epilogue=False)
_MAX_UPDATES_IN_TURN = 32
# LLVM's operation for unsigned integers, and for signed ones.
_ATOMICS = {"add": ("add", "add"), "maximum": ("umax", "max"), "minimum": ("umin", "min")}


@rule(SCATTER)
def scatter_all_at_once(tensor: Tensor, context: LoweringContext) -> Outcome:
    """Otherwise one thread applies, in turn, all the updates that might meet."""
    updates, target, combine = tensor.inputs[1], tensor.attrs["target"], tensor.attrs["combine"]
    pairs = zip(leaves.axis_indices(updates.shape), updates.shape, strict=True)
    may_meet = dims.product(size for entry, size in pairs if entry not in target)
    if dims.known_at_most(may_meet, _MAX_UPDATES_IN_TURN):
        return None
    if combine is None:
        return _take_last_updates(tensor)
    order_shows = context.is_deterministic and tensor.dtype.is_float
    if combine not in _ATOMICS or tensor.dtype.itemsize < 4 or order_shows:
        return None
    return node(ATOMIC_SCATTER, tensor.inputs, tensor.dtype, tensor.shape, **tensor.attrs)


def _take_last_updates(tensor: Tensor) -> Tensor:
    """Find the number of the last update of each place, or 0, and gather by that."""
    x, updates, *positions = tensor.inputs
    whole = _whole_axes(tensor)
    # A slice along those axes moves as one update, and gets one number.
    grid = [1 if axis in whole else size for axis, size in enumerate(updates.shape)]
    numbers = leaves.from_index(grid, lambda *i: views.flatten_index(i, grid) + 1)
    shape = [1 if axis in whole.values() else size for axis, size in enumerate(x.shape)]
    target = tuple(0 if a in whole.values() else e for a, e in enumerate(tensor.attrs["target"]))
    firsts = [views.first_along(each, set(whole)) for each in positions]
    inputs = [leaves.full(shape, 0, INT64), numbers, *firsts]
    last = node(ATOMIC_SCATTER, inputs, INT64, shape, target=target, combine="maximum")

    count, slice_shape = dims.product(grid), [updates.shape[axis] for axis in whole]
    order = [*(axis for axis in range(updates.rank) if axis not in whole), *whole]
    listed = updates.permute(order).reshape((count, *slice_shape))
    # Number 0 reads padding, so that nothing is read where there are no updates at all.
    filler = leaves.full((count + 1, *slice_shape), 0, x.dtype)
    padded = node(views.PAD, [listed, filler], x.dtype, filler.shape, before=(1, *[0] * len(whole)))
    taken = views.reindex(padded, x.shape, lambda *i: (last, *(i[a] for a in whole.values())))
    return ir.where(last > 0, taken, x)


def _whole_axes(tensor: Tensor) -> dict[int, int]:
    """The axes of the updates that move whole, each with the axis of the data that it fills."""
    x, updates, *positions = tensor.inputs
    target, whole = tensor.attrs["target"], {}
    for axis, entry in enumerate(leaves.axis_indices(updates.shape)):
        users = [
            a
            for a, each in enumerate(target)
            if each is not None and leaves.AXES[axis] in dims.symbols(each)
        ]
        if [(target[a], x.shape[a]) for a in users] == [(entry, updates.shape[axis])] and all(
            axis in views.repeated_axes(each) for each in positions
        ):
            whole[axis] = users[0]
    return whole


@template(SCATTER, ATOMIC_SCATTER)
def write_scatter(writer: KernelWriter) -> None:
    anchor = writer.anchor
    x, updates = anchor.inputs[:2]
    index = fresh_index(x.shape)
    write_elements(writer, index, Result(writer.read(x, index), writer.result(index).destination))

    index, combine = fresh_index(updates.shape), anchor.attrs["combine"]
    update, target, place = writer.scattered(anchor, index)
    # Updates that differ on an axis which the target repeats never meet.
    axes, is_atomic = symbols_of(index), anchor.op is ATOMIC_SCATTER
    apart = [axis for axis in axes if is_atomic or axis.dim in target]
    in_turn = [axis for axis in axes if axis not in apart]
    with (
        writer.phase() as phase,
        phase.threads(_count(apart) * dims.minimum(_count(in_turn), 1)) as thread,
        phase.repeat(_count(in_turn)) as turn,
    ):
        emitter = ExprEmitter(phase, _digits(phase, thread, apart) | _digits(phase, turn, in_turn))
        value, pointer = emitter.value(update), emitter.pointer(place)
        if is_atomic:
            _join_atomically(pointer, value, combine)
        else:
            pointer.store(
                elementwise.OPERATIONS[combine](pointer.load(), value) if combine else value
            )


def _count(axes: Sequence[Symbol]) -> Dim:
    return dims.product(map(extent, axes))


def _digits(phase: Phase, number: Dim, axes: Sequence[Symbol]) -> dict[Symbol, Dim]:
    return dict(zip(axes, phase.split(number, [*map(extent, axes)]), strict=True))


def _join_atomically(pointer: Pointer, value: Value, combine: str) -> None:
    phase, address = value.builder, pointer.raw.llvm
    if not value.dtype.is_float:
        operation = _ATOMICS[combine][value.dtype.is_signed]
        phase.ir_builder.atomic_rmw(operation, address, value.llvm, "monotonic")
        return
    # The GPU's own atomic addition flushes subnormal numbers, and it has no float extremes.
    expected = phase.variable(value.like(0).as_bits())
    with phase.while_true() as stop_if:
        old = expected.get()
        new = elementwise.OPERATIONS[combine](old.bitcast(value.dtype), value).as_bits()
        outcome = phase.ir_builder.cmpxchg(address, old.llvm, new.llvm, "monotonic")
        expected.set(phase.effect(old.dtype, 1, lambda builder: builder.extract_value(outcome, 0)))
        stop_if(phase.effect(BOOL, 1, lambda builder: builder.extract_value(outcome, 1)))

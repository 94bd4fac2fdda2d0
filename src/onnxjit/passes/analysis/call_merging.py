"""Decides whether calls of a model may be merged along the first axis of their inputs."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from onnxjit.base.errors import OnnxJitError
from onnxjit.base.signature import ValueInfo
from onnxjit.frontend.program.instructions import Program
from onnxjit.frontend.trace import tracer
from onnxjit.frontend.trace.hints import CompileRequest, Deferred, NeedsHost, ShapeHint, TensorSpec
from onnxjit.ir import dims
from onnxjit.ir.dims import Shape, Symbol
from onnxjit.ir.origins import Origins
from onnxjit.ir.primitives import leaves, loops
from onnxjit.ir.region import Region, RegionInput
from onnxjit.ir.tensor import topological
from onnxjit.passes.analysis.batch_independence import IndependenceProof, SamplesInteract

# Sizes to trace with. They differ, so that the trace meets no chance equality.
_BATCH_SIZE, _OTHER_SIZE = 7, 64
# Stands for the first size of every input. No file can give a size this name.
_BATCH = "\0"

Shapes = Mapping[str, Sequence[int]]


@dataclass(frozen=True)
class Batching:
    """What one trace shows of a model. It holds for the input shapes that pass its guards."""

    refusal: str | None  # Why samples are not known to be independent, or None if they are.
    # The trace's guards, over all inputs of the model. It has no outputs, so it holds no weights.
    _region: Region | None = field(default=None, repr=False)
    _names: tuple[str, ...] = field(default=(), repr=False)  # Of those inputs.

    @property
    def samples_are_independent(self) -> bool:
        return self.refusal is None

    def admits(self, shapes: Shapes) -> bool:
        """Whether the proof covers inputs of these shapes.

        If it covers some feeds, and also their concatenation along axis 0, then running that gives
        the concatenation of their outputs, apart from the order in which floats are summed.
        """
        if self.refusal is not None or not self.is_steady(shapes):
            return False
        return all(all(shape) for shape in shapes.values())

    def is_steady(self, shapes: Shapes) -> bool:
        """Whether all inputs of these shapes run the same code, whatever their values."""
        if self._region is None or shapes.keys() != set(self._names):
            return False
        return self._region.match_shapes([shapes[name] for name in self._names]) is not None


class _Refused(Exception):
    pass


def analyze_batching(program: Program) -> Batching:
    try:
        trace = _trace(program)
    except _Refused as refused:
        return Batching(str(refused))
    region = trace.region
    read = dict(zip(trace.inputs, region.inputs, strict=True))
    # Only the first size of an input that nothing reads matters: it must be the batch size.
    batch = region.inputs[0].sizes[:1] if region.inputs else ()
    inputs = {
        value.name: read[slot] if slot in read else _unread_input(value, batch)
        for value, slot in program.inputs
    }
    batching = Batching(None, Region(list(inputs.values()), region.guards, []), tuple(inputs))
    if any(
        x.op is loops.LOOP and x.attrs["while_state"] is not None
        for x in topological(region.outputs)
    ):
        return Batching("a loop runs until a condition ends it")
    try:
        _prove(program, trace, {name: each.sizes for name, each in inputs.items()})
    except _Refused as refused:
        return dataclasses.replace(batching, refusal=str(refused))
    return batching


def _unread_input(value: ValueInfo, batch: Shape) -> RegionInput:
    """`batch` holds the first size of the inputs that are read, if they have one."""
    dtype, declared = value.type.dtype, value.type.shape
    assert dtype is not None and declared is not None
    sizes = [size if isinstance(size, int) else Symbol("unread").dim for size in declared]
    if batch and sizes and not isinstance(declared[0], int):
        sizes[0] = batch[0]
    return RegionInput(leaves.placeholder(dtype, sizes, value.name), tuple(sizes))


def _trace(program: Program) -> tracer.Trace:
    """Trace the whole program without any values."""
    specs, hints = {}, {}
    for value, slot in program.inputs:
        dtype, shape = value.type.dtype, value.type.shape
        if value.type.kind != "tensor" or dtype is None or shape is None:
            raise _Refused(f'the input "{value.name}" is not a tensor of known rank')
        pattern = tuple(
            size if axis or isinstance(size, int) else _BATCH for axis, size in enumerate(shape)
        )
        specs[slot] = TensorSpec(dtype, tuple(map(_size_to_trace_with, pattern)))
        hints[slot] = ShapeHint(pattern)
    if not program.instructions:
        raise _Refused("the model computes nothing")
    try:
        trace = tracer.trace(program, CompileRequest(0, specs, hints, is_guess=True))
    except Deferred:
        raise _Refused("shapes or branches depend on the values of an input") from None
    except OnnxJitError as error:
        raise _Refused(f"the model fails for a batch of {_BATCH_SIZE}: {error.detail}") from None
    if isinstance(trace, NeedsHost) or trace.next_pc != len(program.instructions):
        instruction = program.instructions[0 if isinstance(trace, NeedsHost) else trace.next_pc]
        origin = instruction.origin or "a step"
        raise _Refused(f"{origin} runs in Python, or needs values to find shapes")
    return trace


def _size_to_trace_with(size: int | str | None) -> int:
    if isinstance(size, int):
        return size
    return _BATCH_SIZE if size == _BATCH else _OTHER_SIZE


def _prove(program: Program, trace: tracer.Trace, shapes: Mapping[str, Shape]) -> None:
    for name, shape in shapes.items():
        if dims.is_static(shape[:1]):
            raise _Refused(f'the input "{name}" has no first axis of free size')
    if not trace.inputs:
        raise _Refused("the model reads no input")
    [batch_size] = dims.symbols(trace.region.inputs[0].sizes[0])
    if not all(trace.region.guards_hold({batch_size: count}) for count in (1, 2)):
        raise _Refused("the graph treats some numbers of rows differently from others")
    try:
        IndependenceProof(batch_size).follow(trace.region.outputs)
    except SamplesInteract as failure:
        origin = Origins(trace.region.nodes).origin(failure.tensor)
        raise _Refused(f"{origin or 'the graph'} {failure}") from None
    computed = {slot: x.shape for slot, x in zip(trace.outputs, trace.region.outputs, strict=True)}
    computed |= {slot: shapes[value.name] for value, slot in program.inputs}
    for value, slot in program.outputs:
        if computed.get(slot, ())[:1] != (batch_size.dim,):
            raise _Refused(f'the output "{value.name}" does not have one row for each input row')

"""Decides whether calls of a model may be merged along the first axis of their inputs."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from onnxjit.base.errors import OnnxJitError
from onnxjit.base.signature import ValueInfo
from onnxjit.frontend.program.instructions import Program
from onnxjit.frontend.trace import tracer
from onnxjit.frontend.trace.hints import CompileRequest, Deferred, NeedsHost, ShapeHint, TensorSpec
from onnxjit.ir import dims
from onnxjit.ir.dims import Dim, Expression, Relation, Shape, Symbol
from onnxjit.ir.origins import Origins
from onnxjit.ir.primitives import loops
from onnxjit.ir.tensor import topological
from onnxjit.passes.analysis.batch_independence import IndependenceProof, SamplesInteract

# Sizes to trace with. They differ, so that the trace meets no chance equality.
_ROWS, _OTHER_SIZE = 7, 64
# Stands for the first size of every input. No file can give a size this name.
_BATCH = "\0"
_RELATIONS = {">=": operator.ge, "==": operator.eq, "!=": operator.ne}

Shapes = Mapping[str, Sequence[int]]
Guards = Collection[tuple[Expression, Relation]]


@dataclass(frozen=True)
class Batching:
    """What one trace shows of a model. It holds for the input shapes that pass its guards."""

    refusal: str | None  # Why rows are not known to be independent, or None if they are.
    _shapes: Mapping[str, Shape] | None = field(default=None, repr=False)
    _guards: Guards = field(default=(), repr=False)

    @property
    def rows_are_independent(self) -> bool:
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
        if self._shapes is None or shapes.keys() != self._shapes.keys():
            return False
        sizes: dict[Dim, int] = {}
        for name, traced in self._shapes.items():
            if len(traced) != len(shapes[name]):
                return False
            for size, actual in zip(traced, shapes[name], strict=True):
                if actual != (size if isinstance(size, int) else sizes.setdefault(size, actual)):
                    return False
        return _hold(self._guards, {s: n for size, n in sizes.items() for s in dims.symbols(size)})


class _Refused(Exception):
    pass


def analyze_batching(program: Program) -> Batching:
    try:
        trace = _trace(program)
    except _Refused as refused:
        return Batching(str(refused))
    region = trace.region
    read = {slot: each.sizes for slot, each in zip(trace.inputs, region.inputs, strict=True)}
    # Only the first size of an input that nothing reads matters: it must be the number of rows.
    first = next(iter(read.values()), ())[:1]
    shapes = {
        value.name: read[slot] if slot in read else _unread_shape(value, first)
        for value, slot in program.inputs
    }
    batching = Batching(None, shapes, region.guards)
    if any(
        x.op is loops.LOOP and x.attrs["while_state"] is not None
        for x in topological(region.outputs)
    ):
        return Batching("a loop runs until a condition ends it")
    try:
        _prove(program, trace, shapes)
    except _Refused as refused:
        return dataclasses.replace(batching, refusal=str(refused))
    return batching


def _unread_shape(value: ValueInfo, rows: Shape) -> Shape:
    return tuple(
        size if isinstance(size, int) else rows[0] if rows and not axis else Symbol("unread").dim
        for axis, size in enumerate(value.type.shape or ())
    )


def _trace(program: Program) -> tracer.Trace:
    """Trace the whole program without any values."""
    guesses, facts = {}, {}
    for value, slot in program.inputs:
        dtype, shape = value.type.dtype, value.type.shape
        if value.type.kind != "tensor" or dtype is None or shape is None:
            raise _Refused(f'the input "{value.name}" is not a tensor of known rank')
        pattern = tuple(
            size if axis or isinstance(size, int) else _BATCH for axis, size in enumerate(shape)
        )
        sizes = [
            s if isinstance(s, int) else _ROWS if s == _BATCH else _OTHER_SIZE for s in pattern
        ]
        guesses[slot], facts[slot] = TensorSpec(dtype, tuple(sizes)), ShapeHint(pattern)
    if not program.steps:
        raise _Refused("the model computes nothing")
    try:
        trace = tracer.trace(program, CompileRequest(0, guesses, facts, is_guess=True))
    except Deferred:
        raise _Refused("shapes or branches depend on the values of an input") from None
    except OnnxJitError as error:
        raise _Refused(f"the model fails for a batch of {_ROWS}: {error.detail}") from None
    if isinstance(trace, NeedsHost) or trace.following != len(program.steps):
        step = program.steps[0 if isinstance(trace, NeedsHost) else trace.following]
        raise _Refused(f"{step.origin or 'a step'} runs in Python, or needs values to find shapes")
    return trace


def _prove(program: Program, trace: tracer.Trace, shapes: Mapping[str, Shape]) -> None:
    for name, shape in shapes.items():
        if dims.is_static(shape[:1]):
            raise _Refused(f'the input "{name}" has no first axis of free size')
    if not trace.inputs:
        raise _Refused("the model reads no input")
    [rows] = dims.symbols(trace.region.inputs[0].sizes[0])
    if not all(_hold(trace.region.guards, {rows: count}) for count in (1, 2)):
        raise _Refused("the graph treats some numbers of rows differently from others")
    try:
        IndependenceProof(rows).follow(trace.region.outputs)
    except SamplesInteract as failure:
        origin = Origins(trace.region.nodes).origin(failure.tensor)
        raise _Refused(f"{origin or 'the graph'} {failure}") from None
    computed = {slot: x.shape for slot, x in zip(trace.outputs, trace.region.outputs, strict=True)}
    computed |= {slot: shapes[value.name] for value, slot in program.inputs}
    for value, slot in program.outputs:
        if computed.get(slot, ())[:1] != (rows.dim,):
            raise _Refused(f'the output "{value.name}" does not have one row for each input row')


def _hold(guards: Guards, sizes: Mapping[Symbol, int]) -> bool:
    """A symbol that is not in `sizes` keeps the value that it was traced with."""
    return all(
        _RELATIONS[relation](dims.evaluate(side, lambda s: sizes.get(s, s.hint)), 0)
        for side, relation in guards
    )

"""Decides what runs next: a region to compile, or one instruction in Python."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import starmap
from typing import Any

from onnxjit.base.dtypes import Array
from onnxjit.base.errors import (
    Fail,
    InvalidArgument,
    InvalidGraph,
    OnnxJitError,
    Unsupported,
    error_context,
)
from onnxjit.engine.host_eval import HostEvaluator
from onnxjit.engine.segment_functions import shapes_of
from onnxjit.engine.segments import Branch, HostCall, Outline, Segment
from onnxjit.frontend.extensions import CPU, Placement
from onnxjit.frontend.program.instructions import Apply, Instruction, Jump, LoopStart, Move, Program
from onnxjit.frontend.trace.hints import (
    MAX_VALUES,
    CompileRequest,
    Deferred,
    Generality,
    NeedsHost,
    Question,
    ShapeHint,
    TensorSpec,
)
from onnxjit.ir.evaluator import evaluate
from onnxjit.runtime.values import in_native_form

# Sizes to compile for before the first call: of the first axis, and of the others.
_FIRST_GUESS = (1, 64)
_SECOND_GUESS = (2, 224)
# Of the plans that start at one `pc`, this many serve just the case that they were traced for.
_SPECIAL_PLANS = 2
# Past this many, each instruction that varies gets its own region: n could need 2**n plans.
_WHOLE_PLANS = 4
# An instruction that has needed Python for this many sets of shapes is not traced again.
_MAX_HOST_SHAPES = 8


class Jit:
    def __init__(
        self, program: Program, compile_region: Callable[[CompileRequest], Segment | NeedsHost]
    ):
        self.program = program
        outputs = [slot for _, slot in program.outputs]
        self.outline = Outline(program.inputs, outputs, len(program.instructions))
        self._compile_region = compile_region
        self._shape_hints = {slot: ShapeHint(value.type.shape) for value, slot in program.inputs}
        self._plan_counts: Counter[int] = Counter()
        self._host_counts: Counter[int] = Counter()
        self._answers: dict[Question, list[str]] = {}
        self._isolates = False
        self._hosted: set[Instruction] = set()

    def learn(self, segments: Iterable[Segment]) -> None:
        """Take up what earlier traces found, in this process or another."""
        for segment in segments:
            # Only a segment that comes from a trace has shape hints.
            counts = self._plan_counts if segment.shape_hints else self._host_counts
            counts[segment.pc] += 1
            self._isolates |= segment.generality is Generality.ISOLATED
            for question, answer in segment.answers.items():
                known = self._answers.setdefault(question, [])
                if answer not in known and len(known) <= MAX_VALUES:
                    known.append(answer)
            for slot, shape_hint in segment.shape_hints.items():
                earlier = self._shape_hints.get(slot, shape_hint)
                self._shape_hints[slot] = earlier.meet(shape_hint)
            if isinstance(segment, HostCall) and not segment.shape_hints:
                self._hosted.add(self.program.instructions[segment.pc])

    def plan(self, pc: int, values: Mapping[Any, Any]) -> Segment:
        found = self._compile(pc, values, is_guess=False)
        segment = self._host_segment(pc) if isinstance(found, NeedsHost) else found
        segment.generality = self._generality(pc)
        depends_on_shapes = found == NeedsHost(is_general=False)
        may_trace_again = self._host_counts[pc] < _MAX_HOST_SHAPES
        if depends_on_shapes and may_trace_again and isinstance(segment, HostCall):
            # Tie it to these shapes, so that others get their chance to compile.
            known = {**values, **segment.constants} if segment.constants else values
            segment.shapes = shapes_of([known.get(slot) for slot in segment.inputs])
        self.learn([segment])
        return segment

    def plan_ahead(self) -> list[Segment]:
        """Plan from guessed sizes. An error is raised only if no call could avoid it."""
        declared = [value.type.shape or () for value, _ in self.program.inputs]
        is_static = all(isinstance(size, int) for shape in declared for size in shape)
        segments: list[Segment] = []
        try:
            segments.extend(self._plan_guessed(_FIRST_GUESS))
        except (Fail, InvalidArgument):
            if is_static:
                raise
        except (InvalidGraph, Unsupported):
            if is_static or segments:
                raise
            try:
                segments.extend(self._plan_guessed(_SECOND_GUESS))
            except (Fail, InvalidArgument):
                return segments
        return segments

    def _plan_guessed(self, sizes: tuple[int, int]) -> Iterator[Segment]:
        values = _guess_inputs(self.program, sizes)
        jumps = (pc for pc, each in enumerate(self.program.instructions) if isinstance(each, Jump))
        pc, first_jump = 0, next(jumps, self.outline.end)
        while pc < self.outline.end:
            instruction = self.program.instructions[pc]
            try:
                found = self._compile(pc, values, is_guess=True)
            except Deferred:
                return
            except OnnxJitError:
                if pc > first_jump:
                    return  # A real call may take the other branch.
                raise
            if isinstance(found, NeedsHost):
                if not found.is_general or isinstance(instruction, Jump | LoopStart):
                    return
                found = self._host_segment(pc)
            self.learn([found])
            yield found
            values.update(found.output_specs)
            pc = found.next_pc

    def _compile(
        self, pc: int, values: Mapping[int, Any], *, is_guess: bool
    ) -> Segment | NeedsHost:
        instruction = self.program.instructions[pc]
        # A region that took in the jump before it would be compiled once for each way in.
        if not (instruction.may_compile if isinstance(instruction, Apply) else pc == 0):
            return NeedsHost()
        generality = self._generality(pc)
        request = CompileRequest(pc, values, self._shape_hints, is_guess, generality, self._answers)
        with error_context():
            found = self._compile_region(request)
        if isinstance(found, Segment):
            found.dead = self._dead(found.inputs, found.next_pc)
        return found

    def _generality(self, pc: int) -> Generality:
        """Once a region has been cut apart, later regions are cut from their first trace on."""
        count = self._plan_counts[pc]
        if self._isolates or count >= _WHOLE_PLANS:
            return Generality.ISOLATED
        return Generality.GENERAL if count >= _SPECIAL_PLANS else Generality.SPECIAL

    def _host_segment(self, pc: int) -> Segment:
        program, instruction = self.program, self.program.instructions[pc]
        next_pc = program.destination(pc + 1)
        segment: Segment
        if isinstance(instruction, Jump):
            otherwise = program.destination(pc + instruction.distance)
            segment = Branch(pc=pc, inputs=(), next_pc=next_pc, otherwise=otherwise)
        else:
            segment = HostCall(pc=pc, inputs=(), next_pc=next_pc, outputs=instruction.outputs)
            # Measured before any jump back, past which the slots of a loop's body look alive.
            segment.dead = self._dead([*instruction.inputs, *instruction.outputs], pc + 1)
            if not isinstance(instruction, Move):
                segment.function = instruction.host or HostEvaluator(instruction)
                segment.recipe = instruction.recipe
        segment.inputs, segment.origin = instruction.inputs, instruction.origin
        with error_context(instruction.origin):
            segment.constants = {
                slot: self._constant(slot)
                for slot in instruction.inputs
                if slot in program.constants
            }
        return segment

    def _dead(self, slots: Iterable[int | None], pc: int) -> list[int]:
        known = (slot for slot in dict.fromkeys(slots) if slot is not None)
        return [slot for slot in known if not self.program.is_live(slot, pc)]

    def _constant(self, slot: int) -> Array:
        return in_native_form(evaluate([self.program.constants[slot]])[0])

    def placements(self) -> list[Placement]:
        """Where each node runs, corrected by what the calls so far have shown."""
        kept = set(self.program.instructions)

        def correct(placement: Placement, instruction: Instruction | None) -> Placement:
            if instruction is not None and instruction not in kept:
                return dataclasses.replace(placement, mode="unused", reason="no output needs it")
            if placement.mode == "compiled" and instruction in self._hosted:
                reason = _LOOP_REASON if isinstance(instruction, LoopStart) else _INSTRUCTION_REASON
                return dataclasses.replace(placement, provider=CPU, mode="host", reason=reason)
            if isinstance(instruction, Apply) and instruction.unsupported_reason:
                reason = instruction.unsupported_reason
                return dataclasses.replace(placement, provider=CPU, reason=reason)
            return placement

        return [correct(*entry) for entry in self.program.placements]


_LOOP_REASON = "its shapes change between iterations, or a node of its body needs Python"
_INSTRUCTION_REASON = "compiled code cannot hold these inputs or results"


def _guess_inputs(program: Program, sizes: tuple[int, int]) -> dict[int, TensorSpec]:
    """Dimensions of one name get one size, as they will in most calls."""
    named: dict[str, int] = {}

    def guess(axis: int, declared: int | str | None) -> int:
        if isinstance(declared, str):
            return named.setdefault(declared, sizes[axis > 0])
        return sizes[axis > 0] if declared is None else declared

    return {
        slot: TensorSpec(value.type.dtype, tuple(starmap(guess, enumerate(value.type.shape))))
        for value, slot in program.inputs
        if value.type.kind == "tensor" and value.type.dtype and value.type.shape is not None
    }

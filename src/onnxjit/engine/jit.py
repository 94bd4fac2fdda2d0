"""Decides what runs next: a region to compile, or one step in Python."""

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
from onnxjit.engine.host_eval import Interpreter
from onnxjit.engine.segment_functions import shapes_of
from onnxjit.engine.segments import Branch, HostCall, Outline, Segment
from onnxjit.frontend.extensions import CPU, Placement
from onnxjit.frontend.program.instructions import Apply, Instruction, Jump, Loop, Move, Program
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
# Of the plans that start at one place, so many serve just the case that they were traced for.
_SPECIAL_PLANS = 2
# Past this many, the steps that vary are cut apart: n of them could need 2**n plans together.
_WHOLE_PLANS = 4
# A step that so many sets of shapes have sent to Python stays there, and is not traced for each.
_MAX_DECLINED_SHAPES = 8


class Jit:
    def __init__(
        self, program: Program, compile_region: Callable[[CompileRequest], Segment | NeedsHost]
    ):
        self.program = program
        outputs = [slot for _, slot in program.outputs]
        self.outline = Outline(program.inputs, outputs, len(program.steps))
        self._compile_region = compile_region
        self._facts = {slot: ShapeHint(value.type.shape) for value, slot in program.inputs}
        self._plan_counts: Counter[int] = Counter()
        self._declined_counts: Counter[int] = Counter()
        self._answers: dict[Question, list[str]] = {}
        self._isolates = False
        self._hosted: set[Instruction] = set()

    def learn(self, stages: Iterable[Segment]) -> None:
        """Take up what earlier traces found, in this process or another."""
        for stage in stages:
            (self._plan_counts if stage.facts else self._declined_counts)[stage.position] += 1
            self._isolates |= stage.generality is Generality.ISOLATED
            for question, answer in stage.answers.items():
                known = self._answers.setdefault(question, [])
                if answer not in known and len(known) <= MAX_VALUES:
                    known.append(answer)
            for slot, fact in stage.facts.items():
                self._facts[slot] = self._facts.get(slot, fact).meet(fact)
            if isinstance(stage, HostCall) and not stage.facts:
                self._hosted.add(self.program.steps[stage.position])

    def plan(self, position: int, values: Mapping[Any, Any]) -> Segment:
        found = self._compile(position, values, is_guess=False)
        stage = self._host_stage(position) if isinstance(found, NeedsHost) else found
        stage.generality = self._generality(position)
        may_compile_others = self._declined_counts[position] < _MAX_DECLINED_SHAPES
        if (
            found == NeedsHost(is_general=False)
            and may_compile_others
            and isinstance(stage, HostCall)
        ):
            known = {**values, **stage.constants} if stage.constants else values
            stage.shapes = shapes_of([known.get(slot) for slot in stage.inputs])
        self.learn([stage])
        return stage

    def plan_ahead(self) -> list[Segment]:
        """Plan from guessed sizes. An error is raised only if no call could avoid it."""
        declared = [value.type.shape or () for value, _ in self.program.inputs]
        is_static = all(isinstance(size, int) for shape in declared for size in shape)
        stages: list[Segment] = []
        try:
            stages.extend(self._plan_guessed(_FIRST_GUESS))
        except (Fail, InvalidArgument):
            if is_static:
                raise
        except (InvalidGraph, Unsupported):
            if is_static or stages:
                raise
            try:
                stages.extend(self._plan_guessed(_SECOND_GUESS))
            except (Fail, InvalidArgument):
                return stages
        return stages

    def _plan_guessed(self, sizes: tuple[int, int]) -> Iterator[Segment]:
        values = _guess_inputs(self.program, sizes)
        jumps = (n for n, step in enumerate(self.program.steps) if isinstance(step, Jump))
        position, first_jump = 0, next(jumps, self.outline.end)
        while position < self.outline.end:
            step = self.program.steps[position]
            try:
                found = self._compile(position, values, is_guess=True)
            except Deferred:
                return
            except OnnxJitError:
                if position > first_jump:
                    return  # A real call may take the other branch.
                raise
            if isinstance(found, NeedsHost):
                if not found.is_general or isinstance(step, Jump | Loop):
                    return
                found = self._host_stage(position)
            self.learn([found])
            yield found
            values.update(found.guesses)
            position = found.following

    def _compile(
        self, position: int, values: Mapping[int, Any], *, is_guess: bool
    ) -> Segment | NeedsHost:
        step = self.program.steps[position]
        # A region that took in the jump before it would be compiled once for each way in.
        if not (step.may_compile if isinstance(step, Apply) else position == 0):
            return NeedsHost()
        generality = self._generality(position)
        with error_context():
            found = self._compile_region(
                CompileRequest(position, values, self._facts, is_guess, generality, self._answers)
            )
        if isinstance(found, Segment):
            found.dead = self._dead(found.inputs, found.following)
        return found

    def _generality(self, position: int) -> Generality:
        """Once one place is cut apart, the places that this makes need not each find out again."""
        count = self._plan_counts[position]
        if self._isolates or count >= _WHOLE_PLANS:
            return Generality.ISOLATED
        return Generality.GENERAL if count >= _SPECIAL_PLANS else Generality.SPECIAL

    def _host_stage(self, position: int) -> Segment:
        program, step = self.program, self.program.steps[position]
        following = program.destination(position + 1)
        stage: Segment
        if isinstance(step, Jump):
            otherwise = program.destination(position + step.distance)
            stage = Branch(position=position, inputs=(), following=following, otherwise=otherwise)
        else:
            stage = HostCall(
                position=position, inputs=(), following=following, outputs=step.outputs
            )
            # Measured before any jump back, past which the slots of a loop's body look alive.
            stage.dead = self._dead([*step.inputs, *step.outputs], position + 1)
            if not isinstance(step, Move):
                stage.function, stage.recipe = step.host or Interpreter(step), step.recipe
        stage.inputs, stage.origin = step.inputs, step.origin
        with error_context(step.origin):
            stage.constants = {
                slot: self._constant(slot) for slot in step.inputs if slot in program.constants
            }
        return stage

    def _dead(self, slots: Iterable[int | None], position: int) -> list[int]:
        known = (slot for slot in dict.fromkeys(slots) if slot is not None)
        return [slot for slot in known if not self.program.is_live(slot, position)]

    def _constant(self, slot: int) -> Array:
        return in_native_form(evaluate([self.program.constants[slot]])[0])

    def placements(self) -> list[Placement]:
        """Where each node runs, corrected by what the calls so far have shown."""
        kept = set(self.program.steps)

        def correct(placement: Placement, step: Instruction | None) -> Placement:
            if step is not None and step not in kept:
                return dataclasses.replace(placement, mode="unused", reason="no output needs it")
            if placement.mode == "compiled" and step in self._hosted:
                reason = _LOOP_REASON if isinstance(step, Loop) else _STEP_REASON
                return dataclasses.replace(placement, provider=CPU, mode="host", reason=reason)
            if isinstance(step, Apply) and step.refusal:
                return dataclasses.replace(placement, provider=CPU, reason=step.refusal)
            return placement

        return [correct(*entry) for entry in self.program.placements]


_LOOP_REASON = "its shapes change between iterations, or a step of its body needs Python"
_STEP_REASON = "compiled code cannot hold these inputs or results"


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

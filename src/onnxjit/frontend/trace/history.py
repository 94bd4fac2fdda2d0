"""Compares a trace with earlier ones, to find what keeps changing between calls.

A trace notes each *question* that it settles by looking at the call at hand, with its answer.
A question that has had several answers would go on costing plans, so a later trace avoids it.
"""

from __future__ import annotations

import xxhash

from onnxjit.frontend.trace.hints import MAX_VALUES, CompileRequest, Generality, Question
from onnxjit.ir.dims import Reach

# Marks the question of what a step assumes, given all that was assumed before it.
_WHOLE_STEP = "step "


def _digest(*parts: object) -> str:
    return xxhash.xxh3_64_hexdigest(ascii(parts).encode())


class History:
    """Serves all the attempts at one trace."""

    def __init__(self, request: CompileRequest) -> None:
        self.answers: dict[Question, str] = {}
        self.is_outdated = False  # Whether this attempt learnt what it should have begun with.
        self.is_settled = False  # Set once an attempt has stood. Later ones only repeat it.
        self._request = request
        self._step: int | None = None
        self._may_generalize = False
        self._past = ""
        self._assumed: list[object] = []
        self._general_steps: set[int] = set()
        self._varying_steps = {
            step
            for (step, text), answers in request.answers.items()
            if text.startswith(_WHOLE_STEP) and len(answers) > 1
        }

    def begin_attempt(self) -> None:
        self.is_outdated, self._step, self._past = False, None, str(self._request.position)

    def enter(self, step: int | None, *, may_generalize: bool = False) -> None:
        """Go on to a step. None stands for the back end, whose guards are its own affair."""
        if self._step is not None and self._assumed and not self.is_settled:
            varies = self._count_answers(_WHOLE_STEP + self._past, self._assumed) > 1
            if varies and self._step not in self._varying_steps:
                self._varying_steps.add(self._step)
                self.is_outdated |= self.isolates(self._step)
            self.note_premise(self._assumed)
        self._step, self._assumed, self._may_generalize = step, [], may_generalize

    def note_premise(self, premise: object) -> None:
        """Later assumptions are compared only with those of traces that shared this premise."""
        self._past = _digest(self._past, premise)

    def note_assumption(self, assumption: object) -> None:
        if self._step is not None:
            self._assumed.append(assumption)

    def isolates(self, step: int) -> bool:
        """Whether a step gets a region of its own, so that its cases multiply no others."""
        return self._request.generality >= Generality.ISOLATED and step in self._varying_steps

    def specializes(self, question: object, answer: object, reach: Reach) -> bool:
        """Whether to compile for this answer alone, where there is also code for every answer."""
        if self._step is None or not self._may_generalize:
            return True
        varies = self._count_answers(_digest(question), answer) > 1
        gives_way = varies and self._request.generality >= Generality.GENERAL
        if gives_way and not (self._step in self._general_steps or self.is_settled):
            self._general_steps.add(self._step)
            self.is_outdated = True
        gives_way |= reach is Reach.STEP and self._step in self._general_steps
        gives_way |= reach is Reach.REGION and bool(self._general_steps)
        self.note_premise(gives_way or (answer,))
        return not gives_way

    def admits(self, question: object, value: object) -> bool:
        """Whether to compile for this value, where no code would serve another."""
        if self._step is None:
            return True
        return self._count_answers(_digest("value", question), value) <= MAX_VALUES

    def _count_answers(self, text: str, answer: object) -> int:
        """Note an answer, unless it is None. Returns how many its question has had."""
        assert self._step is not None
        question, known = (self._step, text), self._request.answers.get((self._step, text), ())
        if answer is None:
            return len(known)
        if not self.is_settled:
            self.answers[question] = _digest(answer)
        return len({_digest(answer), *known})

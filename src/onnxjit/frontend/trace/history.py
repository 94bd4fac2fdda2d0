"""Compares a trace with earlier ones, to find what keeps changing between calls.

A trace notes each *question* that it decides by looking at the call at hand, with its answer.
A question that has had several answers would go on costing plans, so a later trace avoids it.
"""

from __future__ import annotations

import xxhash

from onnxjit.frontend.trace.hints import MAX_VALUES, CompileRequest, Generality, Question
from onnxjit.ir.dims import Reach

# Marks the question of what an instruction assumes, given all that was assumed before it.
_ALL_ASSUMPTIONS = "instruction "


def _digest(*parts: object) -> str:
    return xxhash.xxh3_64_hexdigest(ascii(parts).encode())


class History:
    """Serves all the attempts at one trace."""

    def __init__(self, request: CompileRequest) -> None:
        self.answers: dict[Question, str] = {}
        self.is_outdated = False  # Whether this attempt learnt something that calls for another.
        self.is_settled = False  # Set once an attempt is accepted. Later ones only repeat it.
        self._request = request
        self._pc: int | None = None
        self._may_generalize = False
        self._premises = ""  # A digest of all that was assumed before this instruction.
        self._assumed: list[object] = []
        self._generalized: set[int] = set()  # By `pc`, as is the next.
        self._varying = {
            pc
            for (pc, text), answers in request.answers.items()
            if text.startswith(_ALL_ASSUMPTIONS) and len(answers) > 1
        }

    def begin_attempt(self) -> None:
        self.is_outdated, self._pc, self._premises = False, None, str(self._request.pc)

    def enter(self, pc: int | None, *, may_generalize: bool = False) -> None:
        """Go on to an instruction. None stands for the back end, whose guards are not tracked."""
        if self._pc is not None and self._assumed and not self.is_settled:
            varies = self._count_answers(_ALL_ASSUMPTIONS + self._premises, self._assumed) > 1
            if varies and self._pc not in self._varying:
                self._varying.add(self._pc)
                self.is_outdated |= self.isolates(self._pc)
            self.note_premise(self._assumed)
        self._pc, self._assumed, self._may_generalize = pc, [], may_generalize

    def note_premise(self, premise: object) -> None:
        """Later assumptions are compared only with those of traces that shared this premise."""
        self._premises = _digest(self._premises, premise)

    def note_assumption(self, assumption: object) -> None:
        if self._pc is not None:
            self._assumed.append(assumption)

    def isolates(self, pc: int) -> bool:
        """Whether an instruction gets a region of its own, so that plans do not multiply."""
        return self._request.generality >= Generality.ISOLATED and pc in self._varying

    def specializes(self, question: object, answer: object, reach: Reach) -> bool:
        """Whether to compile for this answer alone, where there is also code for every answer."""
        if self._pc is None or not self._may_generalize:
            return True
        varies = self._count_answers(_digest(question), answer) > 1
        generalizes = varies and self._request.generality >= Generality.GENERAL
        if generalizes and not (self._pc in self._generalized or self.is_settled):
            self._generalized.add(self._pc)
            self.is_outdated = True
        generalizes |= reach is Reach.INSTRUCTION and self._pc in self._generalized
        generalizes |= reach is Reach.REGION and bool(self._generalized)
        self.note_premise(generalizes or (answer,))
        return not generalizes

    def admits(self, question: object, value: object) -> bool:
        """Whether to compile for this value, where no code would serve another."""
        if self._pc is None:
            return True
        return self._count_answers(_digest("value", question), value) <= MAX_VALUES

    def _count_answers(self, text: str, answer: object) -> int:
        """Note an answer, unless it is None. Returns how many its question has had."""
        assert self._pc is not None
        question, known = (self._pc, text), self._request.answers.get((self._pc, text), ())
        if answer is None:
            return len(known)
        if not self.is_settled:
            self.answers[question] = _digest(answer)
        return len({_digest(answer), *known})

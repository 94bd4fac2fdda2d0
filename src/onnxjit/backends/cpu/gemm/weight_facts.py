"""Remembers what was learnt from weights, since each further plan of a session asks again."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from onnxjit.backends.cpu.template import LoweringContext
from onnxjit.ir import Tensor

T = TypeVar("T")


def weight_fact(study: Callable[[Tensor], T], weights: Tensor, context: LoweringContext) -> T:
    """`study(weights)`, computed once in a session.

    The answer lasts as long as its tensor, and so must not refer to it.
    """
    facts = context.weight_facts.setdefault(weights, {})
    if study not in facts:
        facts[study] = study(weights)
    answer: T = facts[study]
    return answer

"""Remembers what was learnt from weights, since each further plan of a model asks again."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import TypeVar
from weakref import WeakKeyDictionary

from onnxjit.ir import Tensor

T = TypeVar("T")


def remembered(study: Callable[[Tensor], T]) -> Callable[[Tensor], T]:
    """An answer lasts as long as its tensor, which it must not refer to."""
    answers: WeakKeyDictionary[Tensor, T] = WeakKeyDictionary()

    @wraps(study)
    def recall(weights: Tensor) -> T:
        if weights not in answers:
            answers[weights] = study(weights)
        return answers[weights]

    return recall

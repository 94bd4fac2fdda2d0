"""Random inputs that fit a model's declarations."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from onnxjit.base import dtypes
from onnxjit.base.errors import InvalidArgument
from onnxjit.base.signature import ValueType

__all__ = ["sample", "sample_shape"]


def sample_shape(declared: ValueType, sizes: Mapping[str, int]) -> list[int]:
    """Named dimensions take their `sizes`, and the other free ones are 1."""
    return [n if isinstance(n, int) else sizes.get(n or "", 1) for n in declared.shape or ()]


def sample(declared: ValueType, shape: Sequence[int], random: np.random.Generator) -> Any:
    """Floats are normally distributed. Integers are 0 or 1, which suit indices and masks alike."""
    if declared.kind == "optional":
        return None
    if declared.kind != "tensor" or declared.dtype is None:
        raise InvalidArgument(f"cannot make up a value of the type {declared}")
    if declared.dtype.is_float:
        return random.standard_normal(shape).astype(declared.dtype.numpy)
    values = random.integers(0, 2, shape)
    if declared.dtype is dtypes.STRING:
        values = values.astype(str)
    return values.astype(declared.dtype.numpy)

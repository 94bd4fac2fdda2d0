"""What the classical models share: their input, their attributes, and how scores become outputs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from onnxjit import ir
from onnxjit.base.dtypes import FLOAT32, FLOAT64, Array, DType
from onnxjit.base.errors import InvalidArgument, InvalidGraph
from onnxjit.ir import Tensor, dims

T = TypeVar("T")
Floats = Sequence[float]
Transform = Callable[[Tensor], Tensor]

ML = "ai.onnx.ml"


def choose(attribute: str, value: Any, choices: Mapping[Any, T]) -> T:
    if value not in choices:
        raise InvalidGraph(f"{attribute} is {value!r}, and must be one of {list(choices)}")
    return choices[value]


def one_of(**attributes: Sequence[Any] | Array | None) -> Array:
    """The one attribute that is given. Lists become int64, float32 or object arrays."""
    given = {name: value for name, value in attributes.items() if value is not None}
    given = {name: value for name, value in given.items() if len(value)} or given
    if len(given) != 1:
        raise InvalidGraph(f"exactly one of {', '.join(attributes)} must be given")
    [(name, value)] = given.items()
    if isinstance(value, np.ndarray):
        return value.ravel()
    kind = object if "string" in name else np.int64 if "int" in name else np.float32
    return np.array(value, kind)


def check_count(name: str, values: Sequence[Any] | Array, *allowed: int) -> None:
    if len(values) not in allowed:
        listed = " or ".join(map(str, sorted(set(allowed))))
        raise InvalidGraph(f"{name} has {len(values)} values, and must have {listed}")


def as_matrix(name: str, values: Sequence[float], rows: int) -> Array:
    if rows < 1 or not values or len(values) % rows:
        raise InvalidGraph(f"the {len(values)} values of {name} do not make {rows} equal rows")
    return np.array(values, np.float32).reshape(rows, -1)


def working_type(x: Tensor) -> DType:
    """Results are float32, but double inputs are worked on as they are."""
    return FLOAT64 if x.dtype is FLOAT64 else FLOAT32


def as_rows(x: Tensor, features: int | None = None) -> Tensor:
    """[rows, features], where a vector is one row."""
    if x.rank not in (1, 2):
        raise InvalidArgument(f"the input must be [features] or [rows, features], not {x}")
    x = x.unsqueeze(0) if x.rank == 1 else x
    if features is None:
        return x
    if not dims.same(x.shape[1], features):
        raise InvalidArgument(f"the model takes {features} features, and the input is {x}")
    return x.broadcast((x.shape[0], features))


def label_of_best(scores: Tensor, labels: Array) -> Tensor:
    return ir.take(ir.constant(labels), ir.arg_reduce(scores, 1), 0)


def both_classes(score: Tensor, *, is_probability: bool) -> Tensor:
    """Make two columns of a binary model's one, which speaks for the second class."""
    other = 1 - score if is_probability else -score
    return ir.where(ir.arange(2) < 1, other, score)


def _softmax_zero(scores: Tensor) -> Tensor:
    """A softmax in which a score of zero stays zero."""
    is_zero = abs(scores) <= 1e-7
    return ir.where(is_zero, 0, ir.softmax(ir.where(is_zero, -np.inf, scores), 1))


# Peter Acklam's rational approximations of the normal quantile, good to a relative 1.2e-9.
# Each is a numerator and a denominator, from the highest power down.
_CENTER = (
    (-39.69683028665376, 220.9460984245205, -275.9285104469687, 138.3577518672690,
     -30.66479806614716, 2.506628277459239),
    (-54.47609879822406, 161.5858368580409, -155.6989798598866, 66.80131188771972,
     -13.28068155288572, 1.0),
)  # fmt: skip
_TAIL = (
    (-0.007784894002430293, -0.3223964580411365, -2.400758277161838, -2.549732539343734,
     4.374664141464968, 2.938163982698783),
    (0.007784695709041462, 0.3224671290700398, 2.445134137142996, 3.754408661907416, 1.0),
)  # fmt: skip
_TAIL_END = 0.02425


def _rational(x: Tensor, polynomials: Iterable[Sequence[float]]) -> Tensor:
    values = []
    for first, *others in polynomials:
        values.append(ir.as_tensor(first, x.dtype))
        for coefficient in others:
            values[-1] = values[-1] * x + coefficient
    return values[0] / values[1]


def _probit(scores: Tensor) -> Tensor:
    p = scores.cast(FLOAT64)
    offset, rarer = p - 0.5, ir.minimum(p, 1 - p)
    tail = ir.where(ir.equal(rarer, 0), -np.inf, _rational(ir.sqrt(-2 * ir.log(rarer)), _TAIL))
    center = offset * _rational(offset * offset, _CENTER)
    return ir.where(rarer < _TAIL_END, ir.where(offset < 0, tail, -tail), center).cast(scores.dtype)


# In the order in which TreeEnsemble numbers them.
TRANSFORMS: dict[str, Transform] = {
    "NONE": lambda scores: scores,
    "SOFTMAX": lambda scores: ir.softmax(scores, 1),
    "LOGISTIC": ir.sigmoid,
    "SOFTMAX_ZERO": _softmax_zero,
    "PROBIT": _probit,
}


def output_transform(post_transform: str) -> Transform:
    """The function from raw scores to the float32 output."""
    transform = choose("post_transform", post_transform, TRANSFORMS)
    return lambda scores: transform(scores).cast(FLOAT32)

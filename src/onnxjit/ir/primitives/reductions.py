"""Primitives that combine the elements along some axes."""

from __future__ import annotations

import numpy as np

from onnxjit.base.dtypes import Array, DType
from onnxjit.base.errors import Unsupported
from onnxjit.ir.dims import Shape
from onnxjit.ir.primitives import elementwise
from onnxjit.ir.tensor import Axes, Primitive, Role, Tensor, node


def identity(combine: str, dtype: DType) -> int | float:
    """The result of reducing nothing."""
    return {"add": 0, "multiply": 1, "maximum": dtype.lowest, "minimum": dtype.highest}[combine]


def _evaluate_reduce(tensor: Tensor, x: Array) -> Array:
    combine = tensor.attrs["combine"]
    dtype = np.float64 if tensor.dtype.is_float else x.dtype
    start = identity(combine, tensor.dtype)
    return getattr(np, combine).reduce(x, tensor.attrs["axes"], dtype, initial=start)


def _expand_softmax(tensor: Tensor) -> Tensor:
    [x], axes = tensor.inputs, tensor.attrs["axes"]
    weights = elementwise.exp(x - x.max(axes, keepdims=True))
    return weights / weights.sum(axes, keepdims=True)


def _expand_log_softmax(tensor: Tensor) -> Tensor:
    [x], axes = tensor.inputs, tensor.attrs["axes"]
    shifted = x - x.max(axes, keepdims=True)
    return shifted - log_sum_exp(shifted, axes, keepdims=True)


def _expand_normalize(tensor: Tensor) -> Tensor:
    [x], axes = tensor.inputs, tensor.attrs["axes"]
    if tensor.attrs["center"]:
        x = x - x.mean(axes, keepdims=True)
    return x / elementwise.sqrt((x * x).mean(axes, keepdims=True) + tensor.attrs["epsilon"])


REDUCE = Primitive("reduce", Role.ANCHOR, _evaluate_reduce)
SOFTMAX = Primitive("softmax", Role.ANCHOR, expand=_expand_softmax)
LOG_SOFTMAX = Primitive("log_softmax", Role.ANCHOR, expand=_expand_log_softmax)
NORMALIZE = Primitive("normalize", Role.ANCHOR, expand=_expand_normalize)


def kept_shape(shape: Shape, axes: tuple[int, ...]) -> Shape:
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape))


def reduce(combine: str, x: Tensor, axes: Axes, keepdims: bool = False) -> Tensor:
    """Fold with "add", "multiply", "maximum" or "minimum", in any order."""
    axes = x.axes(axes)
    if not x.dtype.has_arithmetic:
        raise Unsupported(f"cannot reduce {x.dtype}")
    if not axes:
        return x
    shape = [size for axis, size in enumerate(x.shape) if axis not in axes]
    result = node(REDUCE, [x], x.dtype, shape, combine=combine, axes=axes)
    return result.reshape(kept_shape(x.shape, axes)) if keepdims else result


def _check_float(x: Tensor, op: Primitive) -> None:
    if not x.dtype.is_float:
        raise Unsupported(f"{op} is not defined on {x.dtype}")


def softmax(x: Tensor, axes: Axes) -> Tensor:
    """`exp(x) / sum(exp(x))` over all of `axes` together, for floats. It does not overflow."""
    _check_float(x, SOFTMAX)
    return node(SOFTMAX, [x], x.dtype, x.shape, axes=x.axes(axes))


def log_softmax(x: Tensor, axes: Axes) -> Tensor:
    _check_float(x, LOG_SOFTMAX)
    return node(LOG_SOFTMAX, [x], x.dtype, x.shape, axes=x.axes(axes))


def log_sum_exp(x: Tensor, axes: Axes, *, keepdims: bool = False) -> Tensor:
    """log(sum(exp(x))). Terms of exactly 1 are counted apart, so that tiny ones are not lost."""
    is_one = elementwise.equal(x, 0)
    ones = is_one.cast(x.dtype).sum(axes, keepdims=keepdims)
    rest = elementwise.where(is_one, 0, elementwise.exp(x)).sum(axes, keepdims=keepdims)
    return elementwise.where(ones > 0, elementwise.log1p(rest + (ones - 1)), elementwise.log(rest))


def normalize(x: Tensor, axes: Axes, epsilon: float, *, center: bool = True) -> Tensor:
    """Subtract the mean over `axes` if `center`, then divide by `sqrt(mean(x * x) + epsilon)`.

    This is layer normalisation without scale and bias, or without `center` RMS normalisation.
    """
    _check_float(x, NORMALIZE)
    return node(NORMALIZE, [x], x.dtype, x.shape, axes=x.axes(axes), epsilon=epsilon, center=center)

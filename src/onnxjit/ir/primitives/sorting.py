"""Primitives that find positions by comparing elements. Zeros of either sign are equal."""

from __future__ import annotations

import numpy as np

from onnxjit.base.dtypes import INT64, Array
from onnxjit.base.errors import InvalidArgument, Unsupported
from onnxjit.ir.dims import Dim, hint, product
from onnxjit.ir.primitives.reductions import kept_shape
from onnxjit.ir.primitives.views import can_supply
from onnxjit.ir.tensor import Primitive, Role, Tensor, node


def _evaluate_arg_reduce(tensor: Tensor, x: Array) -> Array:
    axis, find = tensor.attrs["axis"], np.argmax if tensor.attrs["largest"] else np.argmin
    if not x.size:
        return np.zeros((), np.int64)
    if tensor.attrs["last"]:
        return x.shape[axis] - 1 - find(np.flip(x, axis), axis)
    return find(x, axis)


def _evaluate_top_k(tensor: Tensor, x: Array) -> Array:
    axis = tensor.attrs["axis"]
    if tensor.attrs["largest"]:
        order = x.shape[axis] - 1 - np.flip(np.argsort(np.flip(x, axis), axis, stable=True), axis)
    else:
        order = np.argsort(x, axis, stable=True)
    return order.take(np.arange(hint(tensor.shape[axis])), axis)


ARG_REDUCE = Primitive("arg_reduce", Role.ANCHOR, _evaluate_arg_reduce)
TOP_K = Primitive("top_k", Role.ANCHOR, _evaluate_top_k)


def _check_ordered(x: Tensor) -> None:
    if not x.dtype.has_arithmetic:
        raise Unsupported(f"cannot order elements of {x.dtype}")


def arg_reduce(
    x: Tensor, axis: int, *, largest: bool = True, last: bool = False, keepdims: bool = False
) -> Tensor:
    """The int64 position of the `largest` or else the smallest element along `axis`.

    NaN beats every number. Of equal elements the first wins, or the `last`. `keepdims` leaves the
    axis with size 1. Raises `InvalidArgument` if there is no element to choose.
    """
    _check_ordered(x)
    axis = x.axis(axis)
    shape = x.shape[:axis] + x.shape[axis + 1 :]
    if not can_supply(x.shape[axis], product(shape)):
        raise InvalidArgument(f"cannot choose an element from the empty axis {axis} of {x}")
    result = node(ARG_REDUCE, [x], INT64, shape, axis=axis, largest=largest, last=last)
    return result.reshape(kept_shape(x.shape, (axis,))) if keepdims else result


def top_k(x: Tensor, count: Dim, axis: int, *, largest: bool = True) -> Tensor:
    """The int64 positions of the `count` most extreme elements along `axis`, in that order.

    Those are the `largest`, or else the smallest. NaN is larger than every number, and equal
    elements keep their order. Raises `InvalidArgument` if the axis is shorter than `count`.
    """
    _check_ordered(x)
    axis = x.axis(axis)
    if not 0 <= count <= x.shape[axis]:
        raise InvalidArgument(f"cannot choose {hint(count)} elements from axis {axis} of {x}")
    shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])
    return node(TOP_K, [x], INT64, shape, axis=axis, largest=largest)

"""Matrix products, convolution and attention."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnxjit.base.errors import Fail, InvalidGraph, Unsupported
from onnxjit.ir.dims import Dim, hint, product, same
from onnxjit.ir.primitives import elementwise, reductions, views
from onnxjit.ir.tensor import Primitive, Role, Tensor, node

# [..., M, K] times [..., K, N], with the same leading axes on both sides.
MATMUL = Primitive("matmul", Role.ANCHOR, lambda _, a, b: np.matmul(a, b), in_memory=(0, 1))


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """NumPy's `matmul`, in the type of the operands."""
    if a.dtype is not b.dtype or 0 in (a.rank, b.rank):
        raise InvalidGraph(f"cannot multiply {a} by {b}")
    if not a.dtype.has_arithmetic:
        raise Unsupported(f"cannot multiply matrices of {a.dtype}")
    k = b.shape[max(0, b.rank - 2)]
    if not same(a.shape[-1], k):
        raise Fail(
            f"cannot multiply {a} by {b}: {hint(a.shape[-1])} columns against {hint(k)} rows"
        )
    if b.rank == 1:
        return matmul(a, b.unsqueeze(1)).at(-1, 0)
    if a.rank == 1:
        return matmul(a.unsqueeze(0), b).at(-2, 0)
    batch = views.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    m, n = a.shape[-2], b.shape[-1]
    a = a.broadcast((*batch, m, k))
    if all(size == 1 for size in b.shape[:-2]):
        # One matrix on the right: every row on the left can share its tiles.
        a, b = a.reshape((product(batch) * m, k)), b.reshape((k, n))
    else:
        b = b.broadcast((*batch, k, n))
    return node(MATMUL, [a, b], a.dtype, (*a.shape[:-1], n)).reshape((*batch, m, n))


@dataclass(frozen=True)
class Window:
    """How a convolution moves over its spatial axes."""

    strides: tuple[int, ...]
    dilations: tuple[int, ...]


def pad_spatial(x: Tensor, pads: Sequence[tuple[Dim, Dim]]) -> Tensor:
    return views.pad(x, [(0, 0), *pads, (0, 0)])


def patches(padded: Tensor, kernel: Sequence[Dim], window: Window) -> Tensor:
    """[batch, *spatial, channels] as [batch, *positions, *kernel, channels]."""
    return views.windows(padded, 1, kernel, window.strides, window.dilations)


def convolve_by_matmul(padded: Tensor, weights: Tensor, window: Window) -> Tensor:
    """Convolve as one matmul per group, with a row for each position of the window."""
    *kernel, group_channels, features = weights.shape
    groups = padded.shape[-1] // group_channels
    windows = patches(padded, kernel, window)
    positions, taps = windows.shape[: len(kernel) + 1], product(kernel)
    m, k = product(positions), taps * group_channels
    left = windows.reshape((m, taps, groups, group_channels)).move_axis(2, 0)
    right = weights.reshape((k, groups, features // groups)).move_axis(1, 0)
    result = matmul(left.reshape((groups, m, k)), right)
    return result.move_axis(0, 1).reshape((*positions, features))


def _expand_convolution(tensor: Tensor) -> Tensor:
    x, weights = tensor.inputs
    return convolve_by_matmul(pad_spatial(x, tensor.attrs["pads"]), weights, tensor.attrs["window"])


# Channels come last: [batch, *spatial, channels] with [*kernel, channels per group, features].
CONVOLUTION = Primitive("convolution", Role.ANCHOR, expand=_expand_convolution, in_memory=(0, 1))


def convolution(
    x: Tensor,
    weights: Tensor,
    *,
    strides: Sequence[int],
    dilations: Sequence[int],
    pads: Sequence[tuple[Dim, Dim]],
    groups: int = 1,
) -> Tensor:
    """Convolve [batch, channels, *spatial] with [features, channels per group, *kernel].

    The result is [batch, features, *positions]. As in ONNX's Conv, the kernel is not flipped.
    `strides`, `dilations` and `pads` have an entry for each spatial axis; a pad is the number of
    zeros `(before, after)`.
    """
    if x.rank < 3 or weights.rank != x.rank or x.dtype is not weights.dtype:
        raise Fail(f"cannot convolve {x} with the weights {weights}")
    features, group_channels, *kernel = weights.shape
    if not len(kernel) == len(strides) == len(dilations) == len(pads):
        raise InvalidGraph(f"strides, dilations and pads must each cover {len(kernel)} axes")
    if min(*strides, *dilations, groups) < 1 or any(a < 0 or b < 0 for a, b in pads):
        raise InvalidGraph("strides, dilations and group must be positive, and pads not negative")
    if not (same(x.shape[1], group_channels * groups) and same(features % groups, 0)):
        raise Fail(f"the weights {weights} in {groups} groups do not fit the channels of {x}")
    x = x.broadcast((x.shape[0], group_channels * groups, *x.shape[2:])).move_axis(1, -1)
    weights = weights.permute((*range(2, x.rank), 1, 0))
    window, pads = Window(tuple(strides), tuple(dilations)), tuple(pads)
    shape = (*patches(pad_spatial(x, pads), kernel, window).shape[: x.rank - 1], features)
    result = node(CONVOLUTION, [x, weights], x.dtype, shape, window=window, pads=pads)
    return result.move_axis(-1, 1)


@dataclass(frozen=True)
class ScoreStep:
    """One element-wise operation on attention scores.

    An operand is the number of one of the attention's inputs, or None for the scores so far.
    """

    op: Primitive
    operands: tuple[int | None, ...]


def _expand_attention(tensor: Tensor) -> Tensor:
    query, key, value = tensor.inputs[:3]
    scores = query @ key.transposed
    for step in tensor.attrs["steps"]:
        operands = [scores if i is None else tensor.inputs[i] for i in step.operands]
        scores = node(step.op, operands, scores.dtype, scores.shape)
    weights = reductions.softmax(scores, -1)
    if tensor.attrs["drop_nan"]:
        weights = elementwise.where(elementwise.is_nan(weights), 0, weights)
    return weights @ value


# softmax(steps(query @ key.T)) @ value, over [..., queries, head_dim], [..., keys, head_dim] and
# [..., keys, value_dim]. Further inputs are the steps' operands, each [..., queries, keys].
# With `drop_nan`, weights that are NaN count as zero. Only a rewrite builds this node: operators
# spell attention out with `@` and `softmax`.
ATTENTION = Primitive("attention", Role.ANCHOR, expand=_expand_attention, in_memory=(0, 1, 2))

"""Computes a graph with NumPy: for constant folding, for strings, and to check compiled code."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Mapping, Sequence
from typing import Any

import numpy as np

from onnxjit.base.dtypes import Array
from onnxjit.ir.dims import Expression, Symbol, hint, substitute
from onnxjit.ir.primitives import leaves, loops, views
from onnxjit.ir.tensor import Tensor, node, topological


def evaluate(
    roots: Sequence[Tensor],
    known: Mapping[Tensor, Any] | None = None,
    sizes: Mapping[Symbol, int] | None = None,
) -> list[Array]:
    """Compute `roots` from the `known` values. A symbol has its value in `sizes`, or else its hint.

    The results may be views of the known arrays and of constants.
    """
    known = known or {}
    if sizes:
        sized = _with_sizes(roots, known, sizes)
        known = {sized[x]: value for x, value in known.items() if x in sized}
        roots = [sized[root] for root in roots]

    def is_given(tensor: Tensor) -> bool:
        return tensor in known or tensor.op is loops.LOOP

    order = topological(roots, is_given)
    readers = Counter([*roots, *(x for t in order if not is_given(t) for x in t.inputs)])
    values: dict[Tensor, Any] = {}
    for tensor in order:
        if is_given(tensor):
            values[tensor] = known[tensor] if tensor in known else _run_loop(tensor, known)
            continue
        values[tensor] = evaluate_node(tensor, [values[x] for x in tensor.inputs], known)
        for x in tensor.inputs:
            readers[x] -= 1
            if not readers[x]:
                del values[x]
    return [values[root] for root in roots]


def _with_sizes(
    roots: Sequence[Tensor], known: Container[Tensor], sizes: Mapping[Symbol, int]
) -> dict[Tensor, Tensor]:
    """A copy of each node with numbers for its symbols. Placeholders stand for the `known`."""

    def substituted(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(substituted, value))
        return substitute(value, sizes) if isinstance(value, Expression) else value

    sized: dict[Tensor, Tensor] = {}
    for x in topological(roots, known.__contains__):
        shape = substituted(x.shape)
        if x in known:
            sized[x] = leaves.placeholder(x.dtype, shape, object())
        else:
            attrs = {name: substituted(value) for name, value in x.attrs.items()}
            sized[x] = node(x.op, [sized[y] for y in x.inputs], x.dtype, shape, **attrs)
    return sized


def evaluate_node(
    tensor: Tensor, inputs: Sequence[Any], known: Mapping[Tensor, Any] | None = None
) -> Array:
    if tensor.op is loops.RESULT:
        return inputs[0][tensor.attrs["position"]]
    if tensor.op.evaluate is None:
        assert tensor.op.expand is not None, f"{tensor.op} has no value"
        # An expansion may read past an input, since a view of a view merges with it.
        known = {**(known or {}), **dict(zip(tensor.inputs, inputs, strict=True))}
        return evaluate([tensor.op.expand(tensor)], known)[0]
    with np.errstate(all="ignore"):
        result = np.asarray(tensor.op.evaluate(tensor, *inputs))
        result = result.astype(tensor.dtype.numpy, copy=False)
    shape = views.hints(tensor.shape)
    return result if result.shape == shape else np.broadcast_to(result, shape)


def _run_loop(tensor: Tensor, known: Mapping[Tensor, Any]) -> list[Array]:
    parts, attrs = loops.LoopParts.of(tensor), tensor.attrs
    body = [*parts.following, *parts.stacked]
    variables = [
        x for x in topological(body) if x.op is loops.CARRIED and x.attrs["tag"] is attrs["tag"]
    ]
    state, trips = evaluate(parts.initial, known), hint(attrs["trips"])
    stacks = [np.empty((trips, *views.hints(x.shape)), x.dtype.numpy) for x in parts.stacked]
    for number in range(trips):
        if attrs["while_state"] is not None and not state[attrs["while_state"]]:
            break
        given: dict[int | None, Array] = dict(enumerate(state))
        given[None] = np.array(number, np.int64)
        results = evaluate(body, {**known, **{x: given[x.attrs["position"]] for x in variables}})
        state = results[: len(state)]
        for stack, result in zip(stacks, results[len(state) :], strict=True):
            stack[number] = result
    return [*state, *stacks]

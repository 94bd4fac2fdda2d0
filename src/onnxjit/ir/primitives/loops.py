"""Loops whose state keeps its shape, so that they run inside one native call.

A body is part of the ordinary graph. Its variables are `carried` leaves; whatever depends on them
runs in each iteration, and everything else is computed once, before the loop.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field

from onnxjit.base.dtypes import INT64
from onnxjit.ir.dims import Dim, Expression, Symbol, same
from onnxjit.ir.tensor import Primitive, Role, Tensor, node, topological

# The state with the number `position`, or the iteration's number if that is None.
CARRIED = Primitive("carried", Role.LEAF)
# Its inputs are the fields of `LoopParts` in order. It has no value; `result` nodes read it.
LOOP = Primitive("loop", Role.STORED)
RESULT = Primitive("result", Role.STORED)


class StateChangesShape(Exception):
    """The body does not keep the types and shapes of its state."""


class LoopTag:
    """Ties a loop to its variables. An inner loop has a higher number than those around it."""

    _numbers = itertools.count()

    def __init__(self, *, is_independent: bool = False) -> None:
        self.number = next(self._numbers)
        self.counter = Counter(self)
        self.is_independent = is_independent  # Whether iterations may run at the same time.

    def __repr__(self) -> str:
        return "loop"


class Counter(Symbol):
    """The number of an iteration. A node whose attributes mention it belongs to the loop."""

    def __init__(self, tag: LoopTag) -> None:
        super().__init__("iteration")
        self.tag = tag


def counted_by(tensor: Tensor) -> set[LoopTag]:
    entries = (
        (*tensor.attrs.get("source", ()), tensor.attrs.get("value"))
        if tensor.op.role is not Role.LEAF
        else ()
    )
    found = (s for entry in entries if isinstance(entry, Expression) for s in entry.symbols)
    return {symbol.tag for symbol in found if isinstance(symbol, Counter)}


@dataclass
class Iteration:
    """What the body of a `loop` returns for one iteration, and `loop` itself for all of them."""

    state: Sequence[Tensor]
    """The state for the next iteration, or the final state."""
    stacked: Sequence[Tensor] = field(default_factory=list)
    """One iteration's values, or those of all iterations along a new first axis."""


@dataclass(frozen=True)
class LoopParts:
    initial: Sequence[Tensor]
    following: Sequence[Tensor]
    stacked: Sequence[Tensor]

    @staticmethod
    def of(tensor: Tensor) -> LoopParts:
        count, inputs = tensor.attrs["states"], tensor.inputs
        return LoopParts(inputs[:count], inputs[count : 2 * count], inputs[2 * count :])


def loop(
    trips: Dim,
    initial: Sequence[Tensor],
    body: Callable[[Tensor, Sequence[Tensor]], Iteration],
    *,
    while_state: int | None = None,
) -> Iteration:
    """Run `body(iteration number, state)` up to `trips` times; return the state and the stacks.

    `body` is called once, to build the graph. The number is an int64 scalar that counts from 0. The
    state starts as `initial`, and must keep its types and shapes.

    If `while_state` is given, that state is a bool scalar which is tested before each iteration,
    and nothing may be stacked. Read a sequence with `take(sequence, iteration number, axis)`.
    """
    tag = LoopTag()
    number = node(CARRIED, (), INT64, (), tag=tag, position=None)
    state = [
        node(CARRIED, (), x.dtype, x.shape, tag=tag, position=i) for i, x in enumerate(initial)
    ]
    iteration = body(number, state)
    assert while_state is None or not iteration.stacked
    for old, new in zip(state, iteration.state, strict=True):
        alike = old.dtype is new.dtype and old.rank == new.rank
        if not (alike and all(map(same, old.shape, new.shape))):
            raise StateChangesShape(f"{old} becomes {new}")
    following = [x.broadcast(old.shape) for old, x in zip(state, iteration.state, strict=True)]
    return _close(tag, trips, LoopParts(initial, following, iteration.stacked), while_state)


def stack_iterations(tag: LoopTag, trips: Dim, values: Sequence[Tensor]) -> Sequence[Tensor]:
    """A loop without state, around values that are built on views at `tag.counter`."""
    return _close(tag, trips, LoopParts((), (), values), None).stacked


def _close(tag: LoopTag, trips: Dim, parts: LoopParts, while_state: int | None) -> Iteration:
    state = parts.initial
    attrs = {"tag": tag, "trips": trips, "states": len(state), "while_state": while_state}
    whole = node(LOOP, [*state, *parts.following, *parts.stacked], INT64, (0,), **attrs)
    outputs = [(x.dtype, x.shape) for x in state]
    outputs += [(x.dtype, (trips, *x.shape)) for x in parts.stacked]
    results = [node(RESULT, [whole], *output, position=i) for i, output in enumerate(outputs)]
    return Iteration(results[: len(state)], results[len(state) :])


def invariant_checks(
    made: Iteration, variables: Sequence[Tensor], given: Container[Tensor]
) -> list[Tensor]:
    """The checks in a body that do not change with its `variables`, and so precede the loop.

    `given` holds what the body reads from outside.
    """
    varying, checks = set(variables), []
    for tensor in topological([*made.state, *made.stacked], given.__contains__):
        if not varying.isdisjoint(tensor.inputs):
            varying.add(tensor)
        elif "check" in tensor.attrs and tensor not in given:
            checks.append(tensor)
    return checks

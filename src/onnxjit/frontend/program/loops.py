"""The instructions that loops are made of, beside their bodies."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxjit import ir
from onnxjit.base import dtypes
from onnxjit.base.dtypes import INT64, Array
from onnxjit.base.errors import Fail, InvalidArgument, InvalidGraph
from onnxjit.base.signature import ValueType
from onnxjit.frontend.load.schemas import TypeName
from onnxjit.frontend.ops.tensor.containers import check_alike
from onnxjit.frontend.ops.tensor.generators import zero_of
from onnxjit.ir import Tensor, dims
from onnxjit.runtime.values import Ready, single

# More trips than any run lives to see.
ENDLESS = 1 << 60

_BOOLS = np.array(False), np.array(True)
_COUNTER = INT64.numpy

# A loop that runs in Python has these variables: whether it goes on, the number of its iteration,
# its stacks (a list for each scan output) and its state.


def begin(stacks: int, trips: Array, condition: Array, *state: Any) -> tuple[Any, ...]:
    return _variables(trips, condition, 0, tuple([] for _ in range(stacks)), state)


def advance(
    trips: Array, condition: Array, number: Array, stacks: Sequence[list[Any]], *values: Any
) -> tuple[Any, ...]:
    """`values` are the next element of each stack, and then the next state."""
    for stack, value in zip(stacks, values, strict=False):
        stack.append(value)
    return _variables(trips, condition, number.item() + 1, stacks, values[len(stacks) :])


def _variables(
    trips: Array, condition: Array, number: int, stacks: Any, state: Sequence[Any]
) -> tuple[Any, ...]:
    running = bool(single(condition, "the condition")) and number < single(trips, "the trip count")
    # These are never outputs of the model, and what came from a slot is in native form.
    return Ready((_BOOLS[running], np.array(number, _COUNTER), stacks, *state))


def finish(
    types: Sequence[tuple[ValueType, TypeName]], stacks: Sequence[list[Any]], *state: Any
) -> tuple[Any, ...]:
    """`types` are those declared and inferred for each stack. Further stacks stay lists."""
    pairs = zip(stacks, types, strict=False)
    tensors = [_stack(stack) if stack else _empty_stack(*each) for stack, each in pairs]
    return *state, *tensors, *stacks[len(types) :]


def extended(sequence: Any, added: Array | list[Any]) -> list[list[Array]]:
    """A sequence, followed by what a loop has listed or stacked."""
    if not isinstance(sequence, Sequence):
        raise InvalidGraph("the body inserts into a state that is not a sequence")
    if isinstance(added, np.ndarray):
        added = [added[number, ...] for number in range(len(added))]
    elif not all(isinstance(element, np.ndarray) for element in added):
        raise InvalidGraph("the body inserts something other than a tensor into a sequence")
    joined = [*sequence, *added]
    check_alike(joined)
    return [joined]


def _stack(elements: Sequence[Any]) -> Array:
    for number, element in enumerate(elements):
        if not isinstance(element, np.ndarray):
            raise Fail(f"a scan output must be a tensor, not a {type(element).__name__}")
        if element.shape != elements[0].shape:
            raise Fail(
                f"a scan output has the shape {list(elements[0].shape)} at first, "
                f"and {list(element.shape)} in iteration {number}"
            )
    return np.stack(elements)


def _empty_stack(declared: ValueType, inferred: TypeName) -> Array:
    dtype = next((d for d in dtypes.ALL if inferred == d.tensor_type), declared.dtype)
    if dtype is None:
        raise Fail("the loop makes no iteration, and the type of a scan output is not declared")
    sizes = [size if isinstance(size, int) else 0 for size in declared.shape or ()]
    return np.empty([0, *sizes], dtype.numpy)


# SequenceMap


def count_elements(first: Sequence[Any], *others: Any) -> list[Array]:
    lengths = [len(each) for each in (first, *others) if not isinstance(each, np.ndarray)]
    if len(set(lengths)) > 1:
        raise InvalidArgument(f"the sequences differ in length: {lengths}")
    return [np.array(len(first), np.int64)]


def elements(number: Array, *inputs: Any) -> list[Any]:
    return [x if isinstance(x, np.ndarray) else x[number.item()] for x in inputs]


# Scan


def common_length(axes: Sequence[int], *inputs: Tensor) -> Tensor:
    lengths = [x.shape[x.axis(axis)] for x, axis in zip(inputs, axes, strict=True)]
    if not all(dims.same(length, lengths[0]) for length in lengths):
        raise Fail(f"the scanned axes differ in length: {[dims.hint(each) for each in lengths]}")
    return ir.as_tensor(lengths[0], INT64)


def element(axis: int, backward: int, x: Tensor, number: Tensor) -> Tensor:
    axis = x.axis(axis)
    if x.shape[axis] < 1:
        # Nothing runs, but the trace still finds the shapes of the empty results.
        return zero_of(x.dtype).broadcast(x.shape[:axis] + x.shape[axis + 1 :])
    return ir.take(x, x.shape[axis] - 1 - number if backward else number, axis)


def arrange(axis: int, backward: int, stack: Tensor) -> Tensor:
    if backward:
        last = stack.shape[0] - 1
        stack = ir.reindex(stack, stack.shape, lambda first, *rest: (last - first, *rest))
    return stack.move_axis(0, axis)


def shortened(x: Tensor, length: Tensor) -> Tensor:
    size = length.dim()
    if not 0 <= size <= x.shape[0]:
        raise InvalidArgument(f"the sequence length {dims.hint(size)} does not fit {x}")
    return x.slice(0, 0, size)


def padded(x: Tensor, length: Tensor) -> Tensor:
    widths = [(0, length.dim() - x.shape[0]), *[(0, 0)] * (x.rank - 1)]
    return ir.pad(x, widths, zero_of(x.dtype))

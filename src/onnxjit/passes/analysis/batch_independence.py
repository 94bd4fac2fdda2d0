"""Follows the batch axis through a graph, to prove that its samples do not influence each other.

The number of samples is a symbol. A tensor has either no size that mentions it, or one: a multiple
of it, along the batch axis. Position `i` on that axis belongs to sample `i // group % samples`,
where `group` counts the positions of a sample that lie together. The invariant is that each element
is a function of its own sample of the inputs, and that the function depends neither on the sample's
number nor on the number of samples. A tensor that is the same in every sample has a group of None,
which fits any other.

A primitive without a rule is followed through its expansion, and refused if it has none.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from onnxjit.ir import dims
from onnxjit.ir.dims import Dim, Expression, Symbol
from onnxjit.ir.primitives import (
    leaves,
    linalg,
    loops,
    quantized,
    reductions,
    sorting,
    trees,
    views,
)
from onnxjit.ir.primitives.scans import SCAN
from onnxjit.ir.primitives.scatters import SCATTER
from onnxjit.ir.tensor import Primitive, Role, Tensor, topological

# Given an axis of a node, the axis of each input that is read at the same position, or None for an
# input that is read alike at every position. Inputs that are left out count as None.
AxisRule = Callable[[Tensor, int], Sequence[int | None]]


class SamplesInteract(Exception):
    """The proof fails. The message is a predicate whose subject is the node that made `tensor`."""

    tensor: Tensor


def _mixes() -> SamplesInteract:
    return SamplesInteract("combines or moves values along the batch axis")


def _same_position(tensor: Tensor, axis: int) -> list[int]:
    return [axis] * len(tensor.inputs)


def _working_axes(tensor: Tensor) -> tuple[int, ...]:
    return tensor.attrs["axes"] if "axes" in tensor.attrs else (tensor.attrs["axis"],)


def _along_other_axes(tensor: Tensor, axis: int) -> list[int]:
    if axis in _working_axes(tensor):
        raise _mixes()
    return _same_position(tensor, axis)


def _dropping_axes(tensor: Tensor, axis: int) -> list[int]:
    kept = [each for each in range(tensor.inputs[0].rank) if each not in _working_axes(tensor)]
    return [kept[axis]]


def _matmul(tensor: Tensor, axis: int) -> list[int | None]:
    return [None if axis == tensor.rank - 1 else axis, None if axis == tensor.rank - 2 else axis]


def _first_axis_of_first_input(tensor: Tensor, axis: int) -> list[int]:
    if axis != 0:
        raise _mixes()
    return [0]


def _entry_for(entries: Sequence[Dim | None], axis: int) -> int | None:
    """Which entry of an index is the position along `axis`. No other may depend on that."""
    position = leaves.AXES[axis]
    found = [n for n, entry in enumerate(entries) if _mentions(entry, position)]
    if found and [entries[n] for n in found] != [position.dim]:
        raise _mixes()
    return found[0] if found else None


def _reindex(tensor: Tensor, axis: int) -> list[int | None]:
    return [_entry_for(tensor.attrs["source"], axis), *_same_position(tensor, axis)[1:]]


def _scatter(tensor: Tensor, axis: int) -> list[int]:
    target = tensor.attrs["target"]
    for own in range(tensor.inputs[1].rank):
        if target[axis] == leaves.AXES[own].dim and _entry_for(target, own) == axis:
            return [axis, *_same_position(tensor, own)[1:]]
    raise _mixes()


def _index(tensor: Tensor, axis: int) -> list[int]:
    if _mentions(tensor.attrs["value"], leaves.AXES[axis]):
        raise _uses_sample_number()
    return []


def _uses_sample_number() -> SamplesInteract:
    return SamplesInteract("gives values that depend on a sample's place in the batch")


_RULES: dict[Primitive, AxisRule] = {
    leaves.INDEX: _index,
    views.VIEW: _reindex,
    views.GATHER: _reindex,
    views.PAD: _same_position,
    views.STORE: _same_position,
    views.CONCAT: _along_other_axes,
    SCAN: _along_other_axes,
    SCATTER: _scatter,
    sorting.TOP_K: _along_other_axes,
    sorting.ARG_REDUCE: _dropping_axes,
    reductions.REDUCE: _dropping_axes,
    reductions.SOFTMAX: _along_other_axes,
    reductions.NORMALIZE: _along_other_axes,
    linalg.MATMUL: _matmul,
    linalg.CONVOLUTION: _first_axis_of_first_input,
    quantized.INTEGER_CONVOLUTION: _first_axis_of_first_input,
    trees.FOREST: _first_axis_of_first_input,
}


def input_axes(tensor: Tensor, axis: int) -> list[int | None] | None:
    """What an `AxisRule` gives, for every input; or None if positions along `axis` may interact."""
    rule = _rule_of(tensor.op)
    try:
        found = [*rule(tensor, axis), *[None] * len(tensor.inputs)] if rule else None
    except SamplesInteract:
        return None
    return found and found[: len(tensor.inputs)]


def _rule_of(op: Primitive) -> AxisRule | None:
    return _RULES.get(op, _same_position if op.role is Role.SCALAR else None)


def _mentions(value: Any, symbol: Symbol) -> bool:
    if isinstance(value, tuple):
        return any(_mentions(each, symbol) for each in value)
    return isinstance(value, Expression) and symbol in value.symbols


def _divide_exactly(dividend: Dim, divisor: Dim) -> Dim | None:
    quotient = dividend // divisor
    return quotient if quotient * divisor == dividend else None


def _common_group(groups: Iterable[Dim | None]) -> Dim | None:
    distinct = set(groups) - {None}
    if len(distinct) > 1:
        raise _mixes()
    return distinct.pop() if distinct else None


class IndependenceProof:
    def __init__(self, samples: Symbol) -> None:
        self._samples = samples
        self._groups: dict[Tensor, Dim | None] = {}

    def follow(self, roots: Iterable[Tensor]) -> None:
        """Raises `SamplesInteract` unless the invariant holds for all that is under `roots`."""
        for tensor in topological(roots, self._groups.__contains__):
            if tensor not in self._groups:
                try:
                    self._groups[tensor] = self._group_of(tensor)
                except SamplesInteract as failure:
                    failure.tensor = tensor  # The outermost, if this is part of an expansion.
                    raise

    def _batch_axis(self, tensor: Tensor) -> int | None:
        axes = [axis for axis, size in enumerate(tensor.shape) if _mentions(size, self._samples)]
        if len(axes) > 1:
            raise SamplesInteract("pairs samples with each other")
        return axes[0] if axes else None

    def _sample_size(self, tensor: Tensor, axis: int) -> Dim:
        """How many positions along the batch axis each sample has."""
        size = dims.coefficient(tensor.shape[axis], self._samples)
        if size is None or size * self._samples.dim != tensor.shape[axis]:
            raise _mixes()
        return size

    def _group_of(self, tensor: Tensor) -> Dim | None:
        op, axis = tensor.op, self._batch_axis(tensor)
        if _mentions(tuple(tensor.attrs.values()), self._samples):
            raise SamplesInteract("gives values that depend on the number of samples")
        if op is loops.LOOP:
            self._check_loop(tensor)
            return None
        if axis is None:
            if any(self._batch_axis(x) is not None for x in tensor.inputs):
                raise _mixes()
            return None
        sample_size = self._sample_size(tensor, axis)
        if op is leaves.INPUT or op is loops.CARRIED:
            return sample_size
        if op is loops.RESULT:
            parts = loops.LoopParts.of(tensor.inputs[0])
            stack = tensor.attrs["position"] - len(parts.initial)
            return sample_size if stack < 0 else self._groups[parts.stacked[stack]]
        if op is views.RESHAPE:
            return self._group_of_reshape(tensor, axis)
        if rule := _rule_of(op):
            self._check_inputs(tensor, axis, rule(tensor, axis))
            return _common_group(self._groups[x] for x in tensor.inputs)
        if op.expand is None:
            raise SamplesInteract(f"uses {op}, which the proof does not cover")
        expanded = op.expand(tensor)
        self.follow([expanded])
        return self._groups[expanded]

    def _check_inputs(self, tensor: Tensor, axis: int, expected: Sequence[int | None]) -> None:
        for number, x in enumerate(tensor.inputs):
            read, own = expected[number] if number < len(expected) else None, self._batch_axis(x)
            if own is None and read is not None:
                raise _uses_sample_number()
            if own != read or (own is not None and x.shape[own] != tensor.shape[axis]):
                raise _mixes()

    def _group_of_reshape(self, tensor: Tensor, axis: int) -> Dim | None:
        [x] = tensor.inputs
        own = self._batch_axis(x)
        if own is None:
            raise _uses_sample_number()
        known, sample_size = self._groups[x], self._sample_size(tensor, axis)
        # In row-major order, the sample's number changes after as many elements as before.
        for group in [self._sample_size(x, own), 1] if known is None else [known]:
            stride = group * dims.product(x.shape[own + 1 :])
            new = _divide_exactly(stride, dims.product(tensor.shape[axis + 1 :]))
            if new is not None and _divide_exactly(sample_size, new) is not None:
                return new
        raise _mixes()

    def _check_loop(self, tensor: Tensor) -> None:
        """Complete the induction: the body was followed on an assumption about its state."""
        parts = loops.LoopParts.of(tensor)
        for initial, following in zip(parts.initial, parts.following, strict=True):
            if (axis := self._batch_axis(initial)) is not None:
                assumed = self._sample_size(initial, axis)
                _common_group([assumed, self._groups[initial], self._groups[following]])

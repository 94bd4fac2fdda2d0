"""Runs the layers whose activations outweigh their weights on one sample at a time.

The activations then stay in the cache, and threads that take different samples never meet. Later
layers, whose weights are the larger part, still see the whole batch.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby
from typing import Protocol

from onnxjit.ir import Tensor, dims
from onnxjit.ir.dims import Dim
from onnxjit.ir.origins import Origins
from onnxjit.ir.primitives import linalg, loops, quantized, views
from onnxjit.ir.tensor import Role, topological
from onnxjit.passes.analysis.batch_independence import input_axes
from onnxjit.passes.analysis.size_estimates import likely_size
from onnxjit.passes.dump import Dump
from onnxjit.passes.rewrite.engine import rebuild
from onnxjit.passes.schedule.layout import Layouts

_CONVOLUTIONS = (linalg.CONVOLUTION, quantized.INTEGER_CONVOLUTION)
# A loop around fewer convolutions hands nothing on through the cache.
_MIN_CONVOLUTIONS = 2


class TilingLimits(Protocol):
    """What the processor's caches allow."""

    @property
    def min_tiled_sample_bytes(self) -> int:
        """A whole batch of smaller samples fits in the cache."""

    @property
    def max_light_weight_bytes(self) -> int:
        """Weights up to this size are cheap to read again for each sample."""


def tile_by_sample(
    roots: Sequence[Tensor], layouts: Layouts, dump: Dump, limits: TilingLimits
) -> list[Tensor]:
    order = topological(roots, lambda x: x.foldable)
    batches = (x.shape[0] for x in order if _starts_loop(x, limits))
    batch = next(batches, None)
    if batch is None:
        return list(roots)
    groups = _Groups(order, batch, limits)
    read_whole = groups.read_whole(roots)
    done: dict[Tensor, Tensor] = {}
    number = groups.numbers.__getitem__
    for group, nodes in groupby(sorted(order, key=number), number):
        members = list(nodes)
        if group in groups.looped:
            wanted = [x for x in members if x in read_whole and x.op.role is not Role.VIEW]
            stacks = _SampleLoop(groups, group, done, dump.origins).build(wanted, layouts)
            for tensor, stack in zip(wanted, stacks, strict=True):
                done[tensor] = stack
                dump.origins.replace(tensor, stack)
            dump.note_rewrite("tile_by_sample", members[0])
        for tensor in members:
            if tensor in read_whole and tensor not in done:
                inputs = tensor.inputs if tensor.foldable else [done[x] for x in tensor.inputs]
                done[tensor] = rebuild(tensor, inputs)
                dump.origins.replace(tensor, done[tensor])
    return [done[root] for root in roots]


def _sample_bytes(tensor: Tensor) -> int:
    """What a convolution reads and writes for each sample."""
    return sum(likely_size(x.shape[1:]) * x.dtype.itemsize for x in (tensor.inputs[0], tensor))


def _is_heavy(tensor: Tensor, batch: Dim, limits: TilingLimits) -> bool:
    """Whether the weights of a matmul or convolution are worth sharing among the samples."""
    if tensor.op not in (*_CONVOLUTIONS, linalg.MATMUL):
        return False
    x, weights = tensor.inputs[0], views.base(tensor.inputs[1])
    moved = sum(likely_size([size for size in y.shape if size != batch]) for y in (x, tensor))
    weight_bytes = likely_size(weights.shape) * weights.dtype.itemsize
    return weight_bytes > max(limits.max_light_weight_bytes, moved * tensor.dtype.itemsize)


def _starts_loop(tensor: Tensor, limits: TilingLimits) -> bool:
    return (
        tensor.op in _CONVOLUTIONS
        and not tensor.foldable
        and tensor.shape[0] not in (0, 1)
        and _sample_bytes(tensor) >= limits.min_tiled_sample_bytes
    )


def _is_per_sample(group: int) -> bool:
    return group % 2 == 1


class _Groups:
    """Puts the nodes in numbered groups, so that none comes before its inputs.

    Groups alternate: even ones see the whole batch, and odd ones can run sample by sample.
    """

    def __init__(self, order: list[Tensor], batch: Dim, limits: TilingLimits) -> None:
        self.order, self.batch, self.limits = order, batch, limits
        self.numbers: dict[Tensor, int] = {}
        self.axes: dict[Tensor, int] = {}  # Where the samples lie, in the nodes of odd groups.
        self.cheap: set[Tensor] = set()  # Element-wise functions of the region's inputs.
        repeated: set[Tensor] = set()  # What the model's own loops compute.
        convolutions: dict[int, int] = defaultdict(int)
        for tensor in order:
            inputs = () if tensor.foldable else tensor.inputs
            group, axis = max((self.numbers[x] for x in inputs), default=0), None
            if tensor.op is loops.CARRIED or not repeated.isdisjoint(inputs):
                repeated.add(tensor)
            elif _is_per_sample(group) or _starts_loop(tensor, limits):
                axis = self._find_axis(tensor, group)
            elif not inputs or (
                tensor.op.role in (Role.SCALAR, Role.VIEW) and self.cheap.issuperset(inputs)
            ):
                self.cheap.add(tensor)
            if _is_per_sample(group) != (axis is not None):
                group += 1
            self.numbers[tensor] = group
            if axis is not None:
                self.axes[tensor] = axis
                convolutions[group] += tensor.op in _CONVOLUTIONS
        self.looped = {n for n, count in convolutions.items() if count >= _MIN_CONVOLUTIONS}

    def _find_axis(self, tensor: Tensor, group: int) -> int | None:
        """The axis along which `tensor` has the samples, as its inputs in `group` have them."""
        if _is_heavy(tensor, self.batch, self.limits):
            return None
        for axis in range(tensor.rank):
            found = self.input_axes(tensor, axis)
            if found is not None and all(
                self.axes[x] == read
                for x, read in zip(tensor.inputs, found, strict=True)
                if _is_per_sample(group) and self.numbers[x] == group
            ):
                return axis
        return None

    def input_axes(self, tensor: Tensor, axis: int) -> list[int | None] | None:
        """Where each input has the samples, if `axis` holds them one after another."""
        size = tensor.shape[axis]
        if size == 0 or size // self.batch * self.batch != size:
            return None
        if tensor.op is views.RESHAPE:
            [x] = tensor.inputs
            own = next((a for a, length in enumerate(x.shape) if length != 1), 0)
            leads = dims.product(tensor.shape[:axis]) == 1
            return [own] if leads and x.shape[own] % self.batch == 0 else None
        found = input_axes(tensor, axis)
        pairs = zip(tensor.inputs, found or (), strict=False)
        return found if all(read is None or x.shape[read] == size for x, read in pairs) else None

    def read_whole(self, roots: Sequence[Tensor]) -> set[Tensor]:
        """The nodes that must exist for the whole batch. Views are made again where needed."""
        whole = set(roots)
        for tensor in reversed(self.order):
            group = self.numbers[tensor]
            is_outside = group not in self.looped or (
                tensor in whole and tensor.op.role is Role.VIEW
            )
            inputs = () if tensor.foldable else tensor.inputs
            whole.update(x for x in inputs if is_outside or self.numbers[x] != group)
        return whole


class _SampleLoop:
    """Rebuilds one group for a single sample, inside a loop over the batch."""

    def __init__(
        self, groups: _Groups, group: int, done: dict[Tensor, Tensor], origins: Origins
    ) -> None:
        self.groups, self.group, self.done, self.origins = groups, group, done, origins
        self.tag = loops.LoopTag(is_independent=True)
        self.samples: dict[tuple[Tensor, int], Tensor] = {}

    def build(self, wanted: list[Tensor], layouts: Layouts) -> list[Tensor]:
        groups = self.groups
        for tensor in groups.order:
            if groups.numbers[tensor] == self.group:
                self._sample(tensor, groups.axes[tensor])
        # Each result keeps its order in memory, with the samples outermost.
        orders = [sorted(layouts.order(x), key=lambda a: a != groups.axes[x]) for x in wanted]
        pieces = [self._sample(x, o[0]).permute(o) for x, o in zip(wanted, orders, strict=True)]
        stacks = loops.stack_iterations(self.tag, groups.batch, pieces)
        return [
            stack.reshape([x.shape[a] for a in order]).permute([*map(order.index, range(x.rank))])
            for x, order, stack in zip(wanted, orders, stacks, strict=True)
        ]

    def _sample(self, tensor: Tensor, axis: int) -> Tensor:
        if (tensor, axis) not in self.samples:
            # Cheap nodes may form a long chain, which must not become a deep recursion.
            pending = [(tensor, axis)]
            while pending:
                missing = self._narrow(*pending[-1])
                pending += missing
                if not missing:
                    pending.pop()
        return self.samples[tensor, axis]

    def _narrow(self, tensor: Tensor, axis: int) -> list[tuple[Tensor, int]]:
        """Make one sample of `tensor`, or else list the samples that it waits for."""
        groups, length = self.groups, tensor.shape[axis] // self.groups.batch
        shape = (*tensor.shape[:axis], length, *tensor.shape[axis + 1 :])
        is_own = groups.numbers[tensor] == self.group
        is_made_here = is_own or (tensor in groups.cheap and tensor.inputs and not tensor.foldable)
        found = groups.input_axes(tensor, axis) if is_made_here else None
        if found is None:
            start = self.tag.counter.dim * length
            sample = views.reindex(
                self.done[tensor], shape, lambda *i: (*i[:axis], start + i[axis], *i[axis + 1 :])
            )
        else:
            pairs = list(zip(tensor.inputs, found, strict=True))
            if missing := [
                (x, a) for x, a in pairs if a is not None and (x, a) not in self.samples
            ]:
                return missing
            inputs = [self.done[x] if a is None else self.samples[x, a] for x, a in pairs]
            sample = tensor.with_inputs(inputs, shape)
        self.origins.replace(tensor, sample)
        self.samples[tensor, axis] = sample
        return []

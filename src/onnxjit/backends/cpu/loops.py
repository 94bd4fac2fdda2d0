"""The loops that templates share: over tasks, over axes and over vectors."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from onnxjit.backends.cpu.template import Phase
from onnxjit.codegen.loops.emitter import ExprEmitter, vector_chunks
from onnxjit.codegen.loops.expressions import Access
from onnxjit.codegen.loops.loop_nest import LoopNest, extent
from onnxjit.ir import dims
from onnxjit.ir.dims import Dim, Symbol
from onnxjit.passes.analysis.size_estimates import typical

# A task that has room for fewer further elements takes no more of the next axis.
_MIN_SPARE_ELEMENTS = 32
# A loop of so few expressions is cheap to compile twice: for whole vectors, and for the rest.
_MAX_PEELED_EXPRS = 8


class Loops:
    """Chooses the axis of a nest that vectors run along, and emits loops over its axes."""

    def __init__(
        self, nest: LoopNest, vector_bytes: int, allowed: Sequence[Symbol] | None = None
    ) -> None:
        """Vectors run along one of the `allowed` axes, if those are given, or along none."""
        self.nest = nest
        axes = [a for group in nest.groups for a in group if allowed is None or a in allowed][::-1]
        self.vector_axis = min([*axes, None], key=lambda axis: nest.cost(axis, vector_bytes))
        self.lanes = nest.lanes(self.vector_axis, vector_bytes) if self.vector_axis else 1
        self.cost = nest.cost(self.vector_axis, vector_bytes)

    @property
    def is_contiguous(self) -> bool:
        """Whether every access takes neighbours for its lanes, or one element for all."""
        accesses = (expr for expr in self.nest.exprs if isinstance(expr, Access))
        axis = self.vector_axis
        return axis is not None and all(self.nest.stride(a, axis) in (0, 1) for a in accesses)

    def lanes_along(self, axis: Symbol) -> int:
        return self.lanes if axis is self.vector_axis else 1

    def locate(self, emitter: ExprEmitter) -> ExprEmitter:
        """Make an emitter over the nest's axes take the symbols of the nest's expressions."""
        return ExprEmitter(
            emitter.builder, emitter.index, emitter.lanes, emitter.mask, self.nest.index
        )

    def in_parallel(
        self, phase: Phase, axes: Sequence[Symbol], inner: Dim = 1
    ) -> Iterator[ExprEmitter]:
        """Share `axes` out as tasks. Each iteration stands for `inner` elements of work."""
        blocks = self._blocks(axes, inner, phase.target.tuning.loops.elements_per_task)
        counts = [dims.ceildiv(extent(axis), blocks[axis]) for axis in blocks]
        elements = dims.product(map(extent, axes)) * dims.maximum(inner, 1)
        whole = dims.product(extent(axis) for axis in axes if axis not in blocks)
        tasks = dims.product(counts) * dims.minimum(whole, 1)
        # Memory, and not instructions, bounds the simplest loops.
        sixteenths_of_a_cycle = int(max(self.cost, 0.25) * 16)
        with phase.tasks(tasks, elements * sixteenths_of_a_cycle // 16) as task:
            spans: dict[Symbol, tuple[Dim, Dim]] = {}
            for (axis, block), count, number in zip(
                blocks.items(), counts, phase.split(task, counts), strict=True
            ):
                length = phase.materialize(block)
                start = number * length
                if extent(axis) % block != 0:
                    remaining = extent(axis) - start
                    length = extent(axis) if count == 1 else dims.minimum(length, remaining)
                spans[axis] = start, length
            yield from self.in_order(ExprEmitter(phase), axes, spans)

    def _blocks(
        self, axes: Sequence[Symbol], inner: Dim, elements_per_task: int
    ) -> dict[Symbol, Dim]:
        """The piece of each outer axis that one task takes. It takes the other axes whole."""
        budget = elements_per_task // dims.maximum(inner, 1)
        blocks: dict[Symbol, Dim] = {}
        for axis in reversed(axes):
            size, unit = extent(axis), self.lanes_along(axis)
            block = dims.maximum(budget // unit, 1) * unit
            if isinstance(size, int) and isinstance(budget, int) and isinstance(block, int):
                if not blocks and size <= budget:
                    budget //= max(1, size)
                    continue
                # A block that divides the axis needs no mask.
                block = next((b for b in range(block, block // 2, -unit) if size % b == 0), block)
            blocks = {axis: block, **blocks}
            # An axis that turns out short leaves room for more of the next one.
            budget = (
                budget // dims.maximum(size, 1) if typical(budget) >= _MIN_SPARE_ELEMENTS else 0
            )
        return blocks

    def in_order(
        self,
        emitter: ExprEmitter,
        axes: Sequence[Symbol],
        spans: Mapping[Symbol, tuple[Dim, Dim]] | None = None,
    ) -> Iterator[ExprEmitter]:
        """Loop over `axes` on one thread: whole, or over a (start, count) of `spans`."""
        if not axes:
            yield emitter
            return
        axis, *inner = axes
        start, count = (spans or {}).get(axis, (0, extent(axis)))
        peel = len(self.nest.exprs) <= _MAX_PEELED_EXPRS and not self.is_contiguous
        for chunk in vector_chunks(emitter.builder, count, self.lanes_along(axis), peel=peel):
            yield from self.in_order(emitter.along(axis, chunk, start), inner, spans)

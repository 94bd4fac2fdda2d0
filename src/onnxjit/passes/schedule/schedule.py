"""Kernels and buffers: a region in the form that a back end compiles."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from onnxjit.base.dtypes import DType
from onnxjit.ir import dims
from onnxjit.ir.dims import Dim, Shape
from onnxjit.ir.primitives import elementwise, loops, views
from onnxjit.ir.primitives.loops import LoopTag
from onnxjit.ir.printer import format_node
from onnxjit.ir.tensor import Tensor, topological
from onnxjit.passes.schedule.layout import Order, flatten_in_order
from onnxjit.runtime.plan import Failure


@dataclass(eq=False)
class Buffer:
    dtype: DType
    shape: Shape
    order: Order

    @property
    def bytes(self) -> Dim:
        return dims.product(self.shape) * self.dtype.itemsize

    def offset(self, index: Sequence[Dim]) -> Dim:
        return flatten_in_order(index, self.shape, self.order)


@dataclass(eq=False)
class Kernel:
    """Computes `value`, and writes it into `target` from the element `start` on."""

    value: Tensor
    stored: Tensor  # What it helps to make: `value` itself, or a concatenation, copy or loop.
    target: Buffer
    start: Dim = 0
    loop: LoopTag | None = None
    anchor: Tensor | None = None
    # The rearrangements between `value` and the anchor, outermost first.
    path: tuple[Tensor, ...] = ()
    inlined: set[Tensor] = field(default_factory=set)
    buffers: dict[Tensor, Buffer] = field(default_factory=dict)  # What it reads.
    origins: tuple[str, ...] = ()  # The model's nodes that it computes, in their order.
    title: str = ""  # The anchor's among them, or else the last.
    failures: tuple[Failure, ...] = ()  # The error of each of `checks`.

    @cached_property
    def nodes(self) -> list[Tensor]:
        return topological([self.value], lambda x: x not in self.inlined)

    @property
    def checks(self) -> list[Tensor]:
        return [x for x in self.nodes if x.op is elementwise.REQUIRE and x in self.inlined]

    @property
    def kind(self) -> str:
        return "loops" if self.anchor is None else self.anchor.op.name

    def target_offset(self, index: Sequence[Dim]) -> Dim:
        """Where an element of `value` goes, from `start`."""
        return self.target.offset([*self._stack_index, *index])

    @property
    def is_private(self) -> bool:
        """Whether it writes what only one iteration of an independent loop needs."""
        return self.loop is not None and self.loop.is_independent and not self._stack_index

    @property
    def _stack_index(self) -> tuple[Dim, ...]:
        """A loop stacks values along a first axis that they lack."""
        is_stack = len(self.target.shape) > self.value.rank
        return (self.loop.counter.dim,) if is_stack and self.loop else ()

    def structure(self) -> Hashable:
        """Equal for kernels that can share their code."""
        numbers = {x: number for number, x in enumerate(self.nodes)}

        def describe(x: Tensor) -> Hashable:
            if x in self.buffers:
                return x.dtype, x.shape, self.buffers[x].order
            if x not in self.inlined:
                return x
            return x.op, x.dtype, x.shape, *x.attrs.items(), *(numbers[y] for y in x.inputs)

        return self.target.shape, self.target.order, self._stack_index, *map(describe, self.nodes)

    def __str__(self) -> str:
        names = {x: f"%{number}" for number, x in enumerate(self.nodes)}
        lines = [f"{self.kind}, in the order {self.target.order}, for {list(self.origins)}"]
        for x, name in names.items():
            if x in self.buffers:
                lines.append(f"  {name} = buffer {x.dtype}{list(x.shape)} {self.buffers[x].order}")
            else:
                lines.append(f"  {name} = {format_node(x, [names.get(y, '') for y in x.inputs])}")
        return "\n".join(lines)


@dataclass(eq=False)
class Loop:
    """After each iteration, every state buffer changes places with its successor."""

    tag: LoopTag
    trips: Dim
    states: list[tuple[Buffer, Buffer]]
    condition: Buffer | None
    body: list[Kernel | Loop] = field(default_factory=list)


@dataclass
class Schedule:
    items: list[Kernel | Loop]
    buffers: dict[Tensor, Buffer]
    outputs: list[Buffer]


def kernels(items: Sequence[Kernel | Loop]) -> Iterator[Kernel]:
    for item in items:
        yield from kernels(item.body) if isinstance(item, Loop) else [item]


def is_immediate(tensor: Tensor) -> bool:
    """Whether a kernel knows this leaf without a buffer: one constant, or a loop's counter."""
    if tensor.op is loops.CARRIED:
        return tensor.attrs["position"] is None
    return not tensor.inputs and views.uniform_value(tensor) is not None

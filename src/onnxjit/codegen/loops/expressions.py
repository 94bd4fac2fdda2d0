"""One element of a tensor, as an expression of loads. Schedules study it before emitting."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from onnxjit.base.dtypes import BOOL, INT64, DType
from onnxjit.ir import dims
from onnxjit.ir.dims import Dim, Symbol
from onnxjit.ir.primitives import elementwise, leaves, loops, views
from onnxjit.ir.tensor import Primitive, Role, Tensor
from onnxjit.passes.schedule.schedule import Kernel

# Each (index, size) says that 0 <= index < size. Where one fails, the element is padding.
Conditions = tuple[tuple[Dim, Dim], ...]
TARGET = 0  # The number of the buffer that a kernel writes. Those that it reads follow.


@dataclass(eq=False)
class Expr:
    """A node in the expression for one element. Nodes compare by identity."""

    dtype: DType

    @property
    def operands(self) -> Sequence[Expr]:
        return ()

    @property
    def indices(self) -> Sequence[Dim]:
        return ()


@dataclass(eq=False)
class Literal(Expr):
    number: float


@dataclass(eq=False)
class Given(Expr):
    """The value that a template has just computed."""


@dataclass(eq=False)
class Index(Expr):
    value: Dim

    @property
    def indices(self) -> Sequence[Dim]:
        return (self.value,)


class Lookup(Symbol):
    """An index that comes from data. It is clamped to its extent."""

    def __init__(self, text: str, extent: Dim, expr: Expr) -> None:
        super().__init__(text, extent=extent)
        self.expr = expr


@dataclass(eq=False)
class Access(Expr):
    """An element of one of the kernel's buffers. It is not read where a condition fails."""

    buffer: int
    offset: Dim
    conditions: Conditions = ()

    @property
    def indices(self) -> Sequence[Dim]:
        return (self.offset, *(index for index, _ in self.conditions))


@dataclass(eq=False)
class Operation(Expr):
    op: Primitive
    arguments: Sequence[Expr]

    @property
    def operands(self) -> Sequence[Expr]:
        return self.arguments


@dataclass(eq=False)
class Inside(Expr):
    """Whether all the conditions hold."""

    conditions: Conditions

    @property
    def indices(self) -> Sequence[Dim]:
        return [index for index, _ in self.conditions]


@dataclass(eq=False)
class Checked(Expr):
    """`value`, which reports the kernel's check number `check` where `holds` is false."""

    value: Expr
    holds: Expr
    active: Inside
    check: int
    limit: Dim

    @property
    def operands(self) -> Sequence[Expr]:
        return (self.value, self.holds, self.active)


def _lookups(indices: Iterable[Dim]) -> list[Expr]:
    found = {s for index in indices for s in dims.symbols(index) if isinstance(s, Lookup)}
    return [lookup.expr for lookup in sorted(found, key=lambda lookup: lookup.text)]


def walk(roots: Iterable[Expr]) -> list[Expr]:
    """Every expression that `roots` need, those behind a `Lookup` included."""
    seen: dict[Expr, None] = {}
    stack = list(roots)[::-1]
    while stack:
        expr = stack.pop()
        if expr not in seen:
            seen[expr] = None
            stack += [*_lookups(expr.indices), *expr.operands][::-1]
    return list(seen)


def depends_on(expr: Expr, symbol: Symbol) -> bool:
    return any(symbol in dims.symbols(index) for each in walk([expr]) for index in each.indices)


@dataclass(frozen=True)
class Result:
    """What a kernel writes for one element of its anchor, and where."""

    value: Expr
    destination: Access


class ExprBuilder:
    """Turns the tensors of one kernel into expressions."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self._buffers = {tensor: number for number, tensor in enumerate(kernel.buffers, TARGET + 1)}
        self._checks = {tensor: number for number, tensor in enumerate(kernel.checks)}
        self._exprs: dict[tuple[Tensor, tuple[Dim, ...], Conditions], Expr] = {}
        self._lookups = 0

    def result(self, index: Sequence[Dim]) -> Result:
        """The epilogue of the anchor's element at `index`; without an anchor, the whole element."""
        kernel = self.kernel
        for view in reversed(kernel.path):
            index = views.target_index(view, index)
        destination = Access(kernel.value.dtype, TARGET, kernel.target_offset(index))
        return Result(self.read(kernel.value, index), destination)

    def read(self, tensor: Tensor, index: Sequence[Dim], conditions: Conditions = ()) -> Expr:
        key = (tensor, tuple(index), conditions)
        if key not in self._exprs:
            self._exprs[key] = self._lower(*key)
        return self._exprs[key]

    def _lower(self, tensor: Tensor, index: tuple[Dim, ...], conditions: Conditions) -> Expr:
        op, dtype = tensor.op, tensor.dtype
        if tensor in self._buffers:
            offset = self.kernel.buffers[tensor].offset(index)
            return Access(dtype, self._buffers[tensor], offset, conditions)
        if tensor is self.kernel.anchor:
            return Given(dtype)
        if op is leaves.CONSTANT:
            return Literal(dtype, _number(tensor))
        if op is leaves.INDEX:
            return Index(INT64, leaves.at_index(tensor.attrs["value"], index))
        if op is loops.CARRIED:
            return Index(INT64, tensor.attrs["tag"].counter.dim)
        if op.role is Role.VIEW:
            return self._lower_view(tensor, index, conditions)
        operands = [self.read(x, index, conditions) for x in tensor.inputs]
        if op is elementwise.REQUIRE:
            active = Inside(BOOL, conditions)
            return Checked(
                dtype, operands[0], operands[1], active, self._checks[tensor], tensor.attrs["limit"]
            )
        return Operation(dtype, op, operands)

    def _lower_view(self, tensor: Tensor, index: tuple[Dim, ...], conditions: Conditions) -> Expr:
        x, *others = tensor.inputs
        exprs = [self.read(other, index, conditions) for other in others]
        if tensor.op is views.GATHER:
            source = self.look_up(tensor.attrs["source"], exprs, index, x.shape)
            return self.read(x, source, conditions)
        inner = views.source_index(tensor, index)
        if tensor.op is not views.PAD:
            return self.read(x, inner, conditions)
        pairs = zip(inner, x.shape, tensor.shape, strict=True)
        added = tuple((entry, size) for entry, size, padded in pairs if size != padded)
        inside = self.read(x, inner, conditions + added)
        return Operation(tensor.dtype, elementwise.WHERE, [Inside(BOOL, added), inside, *exprs])

    def scattered(self, scatter: Tensor, index: Sequence[Dim]) -> tuple[Expr, list[Dim], Access]:
        """The update at `index`, and the index and the element that it goes to."""
        x, updates, *positions = scatter.inputs
        update, found = self.read(updates, index), [self.read(each, index) for each in positions]
        target = self.look_up(scatter.attrs["target"], found, index, x.shape)
        return update, target, Access(x.dtype, TARGET, self.kernel.target_offset(target))

    def look_up(
        self,
        entries: Sequence[Dim | None],
        positions: Sequence[Expr],
        index: Sequence[Dim],
        shape: Sequence[Dim],
    ) -> list[Dim]:
        """Where in `shape` a gather reads or a scatter writes. Each None takes a position."""
        given = iter(positions)
        return [
            self._look_up(next(given), size) if entry is None else leaves.at_index(entry, index)
            for entry, size in zip(entries, shape, strict=True)
        ]

    def _look_up(self, position: Expr, size: Dim) -> Dim:
        self._lookups += 1
        return Lookup(f"g{self._lookups}", size, position).dim


def _number(tensor: Tensor) -> float:
    value = np.asarray(views.uniform_value(tensor))
    if tensor.dtype.has_arithmetic:
        return value.item()
    return int.from_bytes(value.tobytes(), "little")

"""Reshapes the loops over an index so that as many accesses as possible have fixed strides."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from onnxjit.codegen.loops import expressions
from onnxjit.codegen.loops.expressions import Access, Expr, Lookup
from onnxjit.codegen.loops.strided import SHORT_STRIDES
from onnxjit.ir import dims
from onnxjit.ir.dims import Application, Dim, Expression, Symbol
from onnxjit.passes.analysis.size_estimates import typical, typical_stride

# For a vector, roughly. Every other operation counts as one.
_CYCLES = {
    **dict.fromkeys(("exp", "log", "expm1", "log1p", "power", "sin", "cos", "atan"), 16),
    **dict.fromkeys(("tanh", "erf", "sigmoid", "gelu", "gelu_tanh"), 16),
    "divide": 6,
    "remainder": 8,
    "sqrt": 8,
}


def extent(axis: Symbol) -> Dim:
    assert axis.extent is not None
    return axis.extent


class LoopNest:
    """Groups of loop axes for some expressions. `index` gives their symbols in these axes.

    Each group is ordered by its strides in a leading offset. An axis that an access divides is
    split, and neighbours that every access treats as one axis are merged.
    """

    def __init__(
        self, roots: Sequence[Expr], groups: Sequence[tuple[Sequence[Symbol], Dim]]
    ) -> None:
        self.exprs = expressions.walk(roots)
        self.groups = [list(axes) for axes, _ in groups]
        self.index: dict[Symbol, Dim] = {axis: axis.dim for axes in self.groups for axis in axes}
        self._indices = list(dict.fromkeys(i for expr in self.exprs for i in expr.indices))
        self._originals = self._indices
        self._numbers = itertools.count()
        for axes, (_, leading) in zip(self.groups, groups, strict=True):
            while self._split_one(axes):
                pass
            offset = dims.substitute(leading, self.index)
            axes.sort(key=lambda axis: -typical_stride(offset, axis))
            while self._merge_one(axes):
                pass

    def _new_axis(self, size: Dim) -> Symbol:
        return Symbol(f"a{next(self._numbers)}", extent=size)

    def _replace(self, values: dict[Symbol, Dim]) -> None:
        self.index = {old: dims.substitute(new, values) for old, new in self.index.items()}
        self._indices = [dims.substitute(index, values) for index in self._indices]

    def _split_one(self, axes: list[Symbol]) -> bool:
        applications = (each for index in self._indices for each in _applications(index))
        for division in (each for each in applications if each.function == "floordiv"):
            for number, axis in enumerate(axes):
                factor = dims.coefficient(division.left, axis)
                if not isinstance(factor, int) or factor < 1 or division.right % factor != 0:
                    continue
                inner = division.right // factor
                outer = extent(axis) // inner
                if inner not in (0, 1) and outer not in (0, 1) and outer * inner == extent(axis):
                    high, low = self._new_axis(outer), self._new_axis(inner)
                    axes[number : number + 1] = high, low
                    self._replace({axis: high.dim * inner + low.dim})
                    return True
        return False

    def _merge_one(self, axes: list[Symbol]) -> bool:
        for number, (outer, inner) in enumerate(itertools.pairwise(axes)):
            strides = [
                (dims.coefficient(i, outer), dims.coefficient(i, inner)) for i in self._indices
            ]
            if all(
                outer_stride is not None
                and inner_stride is not None
                and outer not in dims.symbols(inner_stride)
                and outer_stride == inner_stride * extent(inner)
                for outer_stride, inner_stride in strides
            ):
                merged = self._new_axis(extent(outer) * extent(inner))
                values: dict[Symbol, Dim] = {outer: 0, inner: merged.dim}
                if self._keeps_indices(values):
                    axes[number : number + 2] = [merged]
                    self._replace(values)
                    return True
        return False

    def _keeps_indices(self, values: dict[Symbol, Dim]) -> bool:
        """A merged axis passes the inner extent, so a division that had vanished may return."""
        index = {old: dims.substitute(new, values) for old, new in self.index.items()}
        return all(
            dims.substitute(original, index)
            == dims.substitute(dims.substitute(original, self.index), values)
            for original in self._originals
            if any(_applications(original))
        )

    def stride(self, access: Access, axis: Symbol) -> Dim | None:
        """How far `access` moves along `axis`, or None if that varies."""
        originals = [old for old, new in self.index.items() if axis in dims.symbols(new)]
        for lookup in dims.symbols(access.offset):
            if isinstance(lookup, Lookup) and any(
                expressions.depends_on(lookup.expr, s) for s in originals
            ):
                return None
        return dims.coefficient(dims.substitute(access.offset, self.index), axis)

    @property
    def operations(self) -> int:
        """A rough count of the instructions for one element."""
        return sum(
            _CYCLES.get(expr.op.name, 1)
            for expr in self.exprs
            if isinstance(expr, expressions.Operation)
        )

    def lanes(self, axis: Symbol, vector_bytes: int) -> int:
        """Fill a register with the widest elements, but no fewer than it has of 32 bits."""
        widest = max(expr.dtype.itemsize for expr in self.exprs)
        if widest > 8:
            return 1
        lanes, size = vector_bytes // min(widest, 4), extent(axis)
        return min(lanes, 1 << max(0, size - 1).bit_length()) if isinstance(size, int) else lanes

    def cost(self, axis: Symbol | None, vector_bytes: int) -> float:
        """Cycles for each element, roughly, if the lanes run along `axis`."""
        accesses = [expr for expr in self.exprs if isinstance(expr, Access)]
        if axis is None:
            return self.operations + len(accesses)
        lanes, size = self.lanes(axis, vector_bytes), max(1, typical(extent(axis)))
        cycles = float(self.operations)
        for access in accesses:
            stride = self.stride(access, axis)
            is_store = access.buffer == expressions.TARGET
            scattered = lanes * (2 if is_store else 1.2)
            if isinstance(stride, int) and stride in SHORT_STRIDES:
                scattered = min(scattered, abs(stride) * (3 if is_store else 2))
            cycles += 1 if stride == 1 else 0.5 if stride == 0 else scattered
        vectors = -(-size // lanes)
        return cycles * vectors / size


def _applications(dim: Dim) -> Iterator[Application]:
    for monomial, _ in dim.ordered_terms if isinstance(dim, Expression) else ():
        for atom in monomial:
            if isinstance(atom, Application):
                yield from _applications(atom.left)
                yield atom

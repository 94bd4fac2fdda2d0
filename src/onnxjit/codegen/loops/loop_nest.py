"""Reshapes the loops over an index so that as many accesses as possible have fixed strides."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from onnxjit.codegen.loops import expressions
from onnxjit.codegen.loops.expressions import Access, Expr, Lookup
from onnxjit.codegen.loops.strided import SHORT_STRIDES
from onnxjit.ir import dims
from onnxjit.ir.dims import Application, Dim, Expression, Symbol
from onnxjit.passes.schedule.layout import typical, typical_stride


def extent(axis: Symbol) -> Dim:
    assert axis.extent is not None
    return axis.extent


class LoopNest:
    """Groups of loop axes for some terms. `index` gives the terms' symbols in these axes.

    Each group is ordered by its strides in a leading offset. An axis that an access divides is
    split, and neighbours that every access treats as one axis are merged.
    """

    def __init__(
        self, roots: Sequence[Expr], groups: Sequence[tuple[Sequence[Symbol], Dim]]
    ) -> None:
        self.terms = expressions.walk(roots)
        self.groups = [list(axes) for axes, _ in groups]
        self.index: dict[Symbol, Dim] = {axis: axis.dim for axes in self.groups for axis in axes}
        self._indices = list(dict.fromkeys(i for term in self.terms for i in term.indices))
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
        calls = (call for index in self._indices for call in _calls(index))
        for call in (call for call in calls if call.function == "floordiv"):
            for number, axis in enumerate(axes):
                factor = dims.coefficient(call.left, axis)
                if not isinstance(factor, int) or factor < 1 or call.right % factor != 0:
                    continue
                inner = call.right // factor
                outer = extent(axis) // inner
                if inner not in (0, 1) and outer not in (0, 1) and outer * inner == extent(axis):
                    high, low = axes[number : number + 1] = (
                        self._new_axis(outer),
                        self._new_axis(inner),
                    )
                    self._replace({axis: high.dim * inner + low.dim})
                    return True
        return False

    def _merge_one(self, axes: list[Symbol]) -> bool:
        for number, (outer, inner) in enumerate(itertools.pairwise(axes)):
            strides = [
                (dims.coefficient(i, outer), dims.coefficient(i, inner)) for i in self._indices
            ]
            if all(
                far is not None
                and near is not None
                and outer not in dims.symbols(near)
                and far == near * extent(inner)
                for far, near in strides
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
            if any(_calls(original))
        )

    def stride(self, access: Access, axis: Symbol) -> Dim | None:
        """How far `access` moves along `axis`, or None if that varies."""
        originals = [old for old, new in self.index.items() if axis in dims.symbols(new)]
        for lookup in dims.symbols(access.offset):
            if isinstance(lookup, Lookup) and any(
                expressions.depends_on(lookup.term, s) for s in originals
            ):
                return None
        return dims.coefficient(dims.substitute(access.offset, self.index), axis)

    @property
    def operations(self) -> int:
        """A rough count of the instructions for one element."""
        return sum(
            _COSTS.get(t.op.name, 1) for t in self.terms if isinstance(t, expressions.Operation)
        )

    def lanes(self, axis: Symbol, vector_bytes: int) -> int:
        """Fill a register with the widest elements, but no fewer than it has of 32 bits."""
        widest = max(term.dtype.itemsize for term in self.terms)
        if widest > 8:
            return 1
        lanes, size = vector_bytes // min(widest, 4), extent(axis)
        return min(lanes, 1 << max(0, size - 1).bit_length()) if isinstance(size, int) else lanes

    def cost(self, axis: Symbol | None, vector_bytes: int) -> float:
        """Cycles for each element, roughly, if the lanes run along `axis`."""
        accesses = [term for term in self.terms if isinstance(term, Access)]
        if axis is None:
            return self.operations + len(accesses)
        lanes, size = self.lanes(axis, vector_bytes), max(1, typical(extent(axis)))
        total = float(self.operations)
        for access in accesses:
            stride = self.stride(access, axis)
            scattered = lanes * (2 if access.buffer == expressions.TARGET else 1.2)
            if isinstance(stride, int) and stride in SHORT_STRIDES:
                scattered = min(
                    scattered, abs(stride) * (3 if access.buffer == expressions.TARGET else 2)
                )
            total += 1 if stride == 1 else 0.5 if stride == 0 else scattered
        return total * -(-size // lanes) / size


_COSTS = dict.fromkeys(
    (
        "exp",
        "log",
        "expm1",
        "log1p",
        "atan",
        "tanh",
        "erf",
        "sigmoid",
        "gelu",
        "gelu_tanh",
        "sin",
        "cos",
        "power",
    ),
    16,
) | {"divide": 6, "remainder": 8, "sqrt": 8}


def _calls(dim: Dim) -> Iterator[Application]:
    for term, _ in dim.ordered_terms if isinstance(dim, Expression) else ():
        for atom in term:
            if isinstance(atom, Application):
                yield from _calls(atom.left)
                yield atom

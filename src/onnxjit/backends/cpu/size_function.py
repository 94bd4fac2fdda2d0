"""Lays out a plan's frame, and generates the function that checks guards and computes sizes."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import reduce

import numpy as np

from onnxjit.base.dtypes import FLOAT64, INT64, UINT8
from onnxjit.base.errors import Fail
from onnxjit.codegen.isa.target import Target
from onnxjit.codegen.llvm.builder import Address, Builder, Module
from onnxjit.codegen.llvm.values import Pointer, Value
from onnxjit.ir import dims
from onnxjit.ir.dims import Dim, Expression, Relation, Symbol
from onnxjit.ir.region import ELEMENT_LIMIT, RegionInput
from onnxjit.runtime.abi import MAX_SIZE, GuardResult, Slot

SIZES = "sizes"
# Of the elements behind one result. A task may fold them all, and nothing interrupts a task.
MAX_REDUCTION_LENGTH = 1 << 35
_MAX_WORK = 1 << 60
# Below this, the terms of an expression have not wrapped, and neither has their sum.
_LARGEST_TERM = 1 << 56


class ArgumentTable:
    def __init__(self) -> None:
        self.cells = [0] * len(Slot)
        self._inputs: list[tuple[RegionInput, int]] = []
        self._shared: dict[Dim, int] = {}
        self._computed: list[tuple[int, Sequence[Dim]]] = []
        self._estimates: list[tuple[int, Dim]] = []
        self._limited: dict[tuple[Dim, int], None] = {}

    def add(self, count: int = 1) -> int:
        self.cells += [0] * count
        return len(self.cells) - count

    def add_input(self, described: RegionInput) -> int:
        cell = self.add(1 + len(described.sizes))
        self._inputs.append((described, cell))
        return cell

    def add_counter(self, symbol: Symbol) -> int:
        """A cell for a symbol that the steps change."""
        self._shared[symbol.dim] = self.add()
        return self._shared[symbol.dim]

    def assign(self, cell: int, choices: Sequence[Dim]) -> None:
        """Have a cell hold the largest of `choices`."""
        if dims.is_static(choices):
            self.cells[cell] = max(map(dims.hint, choices), default=0)
        else:
            self._computed.append((cell, list(dict.fromkeys(choices))))

    def holding(self, dim: Dim) -> int:
        if dim not in self._shared:
            self._shared[dim] = self.add()
            self.assign(self._shared[dim], [dim])
        return self._shared[dim]

    def estimate(self, cell: int, work: Dim) -> None:
        """Have a cell hold an amount of work, which saturates where it would overflow."""
        if isinstance(work, int):
            self.cells[cell] = min(work, _MAX_WORK)
        else:
            self._estimates.append((cell, work))

    def limit(self, size: Dim, most: int = MAX_SIZE) -> None:
        """Refuse a call in which `size` is too large: by default, for index arithmetic."""
        if isinstance(size, Expression):
            self._limited[size, most] = None
        elif size > most:
            raise Fail(f"a size of {size:,} is too large: the limit is 2^{most.bit_length() - 1}")

    def sizes_module(
        self, guards: Collection[tuple[Expression, Relation]], target: Target
    ) -> Module:
        module = Module(target)
        with _Sizes(module) as code:
            for described, cell in self._inputs:
                code.read_input(described, code.frame + cell)
            for expression, relation in guards:
                fails = {">=": Value.__lt__, "==": Value.not_equals, "!=": Value.equals}[relation]
                code.misses.append(fails(code.index(expression), 0))
            code.leave_if_any(code.misses, GuardResult.MISS)
            # These come first, since the error for a size that is too large names the most work.
            for cell, work in self._estimates:
                code.frame[cell] = code.roughly(work).min(_MAX_WORK).convert(INT64)
            checked = [*(size for size, _ in self._limited), *(left for left, _ in guards)]
            terms = dict.fromkeys(term for dim in checked for term in dims.varying_terms(dim))
            too_large = [abs(code.roughly(term)) > _LARGEST_TERM for term in terms]
            too_large += [code.index(size) > most for size, most in self._limited]
            code.leave_if_any(too_large, GuardResult.TOO_LARGE)
            for cell, choices in self._computed:
                code.frame[cell] = reduce(Value.max, map(code.index, choices))
        return module


class _Sizes(Builder):
    def __init__(self, module: Module) -> None:
        super().__init__(module, SIZES, [Address(INT64)], INT64)
        [self.frame] = self.arguments
        self.misses: list[Value] = []

    def leave_if_any(self, conditions: list[Value], verdict: GuardResult) -> None:
        if conditions:
            with self.if_then(reduce(Value.__or__, conditions)):
                self.ret(verdict)
            conditions.clear()

    def read_input(self, described: RegionInput, cells: Pointer) -> None:
        for axis, size in enumerate(described.sizes):
            self._match(cells[1 + axis], size)
        if described.exact is None and described.elements is None:
            return
        # The elements are there only if the shape is the one that was traced.
        self.misses += [
            cells[1 + a].not_equals(dims.hint(n)) for a, n in enumerate(described.sizes)
        ]
        self.leave_if_any(self.misses, GuardResult.MISS)
        data = cells[0].as_pointer(described.tensor.dtype)
        if described.exact is not None:
            expected = np.frombuffer(described.exact.tobytes(), np.uint8).tolist()
            self.misses += [data.cast(UINT8)[n].not_equals(byte) for n, byte in enumerate(expected)]
        for number, element in enumerate(described.elements or ()):
            self._match(data[number].convert(INT64), element)
            for symbol in dims.symbols(element):
                value = self.symbol_value(symbol)
                self.misses.append((value < int(symbol.bounds[0])) | (value >= ELEMENT_LIMIT))

    def _match(self, actual: Value, expected: Dim) -> None:
        for symbol in dims.symbols(expected):
            if symbol not in self._symbols:
                self.bind(symbol, actual if expected == symbol.dim else -actual)
                return
        self.misses.append(actual.not_equals(expected))

    def roughly(self, dim: Dim) -> Value:
        """Compute in floating point, which cannot overflow."""
        functions: dims.Functions = {
            "floordiv": lambda a, b: self.value(a, FLOAT64) / self.value(b, FLOAT64).max(1),
            "minimum": lambda a, b: self.value(a, FLOAT64).min(b),
            "maximum": lambda a, b: self.value(a, FLOAT64).max(b),
        }
        return dims.evaluate(dim, lambda s: self.symbol_value(s).convert(FLOAT64), functions)

"""Lays out a plan's argument table, and generates the function that checks guards and fills it."""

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
from onnxjit.runtime.abi import MAX_SIZE, ArgumentSlot, GuardResult

SIZE_FUNCTION = "sizes"
# Of the elements behind one result. A task may fold them all, and nothing interrupts a task.
MAX_REDUCTION_LENGTH = 1 << 35
_MAX_WORK = 1 << 60
# Below this, the monomials of an expression have not wrapped, and neither has their sum.
_MAX_MONOMIAL = 1 << 56
_NEGATIONS = {">=": Value.__lt__, "==": Value.not_equals, "!=": Value.equals}


class ArgumentTable:
    """Static values go straight into `slots`. The size function computes the rest in each call."""

    def __init__(self) -> None:
        self.slots = [0] * len(ArgumentSlot)
        self._inputs: list[tuple[RegionInput, int]] = []
        self._shared: dict[Dim, int] = {}
        self._computed: list[tuple[int, Sequence[Dim]]] = []
        self._estimates: list[tuple[int, Dim]] = []
        self._limited: dict[tuple[Dim, int], None] = {}

    def add(self, count: int = 1) -> int:
        """Returns the first of the new slots."""
        self.slots += [0] * count
        return len(self.slots) - count

    def add_input(self, described: RegionInput) -> int:
        slot = self.add(1 + len(described.sizes))
        self._inputs.append((described, slot))
        return slot

    def add_counter(self, symbol: Symbol) -> int:
        """A slot for a symbol that the commands change."""
        self._shared[symbol.dim] = self.add()
        return self._shared[symbol.dim]

    def assign(self, slot: int, choices: Sequence[Dim]) -> None:
        """Have a slot hold the largest of `choices`."""
        if dims.is_static(choices):
            self.slots[slot] = max(map(dims.hint, choices), default=0)
        else:
            self._computed.append((slot, list(dict.fromkeys(choices))))

    def holding(self, dim: Dim) -> int:
        """A slot with this value, which all who ask for it share."""
        if dim not in self._shared:
            self._shared[dim] = self.add()
            self.assign(self._shared[dim], [dim])
        return self._shared[dim]

    def estimate(self, slot: int, work: Dim) -> None:
        """Have a slot hold an amount of work, which saturates where it would overflow."""
        if isinstance(work, int):
            self.slots[slot] = min(work, _MAX_WORK)
        else:
            self._estimates.append((slot, work))

    def limit(self, size: Dim, maximum: int = MAX_SIZE) -> None:
        """Refuse a call in which `size` is too large: by default, for index arithmetic."""
        if isinstance(size, Expression):
            self._limited[size, maximum] = None
        elif size > maximum:
            raise Fail(
                f"a size of {size:,} is too large: the limit is 2^{maximum.bit_length() - 1}"
            )

    def size_function_module(
        self, guards: Collection[tuple[Expression, Relation]], target: Target
    ) -> Module:
        module = Module(target)
        with _SizeFunctionBuilder(module) as builder:
            for described, slot in self._inputs:
                builder.read_input(described, builder.table + slot)
            for expression, relation in guards:
                builder.misses.append(_NEGATIONS[relation](builder.index(expression), 0))
            builder.return_if_any(builder.misses, GuardResult.MISS)
            # These come first: the error for a huge size names the kernel with the most work.
            for slot, work in self._estimates:
                builder.table[slot] = builder.roughly(work).min(_MAX_WORK).convert(INT64)
            checked = [*(size for size, _ in self._limited), *(left for left, _ in guards)]
            monomials = dict.fromkeys(each for dim in checked for each in dims.varying_terms(dim))
            too_large = [abs(builder.roughly(each)) > _MAX_MONOMIAL for each in monomials]
            too_large += [builder.index(size) > maximum for size, maximum in self._limited]
            builder.return_if_any(too_large, GuardResult.TOO_LARGE)
            for slot, choices in self._computed:
                builder.table[slot] = reduce(Value.max, map(builder.index, choices))
        return module


class _SizeFunctionBuilder(Builder):
    def __init__(self, module: Module) -> None:
        super().__init__(module, SIZE_FUNCTION, [Address(INT64)], INT64)
        [self.table] = self.arguments
        self.misses: list[Value] = []  # Each is true if the plan does not fit the inputs.

    def return_if_any(self, conditions: list[Value], result: GuardResult) -> None:
        if conditions:
            with self.if_then(reduce(Value.__or__, conditions)):
                self.ret(result)
            conditions.clear()

    def read_input(self, described: RegionInput, slots: Pointer) -> None:
        for axis, size in enumerate(described.sizes):
            self._match(slots[1 + axis], size)
        if described.exact is None and described.elements is None:
            return
        # The elements are there only if the shape is the one that was traced.
        self.misses += [
            slots[1 + axis].not_equals(dims.hint(size)) for axis, size in enumerate(described.sizes)
        ]
        self.return_if_any(self.misses, GuardResult.MISS)
        data = slots[0].as_pointer(described.tensor.dtype)
        if described.exact is not None:
            expected = np.frombuffer(described.exact.tobytes(), np.uint8).tolist()
            self.misses += [data.cast(UINT8)[n].not_equals(byte) for n, byte in enumerate(expected)]
        for number, element in enumerate(described.elements or ()):
            self._match(data[number].convert(INT64), element)
            for symbol in dims.symbols(element):
                value = self.symbol_value(symbol)
                self.misses.append((value < int(symbol.bounds[0])) | (value >= ELEMENT_LIMIT))

    def _match(self, actual: Value, expected: Dim) -> None:
        """The first mention of a symbol defines it, and later ones must agree."""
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

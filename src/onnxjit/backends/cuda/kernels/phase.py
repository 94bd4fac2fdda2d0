"""One GPU function: its parameters, its threads, and how they exchange values."""

from __future__ import annotations

import enum
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

from onnxjit.base.dtypes import INT32, INT64, UINT32, UINT64, DType
from onnxjit.base.llvmlite_private import add_attributes
from onnxjit.codegen.isa.target import Target
from onnxjit.codegen.llvm import atomics
from onnxjit.codegen.llvm.builder import Module
from onnxjit.codegen.llvm.values import POINTER, Pointer, Value, llvm_type
from onnxjit.codegen.loops.emitter import KernelBuilder
from onnxjit.codegen.loops.expressions import TARGET
from onnxjit.ir import dims
from onnxjit.ir.dims import Application, Atom, Dim, Symbol
from onnxjit.passes.schedule.schedule import Kernel

# The driver compiles PTX for whichever later GPU it has, so this one form serves them all.
NVPTX = Target("cuda", "nvptx64-nvidia-cuda", "sm_75", frozenset({"ptx70"}), 16, 255)
BLOCK, WARP = 256, 32
_SHARED_SPACE, _SHARED_NAME = 3, "exchanged"


class Reporting(enum.Enum):
    """The parameters of a function that has checks."""

    STATUS = enum.auto()  # Three numbers: the failed check or 0, its value, and its limit.
    FIRST_CHECK = enum.auto()  # What the plan calls the kernel's check 0.


# A number stands for that buffer of the kernel. Every parameter has 64 bits.
Parameter = int | Symbol | Reporting


class Phase(KernelBuilder):
    """Runs as `blocks` blocks of `BLOCK` threads. Parameters are added as they are used."""

    def __init__(self, kernel: Kernel) -> None:
        super().__init__(Module(NVPTX), kernel.kind, [])
        self.function.calling_convention = "ptx_kernel"
        add_attributes(self.function, f'"nvvm.maxntid"="{BLOCK}"')
        self.parameters: dict[Parameter, Value] = {}
        self.blocks: Dim = 0
        self._types = [buffer.dtype for buffer in (kernel.target, *kernel.buffers.values())]
        self.thread = self._register("tid.x")
        self.block = self._register("ctaid.x")

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        # A GPU has no unaligned access: LLVM would move such an element a byte at a time.
        for block in self.function.blocks:
            for each in block.instructions:
                if isinstance(each, ir.LoadInstr | ir.StoreInstr):
                    moved = each.type if isinstance(each, ir.LoadInstr) else each.operands[0].type
                    each.align = min(_bytes(moved), NVPTX.vector_bytes)

    def _register(self, name: str) -> Value:
        return self.call(f"llvm.nvvm.read.ptx.sreg.{name}", UINT32).convert(INT64)

    def _parameter(self, key: Parameter, kind: Any, *attributes: str) -> Value:
        if key not in self.parameters:
            argument = ir.Argument(self.function, kind)
            add_attributes(argument, *attributes)
            self.function.args += (argument,)
            self.parameters[key] = Value(self, argument, INT64, 1, 0)
        return self.parameters[key]

    def buffer(self, number: int) -> Pointer:
        is_read = number != TARGET
        raw = self._parameter(number, POINTER, "noalias", *["readonly"] * is_read)
        return Pointer(raw, self._types[number], constant=is_read)

    def symbol_value(self, symbol: Symbol) -> Value:
        if symbol in self._symbols:
            return self._symbols[symbol]
        assert symbol.extent is None, f"the index {symbol} has no value here"
        return self._parameter(symbol, llvm_type(INT64))

    def fail(self, check: int, value: Value, limit: Value) -> None:
        status = Pointer(self._parameter(Reporting.STATUS, POINTER), INT64)
        number = self._parameter(Reporting.FIRST_CHECK, llvm_type(INT64)) + check
        with self.if_then(atomics.replace(status, 0, number)):
            status[1], status[2] = value, limit

    # Index arithmetic. A GPU has no 64-bit divider or multiplier, so bounds are worth keeping.

    def materialize(self, dim: Dim, extent: Dim | None = None) -> Dim:
        highest = dims.bounds(dim)[1]
        if extent is None and highest < math.inf:
            extent = int(highest) + 1
        return super().materialize(dim, extent)

    def _atom(self, atom: Atom) -> Value:
        if (
            isinstance(atom, Application)
            and atom.function == "floordiv"
            and isinstance(atom.right, int)
        ):
            low, high = dims.bounds(atom.left)
            if low >= 0 and max(high, atom.right) <= UINT32.highest:
                return (self.index(atom.left).convert(UINT32) / atom.right).convert(INT64)
        return super()._atom(atom)

    # Threads

    @contextmanager
    def threads(self, count: Dim) -> Iterator[Dim]:
        """Give each of `count` threads its number. They cannot `exchange`."""
        self.blocks = dims.ceildiv(count, BLOCK)
        number = self.block * BLOCK + self.thread
        with self.if_then(number < count):
            yield self.as_dim(number, count)

    def exchange(self, value: Value, bit: int) -> Value:
        """The value of the thread whose number differs in `bit`. The whole block must call it."""
        if bit < WARP:
            return self._shuffle(value, bit)
        shared = self._shared_memory(value.dtype)
        shared[self.thread] = value
        self.call("llvm.nvvm.barrier0", None)
        other = shared[self.thread ^ bit]
        self.call("llvm.nvvm.barrier0", None)
        return other

    def _shuffle(self, value: Value, bit: int) -> Value:
        if value.dtype.itemsize == 8:
            bits = value.bitcast(UINT64)
            low, high = (self._shuffle(x.convert(UINT32), bit) for x in (bits, bits >> 32))
            return (low.convert(UINT64) | high.convert(UINT64) << 32).bitcast(value.dtype)
        retype = Value.bitcast if value.dtype.itemsize == 4 else Value.convert
        every_lane, distance, last_lane = (self.constant(n, INT32) for n in (-1, bit, WARP - 1))
        operands = every_lane, retype(value, INT32), distance, last_lane
        return retype(self.call("llvm.nvvm.shfl.sync.bfly.i32", INT32, *operands), value.dtype)

    def _shared_memory(self, dtype: DType) -> Pointer:
        """An element for each thread of the block, which all of them can reach."""
        module = self.module.llvm
        if _SHARED_NAME not in module.globals:
            kind = ir.ArrayType(llvm_type(INT64), BLOCK)
            variable = ir.GlobalVariable(module, kind, _SHARED_NAME, _SHARED_SPACE)
            variable.linkage, variable.align = "internal", 8
            variable.type = ir.PointerType(None, _SHARED_SPACE)
        raw = self.effect(
            INT64, 1, lambda builder: builder.addrspacecast(module.globals[_SHARED_NAME], POINTER)
        )
        return Pointer(raw, dtype)


def _bytes(kind: Any) -> int:
    if isinstance(kind, ir.VectorType):
        return kind.count * _bytes(kind.element)
    if isinstance(kind, ir.IntType):
        return max(1, kind.width // 8)
    return 4 if isinstance(kind, ir.FloatType) else 8

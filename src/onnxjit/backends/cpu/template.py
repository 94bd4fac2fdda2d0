"""What templates write kernels with."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol
from weakref import WeakKeyDictionary

from onnxjit.backends.templates import BaseKernelWriter, TemplateRegistry
from onnxjit.base.dtypes import INT64, UINT8, DType
from onnxjit.base.settings import Settings
from onnxjit.codegen.isa.target import Target
from onnxjit.codegen.llvm import atomics
from onnxjit.codegen.llvm.builder import Address, Module
from onnxjit.codegen.llvm.values import Pointer, Value
from onnxjit.codegen.loops.emitter import KernelBuilder
from onnxjit.codegen.loops.expressions import TARGET
from onnxjit.ir import dims
from onnxjit.ir.dims import Dim, Symbol
from onnxjit.ir.tensor import Tensor
from onnxjit.passes.schedule.layout import Layouts
from onnxjit.passes.schedule.schedule import Kernel
from onnxjit.runtime.abi import ALIGNMENT, CallContext, Status


@dataclass(frozen=True)
class LoweringContext:
    """What the rules of `CPU_RULES` receive after the node."""

    target: Target
    settings: Settings
    layouts: Layouts
    # What rules have learnt from constant weights. It serves all plans of a session.
    weight_facts: WeakKeyDictionary[Tensor, dict[Any, Any]]

    @property
    def uses_bfloat16(self) -> bool:
        """Without the instruction, float32 is both faster and more exact."""
        return self.settings.precision == "bfloat16" and self.target.has_bfloat16_dot


TEMPLATES: TemplateRegistry[KernelWriter] = TemplateRegistry()
template = TEMPLATES.register


class Routine(Protocol):
    """A function that kernels share. It is compiled once for each target."""

    @property
    def name(self) -> str: ...

    def emit(self, module: Module) -> None: ...

    def __hash__(self) -> int: ...


class KernelWriter(BaseKernelWriter):
    def __init__(self, kernel: Kernel, target: Target) -> None:
        super().__init__(kernel)
        self.target = target
        self.module = Module(target)
        self.phases: list[Phase] = []
        self.routines: dict[Routine, None] = {}

    def phase(self) -> Phase:
        """Start a function. All tasks of one phase end before the next phase begins."""
        self.phases.append(Phase(self))
        return self.phases[-1]

    def use(self, routine: Routine) -> str:
        """Link the plan with a routine, and return the name by which to call it."""
        self.routines[routine] = None
        return routine.name


class Phase(KernelBuilder):
    """A function that runs a range of tasks.

    Its operands are argument slots: the first element to write, each buffer, then each symbol.
    """

    def __init__(self, writer: KernelWriter) -> None:
        parameters = (Address(INT64), Address(INT64, constant=True), INT64, INT64, Address(UINT8))
        super().__init__(writer.module, f"phase{len(writer.phases)}", parameters)
        self._context, self._operands, self._begin, self._end, self._memory = self.arguments
        self._table = self._context[CallContext.ARGUMENTS].as_pointer(INT64, constant=True)
        self.sizes: dict[Symbol, Value] = {}
        self.task_count: Dim = 0
        self.work: Dim = 0
        self.operations: Dim = 0  # Multiplications and additions of GEMMs, for profiles.
        self.thread_bytes: Dim = 0
        kernel = writer.kernel
        self._buffers = [
            self._operand(number).as_pointer(buffer.dtype, constant=number > 1)
            for number, buffer in enumerate([kernel.target, *kernel.buffers.values()], 1)
        ]
        self._buffers[TARGET] += self._operand(0)

    def _operand(self, number: int) -> Value:
        return self._table[self._operands[number]]

    def buffer(self, number: int) -> Pointer:
        return self._buffers[number]

    def symbol_value(self, symbol: Symbol) -> Value:
        if symbol in self._symbols:
            return self._symbols[symbol]
        if symbol not in self.sizes:
            assert symbol.extent is None, f"the index {symbol} has no value here"
            number = 1 + len(self._buffers) + len(self.sizes)
            self.sizes[symbol] = self.in_prologue(lambda: self._operand(number))
        return self.sizes[symbol]

    @contextmanager
    def tasks(self, count: Dim, work: Dim) -> Iterator[Dim]:
        """Loop over this call's share of `count` tasks, which take `work` cycles in all.

        Neighbouring tasks tend to run on one thread. A small task costs only its index arithmetic.
        """
        self.task_count, self.work = count, work
        if count == 1:
            yield 0
            return
        with self.loop(self._begin, self._end) as number:
            yield self.as_dim(number, count)

    def memory(self, dtype: DType, count: Dim) -> Pointer:
        """Uninitialised elements that belong to this thread. They last while the function runs."""
        start = self.thread_bytes
        self.thread_bytes += dims.round_up(count * dtype.itemsize, ALIGNMENT)
        return (self._memory + start).cast(dtype)

    def fail(self, check: int, value: Value, limit: Value) -> None:
        """Record a failed check, unless the call has already failed or been stopped."""
        root = self._context[CallContext.ROOT].as_pointer(INT64)
        is_first = atomics.replace(root + CallContext.STATUS, Status.RUNNING, Status.CHECK_FAILED)
        with self.if_then(is_first):
            command = self._context[CallContext.COMMAND]
            root[CallContext.CHECK], root[CallContext.CHECK_COMMAND] = check, command
            root[CallContext.CHECK_VALUE], root[CallContext.CHECK_LIMIT] = value, limit

"""Turns a schedule into a plan, in the order that every device follows.

A plan is a list of commands, whose operands are slots of an argument table. This module decides
which buffers get a slot, which share memory, and which kernels share code. A device's subclass says
what a slot and a command look like.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import ClassVar, Generic, TypeVar

from onnxjit.base import progress
from onnxjit.ir.region import Region, RegionInput
from onnxjit.ir.tensor import Tensor
from onnxjit.passes.schedule.memory_plan import share_scratch
from onnxjit.passes.schedule.schedule import Buffer, Kernel, Loop, Schedule, kernels

Code = TypeVar("Code")  # What a device generates for one kernel.
Built = TypeVar("Built")  # Its kind of plan.


class PlanBuilder(ABC, Generic[Code, Built]):
    """Builds one plan."""

    # Whether iterations of an independent loop may run at once, each with its own scratch memory.
    runs_iterations_in_parallel: ClassVar[bool]

    def __init__(self, region: Region, schedule: Schedule) -> None:
        self.region, self.schedule = region, schedule
        self._slots: dict[Buffer, int] = {}
        self._generated: dict[Hashable, Code] = {}

    def build(self) -> Built:
        self._place_ports()
        self._place_scratch()
        constants = {
            buffer: tensor
            for kernel in kernels(self.schedule.items)
            for tensor, buffer in kernel.buffers.items()
            if tensor.foldable
        }
        self._begin(constants)
        self._add_commands(self.schedule.items)
        return self._finish({self._slot(buffer): tensor for buffer, tensor in constants.items()})

    def _place_ports(self) -> None:
        for described in self.region.inputs:
            buffer = self.schedule.buffers.get(described.tensor)
            slot = self._add_input(described, is_read=buffer is not None)
            if buffer is not None and slot is not None:
                self._slots[buffer] = slot
        for tensor, buffer in zip(self.region.outputs, self.schedule.outputs, strict=True):
            self._slots[buffer] = self._add_output(tensor)

    def _place_scratch(self) -> None:
        items = self.schedule.items
        every_kernel = list(kernels(items))
        written = {kernel.target for kernel in every_kernel}
        private: set[Buffer] = set()
        if self.runs_iterations_in_parallel:
            private = {kernel.target for kernel in every_kernel if kernel.is_private}
        for buffers in share_scratch(items, {*self.schedule.outputs, *private}):
            self._slots.update(self._add_scratch(buffers, is_private=False))
        # These live within one iteration, so the loops around them do not lengthen their lives.
        for buffers in share_scratch(every_kernel, written - private):
            self._slots.update(self._add_scratch(buffers, is_private=True))

    def _add_commands(self, items: Sequence[Kernel | Loop]) -> None:
        for item in items:
            if isinstance(item, Loop):
                with self._loop(item):
                    self._add_commands(item.body)
            else:
                self._add_launches(item, self._code(item))

    def _code(self, kernel: Kernel) -> Code:
        key = self._code_key(kernel)
        if key not in self._generated:
            progress.report(f"generating kernel {len(self._generated) + 1}")
            self._generated[key] = self._generate(kernel)
        return self._generated[key]

    def _slot(self, buffer: Buffer) -> int:
        """The slot that holds a buffer's address."""
        if buffer not in self._slots:
            self._slots[buffer] = self._slot_for_unplaced()
        return self._slots[buffer]

    # What a device supplies, in the order in which `build` asks for it.

    @abstractmethod
    def _add_input(self, described: RegionInput, *, is_read: bool) -> int | None:
        """Returns the slot of its address. One whose elements no kernel reads needs none."""

    @abstractmethod
    def _add_output(self, tensor: Tensor) -> int:
        """Returns the slot of its address."""

    @abstractmethod
    def _add_scratch(
        self, buffers: Sequence[Buffer], *, is_private: bool
    ) -> Iterable[tuple[Buffer, int]]:
        """Add memory that `buffers` use in turn, and return the slot of each.

        Private memory exists once for each iteration that is running. It is added last.
        """

    def _begin(self, constants: Collection[Buffer]) -> None:
        """Add what must precede the first kernel."""

    @abstractmethod
    def _slot_for_unplaced(self) -> int:
        """For an empty buffer, which nothing writes, or a constant that `_begin` did not place."""

    @abstractmethod
    def _loop(self, loop: Loop) -> AbstractContextManager[None]:
        """Repeat the commands that are added within this context."""

    def _code_key(self, kernel: Kernel) -> Hashable:
        """Equal for kernels that can share their code."""
        return kernel.structure()

    @abstractmethod
    def _generate(self, kernel: Kernel) -> Code:
        """Run the kernel's template, and compile what it wrote."""

    @abstractmethod
    def _add_launches(self, kernel: Kernel, code: Code) -> None:
        """Add the commands that run `code` on this kernel's buffers."""

    @abstractmethod
    def _finish(self, constants: Mapping[int, Tensor]) -> Built:
        """`constants` are by slot, in the order of their first use."""

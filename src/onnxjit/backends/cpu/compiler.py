"""The stages from a traced region to a plan."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

from onnxjit.backends.cpu.constants import Constants
from onnxjit.backends.cpu.lowering import CPU_RULES
from onnxjit.backends.cpu.plan_builder import CpuPlanBuilder
from onnxjit.backends.cpu.template import LoweringContext
from onnxjit.base.settings import Settings
from onnxjit.codegen.isa import target as targets
from onnxjit.codegen.isa.target import Target
from onnxjit.ir import Tensor
from onnxjit.ir.origins import Origins
from onnxjit.ir.region import Region
from onnxjit.passes.dump import Dump
from onnxjit.passes.pipeline import schedule_region
from onnxjit.passes.schedule.layout import Layouts
from onnxjit.passes.schedule.tiling import tile_by_sample
from onnxjit.runtime.plan import Plan


class Compiler:
    """One for each session, whose plans share their packed weights."""

    def __init__(self, settings: Settings, target: Target | None = None) -> None:
        self.settings, self.target = settings, target or targets.current()
        self._constants = Constants()
        self._weight_facts: WeakKeyDictionary[Tensor, dict[Any, Any]] = WeakKeyDictionary()

    def compile(self, region: Region) -> Plan:
        dump = Dump(Origins(region.nodes))

        def lower(outputs: Sequence[Tensor], layouts: Layouts) -> list[Tensor]:
            if self.settings.optimize:
                outputs = tile_by_sample(outputs, layouts, dump, self.target.tuning)
            context = LoweringContext(self.target, self.settings, layouts, self._weight_facts)
            return CPU_RULES.apply(outputs, dump, context)

        with dump.origins.naming_failed_checks():
            schedule = schedule_region(region, lower, dump, optimize=self.settings.optimize)
            return CpuPlanBuilder(region, schedule, self.target, self._constants, dump).build()

"""The stages from a traced region to a plan."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Sequence

from onnxjit import cpu
from onnxjit.codegen import target as targets
from onnxjit.codegen.target import Target
from onnxjit.cpu.constants import Constants
from onnxjit.cpu.kernel import Machine
from onnxjit.cpu.lowering import CPU_RULES
from onnxjit.cpu.planner import Planner
from onnxjit.ir import Tensor
from onnxjit.ir.origins import Origins
from onnxjit.ir.region import Region
from onnxjit.passes.dump import Dump
from onnxjit.passes.images import run_image_by_image
from onnxjit.passes.layout import Layouts
from onnxjit.passes.pipeline import schedule_region
from onnxjit.runtime.plan import Plan
from onnxjit.runtime.settings import Settings

# Each module registers its own templates.
for _module in pkgutil.walk_packages(cpu.__path__, f"{cpu.__name__}."):
    importlib.import_module(_module.name)


class Compiler:
    """One for each session, whose plans share their packed weights."""

    def __init__(self, settings: Settings, target: Target | None = None) -> None:
        self.settings, self.target = settings, target or targets.current()
        self._constants = Constants()

    def compile(self, region: Region) -> Plan:
        dump = Dump(Origins(region.nodes))

        def lower(outputs: Sequence[Tensor], layouts: Layouts) -> list[Tensor]:
            if self.settings.optimize:
                outputs = run_image_by_image(outputs, layouts, dump)
            return CPU_RULES.apply(outputs, dump, Machine(self.target, self.settings, layouts))

        with dump.origins.naming_failed_checks():
            schedule = schedule_region(region, lower, dump, optimize=self.settings.optimize)
            return Planner(self.target, dump).build(region, schedule, self._constants)

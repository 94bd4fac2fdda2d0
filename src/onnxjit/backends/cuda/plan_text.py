"""A plan as text, for a dump."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import xxhash

from onnxjit.backends.cuda.device.modules import GpuFunction
from onnxjit.backends.cuda.plan import Launch, Library, Plan, Step
from onnxjit.ir import Tensor
from onnxjit.ir.evaluator import evaluate


def plan_lines(
    plan: Plan, sources: Mapping[GpuFunction, str], constants: Mapping[int, Tensor]
) -> Iterator[str]:
    """`sources` gives each function as the dump's `FILE:FUNCTION`."""
    for role, ports in (("input", plan.inputs), ("output", plan.outputs)):
        yield from (f"{role} {x.dtype}{list(x.shape)} in cell {x.cell}" for x in ports)
    for cell, sizes in plan.scratch.items():
        yield f"cell {cell}: scratch for {', '.join(sorted(map(str, sizes)))} bytes"
    for cell, tensor in constants.items():
        data = np.asarray(evaluate([tensor])[0]).tobytes()
        yield f"cell {cell}: {len(data)} bytes, {xxhash.xxh3_64_hexdigest(data)}"
    yield from _step_lines(plan.steps, sources)
    yield from (f"may raise {x.error.__name__}: {x.message}" for x in plan.failures)


def _step_lines(steps: Sequence[Step], sources: Mapping[GpuFunction, str]) -> Iterator[str]:
    for step in steps:
        if isinstance(step, Launch):
            yield f"launch {sources[step.function]} {step.operands}, blocks {step.blocks}"
        elif isinstance(step, Library):
            yield f"library {_values(step.problem)} {step.operands}  # {step.problem}"
        else:
            cells = f"counter {step.counter}, condition {step.condition}, swaps {step.swaps}"
            yield f"repeat {step.trips} times, {cells}"
            yield from (f"  {line}" for line in _step_lines(step.body, sources))


def _values(problem: object) -> object:
    return [*map(_values, problem)] if isinstance(problem, tuple) else problem

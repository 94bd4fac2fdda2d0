"""A plan as text, for a dump. Whatever leaves its behaviour unchanged stands in comments."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import xxhash

from onnxjit.runtime.plan import Launch, Plan


def plan_lines(plan: Plan, sources: Mapping[str, str]) -> Iterator[str]:
    """`sources` gives each function as the dump's `FILE:FUNCTION`."""
    yield f"sizes {sources[plan.sizes_function]}"
    for role, ports in (("input", plan.inputs), ("output", plan.outputs)):
        yield from (f"{role} {x.dtype} of rank {x.rank} in cell {x.cell}" for x in ports)
    yield f"scratch in the cells from {plan.scratch.start} to {plan.scratch.stop}"
    for cell, value in enumerate(plan.frame):
        if (data := plan.constants.get(cell)) is not None:
            yield f"cell {cell}: {data.nbytes} bytes, {xxhash.xxh3_64_hexdigest(data.data)}"
        elif value:
            yield f"cell {cell}: {value}"
    for step in plan.steps:
        if isinstance(step, Launch):
            cells = f"{list(step.operands)}, tasks {step.tasks}, work {step.work}"
            yield f"launch {sources[step.function]} {cells}  # {step.title!r}"
            yield from (f"  may raise {x.error.__name__}: {x.message}" for x in step.failures)
        else:
            yield f"control {int(step.opcode)} {list(step.fields)}  # {step.opcode.name}"

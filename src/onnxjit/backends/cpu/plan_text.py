"""A plan as text, for a dump. Whatever leaves its behaviour unchanged stands in comments."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import xxhash

from onnxjit.runtime.plan import Launch, Plan


def plan_lines(plan: Plan, sources: Mapping[str, str]) -> Iterator[str]:
    """`sources` gives each function as the dump's `FILE:FUNCTION`."""
    yield f"sizes {sources[plan.size_function]}"
    for role, ports in (("input", plan.inputs), ("output", plan.outputs)):
        yield from (f"{role} {x.dtype} of rank {x.rank} in slot {x.slot}" for x in ports)
    yield f"scratch in the slots from {plan.scratch.start} to {plan.scratch.stop}"
    for slot, value in enumerate(plan.arguments):
        if (data := plan.constants.get(slot)) is not None:
            yield f"slot {slot}: {data.nbytes} bytes, {xxhash.xxh3_64_hexdigest(data.data)}"
        elif value:
            yield f"slot {slot}: {value}"
    for command in plan.commands:
        if isinstance(command, Launch):
            slots = f"{list(command.operands)}, tasks {command.tasks}, work {command.work}"
            yield f"launch {sources[command.function]} {slots}  # {command.title!r}"
            yield from (f"  may raise {x.error.__name__}: {x.message}" for x in command.failures)
        else:
            yield f"control {int(command.opcode)} {list(command.fields)}  # {command.opcode.name}"

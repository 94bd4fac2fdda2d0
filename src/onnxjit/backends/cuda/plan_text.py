"""A plan as text, for a dump."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import xxhash

from onnxjit.backends.cuda.device.modules import GpuFunction
from onnxjit.backends.cuda.plan import Command, Launch, LibraryLaunch, Plan
from onnxjit.ir import Tensor
from onnxjit.ir.evaluator import evaluate


def plan_lines(
    plan: Plan, sources: Mapping[GpuFunction, str], constants: Mapping[int, Tensor]
) -> Iterator[str]:
    """`sources` gives each function as the dump's `FILE:FUNCTION`."""
    for role, ports in (("input", plan.inputs), ("output", plan.outputs)):
        yield from (f"{role} {x.dtype}{list(x.shape)} in slot {x.slot}" for x in ports)
    for slot, sizes in plan.scratch.items():
        yield f"slot {slot}: scratch for {', '.join(sorted(map(str, sizes)))} bytes"
    for slot, tensor in constants.items():
        data = np.asarray(evaluate([tensor])[0]).tobytes()
        yield f"slot {slot}: {len(data)} bytes, {xxhash.xxh3_64_hexdigest(data)}"
    yield from _command_lines(plan.commands, sources)
    yield from (f"may raise {x.error.__name__}: {x.message}" for x in plan.failures)


def _command_lines(
    commands: Sequence[Command], sources: Mapping[GpuFunction, str]
) -> Iterator[str]:
    for command in commands:
        if isinstance(command, Launch):
            yield f"launch {sources[command.function]} {command.operands}, blocks {command.blocks}"
        elif isinstance(command, LibraryLaunch):
            yield f"library {_values(command.problem)} {command.operands}  # {command.problem}"
        else:
            slots = (
                f"counter {command.counter}, condition {command.condition}, swaps {command.swaps}"
            )
            yield f"repeat {command.trips} times, {slots}"
            yield from (f"  {line}" for line in _command_lines(command.body, sources))


def _values(problem: object) -> object:
    return [*map(_values, problem)] if isinstance(problem, tuple) else problem

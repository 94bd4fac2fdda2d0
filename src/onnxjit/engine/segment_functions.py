"""Makes functions of segments. Each returns the next `pc`, or None if it does not apply."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Container, Sequence
from typing import Any

import numpy as np

from onnxjit.base.errors import error_context
from onnxjit.engine.segments import Branch, CompiledRegion, HostCall, HostFunction, Segment
from onnxjit.frontend.load.graph import Recipe
from onnxjit.runtime.linker import LinkedPlan
from onnxjit.runtime.readings import as_fractions
from onnxjit.runtime.values import Ready, in_native_form, single
from onnxjit.runtime.workspace import Workspace

# By slot. None is the slot of whatever is left out.
SlotValues = dict[int | None, Any]
SegmentFunction = Callable[[SlotValues, Workspace], int | None]


def link_region(segment: CompiledRegion, linked: LinkedPlan) -> SegmentFunction:
    inputs, outputs = segment.inputs, segment.outputs
    dead, next_pc = segment.dead, segment.next_pc

    def run(values: SlotValues, workspace: Workspace) -> int | None:
        results = workspace.call(linked, [values[slot] for slot in inputs])
        if results is None:
            return None
        values.update(zip(outputs, results, strict=False))
        for slot in dead:
            del values[slot]
        return next_pc

    return run


def with_fractions(segment: Segment, run: SegmentFunction) -> SegmentFunction:
    """Make the inputs that hold another's floats as fractions, before `run` reads them."""
    fractions = list(segment.fractions.items())

    def run_with_fractions(values: SlotValues, workspace: Workspace) -> int | None:
        for slot, (source, reading) in fractions:
            values[slot] = as_fractions(values[source], reading)
            if values[slot] is None:
                return None
        return run(values, workspace)

    return run_with_fractions if fractions else run


def link_host(segment: Segment, exported: Container[int | None]) -> SegmentFunction:
    """Results in the `exported` slots go to the caller, who may write to them."""
    if isinstance(segment, Branch):
        return _link_branch(segment)
    assert isinstance(segment, HostCall)
    function = segment.function or (_bind_recipe(segment.recipe) if segment.recipe else _move)
    inputs, dead, next_pc = segment.inputs, segment.dead, segment.next_pc
    constants, shapes, origin = segment.constants, segment.shapes, segment.origin
    outputs = [
        (number, slot, _owned if slot in exported else in_native_form)
        for number, slot in enumerate(segment.outputs)
        if slot is not None
    ]

    def run(values: SlotValues, workspace: Workspace) -> int | None:
        if constants:
            values.update(constants.items())
        arguments = [*map(values.get, inputs)]
        if shapes is not None and shapes != shapes_of(arguments):
            return None
        try:
            results = workspace.call_host(origin, function, arguments)
            if results is None:
                return None
            if type(results) is Ready:
                for number, slot, _ in outputs:
                    values[slot] = results[number]
            else:
                for number, slot, convert in outputs:
                    values[slot] = convert(results[number])
        except Exception:
            # Entered only now, since that takes longer than a short instruction.
            with error_context(origin):
                raise
        for slot in dead:
            del values[slot]
        return next_pc

    return run


def _link_branch(segment: Branch) -> SegmentFunction:
    [slot], constants, role = segment.inputs, segment.constants, f"{segment.origin}: the condition"

    def run(values: SlotValues, workspace: Workspace) -> int:
        workspace.check_running()  # Every iteration of a loop in Python passes here.
        taken = single(constants[slot] if slot in constants else values[slot], role)
        return segment.next_pc if taken else segment.otherwise

    return run


def shapes_of(values: Sequence[Any]) -> list[tuple[int, ...] | None]:
    return [getattr(value, "shape", None) for value in values]


def _move(*inputs: Any) -> Sequence[Any]:
    return inputs


def _bind_recipe(recipe: Recipe) -> HostFunction:
    """Bind a host operator, importing its own module alone."""
    from onnxjit.frontend import registry

    importlib.import_module(recipe.module)
    definition = registry.DEFINITIONS[recipe.node.domain, recipe.node.op_type][recipe.since]
    function = definition.bind_host(recipe.node, recipe.version)
    assert function is not None
    return function


def _owned(value: Any) -> Any:
    """A host operator may return views of its inputs and tables. Maps are always made afresh."""
    if isinstance(value, np.ndarray | np.generic):
        return in_native_form(np.array(value, order="C"))
    if value is None or isinstance(value, dict) or (value and isinstance(value[0], dict)):
        return value
    return [_owned(element) for element in value]

"""What the ONNX schemas say about a node."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import onnx.defs

from onnxjit.base.errors import InvalidGraph
from onnxjit.base.signature import ValueType
from onnxjit.frontend.load.graph import Graph, Node

# Every schema up to these opsets has been read against our definitions. Later ones are refused.
REVIEWED = {"": 29, "ai.onnx.ml": 5, "ai.onnx.preview": 1, "ai.onnx.preview.training": 1}

# Spelled as the schemas do, such as "seq(tensor(float))". None where it is not known.
TypeName = str | None

_ATTRIBUTE_CLASSES: dict[str, Any] = {
    "FLOAT": float,
    "INT": int,
    "STRING": str | bytes,
    "TENSOR": np.ndarray,
    "SPARSE_TENSOR": np.ndarray,
    "GRAPH": Graph,
    "TYPE_PROTO": ValueType,
}


@dataclass(frozen=True)
class Formal:
    """An input or output. All those of one `variable` have the same type."""

    variable: str | None
    types: frozenset[str]


@dataclass(frozen=True)
class Schema:
    version: int
    attributes: Mapping[str, str]  # With the names of their types.
    required: frozenset[str]
    # The last entry also covers any further inputs or outputs.
    inputs: tuple[Formal, ...]
    outputs: tuple[Formal, ...]
    max_inputs: int
    max_outputs: int

    def check_node(self, node: Node) -> None:
        for name, value in node.attributes.items():
            if name not in self.attributes:
                raise InvalidGraph(f'version {self.version} of it has no attribute "{name}"')
            if not _has_type(value, self.attributes[name]):
                raise InvalidGraph(f'the attribute "{name}" must be {self.attributes[name]}')
        if missing := self.required - node.attributes.keys():
            raise InvalidGraph(f'the attribute "{min(missing)}" is missing')
        for kind, names, limit in (
            ("inputs", node.inputs, self.max_inputs),
            ("outputs", node.outputs, self.max_outputs),
        ):
            if any(names[limit:]):
                raise InvalidGraph(
                    f"it has {len(names)} {kind}, and version {self.version} takes at most {limit}"
                )

    def infer_types(self, node: Node, types: Sequence[TypeName]) -> list[TypeName]:
        """Check the types of the inputs, and return those of the outputs."""
        bound: dict[str | None, tuple[str, str]] = {}
        for number, (name, found) in enumerate(zip(node.inputs, types, strict=False)):
            if found is None:
                continue
            formal = self.inputs[min(number, len(self.inputs) - 1)]
            if found not in formal.types:
                listed = ", ".join(sorted(map(_describe, formal.types)))
                raise InvalidGraph(
                    f'the input "{name}" is {_describe(found)}, and version {self.version} '
                    f"of the operator takes {listed}"
                )
            if formal.variable:
                first, wanted = bound.setdefault(formal.variable, (name, found))
                if found != wanted:
                    raise InvalidGraph(
                        f'the inputs must have one type, but "{first}" is {_describe(wanted)} '
                        f'and "{name}" is {_describe(found)}'
                    )

        def output_type(number: int) -> TypeName:
            formal = self.outputs[min(number, len(self.outputs) - 1)]
            if formal.variable in bound:
                return bound[formal.variable][1]
            return next(iter(formal.types)) if len(formal.types) == 1 else None

        return [output_type(number) for number in range(len(node.outputs))]


def type_name(declared: ValueType) -> TypeName:
    """Maps have none, since the schemas spell their types in several ways."""
    if declared.kind == "tensor":
        return str(declared) if declared.dtype else None
    if declared.kind in ("seq", "optional") and declared.element and type_name(declared.element):
        return str(declared)
    return None


def _describe(name: str) -> str:
    return name.removeprefix("tensor(").removesuffix(")") if name.startswith("tensor") else name


def _has_type(value: Any, name: str) -> bool:
    if name in _ATTRIBUTE_CLASSES:
        return isinstance(value, _ATTRIBUTE_CLASSES[name])
    element = name.removesuffix("S")
    return isinstance(value, tuple) and all(_has_type(each, element) for each in value[:1])


@cache
def find(domain: str, name: str, opset: int) -> Schema | None:
    if domain not in REVIEWED or not 0 < opset < 1 << 31:
        return None
    try:
        schema: Any = onnx.defs.get_schema(name, opset, domain)
    except onnx.defs.SchemaError:
        return None
    variables = {constraint.type_param_str for constraint in schema.type_constraints}

    def read(formals: Sequence[Any]) -> tuple[Formal, ...]:
        return tuple(
            Formal(
                formal.type_str if formal.is_homogeneous and formal.type_str in variables else None,
                frozenset(formal.types),
            )
            for formal in formals
        )

    return Schema(
        schema.since_version,
        {name: attribute.type.name for name, attribute in schema.attributes.items()},
        frozenset(name for name, attribute in schema.attributes.items() if attribute.required),
        read(schema.inputs),
        read(schema.outputs),
        schema.max_input,
        schema.max_output,
    )

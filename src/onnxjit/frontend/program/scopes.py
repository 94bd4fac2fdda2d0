"""The names and attributes that a node can see."""

from __future__ import annotations

import dataclasses
from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from onnxjit.base.errors import InvalidGraph
from onnxjit.frontend.load.graph import AttributeReference, Graph, LocalFunction, Node


@dataclass(frozen=True)
class NameScope:
    opsets: Mapping[str, int]
    # Slots by name. None is an optional input that a function's caller left out.
    names: ChainMap[str, int | None] = field(default_factory=ChainMap)
    attributes: Mapping[str, Any] = field(default_factory=dict)
    prefix: str = ""  # The labels of the calls that lead here.

    def child(self) -> NameScope:
        return dataclasses.replace(self, names=self.names.new_child())

    def find(self, name: str) -> int | None:
        if name and name not in self.names:
            raise InvalidGraph(f'"{name}" is not an input, an initializer or the result of a node')
        return self.names[name] if name else None

    def require(self, name: str) -> int:
        slot = self.find(name)
        if slot is None:
            raise InvalidGraph(f'the value "{name}" is required, and was left out')
        return slot

    def resolve(self, node: Node) -> Node:
        """The node as it stands in this call of its function."""
        attributes = {}
        for name, value in node.attributes.items():
            if not isinstance(value, AttributeReference):
                attributes[name] = value
            elif value.name not in self.attributes:
                raise InvalidGraph(f'no function declares the attribute "{value.name}" here')
            elif self.attributes[value.name] is not None:
                attributes[name] = self.attributes[value.name]
        inputs = tuple("" if self.find(name) is None else name for name in node.inputs)
        name = self.prefix + node.label
        return Node(
            node.domain, node.op_type, name, inputs, node.outputs, attributes, node.overload
        )

    def enter(self, function: LocalFunction, call: Node) -> NameScope:
        """The scope of the body of `function`."""
        body = function.body
        for kind, given, formal in (
            ("inputs", call.inputs, body.inputs),
            ("outputs", call.outputs, body.outputs),
        ):
            if len(given) > len(formal):
                raise InvalidGraph(f"the function has {len(formal)} {kind}, not {len(given)}")
        if unknown := call.attributes.keys() - function.attributes.keys():
            raise InvalidGraph(f'the function has no attribute "{min(unknown)}"')
        names: dict[str, int | None] = {value.name: None for value in body.inputs}
        names.update(zip(list(names), map(self.find, call.inputs), strict=False))
        given_attributes = {
            name: Closure(**vars(value), scope=self) if type(value) is Graph else value
            for name, value in call.attributes.items()
        }
        attributes = {**function.attributes, **given_attributes}
        return NameScope(function.opsets, ChainMap(names), attributes, f"{call.label}/")


@dataclass(eq=False, kw_only=True)
class Closure(Graph):
    """A graph passed to a function. It reads the names around the call."""

    scope: NameScope

"""A model as plain Python data."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from onnxjit.base.dtypes import Array
from onnxjit.base.signature import ModelMetadata, Signature, ValueInfo


@dataclass(eq=False)
class Node:
    """An attribute is a number, str, array, `Graph`, `ValueType`, or a tuple of one of those."""

    domain: str
    op_type: str
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, Any]
    overload: str = ""

    @property
    def label(self) -> str:
        return self.name or next(filter(None, self.outputs), "")

    @property
    def subgraphs(self) -> list[Graph]:
        return [value for value in self.attributes.values() if isinstance(value, Graph)]

    def __str__(self) -> str:
        return f'node "{self.label}" ({self.op_type})'


@dataclass(frozen=True)
class Recipe:
    """Says how to bind a host operator again, in a process that has not read the model."""

    module: str
    node: Node
    since: int
    version: int


@dataclass(eq=False)
class Graph:
    nodes: list[Node]
    inputs: list[ValueInfo]
    outputs: list[ValueInfo]
    initializers: dict[str, Array]


@dataclass(frozen=True)
class AttributeReference:
    """In a function's body, stands for the attribute of this name in the call."""

    name: str


@dataclass(eq=False)
class LocalFunction:
    """A model-local function. Its body has no initializers, and declares no types."""

    body: Graph
    opsets: dict[str, int]
    attributes: dict[str, Any]  # With their defaults, or None.
    byte_size: int


@dataclass(eq=False)
class Model:
    graph: Graph
    opsets: dict[str, int]
    ir_version: int = 0
    metadata: ModelMetadata = field(default_factory=ModelMetadata)
    # By domain, name and overload.
    functions: dict[tuple[str, str, str], LocalFunction] = field(default_factory=dict)

    def signature(self) -> Signature:
        graph = self.graph
        fed = tuple(value for value in graph.inputs if value.name not in graph.initializers)
        defaulted = tuple(value for value in graph.inputs if value.name in graph.initializers)
        # Before IR version 4 every initializer had to be listed as an input.
        overridable = defaulted if self.ir_version >= 4 else ()
        return Signature(fed, tuple(graph.outputs), overridable, self.metadata)

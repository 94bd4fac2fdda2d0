"""What can be told of a model with neither its weights nor support for its operators."""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import onnx

from onnxjit.base import dtypes
from onnxjit.base.errors import OnnxJitError
from onnxjit.base.signature import ValueInfo, ValueType
from onnxjit.frontend.load.graph import Graph, Model, Node


@dataclass(frozen=True)
class Weight:
    name: str
    type: str
    shape: tuple[int, ...]
    bytes: int  # As the file packs it.


def _nodes(graph: onnx.GraphProto | onnx.FunctionProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        for subgraph in _subgraphs(node):
            yield from _nodes(subgraph)


def _subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [entry.g for entry in node.attribute if entry.HasField("g")]


def _all_nodes(proto: onnx.ModelProto) -> list[onnx.NodeProto]:
    return [*_nodes(proto.graph), *(node for each in proto.functions for node in _nodes(each))]


def _full_name(node: onnx.NodeProto | Node) -> str:
    return node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"


def count_operators(proto: onnx.ModelProto) -> dict[str, int]:
    return dict(Counter(map(_full_name, _all_nodes(proto))).most_common())


def list_weights(proto: onnx.ModelProto) -> list[Weight]:
    """Initializers and the values of `Constant` nodes, largest first."""
    nodes = _all_nodes(proto)
    graphs = [proto.graph, *(graph for node in nodes for graph in _subgraphs(node))]
    tensors = [(tensor.name, tensor) for graph in graphs for tensor in graph.initializer]
    tensors += [(x.values.name, x.values) for graph in graphs for x in graph.sparse_initializer]
    tensors += [
        ("".join(node.output), entry.t)
        for node in nodes
        for entry in node.attribute
        if node.op_type == "Constant" and entry.HasField("t")
    ]
    weights = []
    for name, tensor in tensors:
        dtype = dtypes.from_number(tensor.data_type)
        size = sum(map(len, tensor.string_data)) or (math.prod(tensor.dims) * dtype.bits + 7) // 8
        weights.append(Weight(name, str(dtype), tuple(tensor.dims), size))
    return sorted(weights, key=lambda weight: -weight.bytes)


def list_tensors(proto: onnx.ModelProto) -> dict[str, str]:
    """What the main graph computes, in order, each with the node that computes it."""
    return {
        name: str(Node(node.domain, node.op_type, node.name, (), tuple(node.output), {}))
        for node in proto.graph.node
        for name in filter(None, node.output)
    }


def find_refusals(model: Model) -> Counter[tuple[str, str]]:
    """Count the nodes that are refused, by operator and reason. A load stops at the first one."""
    from onnxjit.frontend.program.builder import build_program

    def untyped(names: tuple[str, ...]) -> list[ValueInfo]:
        return [ValueInfo(name, ValueType("unknown")) for name in dict.fromkeys(names) if name]

    refusals: Counter[tuple[str, str]] = Counter()
    pending = list(model.graph.nodes)
    for node in pending:
        if node.subgraphs:
            pending += [inner for graph in node.subgraphs for inner in graph.nodes]
            continue
        alone = Graph([node], untyped(node.inputs), untyped(node.outputs), {})
        try:
            build_program(dataclasses.replace(model, graph=alone))
        except OnnxJitError as error:
            refusals[_full_name(node), error.detail.removeprefix(f"{node}: ")] += 1
    return refusals

"""The order in which a graph's nodes are read."""

from __future__ import annotations

from collections.abc import Container, Iterator

from onnxjit.base.errors import InvalidGraph
from onnxjit.frontend.load.graph import Graph, Node


def sorted_nodes(graph: Graph, defined: Container[str]) -> list[Node]:
    """Put each node after those that it reads. `defined` holds the graph's other values."""
    producers: dict[str, Node] = {}
    for node in graph.nodes:
        for name in filter(None, node.outputs):
            if name in producers or name in defined:
                raise InvalidGraph(f'the name "{name}" is defined twice').within(str(node))
            producers[name] = node
    finished: dict[Node, None] = {}
    path: dict[Node, Iterator[str]] = {}
    for root in graph.nodes:
        if root not in finished:
            path[root] = names_read(root)
        while path:
            # Popping and putting back finds the last entry in constant time.
            node, names = path.popitem()
            name = next((n for n in names if n in producers and producers[n] not in finished), "")
            if not name:
                finished[node] = None
                continue
            path[node] = names
            if producers[name] in path:
                raise InvalidGraph(f'the graph has a cycle through "{name}"').within(str(node))
            path[producers[name]] = names_read(producers[name])
    return list(finished)


def names_read(node: Node) -> Iterator[str]:
    yield from node.inputs
    for graph in node.subgraphs:
        own = {value.name for value in graph.inputs} | graph.initializers.keys()
        own.update(name for each in graph.nodes for name in each.outputs)
        yield from (value.name for value in graph.outputs if value.name not in own)
        yield from (name for each in graph.nodes for name in names_read(each) if name not in own)

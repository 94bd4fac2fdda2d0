"""Finds model-local functions, and keeps their inlining within a budget."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from onnxjit.base.errors import Fail, InvalidArgument, InvalidGraph
from onnxjit.frontend.load import schemas
from onnxjit.frontend.load.graph import Graph, LocalFunction, Model, Node

# Of functions and subgraphs within each other.
MAX_DEPTH = 100

NODE_LIMIT = "session.function_expansion_node_limit"
BYTE_LIMIT = "session.function_expansion_byte_limit"
_DEFAULT_LIMITS = {NODE_LIMIT: 1_000_000, BYTE_LIMIT: 1 << 30}


class LocalFunctions:
    """Finds a model's functions, and refuses a call before it expands past the limits."""

    def __init__(self, model: Model, config: Mapping[str, str]) -> None:
        self._functions = model.functions
        self._limits = {key: _read_limit(config, key) for key in _DEFAULT_LIMITS}
        self._spent_nodes = self._spent_bytes = 0
        self._costs: dict[LocalFunction, tuple[int, int]] = {}

    def find(self, node: Node, opsets: Mapping[str, int]) -> LocalFunction | None:
        """A standard operator wins over a function of its name."""
        function = self._functions.get((node.domain, node.op_type, node.overload))
        if function and schemas.find(node.domain, node.op_type, opsets.get(node.domain, 0)):
            return None
        return function

    def admit(self, function: LocalFunction, call: Node) -> None:
        self._check(call.op_type, self._cost(function, {function: call.op_type}))
        self._spent_bytes += function.byte_size

    def count(self, node: Node) -> None:
        """Count an inlined node. Graphs passed as attributes can add to what `admit` foresaw."""
        self._spent_nodes += 1
        self._check(node.label, (0, 0))

    def _check(self, name: str, costs: tuple[int, int]) -> None:
        nodes, size = costs
        totals = {NODE_LIMIT: self._spent_nodes + nodes, BYTE_LIMIT: self._spent_bytes + size}
        for key, limit in self._limits.items():
            if totals[key] > limit:
                raise Fail(f'inlining the function "{name}" exceeds the {key} of {limit:,}')

    def _cost(self, function: LocalFunction, path: dict[LocalFunction, str]) -> tuple[int, int]:
        """The nodes and bytes of a call, with all calls in it."""
        if function not in self._costs:
            check_depth(len(path))
            nodes, size = 0, function.byte_size
            for node in _all_nodes(function.body):
                nodes += 1
                if called := self.find(node, function.opsets):
                    if called in path:
                        chain = " -> ".join([*path.values(), node.op_type])
                        raise InvalidGraph(f'the function "{node.op_type}" is recursive: {chain}')
                    more_nodes, more_size = self._cost(called, {**path, called: node.op_type})
                    nodes, size = nodes + more_nodes, size + more_size
            self._costs[function] = nodes, size
        return self._costs[function]


def check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise Fail(f"functions and subgraphs are nested more than {MAX_DEPTH} deep")


def _all_nodes(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        yield node
        for subgraph in node.subgraphs:
            yield from _all_nodes(subgraph)


def _read_limit(config: Mapping[str, str], key: str) -> int:
    text = config.get(key, str(_DEFAULT_LIMITS[key]))
    if not (text.isascii() and text.isdigit() and len(text) <= 20 and int(text) > 0):
        raise InvalidArgument(f"{key} must be a positive integer, not {text!r}")
    return int(text)

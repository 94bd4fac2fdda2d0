"""Which of the model's nodes each tensor of one compilation comes from.

Tensors are shared between layers, sessions and threads, so they cannot say that themselves.
"""

from __future__ import annotations

from collections.abc import Collection, Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from onnxjit.base.dtypes import Array
from onnxjit.base.errors import OnnxJitError
from onnxjit.ir.evaluator import evaluate
from onnxjit.ir.primitives import elementwise, leaves, views
from onnxjit.ir.tensor import Tensor, topological

_MOVES = (views.VIEW, views.RESHAPE, views.STORE)


@dataclass(frozen=True, eq=False, repr=False)
class TracedNode:
    """A node of the model, as one trace saw it."""

    origin: str
    operands: Sequence[Tensor]
    results: Sequence[Tensor]
    producers: Sequence[TracedNode | None]  # Of each operand.


def only_moves(tensor: Tensor) -> bool:
    return tensor.op in _MOVES


def computed_part(tensor: Tensor) -> Tensor:
    """The tensor whose elements this one shows."""
    while tensor.op in _MOVES:
        tensor = tensor.inputs[0]
    return tensor


def parts_of(operands: Iterable[Tensor]) -> set[Tensor]:
    """The operands, and all that a view of one may read instead, since views merge."""
    return set(topological(operands, lambda x: x.op not in (*_MOVES, views.CONCAT)))


def _is_passed_on(result: Tensor, operands: Sequence[Tensor]) -> bool:
    return any(result is computed_part(x) for x in operands) or result in parts_of(operands)


class Origins:
    """Links each tensor to the nodes that made it, or to the tensors that it replaced.

    A link is *direct* if the tensor is that node's result, or has that tensor's value. Otherwise
    the tensor is an intermediate, such as a cast or a padded copy of an operand.
    """

    def __init__(self, nodes: Sequence[TracedNode] = ()) -> None:
        self.positions = {node: position for position, node in enumerate(nodes)}
        self._first: dict[Tensor, str] = {}
        self._links: dict[Tensor, dict[Tensor | TracedNode, bool]] = {}
        self._pattern_roots: set[Tensor] = set()
        self._computing: dict[TracedNode | None, TracedNode | None] = {}
        self._kept: Container[Tensor] = ()
        earlier: set[Tensor] = set()
        for node in nodes:
            self._add_node(node, earlier)

    def _add_node(self, node: TracedNode, earlier: set[Tensor]) -> None:
        """`earlier` holds the operands and results so far, at which a node's own tensors end."""
        for x in node.operands:
            earlier.update((x, computed_part(x)))
        computed = {computed_part(x) for x in node.results}
        # A result that exists already is an operand passed on, or else this node repeats another.
        existing = (x for x in computed if x in earlier or x in self._links)
        own = computed - {x for x in existing if _is_passed_on(x, node.operands)}

        def is_foreign(x: Tensor) -> bool:
            return x not in own and (x in earlier or x in computed)

        for x in topological([*node.results, *own], is_foreign):
            # All layers may share a view, such as a broadcast constant. It keeps its first node.
            if not is_foreign(x) and not (only_moves(x) and x in self._links):
                self._links.setdefault(x, {})[node] = x in own
                self._first.setdefault(x, node.origin)
        earlier.update(node.results, computed)
        is_view = not own and node.producers
        self._computing[node] = self._computing.get(node.producers[0]) if is_view else node

    def replace(self, old: Tensor, new: Tensor, *, is_pattern: bool = False) -> None:
        """Note that `new` computes `old`, and with `is_pattern` what only `old` needed too."""
        if new is old:
            return
        links, value = self._links, computed_part(new)
        is_direct = not only_moves(old) and not (
            value in links and _is_passed_on(value, old.inputs)
        )
        # Usually the inputs are linked already, which saves a walk.
        is_alone = all(map(links.__contains__, new.inputs))
        for x in [new] if is_alone else topological([new], links.__contains__):
            if x not in links and x.op is not leaves.INPUT:
                links[x], self._first[x] = {old: False}, self.origin(old)
        if is_direct and value in links:
            links[value][old] = True
            if is_pattern:
                self._pattern_roots.add(old)

    def origin(self, tensor: Tensor) -> str:
        """The first node that made `tensor`, as errors name it. Empty if none did."""
        return self._first.get(tensor, "")

    def set_final_graph(self, outputs: Sequence[Tensor]) -> None:
        """A tensor that is neither in this graph nor replaced there was merged into a pattern."""
        kept, pending = set[Tensor](), topological(outputs, lambda x: x.foldable)
        while pending:
            if (tensor := pending.pop()) not in kept:
                kept.add(tensor)
                pending += (x for x in self._links.get(tensor, ()) if isinstance(x, Tensor))
        self._kept = kept

    def nodes(self, tensors: Iterable[Tensor], *, direct: bool) -> set[TracedNode]:
        """The nodes that `tensors` help to compute, or with `direct` those that they complete."""
        found: set[TracedNode] = set()
        # Each entry: a tensor, whether only direct links count, and whether it was merged.
        pending = [(x, direct, False) for x in tensors]
        seen = set(pending)
        while pending:
            tensor, direct, is_merged = pending.pop()
            entries = []
            for source, is_direct in self._links.get(tensor, {}).items():
                if direct and not is_direct:
                    continue
                if isinstance(source, TracedNode):
                    found.add(source)
                else:
                    entries.append((source, direct, False))
            if is_merged or tensor in self._pattern_roots:
                merged = (x for x in tensor.inputs if x not in self._kept and not x.foldable)
                entries += [(x, True, True) for x in merged]
            pending += (entry for entry in entries if entry not in seen)
            seen.update(entries)
        return found

    def read_by(
        self, readers: Iterable[TracedNode], groups: Collection[Container[TracedNode]]
    ) -> set[TracedNode]:
        """The nodes in `groups` whose results reach `readers`, through views and each other."""
        found: set[TracedNode] = set()
        pending = list(readers) if groups else []
        while pending:
            for node in map(self._computing.get, pending.pop().producers):
                if node and node not in found and any(node in group for group in groups):
                    found.add(node)
                    pending.append(node)
        return found

    @contextmanager
    def naming_failed_checks(self) -> Iterator[None]:
        """A check of constants fails wherever those are first computed. Name its own node."""
        try:
            yield
        except OnnxJitError:
            self.run_constant_checks()
            raise

    def run_constant_checks(self) -> None:
        passed: dict[Tensor, Array] = {}
        for check in (x for x in self._links if x.op is elementwise.REQUIRE and x.foldable):
            try:
                [passed[check]] = evaluate([check], passed)
            except OnnxJitError as error:
                raise error.within(self.origin(check)) from None

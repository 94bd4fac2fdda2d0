"""Applies named rules to a graph, from its inputs up, until none fires."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from onnxjit.ir.tensor import Primitive, Tensor, topological
from onnxjit.passes.dump import Dump
from onnxjit.runtime.errors import naming

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Declined:
    """The pattern is there, and the rule does not apply. A rule that sees no pattern gives None."""

    reason: str


Outcome = Tensor | Declined | None


class RuleSet:
    """A rule takes a node, and returns an equal value that does not contain that node."""

    def __init__(self) -> None:
        self._rules: dict[Primitive | None, list[Callable[..., Outcome]]] = {}

    def rule(self, *roots: Primitive | None, first: bool = False) -> Callable[[F], F]:
        """Register a rule for nodes of these primitives; None means all, after their own rules."""

        def register(function: F) -> F:
            for root in roots:
                rules = self._rules.setdefault(root, [])
                rules.insert(0 if first else len(rules), function)
            return function

        return register

    def apply(self, roots: Sequence[Tensor], dump: Dump, *arguments: Any) -> list[Tensor]:
        """Rules receive `arguments` after the node. They see only the top of a constant."""
        done: dict[Tensor, Tensor] = {}

        def visit(roots: Sequence[Tensor]) -> list[Tensor]:
            for tensor in topological(roots, lambda x: x in done or x.foldable):
                if tensor not in done:
                    rebuilt = (
                        tensor
                        if tensor.foldable
                        else rebuild(tensor, [done[x] for x in tensor.inputs])
                    )
                    dump.origins.replace(tensor, rebuilt)
                    if rebuilt not in done:
                        replacement = self._replace(rebuilt, dump, arguments)
                        done[rebuilt] = rebuilt if replacement is None else visit([replacement])[0]
                    done[tensor] = done[rebuilt]
            return [done[root] for root in roots]

        return visit(roots)

    def _replace(self, tensor: Tensor, dump: Dump, arguments: Sequence[Any]) -> Tensor | None:
        own = () if tensor.foldable else self._rules.get(tensor.op, ())
        for rule in (*own, *self._rules.get(None, ())):
            try:
                outcome = rule(tensor, *arguments)
            except Exception:
                # Entered only now, since most rules return at once.
                with naming(dump.origins.origin(tensor)):
                    raise
            if isinstance(outcome, Declined):
                dump.note_rewrite(rule.__name__, tensor, outcome.reason)
            elif outcome is not None and outcome is not tensor:
                assert outcome.dtype is tensor.dtype, f"{rule.__name__} changed the type"
                dump.note_rewrite(rule.__name__, tensor)
                replacement = outcome.broadcast(tensor.shape)
                dump.origins.replace(tensor, replacement, is_pattern=True)
                return replacement
        return None


def rebuild(tensor: Tensor, inputs: Sequence[Tensor]) -> Tensor:
    if all(new is old for new, old in zip(inputs, tensor.inputs, strict=True)):
        return tensor
    return tensor.with_inputs(inputs)


# Rules that suit every device. The modules of `passes.rules` add to it.
GENERAL = RuleSet()

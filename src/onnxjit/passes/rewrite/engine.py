"""Applies named rules to a graph, from its inputs up, until none fires."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from onnxjit.base.errors import error_context
from onnxjit.ir.tensor import Primitive, Tensor, topological
from onnxjit.passes.dump import Dump


@dataclass(frozen=True)
class Declined:
    """The pattern is there, and the rule does not apply. A rule that sees no pattern gives None."""

    reason: str


Outcome = Tensor | Declined | None


@dataclass(frozen=True)
class Rule:
    """Takes a node, and returns an equal value that does not contain that node."""

    function: Callable[..., Outcome]
    roots: tuple[Primitive | None, ...]

    @property
    def name(self) -> str:
        return self.function.__name__

    def __call__(self, tensor: Tensor, *arguments: Any, **options: Any) -> Outcome:
        return self.function(tensor, *arguments, **options)


def rule(*roots: Primitive | None) -> Callable[[Callable[..., Outcome]], Rule]:
    """Make a rule for nodes of these primitives. None means all, after their own rules."""
    return lambda function: Rule(function, roots)


class RuleSet:
    """Of the rules for one primitive, the first in the list that fires wins."""

    def __init__(self, *rules: Rule) -> None:
        self.rules = rules
        self._by_root: dict[Primitive | None, list[Rule]] = {}
        for each in rules:
            for root in each.roots:
                self._by_root.setdefault(root, []).append(each)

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
        own = () if tensor.foldable else self._by_root.get(tensor.op, ())
        for each in (*own, *self._by_root.get(None, ())):
            try:
                outcome = each.function(tensor, *arguments)
            except Exception:
                # Entered only now, since most rules return at once.
                with error_context(dump.origins.origin(tensor)):
                    raise
            if isinstance(outcome, Declined):
                dump.note_rewrite(each.name, tensor, outcome.reason)
            elif outcome is not None and outcome is not tensor:
                assert outcome.dtype is tensor.dtype, f"{each.name} changed the type"
                dump.note_rewrite(each.name, tensor)
                replacement = outcome.broadcast(tensor.shape)
                dump.origins.replace(tensor, replacement, is_pattern=True)
                return replacement
        return None


def rebuild(tensor: Tensor, inputs: Sequence[Tensor]) -> Tensor:
    if all(new is old for new, old in zip(inputs, tensor.inputs, strict=True)):
        return tensor
    return tensor.with_inputs(inputs)

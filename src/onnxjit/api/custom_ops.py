"""Registers custom operators, for every later session or for those of one `SessionOptions`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from onnxjit.frontend.extensions import CustomOperator

F = TypeVar("F", bound=Callable[..., Any])


class OperatorRegistry:
    """Holds custom operators, with the latest first."""

    __slots__ = ()
    custom_operators: list[CustomOperator]

    def register_operator(
        self,
        domain: str,
        name: str,
        *,
        since: int = 1,
        until: int | None = None,
        numpy: bool = False,
        override: bool = False,
    ) -> Callable[[F], F]:
        """Like `onnxjit.register_operator`, but only for sessions with these options.

        These operators come before those of the whole process.
        """
        domain = "" if domain == "ai.onnx" else domain
        if since < 1 or (until is not None and until < since):
            raise ValueError(f"there are no opsets from {since} to {until}")
        if not override and _is_built_in(domain, name):
            raise ValueError(f'{name} of "{domain}" is built in; pass override=True to replace it')

        def register(function: F) -> F:
            operator = CustomOperator(domain, name, function, since, until, numpy)
            self.custom_operators.insert(0, operator)
            return function

        return register


def _is_built_in(domain: str, name: str) -> bool:
    from onnxjit.frontend import ops, registry
    from onnxjit.frontend.program import control

    ops.load_all()
    return (domain, name) in registry.DEFINITIONS or (domain, name) in control.STRUCTURES


class _ProcessRegistry(OperatorRegistry):
    def __init__(self) -> None:
        self.custom_operators = []


PROCESS = _ProcessRegistry()


def register_operator(
    domain: str,
    name: str,
    *,
    since: int = 1,
    until: int | None = None,
    numpy: bool = False,
    override: bool = False,
) -> Callable[[F], F]:
    """Decorate the function that defines an operator, for every later session.

    The function serves the opsets `since` to `until` of `domain`. It takes the node's inputs by
    position and its attributes by keyword, and returns one result or a tuple. It works on
    `onnxjit.ir.Tensor`s and is compiled. With `numpy`, it gets read-only arrays on each call
    instead, possibly from several threads at once.

    The latest registration that serves a node wins. Replacing a built-in operator raises
    `ValueError` without `override`.
    """
    return PROCESS.register_operator(
        domain, name, since=since, until=until, numpy=numpy, override=override
    )

"""Where operators are defined.

An operator is a function. Its positional parameters are the node's inputs (None where one is left
out), and its keyword-only parameters are the attributes. It may also ask for these keywords:

- `output_count`: how many outputs the node has.
- `version`: the opset in which the node's schema last changed.

Optional attributes that several operators share come as `**name: Unpack[SomeTypedDict]`.

A class may stand in for the function. It is built once, at load, from the keywords, and called
with the inputs: use that to check or index large attributes.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, TypeVar, get_args, get_type_hints

import numpy as np

from onnxjit.base.dtypes import BFLOAT16, FLOAT16, FLOAT32
from onnxjit.base.errors import Bailout, InvalidGraph, Unsupported
from onnxjit.frontend.load.graph import Node
from onnxjit.ir import Tensor
from onnxjit.runtime.values import Ready, in_native_form

F = TypeVar("F", bound=Callable[..., Any])
TraceFunction = Callable[..., Sequence[Tensor | None]]
HostOperator = Callable[..., Sequence[Any]]
# Whether a node draws random numbers, given those of its inputs that are constants.
DrawsRandom = Callable[[Node, Sequence[Tensor | None]], bool]

KEY_OPERATOR = Node("onnxjit", "RandomKey", "", (), ("key",), {})


class UseHost(Bailout):
    """Raised by an operator to hand these inputs to the `host_op` of the same name."""


def _is_attribute_set(parameter: inspect.Parameter) -> bool:
    return str(parameter.annotation).startswith("Unpack[")


class Implementation:
    """A function or class, with what its signature says."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    @cached_property
    def keywords(self) -> dict[str, bool]:
        """Whether each keyword is required."""
        parameters = inspect.signature(self.function).parameters.values()
        named = {p.name: p.default is p.empty for p in parameters if p.kind is p.KEYWORD_ONLY}
        for each in filter(_is_attribute_set, parameters):
            [attributes] = get_args(get_type_hints(self.function)[each.name])
            named |= dict.fromkeys(attributes.__annotations__, False)
        return named

    @cached_property
    def float_defaults(self) -> dict[str, float]:
        """An attribute holds a float32, so leaving one out must be like giving that float32."""
        parameters = inspect.signature(self.function).parameters.values()
        floats = (p for p in parameters if p.kind is p.KEYWORD_ONLY and type(p.default) is float)
        return {p.name: float(np.float32(p.default)) for p in floats}

    @cached_property
    def takes_any_keyword(self) -> bool:
        parameters = inspect.signature(self.function).parameters.values()
        return any(p.kind is p.VAR_KEYWORD and not _is_attribute_set(p) for p in parameters)

    @cached_property
    def positional(self) -> list[inspect.Parameter]:
        is_class = inspect.isclass(self.function)
        called = self.function.__call__ if is_class else self.function  # type: ignore[operator]
        parameters = list(inspect.signature(called).parameters.values())[is_class:]
        return [p for p in parameters if p.kind not in (p.KEYWORD_ONLY, p.VAR_KEYWORD)]

    def bind(self, node: Node, version: int) -> Callable[..., Any]:
        """Fix the attributes. Whatever the function does not take is refused, never ignored."""
        others = sorted(node.attributes.keys() - self.keywords.keys())
        if others and not self.takes_any_keyword:
            raise Unsupported(f'the attribute "{others[0]}" is not implemented')
        self._check_inputs(node.inputs)
        known = {"output_count": len(node.outputs), "version": version, **node.attributes}
        known = self.float_defaults | known
        for name, required in self.keywords.items():
            if required and name not in known:
                raise InvalidGraph(f'the attribute "{name}" is missing')
        keywords = {name: known[name] for name in (*self.keywords, *others) if name in known}
        bound = partial(self.function, **keywords)
        return bound() if inspect.isclass(self.function) else bound

    def _check_inputs(self, names: Sequence[str]) -> None:
        for number, parameter in enumerate(self.positional):
            if parameter.kind is parameter.VAR_POSITIONAL:
                return
            if parameter.default is parameter.empty and not any(names[number : number + 1]):
                raise InvalidGraph(f'input {number} ("{parameter.name}") is missing')
        for number, name in enumerate(names):
            if name and number >= len(self.positional):
                raise Unsupported(f'input {number} ("{name}") is not implemented')


@dataclass(eq=False)
class Definition:
    """The meaning of an operator from the opset `since` until its next definition."""

    domain: str
    name: str
    since: int
    compiled: Implementation | None = None
    host: Implementation | None = None
    widen: bool = True
    draws: DrawsRandom | None = None
    then: Implementation | None = None
    is_fresh: bool = False

    def bind_compiled(self, node: Node, version: int) -> TraceFunction | None:
        if self.compiled is None:
            return None
        function = self.compiled.bind(node, version)

        def trace(*inputs: Tensor | None) -> Sequence[Tensor | None]:
            results = function(*inputs)
            return [results] if isinstance(results, Tensor) else results

        return widened(trace) if self.widen else trace

    def bind_host(self, node: Node, version: int) -> HostOperator | None:
        if self.host is None:
            return None
        function = self.host.bind(node, version)

        def run(*inputs: Any) -> Sequence[Any]:
            results = function(*inputs)
            return results if isinstance(results, tuple) else (results,)

        def run_fresh(*inputs: Any) -> Sequence[Any]:
            results = function(*inputs)
            if isinstance(results, tuple):
                return Ready(map(in_native_form, results))
            return Ready((in_native_form(results),))

        return run_fresh if self.is_fresh else run


def widened(function: TraceFunction) -> TraceFunction:
    """Compute in float32 where inputs are 16-bit floats, and round the results once."""

    def trace(*inputs: Tensor | None) -> Sequence[Tensor | None]:
        tensors = [x for x in inputs if x is not None]
        halves = [x for x in tensors if x.dtype in (FLOAT16, BFLOAT16)]
        if not halves:
            return function(*inputs)
        results = function(
            *(x.cast(FLOAT32) if x is not None and x in halves else x for x in inputs)
        )
        dtype = next(x.dtype for x in tensors if x.dtype.is_float)
        return [y.cast(dtype) if y is not None and y.dtype is FLOAT32 else y for y in results]

    return trace


DEFINITIONS: dict[tuple[str, str], dict[int, Definition]] = {}


def _definition(domain: str, name: str, since: int) -> Definition:
    versions = DEFINITIONS.setdefault((domain, name), {})
    return versions.setdefault(since, Definition(domain, name, since))


def op(
    name: str,
    since: int = 1,
    *,
    domain: str = "",
    widen: bool = True,
    draws: DrawsRandom | None = None,
    then: Callable[..., Tensor] | None = None,
) -> Callable[[F], F]:
    """Define an operator over `Tensor`s. It returns one tensor, or a sequence of them.

    With `widen`, it sees 16-bit floats as float32, and its float32 results take the type of its
    first float input. Turn that off where elements are only moved, or where types are the point.
    Where `draws` holds, its last positional parameter gets a uint64 that is new on every run.
    If it computes the size of its result, it returns the inputs of `then`, which makes that result
    in an instruction of its own, and so may read the size.
    """

    def register(function: F) -> F:
        definition = _definition(domain, name, since)
        assert definition.compiled is None, f"{name}-{since} is defined twice"
        definition.compiled, definition.widen = Implementation(function), widen
        definition.draws, definition.then = draws, Implementation(then) if then else None
        return function

    return register


def host_op(
    name: str, since: int = 1, *, domain: str = "", fresh: bool = False
) -> Callable[[F], F]:
    """Define an operator over arrays, lists (sequences), dicts (maps) and None (no value).

    It returns one value, or a tuple of them, and never writes to an input. Beside an `op` of the
    same name and version, it serves strings, containers, and what that one declines with `UseHost`.
    `fresh` promises that its results share no memory with anything, which saves copying outputs.
    """

    def register(function: F) -> F:
        definition = _definition(domain, name, since)
        assert definition.host is None, f"{name}-{since} is defined twice"
        definition.host, definition.is_fresh = Implementation(function), fresh
        return function

    return register


def find(domain: str, name: str, version: int) -> Definition | None:
    versions = DEFINITIONS.get((domain, name), {})
    return versions.get(max((since for since in versions if since <= version), default=0))

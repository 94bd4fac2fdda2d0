"""Makes definitions of the operators that users register."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxjit.base.errors import RuntimeException
from onnxjit.frontend.extensions import CustomOperator
from onnxjit.frontend.load.graph import Node
from onnxjit.frontend.registry import Definition, HostOperator, Implementation


class _NumPyDefinition(Definition):
    """Keeps a user's function from changing weights and feeds, or handing on what is no value."""

    def bind_host(self, node: Node, version: int) -> HostOperator | None:
        function = super().bind_host(node, version)
        assert function is not None
        return lambda *inputs: [_received(y) for y in function(*map(_lent, inputs))]


def define(operator: CustomOperator) -> Definition:
    identity = operator.domain, operator.name, operator.since
    if operator.numpy:
        return _NumPyDefinition(*identity, host=Implementation(operator.function))
    return Definition(*identity, compiled=Implementation(operator.function))


def _lent(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        value = value.view()
        value.flags.writeable = False
    elif isinstance(value, Sequence):
        value = [_lent(each) for each in value]
    return dict(value) if isinstance(value, dict) else value


def _received(value: Any) -> Any:
    if isinstance(value, list):
        return [_received(each) for each in value]
    if isinstance(value, np.ndarray | np.generic):
        return np.asarray(value)
    if isinstance(value, dict):
        return dict(value)
    if value is None:
        return None
    raise RuntimeException(f"the function returned {type(value).__name__}, which is no ONNX value")

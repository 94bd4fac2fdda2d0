"""Graphs as text."""

from __future__ import annotations

from collections.abc import Sequence

from onnxjit.ir.origins import Origins
from onnxjit.ir.tensor import Tensor, topological


def format_node(tensor: Tensor, operands: Sequence[str]) -> str:
    attrs = [f"{name}={value!r}" for name, value in tensor.attrs.items()]
    return f"{tensor.op}({', '.join([*operands, *attrs])}): {tensor.dtype}{list(tensor.shape)}"


def format_graph(roots: Sequence[Tensor], origins: Origins | None = None) -> str:
    names: dict[Tensor, str] = {}
    lines = []
    for tensor in topological(roots):
        names[tensor] = f"%{len(names)}"
        text = format_node(tensor, [names[x] for x in tensor.inputs])
        origin = origins.origin(tensor) if origins and tensor.inputs else ""
        lines.append(f"{names[tensor]} = {text}" + (origin and f"  # {origin}"))
    lines.append(f"return {', '.join(names[root] for root in roots)}")
    return "\n".join(lines) + "\n"

"""What the operators of the `com.microsoft` domain share.

ONNX has no schemas for them, so each checks its own ranks and types.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from onnxjit.base.errors import Fail, InvalidGraph, Unsupported
from onnxjit.frontend.registry import op
from onnxjit.ir import Dim, Tensor, dims

DOMAIN = "com.microsoft"
contrib = partial(op, domain=DOMAIN)


def shaped(name: str, x: Tensor, *shape: Dim | None) -> Tensor:
    """Check the shape of an input. None stands for any size."""
    pairs = list(zip(x.shape, shape, strict=False))
    if x.rank != len(shape) or not all(b is None or dims.same(a, b) for a, b in pairs):
        listed = ", ".join("?" if size is None else str(dims.hint(size)) for size in shape)
        raise Fail(f"{name} must have the shape [{listed}], and is {x}")
    return x.broadcast([a if b is None else b for a, b in pairs])


def floating(x: Tensor) -> Tensor:
    if not x.dtype.is_float:
        raise InvalidGraph(f"the operator takes floats, and not {x}")
    return x


def plus(x: Tensor, bias: Tensor | None) -> Tensor:
    """Add a vector along the last axis."""
    return x if bias is None else x + shaped("the bias", bias, *x.shape[-1:])


def split(x: Tensor, sizes: Sequence[Dim]) -> list[Tensor]:
    """Cut the last axis into parts that cover it."""
    if x.rank < 1 or not dims.same(sum(sizes), x.shape[-1]):
        raise Fail(f"cannot split {x} into parts of {[dims.hint(size) for size in sizes]}")
    return [x.slice(-1, sum(sizes[:number]), size) for number, size in enumerate(sizes)]


def refuse(**features: Tensor | int | None) -> None:
    """Raise for an input that is given, or an attribute that is switched on."""
    for name, value in features.items():
        if isinstance(value, Tensor):
            raise Unsupported(f'the input "{name}" is not implemented')
        if value:
            raise Unsupported(f'the attribute "{name}" is not implemented')

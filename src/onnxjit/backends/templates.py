"""A device's templates: the functions that write its kernels, by anchor."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from onnxjit.codegen.loops.expressions import ExprBuilder
from onnxjit.ir.tensor import Primitive, Tensor


class BaseKernelWriter(ExprBuilder):
    """What a template receives. Each device adds its own way to open functions."""

    @property
    def anchor(self) -> Tensor:
        assert self.kernel.anchor is not None
        return self.kernel.anchor


Writer = TypeVar("Writer", bound=BaseKernelWriter)
F = TypeVar("F", bound=Callable[..., object])


class TemplateRegistry(dict[Primitive | None, Callable[[Writer], object]]):
    """The key None stands for kernels without an anchor."""

    def register(self, *anchors: Primitive | None) -> Callable[[F], F]:
        """A decorator for the function that writes kernels around these anchors."""

        def add(function: F) -> F:
            for anchor in anchors:
                # Otherwise the order of imports would choose between them.
                assert anchor not in self, f"{anchor} has two templates"
                self[anchor] = function
            return function

        return add

    def write(self, writer: Writer) -> None:
        """Run the template of the writer's kernel."""
        anchor = writer.kernel.anchor
        self[None if anchor is None else anchor.op](writer)

"""What the GPU's rules receive, and what its templates write with."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from onnxjit.backends.cuda.kernels.phase import Phase
from onnxjit.backends.cuda.libraries.cublas import GemmProblem
from onnxjit.backends.cuda.libraries.cudnn import Convolution
from onnxjit.backends.cuda.options import Options
from onnxjit.codegen.loops.expressions import ExprBuilder
from onnxjit.ir import dims
from onnxjit.ir.dims import Dim
from onnxjit.ir.tensor import Primitive, Tensor
from onnxjit.passes.schedule.layout import Layouts, typical
from onnxjit.passes.schedule.schedule import Kernel

F = TypeVar("F", bound=Callable[..., object])


@dataclass(frozen=True)
class LoweringContext:
    """What the rules of `CUDA_RULES` receive after the node."""

    options: Options
    is_deterministic: bool
    layouts: Layouts


@dataclass(frozen=True)
class LibraryCall:
    """Work for cuBLAS or cuDNN. It fills the kernel's target."""

    problem: GemmProblem | Convolution
    operands: tuple[tuple[int, Dim], ...]  # The number of a buffer, and the first element in it.


TEMPLATES: dict[Primitive | None, Callable[[KernelWriter], object]] = {}


def template(*anchors: Primitive | None) -> Callable[[F], F]:
    """Register the function that writes kernels around these anchors."""

    def register(function: F) -> F:
        TEMPLATES.update(dict.fromkeys(anchors, function))
        return function

    return register


class KernelWriter(ExprBuilder):
    def __init__(self, kernel: Kernel, alignment: int) -> None:
        """The target's first element lies at a multiple of `alignment` elements."""
        super().__init__(kernel)
        self.alignment = alignment
        self.steps: list[Phase | LibraryCall] = []

    @property
    def anchor(self) -> Tensor:
        assert self.kernel.anchor is not None
        return self.kernel.anchor

    def phase(self) -> Phase:
        """Start a function. All threads of one phase end before the next phase begins."""
        phase = Phase(self.kernel)
        self.steps.append(phase)
        return phase


def likely(size: Dim) -> int:
    """For choices of speed. The sizes of the first call are often the smallest."""
    return max(typical(size), dims.hint(size))

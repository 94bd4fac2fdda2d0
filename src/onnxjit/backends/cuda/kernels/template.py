"""What the GPU's rules receive, and what its templates write with."""

from __future__ import annotations

from dataclasses import dataclass

from onnxjit.backends.cuda.kernels.phase import Phase
from onnxjit.backends.cuda.libraries.cublas import GemmProblem
from onnxjit.backends.cuda.libraries.cudnn import Convolution
from onnxjit.backends.cuda.options import Options
from onnxjit.backends.templates import BaseKernelWriter, TemplateRegistry
from onnxjit.ir import dims
from onnxjit.ir.dims import Dim
from onnxjit.passes.analysis.size_estimates import typical
from onnxjit.passes.schedule.layout import Layouts
from onnxjit.passes.schedule.schedule import Kernel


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


TEMPLATES: TemplateRegistry[KernelWriter] = TemplateRegistry()
template = TEMPLATES.register


class KernelWriter(BaseKernelWriter):
    def __init__(self, kernel: Kernel, alignment: int) -> None:
        """The target's first element lies at a multiple of `alignment` elements."""
        super().__init__(kernel)
        self.alignment = alignment
        self.launches: list[Phase | LibraryCall] = []  # In the order in which they run.

    def phase(self) -> Phase:
        """Start a function. All threads of one phase end before the next phase begins."""
        phase = Phase(self.kernel)
        self.launches.append(phase)
        return phase


def likely(size: Dim) -> int:
    """For choices of speed. The sizes of the first call are often the smallest."""
    return max(typical(size), dims.hint(size))

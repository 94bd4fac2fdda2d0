"""What a user may add to the frontend: operators and providers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from onnxjit.base.dtypes import Array
    from onnxjit.frontend.load.graph import Node
    from onnxjit.ir.dims import Symbol
    from onnxjit.ir.region import Region
    from onnxjit.ir.tensor import Tensor

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"


@dataclass(frozen=True)
class CustomOperator:
    domain: str
    name: str
    function: Callable[..., Any]
    since: int
    until: int | None  # The last opset that it serves.
    numpy: bool

    def serves(self, domain: str, name: str, opset: int) -> bool:
        last = opset if self.until is None else self.until
        return (self.domain, self.name) == (domain, name) and self.since <= opset <= last


class Provider(ABC):
    """A back end beside the CPU's. It gets the nodes that it declares, traced into regions."""

    name: str
    """What a session's `providers` call it."""
    operators: Mapping[tuple[str, str], Collection[int]]
    """By domain and name: the opsets in which the operator's meaning changed, as far as this
    provider implements them. Softmax has 1, 11 and 13."""

    def configure(self, options: Mapping[str, str]) -> Provider:
        """The provider for a session that gives these options."""
        return self

    def refusal(self, node: Node, input_types: Sequence[str | None]) -> str | None:
        """Why a declared operator cannot run here after all. A type is None where it is unknown."""
        return None

    @abstractmethod
    def compile(
        self, region: Region
    ) -> Callable[[Sequence[Array], Mapping[Symbol, int]], Sequence[Array]]:
        """Return a function from the inputs, and the values of the symbols, to new arrays.

        It is called only with inputs that satisfy the region's guards, from any thread.
        """


class DeviceProvider(Provider):
    """A back end of ours. It declares nothing, since it takes whatever traces into its primitives.

    The function that it compiles may be given `DeviceArray`s. It takes two more arguments: the
    `Destination` of each result, and a function that raises once the run should stop.
    """

    @abstractmethod
    def unsupported_reason(self, tensor: Tensor) -> str | None:
        """Why it cannot compute this node. The operator that made it then moves to the CPU."""

    @abstractmethod
    def wait_for_caller(self) -> None:
        """Called before each run, since any segment may read the caller's memory first."""

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for all work on the device, whoever has started it."""


@dataclass(frozen=True)
class Extensions:
    """Both lists start with what is preferred."""

    operators: Sequence[CustomOperator] = ()
    providers: Sequence[Provider] = ()


@dataclass(frozen=True)
class Placement:
    """Where a node runs, and why."""

    node: str
    """The node's name, or that of its first output if it has none."""
    op_type: str
    """Its operator, such as "Conv"."""
    provider: str
    """The name of the provider that runs it."""
    mode: Literal["compiled", "host", "constant", "unused"]
    """Whether it runs as generated code, runs in Python, is computed once, or is never needed."""
    reason: str = ""
    """Why it is placed so, such as why a preferred provider declined it. It may be empty."""

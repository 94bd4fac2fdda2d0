"""A compiled region as plain data.

A call works on an argument table of 64-bit slots: sizes, task counts and the addresses of buffers.
The size function checks the guards and fills in what depends on the inputs. Then the commands run.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from onnxjit.base.dtypes import Array, DType
from onnxjit.base.errors import OnnxJitError
from onnxjit.runtime.abi import Opcode


@dataclass(frozen=True)
class Port:
    """An input or output. One slot holds its address, and the next ones hold its sizes."""

    dtype: DType
    rank: int
    slot: int


@dataclass(frozen=True)
class Failure:
    """The error of a check in a kernel. `message` may mention {value} and {limit}."""

    error: type[OnnxJitError]
    message: str
    origin: str

    def found(self, value: int, limit: int) -> OnnxJitError:
        return self.error(self.message.format(value=value, limit=limit)).within(self.origin)


@dataclass(frozen=True)
class Launch:
    """A command that runs one phase of a kernel. `operands`, `tasks` and `work` are slots."""

    function: str
    operands: tuple[int, ...]
    tasks: int
    work: int  # Estimated cycles. The next slot counts its multiplications and additions.
    kind: str  # The primitive that leads the kernel, or "loops".
    origins: tuple[str, ...]  # The model's nodes that it computes.
    failures: tuple[Failure, ...]
    title: str = ""  # The one of `origins` that leads the kernel.


@dataclass(frozen=True)
class Control:
    """Any other command. `abi` names its fields."""

    opcode: Opcode
    fields: tuple[int, ...]


@dataclass
class Plan:
    launcher: bytes = b""  # Object code that all plans of a process share.
    objects: list[bytes] = field(default_factory=list)
    size_function: str = ""
    arguments: list[int] = field(default_factory=list)  # The table, with its static values.
    # By slot, as bytes: loading a plan with 4-bit weights must not wait for `ml_dtypes`.
    constants: dict[int, Array] = field(default_factory=dict)
    inputs: list[Port] = field(default_factory=list)
    outputs: list[Port] = field(default_factory=list)
    # These slots hold sizes in bytes, until a call puts addresses in their place.
    scratch: range = range(0)
    commands: list[Launch | Control] = field(default_factory=list)

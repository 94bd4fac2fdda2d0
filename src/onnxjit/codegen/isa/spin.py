"""The instruction that a thread runs while it waits for another."""

from __future__ import annotations

from onnxjit.base.dtypes import INT32
from onnxjit.codegen.llvm.builder import Builder

_AARCH64_YIELD = 1


def pause(builder: Builder) -> None:
    """Tell the core that this is a spin loop, so that it favours its other hardware thread."""
    if builder.target.is_x86:
        builder.call("llvm.x86.sse2.pause", None)
    else:
        builder.call("llvm.aarch64.hint", None, builder.constant(_AARCH64_YIELD, INT32))

"""The choices that shape compiled code and its runs."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Settings:
    threads: int = 1
    optimize: bool = True  # False: no rewrites, and a kernel for each primitive.
    precision: str = "float32"  # Or "bfloat16", for the operands of GEMM.

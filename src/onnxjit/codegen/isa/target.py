"""What a processor offers. Templates read this, so that one serves every instruction set."""

from __future__ import annotations

import os
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from onnxjit.base import processor_caches
from onnxjit.base.dtypes import DType
from onnxjit.base.errors import InvalidArgument
from onnxjit.codegen.isa.tuning import Tuning, tuning_for


@dataclass(frozen=True)
class Target:
    name: str
    triple: str
    cpu: str
    features: frozenset[str]  # In LLVM's spelling.
    vector_bytes: int
    registers: int
    tuning: Tuning = field(default_factory=Tuning)

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def has_masks(self) -> bool:
        """Whether a masked load or store costs no more than a plain one."""
        return "avx512bw" in self.features

    @property
    def has_fma(self) -> bool:
        return "fma" in self.features or not self.is_x86

    @property
    def has_bfloat16_dot(self) -> bool:
        return "avx512bf16" in self.features

    @property
    def converts_float16(self) -> bool:
        """Whether an instruction converts between float16 and float32."""
        return "f16c" in self.features or not self.is_x86

    @property
    def converts_int64_vectors(self) -> bool:
        """Whether an instruction converts between vectors of int64 and of float64."""
        return "avx512dq" in self.features or not self.is_x86

    def lanes(self, dtype: DType) -> int:
        return max(1, self.vector_bytes // dtype.itemsize)

    def tuned(self, **changes: Any) -> Target:
        """This target, with other values for some fields of its tuning."""
        return replace(self, tuning=replace(self.tuning, **changes))


# For every function. Without it, LLVM splits 512-bit vectors on x86. Other targets ignore it.
FULL_WIDTH_VECTORS = '"min-legal-vector-width"="512"'

_AVX2 = frozenset({"sse4.2", "avx", "avx2", "fma", "f16c", "bmi2"})
_AVX512 = _AVX2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512cd"}
# From the best down: the generic processor, the features needed, vector bytes and registers.
_X86_LEVELS = {
    "avx512": ("x86-64-v4", _AVX512, 64, 32),
    "avx2": ("x86-64-v3", _AVX2, 32, 16),
    "sse": ("x86-64-v2", frozenset({"sse4.2"}), 16, 16),
}
NEON = Target("neon", "aarch64-unknown-linux-gnu", "generic", frozenset({"neon"}), 16, 32)


@cache
def runnable() -> dict[str, Target]:
    """The targets that this machine can run, best first."""
    triple, cpu = llvm.get_process_triple(), llvm.get_host_cpu_name()
    features = frozenset(name for name, on in llvm.get_host_cpu_features().items() if on)
    caches = processor_caches.cache_sizes()
    if not triple.startswith("x86_64"):
        tuning = tuning_for(cpu, "neon", caches)
        return {"neon": replace(NEON, triple=triple, cpu=cpu, features=features, tuning=tuning)}
    found: dict[str, Target] = {}
    for name, (generic, needed, width, registers) in _X86_LEVELS.items():
        if needed <= features:
            model, offered = (generic, needed) if found else (cpu, features)
            tuning = tuning_for(cpu, name, caches)
            found[name] = Target(name, triple, model, offered, width, registers, tuning)
    return found


def current() -> Target:
    """The best target, or the one that ONNXJIT_TARGET names."""
    targets = runnable()
    name = os.environ.get("ONNXJIT_TARGET") or next(iter(targets), "sse")
    if name not in targets:
        raise InvalidArgument(f'this processor runs the targets {list(targets)}, and not "{name}"')
    return targets[name]

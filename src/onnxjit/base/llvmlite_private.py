"""All that relies on llvmlite's private names or undocumented ways. Review it with each upgrade.

A warm start imports this, so it takes nothing from `llvmlite.ir` until code is generated.
"""

from __future__ import annotations

from typing import Any

import llvmlite.binding as llvm

# llvmlite holds this during each call of LLVM, which any thread may make by dropping a session.
LLVM_LOCK = llvm.ffi.lib._lock._lock


class ModulePassManager(llvm.ModulePassManager):  # type: ignore[misc]
    """Frees its passes. In llvmlite's class, an empty method of the first base hides this one."""

    _dispose = llvm.NewPassManager._dispose


def store_atomic(ir_builder: Any, value: Any, pointer: Any, ordering: str, alignment: int) -> None:
    """`IRBuilder.store_atomic` does not take opaque pointers."""
    from llvmlite.ir import StoreAtomicInstr

    ir_builder._insert(StoreAtomicInstr(ir_builder.block, value, pointer, ordering, alignment))


def add_attributes(owner: Any, *attributes: str) -> None:
    """Give a function or an argument attributes that llvmlite would refuse as unknown."""
    set.update(owner.attributes, attributes)


def splat_constant(scalar: Any, vector_type: Any) -> Any:
    """A vector constant in LLVM's short form, which llvmlite cannot write."""
    from llvmlite.ir import FormattedConstant

    # The constructor would take the text for one lane, so set the type afterwards.
    constant = FormattedConstant(scalar.type, f"splat ({scalar})")
    constant.type = vector_type
    return constant


def bfloat16_dot_intrinsic(bits: int) -> str:
    """llvmlite has no bfloat type. LLVM upgrades this older form, which takes int32 lanes."""
    return f"llvm.x86.avx512bf16.dpbf16ps.{bits}"

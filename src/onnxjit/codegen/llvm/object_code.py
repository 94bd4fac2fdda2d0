"""Turns modules into object code."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import llvmlite.binding as llvm
import xxhash

from onnxjit.base.llvmlite_private import ModulePassManager
from onnxjit.codegen.isa.target import Target
from onnxjit.codegen.llvm.builder import Module
from onnxjit.passes.dump import Dump

_CACHED_BYTES = 4 << 20
_lock = threading.Lock()


@dataclass(frozen=True)
class ObjectCode:
    code: bytes
    names: tuple[str, ...]
    sources: tuple[str, ...]  # Where a dump has each of `names`, as FILE:FUNCTION.


_cache: OrderedDict[tuple[Target, str], ObjectCode] = OrderedDict()
_cached_bytes = 0


@cache
def _target_machine(target: Target) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    features = [f"+{name}" for name in sorted(target.features)]
    if target.cpu == llvm.get_host_cpu_name():
        # A virtual machine may hide features that its processor's name implies.
        features += [f"-{name}" for name, on in llvm.get_host_cpu_features().items() if not on]
    return llvm.Target.from_triple(target.triple).create_target_machine(
        target.cpu, ",".join(features), opt=2, reloc="pic", codemodel="small", jit=True
    )


def assemble(module: Module, label: str, dump: Dump, renamed: Sequence[str] = ()) -> ObjectCode:
    """Compile a module. The functions in `renamed` get names that only equal code shares."""
    global _cached_bytes
    text = str(module.llvm)
    digest = xxhash.xxh3_128_hexdigest(text.encode())
    key = (module.target, digest)
    with _lock:
        if key not in _cache or dump.folder:
            names = tuple(f"{label}_{name}_{digest}" for name in renamed)
            stem = f"{label}-{digest[:8]}"
            code = _compile(text, module.target, dict(zip(renamed, names, strict=True)), dump, stem)
            _cached_bytes += len(code) * (key not in _cache)
            _cache[key] = ObjectCode(code, names, tuple(f"{stem}.ll:{name}" for name in renamed))
        _cache.move_to_end(key)
        while _cached_bytes > _CACHED_BYTES and len(_cache) > 1:
            _cached_bytes -= len(_cache.popitem(last=False)[1].code)
        return _cache[key]


def _compile(text: str, target: Target, names: dict[str, str], dump: Dump, stem: str) -> bytes:
    dump.write(f"{stem}.ll", lambda: text)
    with _optimized(text, target) as (machine, parsed):
        for old, new in names.items():
            parsed.get_function(old).name = new
        dump.write(f"{stem}.s", lambda: machine.emit_assembly(parsed.clone()))
        return machine.emit_object(parsed)


def assembly(text: str, target: Target) -> str:
    """Compile LLVM IR for a device whose driver takes assembly."""
    with _lock, _optimized(text, target) as (machine, parsed):
        return machine.emit_assembly(parsed)


@contextmanager
def _optimized(text: str, target: Target) -> Iterator[tuple[Any, Any]]:
    machine = _target_machine(target)
    # A context keeps every type and constant that it has seen, so each module has its own.
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as parsed:
        parsed.data_layout = str(machine.target_data)
        parsed.verify()
        pass_builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options())
        with pass_builder, ModulePassManager() as passes:
            passes.add_sroa_pass()
            passes.add_instruction_combine_pass()
            passes.add_simplify_cfg_pass()
            passes.run(parsed, pass_builder)
        yield machine, parsed

"""Loads cuBLAS and cuDNN, wherever NVIDIA's `cuda-pathfinder` finds them."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from onnxjit.backends.cuda.device.driver import OutOfMemory, Unavailable, split_version
from onnxjit.base.errors import EPFail


def find(name: str) -> Any:
    from cuda.pathfinder import load_nvidia_dynamic_lib

    try:
        return ctypes.CDLL(load_nvidia_dynamic_lib(name).abs_path)
    except (RuntimeError, OSError) as error:
        raise Unavailable(
            f"lib{name} was not loaded ({type(error).__name__}): install onnxjit[cuda12] or "
            "onnxjit[cuda13]"
        ) from error


class Library:
    """C functions that return a status, each with the types that the library's header gives it."""

    def __init__(self, name: str, describer: str, prototypes: Mapping[str, Sequence[Any]]) -> None:
        """`describer` is the function that names a status."""
        self.name, self._describer, self.prototypes = name, describer, prototypes
        self._versioner = f"{name}GetCudartVersion"
        self.functions: dict[str, Callable[..., Any]] = {}

    def load(self) -> None:
        if self.functions:
            return
        library, functions = find(self.name), {}
        others = {self._describer: [ctypes.c_int], self._versioner: []}
        results = {self._describer: ctypes.c_char_p, self._versioner: ctypes.c_size_t}
        for name, parameters in {**self.prototypes, **others}.items():
            if not hasattr(library, name):
                raise Unavailable(f"this lib{self.name} has no {name}: it is too old or too new")
            function = functions[name] = getattr(library, name)
            function.argtypes = parameters
            function.restype = results.get(name, ctypes.c_int)
        self.functions = functions

    def cuda_version(self) -> tuple[int, int]:
        """The CUDA that it was built for."""
        return split_version(self.functions[self._versioner]())

    def call(self, name: str, *arguments: Any) -> None:
        if status := self.functions[name](*arguments):
            label = self.functions[self._describer](status).decode()
            if "ALLOC" in label:
                raise OutOfMemory(f"out of GPU memory in {name}: {label}")
            raise EPFail(f"{name} failed with {label}")

    def create(self, name: str) -> int:
        """Call a function whose one parameter receives a new handle."""
        handle = ctypes.c_void_p()
        self.call(name, ctypes.byref(handle))
        return handle.value or 0

"""Loads the launcher: the executor, with the entry that binds it to CPython and NumPy."""

from __future__ import annotations

import ctypes
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm
import numpy as np

from onnxjit.base import forking
from onnxjit.base.dtypes import DType
from onnxjit.base.errors import Unsupported
from onnxjit.base.llvmlite_private import LLVM_LOCK
from onnxjit.runtime import abi

ENTRY = "onnxjit_python_enter"
# What the entry imports beside the functions of CPython.
ARRAY_TYPE, NEW_ARRAY = "onnxjit_python_array_type", "onnxjit_python_new_array"
NONE, MAIN_THREAD = "onnxjit_python_none", "onnxjit_python_main_thread"

_METH_FASTCALL = 0x80
# Indices in NumPy's table of C functions, which it keeps fixed.
_GET_ABI_VERSION, _ARRAY_CLASS, _NEW_FROM_DESCRIPTOR = 0, 2, 94
_NUMPY_ABI_VERSION = 0x2000000

forking.hold_across(LLVM_LOCK)


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("documentation", ctypes.c_char_p),
    )


def python_function(name: str, result: Any, *arguments: Any) -> Any:
    """A function of CPython's C API, without changing the prototypes that others share."""
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


def keep_forever(value: object) -> None:
    """Workers stay inside generated code while the interpreter shuts down, so never free it."""
    python_function("Py_IncRef", None, ctypes.py_object)(value)


def create_jit() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # The default linker maps code and its constants apart, and aborts if 2 GiB lie between them.
    return llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=True)


def _numpy_table() -> Any:
    capsule = np._core._multiarray_umath._ARRAY_API  # type: ignore[attr-defined]
    read = python_function(
        "PyCapsule_GetPointer", ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p
    )
    return ctypes.cast(read(capsule, None), ctypes.POINTER(ctypes.c_size_t))


def check_binary_interfaces() -> None:
    """The launcher reads objects by offset, so on another layout it would crash."""
    if "t" in getattr(sys, "abiflags", ""):
        raise Unsupported("free-threaded builds of Python are not supported: use one with the GIL")
    version = ctypes.PYFUNCTYPE(ctypes.c_uint)(_numpy_table()[_GET_ABI_VERSION])()
    if version != _NUMPY_ABI_VERSION:
        raise Unsupported(
            f"NumPy {np.__version__} has the ABI version {version:#x}, and compiled code needs "
            f"{_NUMPY_ABI_VERSION:#x}: install NumPy 2"
        )


def host_type(dtype: DType) -> int:
    """The entry knows an element type by the address of NumPy's descriptor."""
    return id(dtype.numpy)


class Launcher:
    def __init__(self, code: bytes) -> None:
        numpy_table = _numpy_table()
        self._main_thread = ctypes.c_uint64()
        self._note_main_thread()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._note_main_thread)
        library_builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
        library_builder.import_symbol(ARRAY_TYPE, numpy_table[_ARRAY_CLASS])
        library_builder.import_symbol(NEW_ARRAY, numpy_table[_NEW_FROM_DESCRIPTOR])
        library_builder.import_symbol(NONE, id(None))
        library_builder.import_symbol(MAIN_THREAD, ctypes.addressof(self._main_thread))
        library_builder.export_symbol(ENTRY).export_symbol(abi.START_WORKERS)
        self._jit = create_jit()
        self._library = library_builder.link(self._jit, "launcher")
        # It keeps the GIL, so that no other thread forks while a worker is half started.
        prototype = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)
        self.start_workers = prototype(self._library[abi.START_WORKERS])
        self._method = _MethodDefinition(b"run_plan", self._library[ENTRY], _METH_FASTCALL, None)
        self._new_function = python_function(
            "PyCFunction_NewEx",
            ctypes.py_object,
            ctypes.c_void_p,
            ctypes.py_object,
            ctypes.c_void_p,
        )
        keep_forever(self)

    def _note_main_thread(self) -> None:
        self._main_thread.value = threading.main_thread().ident or 0

    def bind(self, header: object) -> Callable[..., Any]:
        """Make a built-in function that runs the plan of `header`, and keeps it alive."""
        return self._new_function(ctypes.addressof(self._method), header, None)


_launcher: Launcher | None = None
_lock = threading.Lock()


def launcher(code: bytes) -> Launcher:
    """The one of this process. Every plan brings its code, and the first to be linked loads it."""
    global _launcher
    if _launcher is None:
        with _lock:
            _launcher = _launcher or Launcher(code)
    return _launcher

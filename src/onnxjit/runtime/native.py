"""The launcher of this process, and the functions of Python and NumPy that it calls."""

from __future__ import annotations

import ctypes
import sys
import threading
from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm
import numpy as np

from onnxjit.base import forking
from onnxjit.base.errors import Unsupported

ENTRY, WORKER = "onnxjit_enter", "onnxjit_work"

_METH_FASTCALL = 0x80
# Places in NumPy's C interface, which it keeps fixed.
_GET_ABI_VERSION, _ARRAY_TYPE, _NEW_FROM_DESCRIPTOR = 0, 2, 94
_NUMPY_ABI_VERSION = 0x2000000

# llvmlite holds this during each call of LLVM, which any thread may make by dropping a session.
_LLVM_LOCK = llvm.ffi.lib._lock._lock
forking.hold_across(_LLVM_LOCK)


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("documentation", ctypes.c_char_p),
    )


def python_function(name: str, result: Any, *arguments: Any) -> Any:
    """A function of the C interface, without changing the prototypes that others share."""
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


class Launcher:
    def __init__(self, code: bytes) -> None:
        numpy_table = _numpy_table()
        builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
        builder.import_symbol("onnxjit_array_type", numpy_table[_ARRAY_TYPE])
        builder.import_symbol("onnxjit_new_array", numpy_table[_NEW_FROM_DESCRIPTOR])
        builder.import_symbol("onnxjit_none", id(None))
        self._jit = create_jit()
        self._library = (
            builder.export_symbol(ENTRY).export_symbol(WORKER).link(self._jit, "launcher")
        )
        self.worker_address: int = self._library[WORKER]
        self._method = _MethodDefinition(b"run_plan", self._library[ENTRY], _METH_FASTCALL, None)
        self._new_function = python_function(
            "PyCFunction_NewEx",
            ctypes.py_object,
            ctypes.c_void_p,
            ctypes.py_object,
            ctypes.c_void_p,
        )
        keep_forever(self)

    def bind(self, table: object) -> Callable[..., Any]:
        """Make a built-in function that runs the plan in `table`, and keeps it alive."""
        return self._new_function(ctypes.addressof(self._method), table, None)


_launcher: Launcher | None = None
_lock = threading.Lock()


def launcher(code: bytes) -> Launcher:
    global _launcher
    if _launcher is None:
        with _lock:
            _launcher = _launcher or Launcher(code)
    return _launcher

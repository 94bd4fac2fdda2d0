"""Generated code reads Python's and NumPy's structures, so other layouts must be refused."""

import ctypes
import sys

import pytest

import onnxjit
from onnxjit.runtime import native
from tests.support import parse

MODEL = parse("g (float[2] x) => (float[2] y) { y = Neg(x) }")


def test_another_abi_of_numpy_is_refused(monkeypatch):
    get_version = ctypes.CFUNCTYPE(ctypes.c_uint)(lambda: 0x3000000)
    table = [ctypes.cast(get_version, ctypes.c_void_p).value]
    monkeypatch.setattr(native, "_numpy_table", lambda: table)
    with pytest.raises(onnxjit.NotImplemented, match=r"ABI version 0x3000000.*install NumPy 2"):
        onnxjit.InferenceSession(MODEL)


def test_a_free_threaded_python_is_refused(monkeypatch):
    monkeypatch.setattr(sys, "abiflags", "t")
    with pytest.raises(onnxjit.NotImplemented, match="free-threaded"):
        onnxjit.InferenceSession(MODEL)

"""Maps a file without keeping it open, which Python's `mmap` can do only from 3.13 on."""

from __future__ import annotations

import ctypes
import mmap
import os
import weakref
from ctypes import c_int, c_long, c_size_t, c_void_p
from functools import cache
from typing import Any

import numpy as np

from onnxjit.base.dtypes import Array

_FAILED = c_void_p(-1).value


@cache
def _c_library() -> Any:
    library = ctypes.CDLL(None, use_errno=True)
    library.mmap.argtypes = [c_void_p, c_size_t, c_int, c_int, c_int, c_long]
    library.mmap.restype = c_void_p
    library.munmap.argtypes = [c_void_p, c_size_t]
    return library


class _Mapping:
    def __init__(self, descriptor: int, size: int) -> None:
        address = _c_library().mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
        if address == _FAILED:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        # Not at exit, when other threads may still be reading.
        weakref.finalize(self, _c_library().munmap, address, size).atexit = False
        self.__array_interface__ = {
            "version": 3,
            "data": (address, True),
            "shape": (size,),
            "typestr": "|u1",
        }


def map_file(descriptor: int, size: int) -> Array:
    """Read-only bytes, which stay mapped while any view of them lives."""
    if os.name != "posix":  # Windows has no low limit on handles.
        return np.frombuffer(mmap.mmap(descriptor, size, access=mmap.ACCESS_READ), np.uint8)
    return np.asarray(_Mapping(descriptor, size))

"""What shapes a plan beside the model and the options: our code, the libraries, the processor."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import llvmlite.binding as llvm
import numpy as np
import xxhash

from onnxjit.base.processor_caches import cache_sizes

_IGNORED_FOLDERS = {"__pycache__", "cli", "cluster", "compat", "serve"}


@cache
def describe() -> str | None:
    """None if our code cannot be read, as in a frozen program: its version could not be told."""
    package, hasher = Path(__file__).parents[2], xxhash.xxh3_128()
    if archive := getattr(__spec__.loader, "archive", None):
        contents = _read_archive(archive, package.relative_to(archive).as_posix())
    elif os.path.isfile(__file__):
        contents = _read_folder(package)
    else:
        return None
    for content in contents:
        hasher.update(content)
    processor = llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten(), cache_sizes()
    versions = sys.version, sys.platform, np.__version__, llvm.llvm_version_info
    return f"{hasher.hexdigest()}{processor}{versions}"


def _read_folder(package: Path) -> Iterator[bytes]:
    """Not through `importlib.resources`, whose import would slow every warm start."""
    for folder, folders, names in os.walk(package):
        folders[:] = sorted(set(folders) - _IGNORED_FOLDERS)
        for name in sorted(names):
            with open(os.path.join(folder, name), "rb", buffering=0) as stream:
                yield stream.read()


def _read_archive(path: str, package: str) -> Iterator[bytes]:
    import zipfile

    with zipfile.ZipFile(path) as archive:
        for name in sorted(archive.namelist()):
            if name.startswith(f"{package}/"):
                yield archive.read(name)

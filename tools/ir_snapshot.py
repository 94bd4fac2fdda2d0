"""Compiles cases with whichever onnxjit is on the path, for `tools.compare_ir`.

It must work on any commit, so it uses only `InferenceSession`, ONNXJIT_DUMP and llvmlite. The
exceptions are the GPU, which needs that commit's emulator, and the sizes of the caches.
"""

import ctypes
import hashlib
import importlib
import json
import os
import pickle
import re
import shutil
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from unittest import mock

import llvmlite.binding as llvm
import numpy as np

_X86 = "x86_64-unknown-linux-gnu"
_AVX2 = "sse4.2 avx avx2 fma f16c bmi2"
_AVX512 = f"{_AVX2} avx512f avx512bw avx512dq avx512vl avx512cd"
# The processor that each target pretends to be: its triple, name and features.
PROCESSORS = {
    "avx512": (_X86, "znver5", f"{_AVX512} avx512vnni avx512bf16 avxvnni"),
    "skylake": (_X86, "skylake-avx512", _AVX512),
    "avx2": (_X86, "znver3", _AVX2),
    "sse": (_X86, "x86-64-v2", "sse4.2"),
    "neon": ("aarch64-unknown-linux-gnu", "generic", "neon dotprod"),
    "ptx": (_X86, "znver3", _AVX2),
}
# In bytes: the first level, the second, and a line. Other processors have the default sizes.
CACHES = {"znver5": (48 << 10, 1 << 20, 64), "skylake-avx512": (32 << 10, 1 << 20, 64)}
# The number of threads shapes the code, so it must not follow the machine.
THREADS = 4
# The record of what all plans share, such as the entry point and the threads' code.
SHARED = "shared"

_NAME = r'(?:"[^"]*"|[\w.$-]+)'
_LOCAL = re.compile(rf"%({_NAME})|^({_NAME}):$", re.MULTILINE)
_GLOBAL = re.compile(rf"@({_NAME})")
_DEFINED = re.compile(rf"^define [^@\n]*@({_NAME})", re.MULTILINE)
_DECLARED = re.compile(rf"^declare [^@\n]*@({_NAME})", re.MULTILINE)
_VARIABLE = re.compile(rf"^@({_NAME}) =", re.MULTILINE)
_REFERENCE = re.compile(r"(\S+\.ll):(\S+)")


def digest(data):
    return hashlib.sha256(data).hexdigest()[:16]


def _names(pattern, text):
    return [name.strip('"') for name in pattern.findall(text)]


def normalized(text, imports):
    """Number all that a module names itself. `imports` renames what it takes from other modules."""
    own = [*_names(_DEFINED, text), *_names(_VARIABLE, text)]
    names = {**imports, **{name: str(number) for number, name in enumerate(own)}}
    text = _GLOBAL.sub(lambda x: "@" + names.get(x[1].strip('"'), x[1]), text)

    def renumbered(function):
        numbers = {}

        def number(found):
            new = numbers.setdefault((found[1] or found[2]).strip('"'), len(numbers))
            return f"%{new}" if found[1] else f"{new}:"

        return _LOCAL.sub(number, function)

    return "".join(map(renumbered, re.split(r"^(?=define |declare )", text, flags=re.MULTILINE)))


class Recorder:
    """Turns dumps into records, which name normalised texts by their digests."""

    def __init__(self, texts):
        self._texts = texts
        # A process dumps a routine that kernels share only once.
        self._definitions = {}
        self._digests = {}
        self.shared = {}

    def _keep(self, text):
        name = digest(text.encode())
        if not (path := self._texts / name).exists():
            draft = path.with_suffix(f".{os.getpid()}")
            draft.write_text(text, encoding="utf-8")
            draft.replace(path)
        return name

    def _add_module(self, text, label, modules):
        """Add the routines that it calls first, so that a difference is shown at its source."""
        imports = {}
        for name in _names(_DECLARED, text):
            if name in self._definitions:
                routine = self._definitions[name]
                number = _names(_DEFINED, routine).index(name)
                imports[name] = f"{self._add_module(routine, name, modules)}.{number}"
        if text not in self._digests:
            self._digests[text] = self._keep(normalized(text, imports))
        modules.setdefault(self._digests[text], label)
        return self._digests[text]

    def record(self, root):
        """The modules and the plans of the compilations that were dumped under `root`."""
        folders = sorted(root.iterdir(), key=lambda path: [*map(int, path.name.split("-"))])
        texts = {x: x.read_text(encoding="utf-8") for f in folders for x in sorted(f.glob("*.ll"))}
        for text in texts.values():
            self._definitions.update(dict.fromkeys(_names(_DEFINED, text), text))
        modules, plans = {}, []

        def add(path, modules=modules):
            return self._add_module(texts[path], path.stem.rpartition("-")[0], modules)

        def resolve(path, function):
            return f"{add(path)}.{_names(_DEFINED, texts[path]).index(function)}"

        regions = [folder for folder in folders if any(folder.glob("*.txt"))]
        for path in (path for folder in regions for path in folder.glob("*plan.txt")):
            text = re.sub(r"  # .*", "", path.read_text(encoding="utf-8"))
            plan = _REFERENCE.sub(lambda x: resolve(path.parent / x[1], x[2]), text)
            plans.append(self._keep(plan))
        for path in (path for path in texts if path.parent in regions):
            add(path)
        for path in (path for path in texts if self._digests.get(texts[path]) not in modules):
            add(path, self.shared)
        return {"modules": modules, "plans": plans}


class _Parsed(mock.NonCallableMock):
    """In place of a module that LLVM has read."""

    def __enter__(self):
        return self

    def __exit__(self, *error):
        pass

    def _get_child_mock(self, **keywords):
        return lambda *_: self


@ctypes.PYFUNCTYPE(ctypes.py_object)
def _refuse_inputs():
    """Every generated function. An entry point gives None where a guard fails."""


class _Library:
    def __getitem__(self, name):
        return ctypes.cast(_refuse_inputs, ctypes.c_void_p).value


def _assembly(machine, parsed):
    """As much as the emulated driver looks for."""
    return "".join(f".entry {name}(\n" for name in _names(_DEFINED, parsed.text)) + parsed.text


def skip_the_back_end(target):
    """Pretend to be the target's processor, and neither optimise, emit nor link.

    Since each plan then refuses its inputs, a run compiles for them and fails.
    """
    triple, processor, features = PROCESSORS[target]
    llvm.get_process_triple = lambda: triple
    llvm.get_host_cpu_name = lambda: processor
    llvm.get_host_cpu_features = lambda: llvm.FeatureMap.fromkeys(features.split(), True)
    llvm.parse_assembly = lambda text, *_: _Parsed(text=text)
    llvm.NewPassManager.run = lambda *_: None
    llvm.TargetMachine.emit_object = lambda *_: b""
    llvm.TargetMachine.emit_assembly = _assembly
    llvm.JITLibraryBuilder.link = lambda *_: _Library()
    # Not every commit reads them.
    with suppress(ModuleNotFoundError):
        caches = importlib.import_module("onnxjit.base.processor_caches")
        caches.cache_sizes = lambda: caches.CacheSizes(*CACHES.get(processor, ()))


def _compile(model, feeds, provider, dump, runs):
    """Returns the class of the error with which the model is refused, if it is."""
    import onnxjit

    options = onnxjit.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = THREADS, 4
    try:
        session = onnxjit.InferenceSession(model, options, [provider])
    except Exception as error:
        return type(error).__name__
    sizes = (size for each in session.get_inputs() for size in each.shape or ())
    is_settled = any(dump.iterdir()) and all(isinstance(size, int) for size in sizes)
    for feed in feeds if runs or not is_settled else ():
        arrays = dict(np.load(feed)) if isinstance(feed, str) else feed
        with suppress(Exception):
            session.run(None, arrays)
    return None


def main(job_file):
    """Prints a line of JSON for each case."""
    job = pickle.loads(Path(job_file).read_bytes())
    target, recorder = job["target"], Recorder(Path(job["texts"]))
    for name in [name for name in os.environ if name.startswith("ONNXJIT_")]:
        del os.environ[name]
    if not job["runs"]:
        skip_the_back_end(target)
    elif target != "ptx":
        os.environ["ONNXJIT_TARGET"] = target
    import onnxjit

    assert Path(onnxjit.__file__).is_relative_to(Path.cwd()), f"imported {onnxjit.__file__}"
    with ExitStack() as stack:
        dump = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        os.environ.update(ONNXJIT_DUMP=str(dump), ONNXJIT_CACHE_DIR="off")
        if target == "ptx":
            from tests.cuda.support import device

            stack.enter_context(device())
        provider = "CUDAExecutionProvider" if target == "ptx" else "CPUExecutionProvider"
        for name, (model, feeds) in job["cases"].items():
            refusal = _compile(model, feeds, provider, dump, job["runs"])
            print(json.dumps([name, {**recorder.record(dump), "refusal": refusal}]), flush=True)
            for folder in dump.iterdir():
                shutil.rmtree(folder)
    shared = {} if target == "ptx" else recorder.shared  # That would be the emulator's own.
    print(json.dumps([SHARED, {"modules": shared, "plans": [], "refusal": None}]))


if __name__ == "__main__":
    main(sys.argv[1])

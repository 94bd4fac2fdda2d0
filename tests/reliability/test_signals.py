"""What a time limit throws into a load or a run comes out as itself."""

import ctypes
import functools
import os
import signal
import sys
import threading
import weakref

import numpy as np
import onnx
import pytest

import onnxjit
from onnxjit.codegen.llvm import object_code
from onnxjit.engine import compile_process
from onnxjit.engine.cache import store
from onnxjit.frontend.load import storage
from tests.support import parse

MODEL = parse("g (float[n] x, float[m] b) => (float[] y) { s = Add(x, b) y = Unique(s) }")
# The bias is broadcast, which needs a plan that the load has not made.
FEED = {"x": np.float32([2, 1]), "b": np.float32([3])}


class OutOfTime(Exception):
    pass


def plain(error):
    def handler(number, frame):
        raise error

    return handler


def forgetful(error):
    def handler(number, frame):
        del number, frame
        raise error

    return handler


def once(error):
    def handler(what, *arguments):
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        raise what

    return functools.partial(handler, error)


@pytest.fixture(autouse=True)
def _restore_handler():
    previous = signal.getsignal(signal.SIGUSR1)
    yield
    signal.signal(signal.SIGUSR1, previous)


def ring(*arguments, **keywords):
    signal.raise_signal(signal.SIGUSR1)


def assert_comes_out(error, work, make_handler=plain):
    signal.signal(signal.SIGUSR1, make_handler(error))
    with pytest.raises(type(error)) as caught:
        work()
    assert caught.value is error


def load(model=MODEL, **entries):
    options = onnxjit.SessionOptions()
    options.config.update(entries)
    return onnxjit.InferenceSession(model, options)


@pytest.mark.parametrize("make_handler", [plain, forgetful, once])
@pytest.mark.parametrize("kind", [TimeoutError, OutOfTime, RuntimeError, MemoryError])
def test_a_compilation_is_interrupted_and_can_be_repeated(monkeypatch, kind, make_handler):
    session = load()
    with monkeypatch.context() as patch:
        patch.setattr(object_code.xxhash, "xxh3_128_hexdigest", ring)
        assert_comes_out(kind("late"), load, make_handler)
        assert_comes_out(kind("late"), lambda: session.run(None, FEED), make_handler)
    assert session.run(None, FEED)[0].tolist() == [4, 5]


def test_a_host_operator_is_interrupted(monkeypatch):
    session = load()
    binding = session.io_binding()
    binding.bind_output("y")
    for name, array in FEED.items():
        binding.bind_cpu_input(name, array)
    session.run(None, FEED)
    monkeypatch.setattr(np, "unique", ring)
    assert_comes_out(ValueError("late"), lambda: session.run(None, FEED))
    assert_comes_out(ValueError("late"), lambda: session.run_with_iobinding(binding))


@pytest.mark.parametrize(
    "module, name", [(storage, "DiskFile"), (os, "listdir"), (os, "utime"), (store, "partial")]
)
def test_a_timeout_is_not_taken_for_a_bad_disk(tmp_path, monkeypatch, module, name):
    onnx.save(MODEL, path := tmp_path / "model.onnx")
    load()  # Imports list folders too.
    monkeypatch.setenv(store.DIRECTORY, str(tmp_path / "cache"))
    with monkeypatch.context() as patch:
        # A class is needed where `isinstance` names it.
        patch.setattr(module, name, type(name, (), {"__new__": ring}))
        assert_comes_out(TimeoutError("late"), lambda: load(path))


def test_a_timeout_is_not_taken_for_a_dead_compiler(monkeypatch):
    monkeypatch.setattr(compile_process, "_receive", ring)
    assert_comes_out(TimeoutError(), lambda: load(**{"onnxjit.compile_in_child_process": "1"}))


@pytest.mark.parametrize("error", [TimeoutError("late"), KeyboardInterrupt()])
def test_an_interruption_within_a_finalizer_is_not_lost(monkeypatch, error):
    assemble, hook = object_code.xxhash.xxh3_128_hexdigest, sys.unraisablehook

    def drop_something(text):
        weakref.finalize(set(), ring)
        return assemble(text)

    monkeypatch.setattr(object_code.xxhash, "xxh3_128_hexdigest", drop_something)
    assert_comes_out(error, load)
    assert sys.unraisablehook is hook


@pytest.mark.parametrize("kind", [OutOfTime, TimeoutError])
def test_an_exception_from_another_thread_comes_out(monkeypatch, kind):
    thread, send = ctypes.c_ulong(threading.get_ident()), ctypes.pythonapi.PyThreadState_SetAsyncExc
    # No function of this module may be on the stack, as none of a watchdog's is.
    throw = functools.partial(send, thread, ctypes.py_object(kind))
    monkeypatch.setattr(object_code.llvm, "create_context", throw)
    monkeypatch.setattr(object_code, "_cache", type(object_code._cache)())
    with pytest.raises(kind):
        load()


@pytest.mark.parametrize("kind", [OutOfTime, TimeoutError])
def test_what_a_users_operator_raises_still_names_its_node(kind):
    def fail(x):
        raise kind("mine")

    options = onnxjit.SessionOptions()
    options.register_operator("", "Unique", override=True)(fail)
    with pytest.raises(onnxjit.RuntimeException, match=r"\(Unique\).*mine"):
        onnxjit.InferenceSession(MODEL, options).run(None, FEED)


def test_an_interruption_that_the_caller_is_handling_hides_no_error(tmp_path):
    signal.signal(signal.SIGUSR1, plain(TimeoutError()))
    try:
        ring()
    except TimeoutError:
        with pytest.raises(onnxjit.NoSuchFile):
            load(tmp_path / "missing.onnx")

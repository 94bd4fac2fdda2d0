"""Weights that did not come from a disk do not reach one."""

import os
import tempfile
import threading
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxjit
from onnxjit.engine.cache import store
from tests.support import assert_close, parse

W = np.random.default_rng(0).standard_normal((32, 32)).astype(np.float32)
GRAPH = "g (float[n, 32] x, float[k] b) => (float[] y) { p = MatMul(x, w) y = Add(p, b) }"
MODEL = parse(GRAPH, w=W).SerializeToString()
FROM_MEMORY = "onnxjit.cache_from_memory"


@pytest.fixture(autouse=True)
def disk(tmp_path, monkeypatch):
    """Every place where this process or its children would write."""
    folder = tmp_path / "disk"
    folder.mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.delenv(store.FROM_MEMORY)
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    for name in ("HOME", "TMPDIR", store.DIRECTORY):
        monkeypatch.setenv(name, str(folder))
    return folder


@pytest.fixture
def shared_memory():
    if not os.path.ismount("/dev/shm"):
        pytest.skip("this system has no /dev/shm")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield Path(folder)


def saved(folder, weights=W, **keywords):
    onnx.save(parse(GRAPH, w=weights), folder / "model.onnx", location="weights", **keywords)
    return folder / "model.onnx"


def from_bytes(request, folder, options):
    return MODEL


def from_a_message(request, folder, options):
    return onnx.load_from_string(MODEL)


def from_a_pipe(request, folder, options):
    os.mkfifo(path := folder / "pipe")
    threading.Thread(target=path.write_bytes, args=[MODEL], daemon=True).start()
    return path


def from_a_memfd(request, folder, options):
    descriptor = os.memfd_create("model")
    request.addfinalizer(lambda: os.close(descriptor))
    os.write(descriptor, MODEL)
    return f"/proc/self/fd/{descriptor}"


def from_shared_memory(request, folder, options):
    return saved(request.getfixturevalue("shared_memory"))


def with_data_in_shared_memory(request, folder, options):
    place = request.getfixturevalue("shared_memory")
    saved(place, save_as_external_data=True)
    key = "session.model_external_initializers_file_folder_path"
    options.add_session_config_entry(key, str(place))
    return saved(folder, 0 * W, save_as_external_data=True)


def with_an_initializer(request, folder, options):
    options.add_initializer("w", W)
    return saved(folder, 0 * W)


def with_data_in_a_buffer(request, folder, options):
    options.add_external_initializers_from_files_in_memory(["weights"], [W.tobytes()], [W.nbytes])
    return saved(folder, 0 * W, save_as_external_data=True)


SOURCES = [
    from_bytes,
    from_a_message,
    from_a_pipe,
    from_a_memfd,
    from_shared_memory,
    with_data_in_shared_memory,
    with_an_initializer,
    with_data_in_a_buffer,
]


def use(model, options=None):
    """The second call needs a plan that the load did not make."""
    session = onnxjit.InferenceSession(model, options)
    for bias in (W[0, :1], W[0]):
        assert_close(session.run(None, {"x": W, "b": bias})[0], W @ W + bias)
    return session


@pytest.mark.parametrize("source", SOURCES)
def test_nothing_is_written_unless_the_user_asks(source, request, tmp_path, disk):
    options = onnxjit.SessionOptions()
    model = source(request, tmp_path, options)
    assert use(model, options).cache_key is None
    assert not any(disk.iterdir())
    if source is not from_a_pipe:
        options.add_session_config_entry(FROM_MEMORY, "1")
        assert [use(model, options).compilation_count for _ in range(2)] == [2, 0]


def test_a_session_overrules_the_variable(monkeypatch):
    monkeypatch.setenv(store.FROM_MEMORY, "1")
    options = onnxjit.SessionOptions()
    options.add_session_config_entry(FROM_MEMORY, "0")
    assert use(MODEL, options).cache_key is None
    assert use(MODEL).cache_key


def test_a_child_process_writes_nothing(disk):
    options = onnxjit.SessionOptions()
    options.add_session_config_entry("onnxjit.compile_in_child_process", "1")
    use(MODEL, options)
    assert not any(disk.iterdir())


def test_bytes_use_the_entry_of_an_equal_file_and_add_nothing(tmp_path, disk):
    onnxjit.InferenceSession(path := saved(tmp_path))
    before = sorted(disk.rglob("*"))
    assert use(path.read_bytes()).compilation_count == 1
    assert sorted(disk.rglob("*")) == before


def test_entries_of_the_first_format_are_deleted(disk):
    old, other = disk / ("0" * 32), disk / ("1" * 32)
    for file in (old / f"model-{'a' * 32}", other / "notes.txt"):
        file.parent.mkdir()
        file.write_bytes(W.tobytes())
    use(MODEL)
    assert sorted(disk.rglob("*")) == [other, other / "notes.txt"]

"""The disk cache, and compiling in a child process."""

import errno
import gc
import json
import math
import os
import py_compile
import resource
import subprocess
import sys
import tracemalloc
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest

import onnxjit
from onnxjit import cli
from onnxjit.engine import compile_process
from onnxjit.engine.cache import environment, store
from onnxjit.engine.cache.records import RecordReader, RecordWriter
from tests.support import assert_close, parse

RANDOM = np.random.default_rng(0)
W = RANDOM.standard_normal((512, 600)).astype(np.float32)
X = RANDOM.standard_normal((2, 512)).astype(np.float32)
GRAPH = """g (float[n, 512] x, float[k] b) => (float[] y) { p = MatMul(x, w) y = Add(p, b) }"""
# The load compiles for the first, whose bias is broadcast. The second needs a plan of its own.
FEEDS = {"x": X, "b": W[0, :1]}, {"x": X, "b": W[0]}

NARROW = np.array([0, 1, 2, 3], ml_dtypes.bfloat16)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv(store.DIRECTORY, str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def path(tmp_path):
    save(tmp_path / "model.onnx", W)
    return tmp_path / "model.onnx"


def save(path, weights):
    path.with_name("weights").unlink(missing_ok=True)
    onnx.save(parse(GRAPH, w=weights), path, save_as_external_data=True, location="weights")


def check(session, weights=W, feeds=FEEDS[:1]):
    for feed in feeds:
        assert_close(session.run(None, feed)[0], feed["x"] @ weights + feed["b"])
    return session.compilation_count


def load(path, **entries):
    options = onnxjit.SessionOptions()
    for key, value in entries.items():
        options.add_session_config_entry(key, value)
    return onnxjit.InferenceSession(path, options)


def files(folder):
    return sorted(each for each in folder.rglob("*") if each.is_file())


def test_later_plans_are_kept_and_share_their_weights(path, folder):
    assert check(load(path)) > 0
    assert check(load(path)) == 0
    check(load(path), feeds=FEEDS)
    warm = load(path)
    assert check(warm, feeds=FEEDS) == 0
    assert warm.get_outputs() == load(path, other="1").get_outputs()
    [entry] = (
        each for each in store.Cache.from_environment().usage() if warm.cache_key in str(each)
    )
    assert entry.size < 2.5 * W.nbytes
    assert all(each.stat().st_mode & 0o077 == 0 for each in [folder, *folder.rglob("*")])


def test_a_changed_weight_file_is_noticed_and_spares_live_sessions(path):
    check(load(path))
    warm, data = load(path), path.with_name("weights")
    status = data.stat()
    with data.open("r+b") as stream:
        stream.write((-W).tobytes())
    os.utime(data, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert check(load(path), -W) > 0
    check(warm, feeds=FEEDS)
    data.unlink()
    with pytest.raises(onnxjit.Fail, match="weights"):
        load(path)


def test_options_that_change_results_change_the_key(path):
    model = parse(GRAPH, w=W).SerializeToString()
    assert onnxjit.InferenceSession(model).cache_key
    options = onnxjit.SessionOptions()
    for weights in (-W, 2 * W):
        options.add_initializer("w", weights)
        check(onnxjit.InferenceSession(model, options), weights)
    for sign in (1, -1):
        options = onnxjit.SessionOptions()
        options.register_operator("", "MatMul", override=True)(lambda a, b, s=sign: a @ b * s)
        session = onnxjit.InferenceSession(model, options)
        check(session, sign * W)
        assert session.cache_key is None


def test_a_first_load_can_drop_the_unpacked_weights(path):
    def held_bytes(**entries):
        store.Cache.from_environment().clear()
        tracemalloc.start()
        try:
            session = load(path, **entries)
            gc.collect()
            traces = tracemalloc.take_snapshot().traces
        finally:
            tracemalloc.stop()
        check(session, feeds=FEEDS)
        return sum(each.size for each in traces if each.domain == np.lib.tracemalloc_domain)

    load(path)  # Imports are slow while memory is traced.
    assert held_bytes(**{"session.disable_prepacking": "1"}) < W.nbytes < held_bytes()


def flip(data, position):
    return data[:position] + bytes([data[position] ^ 1]) + data[position + 1 :]


DAMAGES = {
    "head": lambda data: flip(data, 30),
    "length": lambda data: flip(data, 23),
    "middle": lambda data: flip(data, len(data) // 2),
    "cut": lambda data: data[: len(data) // 2],
    "empty": lambda data: b"",
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_damage_costs_only_a_compilation(path, folder, damage):
    check(load(path))
    for file in files(folder):
        file.write_bytes(DAMAGES[damage](file.read_bytes()))
    check(load(path), feeds=FEEDS)
    check(load(path), feeds=FEEDS)
    assert check(load(path), feeds=FEEDS) == 0


@pytest.mark.parametrize("kind", ["files", "head", "model", "segment"])
def test_any_record_may_go_missing(path, folder, kind):
    check(load(path))
    for file in folder.glob(f"*/{kind}-*"):
        file.unlink()
    check(load(path), feeds=FEEDS)


def test_records_that_others_could_write_are_not_run(path, folder):
    check(load(path))
    for file in files(folder):
        file.chmod(0o666)
    assert check(load(path)) > 0


def test_a_folder_that_cannot_be_written_is_no_error(path, monkeypatch):
    monkeypatch.setenv(store.DIRECTORY, str(path / "below a file"))
    session = load(path)
    assert (check(session) > 0, session.cache_key) == (True, None)
    assert cli.main(["compile", str(path)]) == cli.FAILED


def test_a_full_disk_is_no_error_and_keeps_no_scraps(path, folder):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (W.nbytes // 2, before[1]))
    try:
        session = load(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert (check(session, feeds=FEEDS) > 0, session.cache_key) == (True, None)
    assert not any(folder.glob("*/*.part"))


def test_a_read_only_disk_still_serves_what_it_holds(path, folder, monkeypatch):
    check(load(path))
    before, open_file = files(folder), os.open

    def refuse(*arguments, **keywords):
        raise OSError(errno.EROFS, "Read-only file system")

    def open_to_read(name, flags, **keywords):
        return refuse() if flags & os.O_WRONLY else open_file(name, flags, **keywords)

    # Permissions would not stop root.
    for name in ("utime", "mkdir", "unlink", "rmdir", "replace"):
        monkeypatch.setattr(os, name, refuse)
    monkeypatch.setattr(os, "open", open_to_read)
    assert check(load(path)) == 0
    assert check(load(path), feeds=FEEDS) == 1
    assert files(folder) == before


def test_a_record_is_not_taken_for_another_kind(path, folder):
    check(load(path))
    [head], [model] = folder.glob("*/head-*"), folder.glob("*/model-*")
    model.replace(head)
    check(load(path), feeds=FEEDS)


def test_the_least_recently_used_entries_go(folder, monkeypatch):
    monkeypatch.setenv(store.LIMIT, "7")
    models = [parse(GRAPH, w=W + number) for number in range(3)]
    keys = [onnxjit.InferenceSession(models[number]).cache_key for number in (0, 1, 0, 2)]
    assert {each.name for each in folder.iterdir()} == {keys[0], keys[3]}
    monkeypatch.setenv(store.LIMIT, "1")
    assert onnxjit.InferenceSession(models[1]).cache_key is None


def test_concurrent_loads_and_clears(path):
    def work(number):
        if number % 3 == 2:
            store.Cache.from_environment().clear()
        check(load(path))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(8)))


def test_warm_sessions_keep_no_file_open_and_give_their_mappings_back(path, folder):
    def mappings():
        return Path("/proc/self/maps").read_text().count(str(folder))

    check(load(path))
    gc.collect()
    before = len(os.listdir("/proc/self/fd"))
    sessions = [load(path) for _ in range(5)]
    assert len(os.listdir("/proc/self/fd")) == before and mappings() >= 5
    assert [check(session) for session in sessions] == [0] * 5
    sessions.clear()
    gc.collect()
    assert mappings() == 0


@pytest.mark.parametrize("form", ["zip", "bytecode", "zipped bytecode"])
def test_the_key_follows_our_code_however_it_is_installed(tmp_path, form):
    """A package of two modules stands in for ours, whose kernels change between two versions."""

    def describe(name, kernels):
        root = tmp_path / name
        (root / "package/engine/cache").mkdir(parents=True)
        sources = {
            "__init__.py": "",
            "kernels.py": kernels,
            "engine/__init__.py": "",
            "engine/cache/__init__.py": "",
            "engine/cache/environment.py": Path(environment.__file__).read_text(),
        }
        for relative, text in sources.items():
            (file := root / "package" / relative).write_text(text)
            if "bytecode" in form:
                unchecked = py_compile.PycInvalidationMode.UNCHECKED_HASH
                py_compile.compile(file, f"{file}c", relative, invalidation_mode=unchecked)
                file.unlink()
        if "zip" in form:
            with zipfile.ZipFile(f"{root}.zip", "w") as archive:
                for file in files(root):
                    archive.write(file, file.relative_to(root))
        program = "from package.engine.cache import environment; print(environment.describe())"
        variables = {**os.environ, "PYTHONPATH": f"{root}.zip" if "zip" in form else str(root)}
        return subprocess.check_output([sys.executable, "-c", program], env=variables)

    assert describe("old", "x = 1") == describe("same", "x = 1") != describe("new", "x = 2")


def test_code_that_cannot_be_read_is_not_cached(path, folder, monkeypatch):
    monkeypatch.setattr(
        environment, "__file__", str(folder / "frozen/engine/cache/environment.pyc")
    )
    monkeypatch.setattr(environment, "describe", environment.describe.__wrapped__)
    assert load(path).cache_key is None and not files(folder)


WARM_START = """
import json, sys, numpy, onnxjit
SLOW = "onnx", "ml_dtypes", "onnxjit.backends.cpu"
session = onnxjit.InferenceSession(sys.argv[1])
[rows] = session.run(None, {"x": numpy.float32([[1, -2]])})
print(json.dumps([rows, [name for name in SLOW if name in sys.modules]]))
"""


def test_the_commands_prepare_a_start_without_onnx_or_the_compiler(tmp_path, folder, capsys):
    model = parse(
        """g (float[n, 2] x) => (seq(map(string, float)) y) {
        i = Cast<to = 7>(x) g = Gather(table, i) a = Cast<to = 1>(g)
        y = ai.onnx.ml.ZipMap<classlabels_strings = ["no", "yes"]>(a) }""",
        table=NARROW,
    )
    onnx.save(model, path := str(tmp_path / "map.onnx"))
    assert cli.main(["compile", path, "--json"]) == 0
    assert Path(json.loads(capsys.readouterr().out)["entry"]).is_dir()
    printed = subprocess.check_output([sys.executable, "-c", WARM_START, path])
    assert json.loads(printed) == [[{"no": 1, "yes": 2}], []]

    (folder / "notes.txt").write_text("not ours")
    for arguments, entries in ([], 1), (["clear"], 0):
        assert cli.main(["cache", *arguments, "--json"]) == 0
        assert json.loads(capsys.readouterr().out)["entries"] == entries
    assert [each.name for each in folder.iterdir()] == ["notes.txt"]


def test_a_child_process_compiles_everything_and_may_crash(path, tmp_path, monkeypatch):
    monkeypatch.setattr("onnxjit.engine.compiling.RegionCompiler", None)
    session = load(path, **{"onnxjit.compile_in_child_process": "1"})
    first = check(session)
    with pytest.raises(onnxjit.Fail, match=r'\(Add\).*broadcast.*"b"'):
        session.run(None, {"x": X, "b": W[0, :7]})
    for idle in compile_process._IDLE.values():
        idle.process.kill()
    crashing = tmp_path / "crash"
    crashing.write_text("#!/bin/sh\nkill -9 $$\n")
    crashing.chmod(0o700)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "executable", str(crashing))
        with pytest.raises(onnxjit.EngineError, match="killed by signal 9"):
            check(session, feeds=FEEDS)
    assert check(session, feeds=FEEDS) > first
    assert check(load(path), feeds=FEEDS) == 0


def test_sessions_take_turns_with_one_child_process(monkeypatch):
    monkeypatch.setenv("ONNXJIT_CACHE_DIR", "off")
    options = onnxjit.SessionOptions()
    options.add_session_config_entry("onnxjit.compile_in_child_process", "1")
    text = "g (float[n] x, float[m] y) => (float[k] z) { s = Add(x, y) z = Mul(s, factor) }"
    sessions, children = {}, set()
    for factor in (2, 3):
        model = parse(text, factor=np.float32(factor)).SerializeToString()
        sessions[factor] = onnxjit.InferenceSession(model, options)
        children.add(frozenset(each.process.pid for each in compile_process._IDLE.values()))
    assert len(children) == 1
    for factor, session in sessions.items():
        before = session.compilation_count
        [z] = session.run(None, {"x": np.float32([1, 2]), "y": np.float32([10])})
        assert z.tolist() == [11 * factor, 12 * factor]
        assert session.compilation_count > before


@pytest.mark.parametrize("items", [[-0.0, 1e300, math.nan], [-(2**63), 7], [2**63], [1, 1.0, True]])
def test_long_lists_come_back_from_a_record_unchanged(items):
    value = {"list": items * 1024, "tuple": tuple(items * 1024)}
    record = RecordReader(np.frombuffer(b"".join(RecordWriter(value).parts()), np.uint8))
    assert repr(record.value(record.blobs.__getitem__)) == repr(value)

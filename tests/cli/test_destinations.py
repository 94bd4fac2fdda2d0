"""Files that commands write never cost the user another file, or its protection."""

import os
import stat
from pathlib import Path

import numpy as np
import onnx
import pyarrow as arrow
import pytest
from pyarrow import parquet

import onnxjit
from tests.support import parse

RUN = ["run", "m.onnx", "-i"]
PROFILE = ["profile", "m.onnx", "-i", "x.npy", "--runs", "1", "--threads", "1"]
WRITERS = [
    *([*RUN, "x.npy", "-o", f"out.{suffix}"] for suffix in ("npy", "npz", "json", "pb")),
    *([*RUN, "t.csv", "-o", f"out.{suffix}"] for suffix in ("csv", "jsonl", "parquet")),
    [*PROFILE, "--html", "out.html"],
    [*PROFILE, "--trace", "out.trace"],
    ["example", "--save", "out.onnx"],
]


@pytest.fixture(autouse=True)
def _files(command):
    model = parse("g (float[n, 2] x) => (y) { y = Add(x, w) }", w=np.float32([1, 2]))
    onnx.save(model, "m.onnx", save_as_external_data=True, location="w.pb", size_threshold=0)
    np.save("x.npy", np.float32([[1, 2]]))
    Path("t.csv").write_text("a,b\n1,2\n")
    parquet.write_table(arrow.table({"a": [1], "b": [2]}), "t.parquet")


def contents():
    return {path: path.read_bytes() for path in Path().iterdir() if path.is_file()}


@pytest.mark.parametrize("link", [os.symlink, os.link])
@pytest.mark.parametrize(
    "words, source",
    [
        ([*RUN, "t.csv", "-o", "out.csv"], "t.csv"),
        ([*RUN, "t.parquet", "-o", "out.parquet"], "t.parquet"),
        ([*RUN, "t.csv", "-o", "out.csv"], "m.onnx"),
        ([*RUN, "x=x.npy", "-o", "out.npy"], "x.npy"),
        ([*RUN, "x.npy", "-o", "out.pb"], "m.onnx"),
        ([*RUN, "x.npy", "-o", "out.pb"], "w.pb"),
        ([*PROFILE, "--html", "out.html"], "m.onnx"),
        ([*PROFILE, "--trace", "out.json"], "x.npy"),
    ],
)
def test_a_link_to_a_source_is_not_written(command, link, words, source):
    link(source, words[-1])
    before = contents()
    status, _, err = command(*words)
    assert (status, contents()) == (1, before)
    assert f"would destroy {source}" in err.replace("./", "")


@pytest.mark.parametrize(
    "source, path", [("t.csv", "t.csv"), ("t.csv", "here/t.csv"), ("x.npy", "w.pb")]
)
def test_a_source_is_not_written_on_a_cold_or_a_warm_start(command, source, path, monkeypatch):
    monkeypatch.setenv("ONNXJIT_CACHE_DIR", os.path.abspath("cache"))
    os.symlink(os.curdir, "here")
    before = contents()
    for _ in range(2):
        assert "would destroy" in command(*RUN, source, "-o", path).err
    assert contents() == before


@pytest.mark.parametrize("words", WRITERS, ids=lambda words: words[-1])
def test_a_replaced_file_keeps_its_mode_and_its_link(command, words):
    old = Path("old")
    old.touch(0o600)
    os.utime(old, (0, 0))
    os.symlink(old, words[-1])
    assert command(*words).status == 0
    assert (stat.S_IMODE(old.stat().st_mode), os.readlink(words[-1])) == (0o600, "old")
    assert old.stat().st_size > 0
    assert old.stat().st_mtime > 0


def test_two_results_cannot_share_a_file(command):
    assert "named for two results" in command(*PROFILE, "--html", "a", "--trace", "./a").err
    assert not os.path.exists("a")


def test_a_saved_model_keeps_its_mode():
    Path("out.onnx").touch(0o600)
    onnxjit.InferenceSession("m.onnx", onnxjit.SessionOptions(optimized_model_filepath="out.onnx"))
    assert stat.S_IMODE(os.stat("out.onnx").st_mode) == 0o600
    assert len(onnx.load("out.onnx").graph.node) == 1


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_the_owner_is_kept_or_the_group_loses_its_rights(command, monkeypatch):
    def access():
        assert command(*RUN, "t.csv", "-o", "out.csv").status == 0
        status = os.stat("out.csv")
        return status.st_uid, status.st_gid, stat.S_IMODE(status.st_mode)

    def refuse(*arguments):
        raise PermissionError

    Path("out.csv").touch(0o640)
    os.chown("out.csv", 1234, 5678)
    assert access() == (1234, 5678, 0o640)
    monkeypatch.setattr(os, "chown", refuse)
    assert access() == (0, os.getegid(), 0o600)


def test_a_read_only_file_or_a_folder_is_left_alone(command, monkeypatch):
    Path("folder.csv").mkdir()
    assert "it is a folder" in command(*RUN, "t.csv", "-o", "folder.csv").err
    Path("out.csv").touch(0o444)
    if os.geteuid() == 0:  # Root may write any file.
        monkeypatch.setattr(os, "access", lambda path, mode: os.stat(path).st_mode & stat.S_IWUSR)
    assert "read-only" in command(*RUN, "t.csv", "-o", "out.csv").err
    assert Path("out.csv").read_bytes() == b""

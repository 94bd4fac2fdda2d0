"""hf:// addresses, through the real huggingface_hub and a hub on this machine."""

import functools
import hashlib
import sys
import threading
import types
from http.server import BaseHTTPRequestHandler, HTTPServer

import huggingface_hub
import numpy as np
import onnx
import pytest

import onnxjit
from tests.support import parse

COMMIT = "1" * 40


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        content = self.server.files.get(self.path)
        self.send_response(404 if content is None else 200)
        if content is None:
            self.send_header("X-Error-Code", "EntryNotFound")
        else:
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.send_header("Content-Length", str(len(content or b"")))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self.server.files.get(self.path, b""))

    def log_message(self, *arguments):
        pass


@pytest.fixture
def files(tmp_path, monkeypatch):
    """What the hub serves, by path."""
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files = {}
        download = functools.partial(
            huggingface_hub.hf_hub_download,
            endpoint=f"http://127.0.0.1:{server.server_port}",
            cache_dir=tmp_path / "cache",
            token=False,
        )
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server.files
        server.shutdown()


@pytest.mark.parametrize(
    "start, repository, revision",
    [
        ("a/b", "a/b", "main"),
        ("a/b@v1", "a/b", "v1"),
        ("models/a/b", "a/b", "main"),
        ("a/b@refs/pr/1", "a/b", "refs%2Fpr%2F1"),
        ("models/a/b@try%2Fint8", "a/b", "try%2Fint8"),
        ("spaces/a/b", "spaces/a/b", "main"),
        ("datasets/a/b@v1", "datasets/a/b", "v1"),
    ],
)
def test_a_model_comes_with_the_data_of_its_commit(start, repository, revision, files, tmp_path):
    model = parse("g (float[2] x) => (y) { y = Add(x, w) }", w=np.float32([2, -4]))
    onnx.save(model, tmp_path / "m", save_as_external_data=True, location="w", size_threshold=0)
    for name, version in [("m", revision), ("m", COMMIT), ("w", COMMIT)]:
        files[f"/{repository}/resolve/{version}/onnx/{name}"] = (tmp_path / name).read_bytes()
    session = onnxjit.InferenceSession(f"hf://{start}/onnx/m")
    assert session.run(None, {"x": np.float32([1, 1])})[0].tolist() == [3, -3]


@pytest.mark.parametrize(
    "address, error, message",
    [
        ("m.onnx", onnxjit.InvalidArgument, "an address is"),
        ("a/b", onnxjit.InvalidArgument, "names no file of a/b"),
        ("a/b/../m.onnx", onnxjit.InvalidArgument, "names no file of a/b"),
        ("model/a/b/m.onnx", onnxjit.InvalidArgument, "must be plural"),
        ("buckets/a/b/m.onnx", onnxjit.InvalidArgument, "bucket"),
        ("a/b/m.onnx", onnxjit.NoSuchFile, 'cannot download "m.onnx"'),
    ],
)
def test_a_bad_address_is_explained(address, error, message, files):
    with pytest.raises(error, match=message):
        onnxjit.InferenceSession(f"hf://{address}")


@pytest.mark.parametrize("module", [None, types.SimpleNamespace()], ids=["absent", "old"])
def test_the_extra_is_asked_for(module, monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", module)
    with pytest.raises(onnxjit.Fail, match=r"onnxjit\[hub\]"):
        onnxjit.InferenceSession("hf://a/b/m.onnx")

import resource
from pathlib import Path

import pytest

from tests.serve.harness import (
    CREATE,
    DESTROY,
    ERROR,
    EXECUTE,
    HEADER,
    LIST,
    Server,
    frame,
    wait_until,
)
from tests.serve.models import mlp


def tiny(number):
    return {"model": "tiny", "version": "1", "data": {"x": [number], "y": [1], "z": [0]}}


def open_uploads(server, folder):
    """An upload has no name in its folder, so look among the server's open files too."""
    uploads = folder / "uploads"
    opened = [link.resolve() for link in Path(f"/proc/{server.process.pid}/fd").iterdir()]
    return [path for path in opened if path.parent == uploads] + list(uploads.iterdir())


def test_frames_in_any_pieces(server):
    stream = b"".join(frame(EXECUTE, tiny(number), b"ignored") for number in range(100))
    with server.connect("tcp") as wire:
        for start in range(0, len(stream), 37):
            wire.send(stream[start : start + 37])
        assert [wire.read_frame().json["output"] for _ in range(100)] == [[[n]] for n in range(100)]


def test_an_upload_may_pass_the_payload_limit(server, folder):
    model = mlp((1024, 3000)).SerializeToString()
    assert len(model) > 10 << 20
    names = {"model": "uploaded", "version": "1"}
    with server.connect("tcp") as wire:
        reply = wire.exchange(CREATE, {**names, "option": {"path": "ignored"}}, model)
        assert reply.json["inputs"] == {"x": "float32[-1,1024]"}
        ran = wire.exchange(EXECUTE, {**names, "data": {"x": [[0] * 1024]}})
        assert ran.json == {"y": [[0] * 3000]}
        assert wire.exchange(DESTROY, names).json is True
    assert not open_uploads(server, folder)


def test_an_upload_cannot_have_external_data(server, folder):
    model = (folder / "models/external/1/model.onnx").read_bytes()
    for place in (folder, folder / "uploads", folder / "open"):
        (place / "weights.bin").write_bytes(bytes(4096))
    entries = {"session.model_external_initializers_file_folder_path": "open"}
    with server.connect("tcp") as wire:
        for option in ({}, {"session_options": {"config_entries": entries}}):
            reply = wire.exchange(CREATE, {"model": "u", "version": "1", "option": option}, model)
            assert reply.status == ERROR
            assert "weights.bin" in reply.json["error"] or "external data" in reply.json["error"]
    (folder / "uploads/weights.bin").unlink()


def test_an_upload_stays_out_of_the_disk_cache(folder, tmp_path):
    model, cache = (folder / "models/scale/1.onnx").read_bytes(), tmp_path / "cache"
    with Server(folder, environment={"ONNXJIT_CACHE_DIR": str(cache)}) as server:
        with server.connect("tcp") as wire:
            assert wire.exchange(CREATE, {"model": "u", "version": "1"}, model).status == CREATE
        assert server.run("u/1", {"x": [4]}).json == {"y": [[8]]}
        assert not any(cache.glob("*/*"))
        server.ensure("scale/1")
        assert any(cache.glob("*/*"))


def test_an_upload_reaches_no_file_unless_a_folder_is_given(folder):
    model = mlp((256, 1000)).SerializeToString()
    with Server(folder) as server, server.connect("tcp") as wire:
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (len(model) // 4,) * 2)
        assert wire.exchange(CREATE, {"model": "u", "version": "1"}, model).status == CREATE


def test_an_abandoned_upload_leaves_nothing(server, folder):
    with server.connect("tcp") as wire:
        wire.send(frame(CREATE, {"model": "u", "version": "1"}, bytes(100_000))[:-1])
        wait_until(lambda: open_uploads(server, folder))
    wait_until(lambda: not open_uploads(server, folder))


@pytest.mark.parametrize(
    "task, json_size, binary_size",
    [(LIST, -1, 1), (EXECUTE, 11 << 20, 0), (EXECUTE, 0, 11 << 20), (CREATE, 0, 3 << 30)],
)
def test_bad_headers_end_the_connection(server, task, json_size, binary_size):
    with server.connect("tcp") as wire:
        wire.send(HEADER.pack(task, json_size + binary_size, json_size, binary_size))
        reply = wire.read_frame()
        assert (reply.status, reply.json["error_type"]) == (ERROR, "bad_request_error")
        assert wire.is_closed()

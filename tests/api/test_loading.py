"""Reading models: element types, external data, and files that are not models."""

import gzip
import os
import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import onnxjit
from onnxjit.base import dtypes
from onnxjit.frontend.load import writer
from tests.support import parse, run_onnxruntime

WEIGHT = np.arange(3000, dtype=np.float32)
FEED = {"x": np.ones(3000, np.float32)}


def adding(weight=WEIGHT):
    return parse("g (float[n] x) => (float[n] y) { y = Add(x, w) }", w=weight)


def holding(tensor):
    """A model whose output is its one initializer."""
    model = parse("g () => (w) {}")
    is_sparse = isinstance(tensor, onnx.SparseTensorProto)
    (model.graph.sparse_initializer if is_sparse else model.graph.initializer).append(tensor)
    return model


def answer(model, options=None, feed=FEED):
    return onnxjit.InferenceSession(model, options).run(None, feed)[0]


def externalized(location="w.bin", **entries):
    model = adding()
    [tensor] = model.graph.initializer
    tensor.ClearField("raw_data")
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in {"location": location, **entries}.items():
        tensor.external_data.add(key=key, value=str(value))
    return model


def save(model, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(model.SerializeToString())
    return path


def sample(dtype, count):
    random = np.random.default_rng(0)
    if dtype is dtypes.STRING:
        return np.array([f"é{number}" for number in range(count)], object)
    if dtype.is_integer:
        numbers = np.uint64 if dtype is dtypes.UINT64 else np.int64
        values = random.integers(dtype.lowest, dtype.highest, count, numbers, endpoint=True)
        return values.astype(dtype.numpy)
    choices = [1, 2, 4] if dtype is dtypes.FLOAT8E8M0 else [-2, 0, 0.5, 1.5]
    values = random.choice(choices, count).astype(dtype.numpy)
    return values * (1 + 2j) if dtype.kind is dtypes.Kind.COMPLEX else values


@pytest.mark.parametrize("dtype", dtypes.ALL, ids=str)
@pytest.mark.parametrize("raw", [True, False])
@pytest.mark.parametrize("count", [0, 7, 20_001])
def test_every_element_type_is_read(dtype, raw, count, tmp_path):
    expected = sample(dtype, count)
    if raw:
        tensor = numpy_helper.from_array(expected, "w")
    else:
        tensor = helper.make_tensor("w", dtype.number, [count], expected)
    got = answer(save(holding(tensor), tmp_path / "m.onnx"), feed={})
    assert got.dtype == expected.dtype
    assert got.tolist() == expected.tolist()


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_sparse_initializers_become_dense(indices):
    parts = np.float32([7, 8]), np.int64(indices)
    tensor = helper.make_sparse_tensor(*(numpy_helper.from_array(x, "w") for x in parts), [2, 3])
    assert answer(holding(tensor), feed={}).tolist() == [[0, 7, 0], [0, 0, 8]]
    tensor.dims[0] = 1
    with pytest.raises(onnxjit.InvalidGraph, match=r'"w".*outside the shape \[1, 3\]'):
        onnxjit.InferenceSession(holding(tensor))


def test_large_tensors_in_branches_are_read(tmp_path):
    model = parse("""g (bool c) => (y) { y = If(c) <
        then_branch = a () => (t) { t = Constant<value = float[1] {0}>() },
        else_branch = b () => (e) { e = Identity(w) }> }""")
    then, otherwise = (each.g for each in model.graph.node[0].attribute)
    then.node[0].attribute[0].t.CopyFrom(numpy_helper.from_array(WEIGHT))
    otherwise.initializer.append(numpy_helper.from_array(-WEIGHT, "w"))
    session = onnxjit.InferenceSession(save(model, tmp_path / "m.onnx"))
    np.testing.assert_array_equal(session.run(None, {"c": True})[0], WEIGHT)
    np.testing.assert_array_equal(session.run(None, {"c": False})[0], -WEIGHT)


@pytest.mark.parametrize(
    "fields, message",
    [
        ({"dims": [3], "raw_data": bytes(8)}, "takes 12 bytes, and the model has 8"),
        ({"dims": [3000], "raw_data": bytes(8000)}, "takes 12,000 bytes, and the model has 8,000"),
        ({"dims": [3], "float_data": [1, 2]}, "takes 3 values, and the model has 2"),
        ({"dims": [3]}, "takes 3 values, and the model has 0"),
        ({"dims": [-1]}, "no tensor can have the shape"),
        ({"dims": [0, 2**62]}, "no tensor can have the shape"),
    ],
)
def test_data_that_does_not_fit_its_shape_is_refused(fields, message):
    with pytest.raises(onnxjit.InvalidGraph, match=f'tensor "w": .*{message}'):
        onnxjit.InferenceSession(holding(TensorProto(name="w", data_type=1, **fields)))


@pytest.mark.parametrize(
    "content, message",
    [
        (adding().SerializeToString()[:5000], "cut off, with 5,000 of at least 12,"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "git lfs pull"),
        (b"\n\n<!DOCTYPE html><html></html>", "web page"),
        (b'{"error": "not found"}', "JSON"),
        (gzip.compress(adding().SerializeToString()), "gzip"),
        (bytes(100), "byte 0 does not start"),
        (numpy_helper.from_array(WEIGHT).SerializeToString(), "no graph"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_no_model_is_named_for_what_it_is(content, message, tmp_path):
    (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(onnxjit.InvalidProtobuf, match=f"m.onnx: .*{message}"):
        onnxjit.InferenceSession(tmp_path / "m.onnx")


def test_a_model_that_is_cut_anywhere_raises_one_of_our_errors():
    content = adding().SerializeToString()
    for size in [*range(120), *range(len(content) - 120, len(content) - 45)]:
        with pytest.raises(onnxjit.OnnxJitError):
            onnxjit.InferenceSession(content[:size])


@pytest.mark.parametrize(
    "source, error",
    [
        ("absent.onnx", onnxjit.NoSuchFile),
        (os.curdir, onnxjit.InvalidProtobuf),
        (b"", onnxjit.InvalidArgument),
        (3, TypeError),
    ],
)
def test_unusable_sources(source, error):
    with pytest.raises(error):
        onnxjit.InferenceSession(source)


def test_external_data_is_read_from_beyond_four_gigabytes(tmp_path):
    offset = 2**32 + 1
    with open(tmp_path / "w.bin", "wb") as file:
        file.seek(offset)
        file.write(WEIGHT.tobytes())
    model = save(externalized(offset=offset, length=WEIGHT.nbytes), tmp_path / "m.onnx")
    np.testing.assert_array_equal(answer(model), WEIGHT + 1)


def test_a_model_and_its_data_may_link_into_one_folder(tmp_path):
    save(externalized(), tmp_path / "blobs/1")
    WEIGHT.tofile(tmp_path / "blobs/2")
    snapshot = tmp_path / "snapshots/main"
    snapshot.mkdir(parents=True)
    (snapshot / "m.onnx").symlink_to("../../blobs/1")
    (snapshot / "w.bin").symlink_to("../../blobs/2")
    np.testing.assert_array_equal(answer(snapshot / "m.onnx"), WEIGHT + 1)


def hub_snapshot(cache, shared):
    """Lay a model out as huggingface_hub does, with the `shared` files stored as Xet files are."""
    blobs, snapshot = cache / "models--a--b/blobs", cache / "models--a--b/snapshots/0/onnx"
    blobs.mkdir(parents=True)
    snapshot.mkdir(parents=True)
    contents = {"m.onnx": externalized().SerializeToString(), "w.bin": WEIGHT.tobytes()}
    for digit, (name, content) in zip("ab", contents.items(), strict=True):
        (snapshot / name).symlink_to(f"../../../blobs/{digit}")
        if name in shared:
            (cache / "blobs" / (digit * 2)).mkdir(parents=True)
            (blobs / digit).symlink_to(f"../../blobs/{digit * 2}/{digit * 64}")
        (snapshot / name).write_bytes(content)
    return snapshot


@pytest.mark.parametrize("shared", [[], ["m.onnx"], ["w.bin"], ["m.onnx", "w.bin"]])
def test_external_data_in_a_hub_cache(shared, tmp_path):
    snapshot = hub_snapshot(tmp_path / "cache", shared)
    (tmp_path / "link").symlink_to(snapshot)
    for folder in (snapshot, tmp_path / "link"):
        np.testing.assert_array_equal(answer(folder / "m.onnx"), WEIGHT + 1)
    options = onnxjit.SessionOptions()
    key = "session.model_external_initializers_file_folder_path"
    options.add_session_config_entry(key, str(snapshot))
    np.testing.assert_array_equal(answer(externalized(), options), WEIGHT + 1)


@pytest.mark.parametrize(
    "link, target",
    [
        ("models--a--b/blobs/b", "cache/token"),
        ("models--a--b/blobs/b", "cache/models--c--d/blobs/b"),
        ("models--a--b/blobs/b", "cache/blobs/bb/bb.refs"),
        ("models--a--b/blobs/b", f"other/blobs/bb/{'b' * 64}"),
        (f"blobs/bb/{'b' * 64}", "secret"),
    ],
)
def test_a_hub_cache_admits_no_other_file(link, target, tmp_path):
    snapshot = hub_snapshot(tmp_path / "cache", ["m.onnx", "w.bin"])
    (tmp_path / target).parent.mkdir(parents=True, exist_ok=True)
    WEIGHT.tofile(tmp_path / target)
    (tmp_path / "cache" / link).unlink()
    (tmp_path / "cache" / link).symlink_to(tmp_path / target)
    with pytest.raises(onnxjit.Fail, match="links outside"):
        onnxjit.InferenceSession(snapshot / "m.onnx")


@pytest.mark.parametrize(
    "location, entries, message",
    [
        ("../w.bin", {}, "outside"),
        ("inner/../../w.bin", {}, "outside"),
        ("{root}/w.bin", {}, "outside"),
        ("link", {}, "links outside"),
        ("", {}, "no location"),
        ("absent", {}, "No such file"),
        (".", {}, "not a regular file"),
        ("short", {}, "has 8 bytes, and 12,000 are needed"),
        ("pointer", {}, "git-LFS"),
        ("short", {"offset": -1}, "not a count of bytes"),
    ],
)
def test_bad_external_data_is_refused(location, entries, message, tmp_path):
    model = save(externalized(location.format(root=tmp_path), **entries), tmp_path / "a/m.onnx")
    WEIGHT.tofile(tmp_path / "w.bin")
    (tmp_path / "a/link").symlink_to("../w.bin")
    (tmp_path / "a/short").write_bytes(bytes(8))
    (tmp_path / "a/pointer").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(onnxjit.Fail, match=message):
        onnxjit.InferenceSession(model)


def test_a_model_in_memory_is_told_where_its_data_is(tmp_path):
    with pytest.raises(onnxjit.Fail, match="no folder"):
        onnxjit.InferenceSession(externalized())
    WEIGHT.tofile(tmp_path / "w.bin")
    options = onnxjit.SessionOptions()
    key = "session.model_external_initializers_file_folder_path"
    options.add_session_config_entry(key, str(tmp_path))
    np.testing.assert_array_equal(answer(externalized(), options), WEIGHT + 1)


def test_data_files_from_memory_are_copied():
    buffer, options = bytearray(WEIGHT.tobytes()), onnxjit.SessionOptions()
    options.add_external_initializers_from_files_in_memory(["./w.bin"], [buffer], [len(buffer)])
    session = onnxjit.InferenceSession(externalized(), options)
    buffer[:] = bytes(len(buffer))
    np.testing.assert_array_equal(session.run(None, FEED)[0], WEIGHT + 1)


@pytest.mark.parametrize("model", [adding(), externalized()], ids=["inline", "external"])
def test_supplied_initializers_replace_the_models(model):
    options = onnxjit.SessionOptions()
    options.add_external_initializers(["w"], [onnxjit.OrtValue.ortvalue_from_numpy(-WEIGHT)])
    np.testing.assert_array_equal(answer(model, options), 1 - WEIGHT)
    options.add_initializer("w", WEIGHT[:2])
    with pytest.raises(onnxjit.InvalidArgument, match=r"float32\[3000\], and float32\[2\]"):
        onnxjit.InferenceSession(model, options)


def test_changing_the_files_does_not_reach_a_live_session(tmp_path):
    WEIGHT.tofile(tmp_path / "w.bin")
    paths = [save(adding(), tmp_path / "a.onnx"), save(externalized(), tmp_path / "b.onnx")]
    sessions = [onnxjit.InferenceSession(path) for path in paths]
    for path in tmp_path.iterdir():
        os.truncate(path, 0)
    for session in sessions:
        np.testing.assert_array_equal(session.run(None, FEED)[0], WEIGHT + 1)
        np.testing.assert_array_equal(session.run(None, {"x": [2]})[0], WEIGHT + 2)


def test_loading_makes_one_copy_of_the_weights(tmp_path):
    table = np.arange(8 << 20, dtype=np.float32)
    model = parse("g (int64[n] i) => (y) { y = Gather(w, i) }", w=table)
    path = save(model, tmp_path / "m.onnx")
    onnxjit.InferenceSession(adding())  # Imports the compiler.
    tracemalloc.start()
    try:
        assert answer(path, feed={"i": [-1]}) == table[-1]
        assert tracemalloc.get_traced_memory()[1] < 1.5 * table.nbytes
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("room, files", [(1 << 20, 1), (100, 2)])
def test_the_saved_model_stands_alone(room, files, tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "MAX_INLINE_BYTES", room)
    WEIGHT.tofile(tmp_path / "w.bin")
    (tmp_path / "out").mkdir()
    options = onnxjit.SessionOptions(optimized_model_filepath=str(tmp_path / "out/m.onnx"))
    onnxjit.InferenceSession(save(externalized(), tmp_path / "m.onnx"), options)
    assert len(os.listdir(tmp_path / "out")) == files
    [got] = run_onnxruntime(onnx.load(tmp_path / "out/m.onnx"), FEED)
    np.testing.assert_array_equal(got, WEIGHT + 1)


def test_inference_fills_in_what_the_outputs_omit():
    model = parse(
        """g (float[n, 3000] x) => (y, float["n + 1", 7] wrong, z) {
            y = Add(x, w)  wrong = Relu(x)  z = NonZero(x) }""",
        w=WEIGHT,
    )
    assert [(y.type, y.shape) for y in onnxjit.InferenceSession(model).get_outputs()] == [
        ("tensor(float)", ["n", 3000]),
        ("tensor(float)", ["n + 1", 7]),
        ("tensor(int64)", [2, None]),
    ]
    options = onnxjit.SessionOptions()
    options.add_session_config_entry("session.strict_shape_type_inference", "1")
    with pytest.raises(onnxjit.Fail, match="contradict"):
        onnxjit.InferenceSession(model, options)

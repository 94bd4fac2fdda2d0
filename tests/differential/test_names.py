"""A model's names are data. They reach neither generated code nor a path."""

import numpy as np
import pytest
from onnx import helper, numpy_helper

import onnxjit
from onnxjit.base.errors import InvalidArgument

MARK = "zqxjk"
NAMES = [
    f'{MARK}"\n}}\ndefine void @sizes() {{ unreachable }} ;',
    f"../../{MARK}/escape",
    f"{MARK} {{value.__class__}} {{0}} {{ %s %n \\00 $(false) é\x00",
]


def _model(name):
    """Every name that a file can hold, in a graph with a function, a loop and a checked index."""

    def node(op_type, inputs, outputs, **attributes):
        renamed = ([each and name + each for each in names] for names in (inputs, outputs))
        return helper.make_node(
            op_type, *renamed, name=name + op_type, doc_string=name, **attributes
        )

    def value(suffix, kind, shape):
        return helper.make_tensor_value_info(name + suffix, kind, shape)

    opsets = [helper.make_opsetid("", 21), helper.make_opsetid(name, 1)]
    double = helper.make_function(
        name, name, [name + "a"], [name + "b"], [node("Add", "aa", "b")], opsets
    )
    body = helper.make_graph(
        [node(name, "s", "t", domain=name), node("Identity", "c", "d")],
        name,
        [value("n", 7, []), value("c", 9, []), value("s", 1, None)],
        [value("d", 9, []), value("t", 1, None)],
    )
    graph = helper.make_graph(
        [node("Gather", "wi", "g"), node("Loop", ["k", "", "g"], "y", body=body)],
        name,
        [value("i", 7, [name])],
        [value("y", 1, [name])],
        [
            numpy_helper.from_array(x, name + n)
            for n, x in (("w", np.float32([1, 2, 3])), ("k", np.array(2)))
        ],
    )
    model = helper.make_model(
        graph, opset_imports=opsets, functions=[double], ir_version=10, producer_name=name
    )
    helper.set_model_props(model, {name: name})
    return model


def _run(name):
    session = onnxjit.InferenceSession(_model(name).SerializeToString())
    assert session.run([name + "y"], {name + "i": np.array([2, 0])})[0].tolist() == [12, 4]
    with pytest.raises(InvalidArgument) as raised:
        session.run(None, {name + "i": np.array([2, 3])})
    assert MARK in str(raised.value)
    assert ("{value.__class__}" in str(raised.value)) == ("{value.__class__}" in name)


def _files(folder, *patterns):
    return sorted(path for pattern in patterns for path in folder.rglob(pattern))


@pytest.mark.parametrize("name", NAMES)
def test_the_code_is_the_same_whatever_the_names(name, tmp_path, monkeypatch):
    texts = []
    for number, each in enumerate((MARK, name)):
        monkeypatch.setenv("ONNXJIT_DUMP", str(tmp_path / str(number)))
        _run(each)
        texts.append(
            {
                path.read_text()
                for path in _files(tmp_path / str(number), "*.ll")
                if "launcher" not in path.name
            }
        )
    assert texts[0] and texts[0] == texts[1]
    assert not any(MARK in text for text in texts[0])
    assert not any(MARK in path.name for path in _files(tmp_path, "*"))


@pytest.mark.parametrize("name", NAMES)
def test_the_cache_names_its_own_files(name, tmp_path, monkeypatch):
    cache = tmp_path / "a" / "b" / "cache"
    monkeypatch.setenv("ONNXJIT_CACHE_DIR", str(cache))
    _run(name)
    _run(name)
    files = [path for path in _files(tmp_path, "*") if path.is_file()]
    assert files and all(cache in path.parents and MARK not in str(path) for path in files)

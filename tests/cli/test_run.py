"""`onnxjit run` on tensors, and what all commands share."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from onnxjit.cli import COMMANDS
from tests.support import parse

MODEL = parse(
    "g (float[n] x) => (float[n] y) { half = Mul(x, w)  y = Neg(half) }", w=np.float32(0.5)
)
X = np.float32([2, -4])


@pytest.fixture(autouse=True)
def _files(command):
    np.save("x.npy", X)
    np.save("objects.npy", X.astype(object))
    np.save("double.npy", X.astype(float))
    np.savez("x.npz", x=X)
    Path("x.json").write_text("[2, -4]")
    Path("named.json").write_text('{"x": [2, -4]}')
    Path("broken.json").write_text("[2,")
    Path("broken.npz").write_bytes(Path("x.npz").read_bytes()[:50])
    Path("x.pb").write_bytes(numpy_helper.from_array(X).SerializeToString())


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_help(command, name):
    status, out, _ = command(name, "--help")
    assert (status, out.split()[:3]) == (0, ["usage:", "onnxjit", name])


def test_the_example_checks_itself_and_saves_a_model(command):
    assert command("example", "--save", "m.onnx").status == 0
    out = command("run", "m.onnx", "--random", "--shape", "batch=3").out
    assert out.startswith("probabilities: float32[3, 10]")


@pytest.mark.parametrize("name", ["x=", ""])
@pytest.mark.parametrize("path", ["x.npy", "x.npz", "x.json", "named.json", "x.pb"])
def test_inputs_come_from_any_format(command, name, path):
    given = name + path
    assert command("run", MODEL, "--input", given, "--json") == (0, '{"y": [-1.0, 2.0]}\n', "")


@pytest.mark.parametrize(
    "path, read",
    [
        ("y.npy", np.load),
        ("y.npz", lambda path: np.load(path)["y"]),
        ("y.json", lambda path: json.loads(Path(path).read_text())["y"]),
        ("y.pb", lambda path: numpy_helper.to_array(onnx.load_tensor(path))),
    ],
)
def test_outputs_go_to_any_format(command, path, read):
    assert command("run", MODEL, "-i", "x.npy", "-o", path) == (0, "", "")
    assert list(read(path)) == [-1, 2]


def test_an_intermediate_is_fetched_as_strict_json(command):
    out = command("run", MODEL, "-i", 'x=[1, "-Infinity", "NaN"]', "--fetch", "half", "--json").out
    assert out == '{"half": [0.5, "-Infinity", "NaN"]}\n'


@pytest.mark.parametrize(
    "words, status, message",
    [
        ([], 1, "no value for x (tensor(float) ['n'])"),
        (["-i", "z=x.npy"], 1, 'no input "z"'),
        (["-i", "x=absent.npy"], 1, "absent.npy"),
        (["-i", "x=objects.npy"], 1, "holds Python objects"),
        (["-i", "x=double.npy"], 1, "tensor(double)"),
        (["-i", "x=broken.json"], 1, "cannot read broken.json"),
        (["-i", "broken.npz"], 1, "cannot read broken.npz"),
        (["-i", "x=[[1],[2,3]]"], 1, 'the input "x" is no tensor(float)'),
        (["-i", "x=[null]"], 1, "holds None"),
        (["-i", "x.npy", "-i", "x.npz"], 1, "given twice"),
        (["--random", "--shape", "m=2"], 1, "--shape m"),
        (["--random", "--fetch", "z"], 1, 'no tensor named "z"'),
        (["--random", "-o", "y.txt"], 1, "must end in"),
        (["--random", "-o", "absent/y.npy"], 1, "folder does not exist"),
        (["--random", "--threads", "0"], 2, "not a positive integer"),
    ],
)
def test_mistakes_get_a_message(command, words, status, message):
    outcome = command("run", MODEL, *words)
    assert (outcome.status, outcome.out) == (status, "")
    assert message in outcome.err


def test_a_fraction_is_not_rounded_to_an_integer(command):
    model = parse("g (int64[n] x) => (y) { y = Neg(x) }")
    assert "holds 1.5" in command("run", model, "-i", "x=[1.5]").err


def identity(declared):
    return parse(f"g ({declared} x) => (y) {{ y = Identity(x) }}")


@pytest.mark.parametrize(
    "declared, text, expected",
    [
        (
            "bool[n]",
            '["false", "TRUE", "0", 0, 1.0, false]',
            "[false, true, false, false, true, false]",
        ),
        ("bool", '"false"', "false"),
        ("seq(bool[n])", '[["false"], [true]]', "[[false], [true]]"),
        ("optional(bool[n])", '["false"]', "[false]"),
        ("int64[n]", '[9007199254740993, "-2", 3.0]', "[9007199254740993, -2, 3]"),
        ("float[n]", '[-Infinity, "0.5"]', '["-Infinity", 0.5]'),
        ("string[n]", '["false", 7]', '["false", "7"]'),
    ],
)
def test_json_values_keep_their_meaning(command, declared, text, expected):
    out = command("run", identity(declared), "-i", f"x={text}", "--json").out
    assert out == f'{{"y": {expected}}}\n'


@pytest.mark.parametrize(
    "declared, text, message",
    [
        ("bool[n]", '["no"]', "'no' is not TRUE, FALSE"),
        ("bool[n]", '[""]', "'' is not TRUE, FALSE"),
        ("bool[n]", "[2]", "holds 2"),
        ("bool[n]", "[NaN]", "'NaN' is not TRUE"),
        ("bool[n]", '[{"a": 1}]', "holds {'a': 1}"),
        ("bool[n]", "[[], true]", "differ in length"),
        ("seq(int64[n])", "[[1.5]]", "holds 1.5"),
        ("optional(int64[n])", "[1.5]", "holds 1.5"),
        ("int64[n]", "[9007199254740993.0]", "lost digits"),
        ("int4[n]", "[8]", "holds 8"),
        ("uint8[n]", "[-1.0]", "holds -1"),
        ("float[n]", "[1e39]", "too large for float32"),
        ("double[n]", "[1e999]", "too large for float64"),
        ("double[n]", f"[{10**400}]", "too large"),
        ("float[n]", '["1,234"]', "thousands separators"),
        ("string[n]", "[1.10]", "double quotes"),
        ("string[n]", "[true]", "double quotes"),
        ("float[n]", '{"x": [1], "x": [2]}', 'the key "x" is given 2 times'),
    ],
)
def test_json_values_that_would_change_are_refused(command, declared, text, message):
    Path("x.json").write_text(text)
    status, out, err = command("run", identity(declared), "-i", "x=x.json")
    assert (status, out) == (1, "")
    assert message in err


def test_a_json_object_feeds_a_map(command):
    model = parse("""g (map(int64, float) x) => (y) {
        y = ai.onnx.ml.DictVectorizer<int64_vocabulary=[-1, 2]>(x) }""")
    assert command("run", model, "-i", 'x={"2": 0.5}', "--json").out == '{"y": [[0.0, 0.5]]}\n'
    assert "same number" in command("run", model, "-i", 'x={"2": 1, "02": 3}').err


def test_names_cannot_drive_the_terminal(command):
    model = parse("g (float[1] x) => (y) { y = Neg(x) }")
    model.graph.output[0].name = model.graph.node[0].output[0] = "\x1b[2J"
    assert command("run", model, "--random").out.startswith("\\x1b[2J: float32[1]")

"""tools/compare_ir.py, on a repository that holds a copy of the package."""

import shutil
import subprocess

import numpy as np
import onnx
import pytest

import onnxjit
from tests.compilation import normal
from tests.support import ROOT, parse
from tools import compare_ir, ir_snapshot

# Appended to the package, so that a test can change its code whatever its modules are called.
CHANGE = """
import llvmlite.ir
_text = llvmlite.ir.Module.__repr__
llvmlite.ir.Module.__repr__ = lambda module: _text(module).replace({!r}, {!r})
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("comparison")
    ignored = shutil.ignore_patterns("__pycache__")
    shutil.copytree(ROOT / "src" / "onnxjit", folder / "src" / "onnxjit", ignore=ignored)
    identity = ["-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false"]
    for words in (["init"], ["add", "src"], [*identity, "commit", "-m", "Start"]):
        subprocess.run(["git", *words], cwd=folder, check=True, capture_output=True)
    (layer := folder / "models" / "layer").mkdir(parents=True)
    graph = "g (float[n, 32] x) => (y) { p = MatMul(x, w)  y = Sqrt(p) }"
    onnx.save(parse(graph, w=normal(32, 32)), layer / "model.onnx")
    np.savez(layer / "small.npz", x=normal(3, 32))
    return folder


@pytest.fixture
def compare(folder, capsys):
    package = folder / "src" / "onnxjit" / "__init__.py"
    original = package.read_text()

    def compare(*words, appended=""):
        package.write_text(original + appended)
        places = ["--repository", folder, "--store", folder / "store"]
        chosen = ["--models", folder / "models", "--no-corpus", "--targets", "avx512"]
        status = compare_ir.main([*words, *map(str, places + chosen)])
        return status, "".join(capsys.readouterr())

    yield compare
    package.write_text(original)


def test_the_same_source_gives_no_difference(compare):
    status, printed = compare()
    assert (status, printed.split(": ")[-1]) == (0, "no difference\n")
    assert "2 plans" in printed  # For the guessed sizes, and for those of the feed.


def test_changed_code_is_shown(compare):
    status, printed = compare(appended=CHANGE.format("llvm.sqrt", "llvm.fabs"))
    assert status == 1
    assert "models/layer" in printed
    lines = [line.strip() for line in printed.splitlines()]
    assert any(line[:1] == "-" and "llvm.sqrt.v16f32" in line for line in lines)
    assert any(line[:1] == "+" and "llvm.fabs.v16f32" in line for line in lines)


def test_weights_that_are_packed_differently_are_shown(compare):
    negated = "import numpy\nnumpy.copyto = lambda to, x: numpy.negative(x, out=to)\n"
    status, printed = compare(appended=negated)
    assert status == 1
    assert "the plan, in models/layer" in printed
    assert "4096 bytes" in printed


def test_a_package_that_compiles_nothing_is_a_difference(compare):
    status, printed = compare(appended="InferenceSession = None\n")
    assert status == 1
    assert "TypeError" in printed


def test_a_commit_is_compiled_once(compare, monkeypatch):
    compare("HEAD", "HEAD")
    monkeypatch.setattr(compare_ir, "_compile", None)
    assert compare("HEAD", "HEAD")[0] == 0


def test_an_unknown_commit_is_an_error(compare):
    status, printed = compare("nowhere")
    assert status == 2
    assert "nowhere" in printed


def test_names_do_not_count_and_operands_do():
    def module(function, routine, value, operands="%a, %b"):
        text = f"""define i64 @"{function}"(i64 %a, i64 %b)
{{
{value}.entry:
  %"{value}" = sub i64 {operands}
  call void @"{routine}"()
  br label %"{value}.entry"
}}
declare void @"{routine}"()
"""
        return ir_snapshot.normalized(text, {routine: "digest"})

    assert module("phase0", "multiply", ".1") == module("pass0", "gemm", "difference")
    assert module("phase0", "multiply", ".1") != module("phase0", "multiply", ".1", "%b, %a")


def test_code_does_not_follow_the_addresses_of_objects(tmp_path, monkeypatch):
    """Each trace has new symbols, which a set holds in another order."""
    graph = """g (double[n, k] x, double[g, k, m] w, int64[n, c] groups) => (y) {
        y = GroupedMatMul(x, w, groups)
    }"""
    model = parse(graph, 29)
    monkeypatch.setenv("ONNXJIT_DUMP", str(tmp_path))
    sessions = [onnxjit.InferenceSession(model) for _ in range(12)]
    plans = [path.read_text() for path in tmp_path.glob("*/5-plan.txt")]
    assert (len(plans), len(set(plans))) == (len(sessions), 1)

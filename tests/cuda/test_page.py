"""The examples and the options of docs/guide/gpu.md are the product's."""

import re

from onnxjit.backends.cuda.options import Options
from onnxjit.cli import main
from tests.cuda.support import CUDA
from tests.support import ROOT, blocks

PAGE = "docs/guide/gpu.md"


def test_the_examples_run(gpu, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["example", "--save", "classifier.onnx"]) == 0
    names = {}
    exec(blocks(PAGE, "python"), names)
    assert (names["session"].get_providers()[0], names["y"].device_name()) == (CUDA, "cuda")


def test_every_option_is_listed_with_its_default():
    listed = dict(re.findall(r"^\| `(\w+)` \| `?(\w+)`? \|", (ROOT / PAGE).read_text(), re.M))
    assert listed == Options().as_text() | {"gpu_mem_limit": "none"}

"""What is specific to an instruction set lies in `codegen/isa`."""

import re
from pathlib import Path

from onnxjit import codegen

ROOT = Path(codegen.__file__).parent
SPECIFIC = re.compile(r"llvm\.(x86|aarch64)|\.is_x86\b|\.triple\.| in [\w.]*\bfeatures\b")


def test_only_isa_names_intrinsics_and_features():
    paths = (path for path in ROOT.rglob("*.py") if SPECIFIC.search(path.read_text("utf-8")))
    assert {path.parent for path in paths} == {ROOT / "isa"}

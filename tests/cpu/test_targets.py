"""Code for each instruction set, those that this machine cannot run included."""

import re
from dataclasses import replace

import pytest

import onnxjit
from onnxjit.backends.cpu.compiler import Compiler
from onnxjit.base.settings import Settings
from onnxjit.codegen.isa import target as targets
from tests.compilation import compile_and_run, normal
from tests.passes.encoders import encoder, feed
from tests.support import parse

MIXTURE = parse(
    """g (float[N, 3, 56, 56] x) => (float[] y, int64[] top, float16[] half, int32[] whole) {
        a = Conv<pads = [1, 1, 1, 1]>(x, first)  b = Conv<pads = [1, 1, 1, 1]>(a, second)
        c = Conv<group = 64, strides = [2, 2]>(b, each)  d = MaxPool<kernel_shape = [2, 2]>(c)
        e = Sin(d)  f = Softplus(e)  g = Pow(f, e)  h = Mod<fmod = 1>(g, f)  y = LogSoftmax(d)
        values, top = TopK(x, three)  rounded = Cast<to = 16>(h)  half = Cast<to = 10>(rounded)
        codes, scale, zero = DynamicQuantizeLinear(x)  whole = MatMulInteger(codes, bytes, zero)
    }""",
    first=normal(64, 3, 3, 3) / 5,
    second=normal(64, 64, 3, 3) / 24,
    each=normal(64, 1, 3, 3) / 3,
    three=[3],
    bytes=(normal(56, 20) * 9).astype("int8"),
)
# What generated code may call. Anything else would be missing on some machine.
LIBRARY = re.compile(
    r"pthread_.*|memcpy|memset|clock_gettime|sched_yield|_?Py.*|onnxjit_.*|(multiply|winograd)_.*"
)


def test_a_transformer_on_each_instruction_set(target):
    compile_and_run(encoder("dynamo", 21), feed(1, 1), feed(3, 70))


@pytest.mark.parametrize("features", [(), ("dotprod", "i8mm")])
def test_code_for_aarch64_compiles(features, tmp_path, monkeypatch):
    neon = replace(targets.NEON, features=targets.NEON.features | {*features})
    regions, compile_region = [], Compiler.compile
    with monkeypatch.context() as patch:
        patch.setattr(Compiler, "compile", lambda c, r: regions.append(r) or compile_region(c, r))
        for model in (MIXTURE, encoder("dynamo", 21)):
            onnxjit.InferenceSession(model)
    monkeypatch.setenv("ONNXJIT_DUMP", str(tmp_path))
    for region in regions:
        plan = Compiler(Settings(threads=2), neon).compile(region)
        # The machine field of an ELF header.
        assert {code[18] for code in [plan.launcher, *plan.objects]} == {183}
    assembly = "".join(path.read_text() for path in tmp_path.glob("*/*.s"))
    assert "fmla" in assembly and ("usdot" in assembly) == bool(features)
    called = set(re.findall(r"\bbl\s+(\w+)", assembly))
    assert [name for name in called if not LIBRARY.fullmatch(name)] == []

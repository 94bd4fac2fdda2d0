"""What can be checked against NVIDIA's own code without a driver."""

import re
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from cuda.bindings import driver as bindings

import onnxjit
from onnxjit.backends.cuda.device import modules
from tests.cuda.assembler import assemble
from tests.cuda.support import CUDA, gpu_session
from tests.support import node_model


def has_driver():
    with suppress(RuntimeError):
        return bool(bindings.cuInit(0))
    return False


@pytest.mark.skipif(has_driver(), reason="the emulator's addresses must not reach a real driver")
def test_the_real_bindings_take_our_arguments(emulated):
    """They convert their arguments first, and only then look for the driver."""
    model, feeds = node_model("Abs", np.ones(9, np.float32))
    session = gpu_session(model)
    for _ in range(2):
        session.run(None, feeds)
    values = [onnxjit.OrtValue.ortvalue_from_numpy(feeds["x0"], "cuda") for _ in range(2)]
    values[0].update_inplace(onnxjit.OrtValue.from_dlpack(values[1]))
    session.io_binding().synchronize_inputs()
    with pytest.raises(onnxjit.EPFail, match="are free"):
        onnxjit.OrtValue.ortvalue_from_shape_and_type([1 << 40], np.uint8, "cuda")
    del session

    sources = "".join(path.read_text() for path in Path(modules.__file__).parent.glob("*.py"))
    assert set(re.findall(r'"(cu[A-Z]\w+)"', sources)) == emulated.first_arguments.keys()
    for name, arguments in emulated.first_arguments.items():
        with pytest.raises(RuntimeError, match=r"driver|libcuda"):
            getattr(bindings, name)(*arguments)


def test_kernels_move_whole_vectors_and_stay_in_registers(gpu, tmp_path, monkeypatch):
    monkeypatch.setenv("ONNXJIT_DUMP", str(tmp_path))
    x = np.ones((128, 768), np.float32)
    codes = []
    for op_type, *inputs in (("Gelu", x), ("LayerNormalization", x, x[0]), ("Softmax", x)):
        onnxjit.InferenceSession(node_model(op_type, *inputs)[0], providers=[CUDA])
        [path] = tmp_path.rglob("*.ptx")
        codes.append(path.read_text())
        path.unlink()
    gelu, normalization, _ = codes
    assert "ld.global.nc.v4" in gelu and "st.global.v4" in gelu
    # Each of a thread's six elements is read once for all three passes, and so is its scale.
    assert normalization.count("ld.global") == 12
    # Nothing is rounded coarsely or flushed to zero.
    assert not re.search(r"\.approx|\.ftz|\.full", "".join(codes))
    spills = re.findall(r"(\d+) bytes (?:stack frame|spill)", assemble(codes, tmp_path, "-v"))
    assert set(spills) == {"0"}

"""A model of 3 GB, with its weights in one file: cold, and then from the cache."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper

import onnxjit
from benchmarks.reliability.graphs import model_of
from onnxjit.frontend.load.wire import point_to
from tests.reliability.limits import peak_resident_bytes
from tests.support import assert_close

WIDTH, LAYERS = 2048, 180


def write_model(folder: Path) -> None:
    """Write the weights one at a time, and compute the answer with NumPy on the way."""
    random, weights, nodes = np.random.default_rng(0), {}, []
    x = random.standard_normal((2, WIDTH), np.float32)
    np.save(folder / "x.npy", x)
    with (folder / "weights").open("wb") as stream:
        for number in range(LAYERS):
            # Of the variance that keeps the results near 1.
            array = (random.random((WIDTH, WIDTH), np.float32) - 0.5) * (12 / WIDTH) ** 0.5
            name = f"w{number}"
            weights[name] = TensorProto(name=name, data_type=TensorProto.FLOAT, dims=array.shape)
            point_to(weights[name], "weights", stream.tell(), array.nbytes)
            stream.write(array.data)
            nodes.append(helper.make_node("MatMul", [f"v{number}", name], [f"v{number + 1}"]))
            x = x @ array
    np.save(folder / "y.npy", x)
    (folder / "model.onnx").write_bytes(model_of(nodes, weights, WIDTH).SerializeToString())


def answer(folder: Path) -> None:
    session = onnxjit.InferenceSession(folder / "model.onnx")
    [y] = session.run(None, {"v0": np.load(folder / "x.npy")})
    assert_close(y, np.load(folder / "y.npy"), 1e-4)
    print(json.dumps([session.compilation_count, time.process_time(), peak_resident_bytes()]))


def measure():
    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder))
        size = Path(folder, "weights").stat().st_size
        environment = {**os.environ, "ONNXJIT_CACHE_DIR": os.path.join(folder, "cache")}
        for start in ("cold", "warm"):
            command = [sys.executable, "-m", __name__, folder]
            compilations, seconds, peak = json.loads(
                subprocess.check_output(command, env=environment)
            )
            yield (
                f"{size / 1e9:.2f} GB of weights, {start}: right after {compilations} compilations "
                f"and {seconds:.1f} s of processor time, with at most {peak / 1e9:.2f} GB resident"
            )


if __name__ == "__main__":
    answer(Path(sys.argv[1]))

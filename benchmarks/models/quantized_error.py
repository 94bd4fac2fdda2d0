"""Measures how far each runtime is from a float64 evaluation of the same quantized graph."""

import argparse
import os
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

import onnxjit

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


class DynamicQuantizeLinear(OpRun):
    def _run(self, x):
        low, high = min(x.min(), 0), max(x.max(), 0)
        scale = (high - low) / 255 or 1
        zero = np.rint(-low / scale)
        quantized = np.clip(np.rint(x / scale) + zero, 0, 255)
        return quantized.astype(np.uint8), np.array(scale), np.array(zero, np.uint8)


class DequantizeLinear(OpRun):
    def _run(self, x, scale, zero, **_):
        return ((x.astype(float) - zero.item()) * scale.item(),)


class MatMulInteger(OpRun):
    def _run(self, a, b, a_zero, b_zero):
        return (((a.astype(float) - a_zero) @ (b.astype(float) - b_zero)).astype(np.int32),)


class MatMulNBits(OpRun):
    op_domain = "com.microsoft"
    weights = None

    def _run(self, a, packed, scales, K, N, bits, **_):
        if self.weights is None:
            quantized = packed[..., None] >> np.arange(0, 8, bits, dtype=np.uint8) & (1 << bits) - 1
            weights = (quantized - 2.0 ** (bits - 1)) * scales.reshape(N, -1, 1, 1)
            self.weights = weights.reshape(N, -1)[:, :K].T
        return (a @ self.weights,)


def in_float64(model):
    def widen(tensor):
        if tensor.data_type == TensorProto.FLOAT:
            array = numpy_helper.to_array(tensor).astype(float)
            tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))

    for tensor in model.graph.initializer:
        widen(tensor)
    for attribute in (each for node in model.graph.node for each in node.attribute):
        if attribute.HasField("t"):
            widen(attribute.t)
        elif attribute.name == "to" and attribute.i == TensorProto.FLOAT:
            attribute.i = TensorProto.DOUBLE
    operators = [DynamicQuantizeLinear, DequantizeLinear, MatMulInteger, MatMulNBits]
    return ReferenceEvaluator(model, new_ops=operators)


def variations(feed, count):
    """The inputs as given, then other tokens: one rounding that differs changes all after it."""
    yield feed
    for seed in range(count - 1):
        ids = feed["input_ids"]
        yield feed | {"input_ids": np.random.default_rng(seed).integers(1000, 20000, ids.shape)}


def main():
    import onnxruntime

    parser = argparse.ArgumentParser("python -m benchmarks.models.quantized_error", None, __doc__)
    parser.add_argument("folder", type=Path, help="holds model.onnx, and inputs in SET.npz")
    parser.add_argument("--samples", type=int, default=16, help="variations of each input set")
    arguments = parser.parse_args()
    path = arguments.folder.expanduser() / "model.onnx"
    exact = in_float64(onnx.load(path))
    sessions = [runtime.InferenceSession(path) for runtime in (onnxjit, onnxruntime)]
    print("root mean square error of the first output, as a share of its standard deviation")
    print(
        f"{'':16}{'as given: onnxjit':>18}{'ORT':>10}{'mean: onnxjit':>18}{'ORT':>10}  difference"
    )
    for inputs in sorted(path.parent.glob("*.npz")):
        errors = []
        for feed in variations(dict(np.load(inputs)), arguments.samples):
            wide = {name: x.astype(float) if x.dtype.kind == "f" else x for name, x in feed.items()}
            expected = exact.run(None, wide)[0]
            differences = [session.run(None, feed)[0] - expected for session in sessions]
            errors.append([np.sqrt(np.mean(each**2)) / expected.std() for each in differences])
        cells = (f"{ours:18.2e}{theirs:10.2e}" for ours, theirs in (errors[0], np.mean(errors, 0)))
        gaps = np.subtract(*np.transpose(errors))
        gap = f"{gaps.mean():.1e} +- {gaps.std(ddof=1) / np.sqrt(len(gaps)):.1e}"
        print(f"{inputs.stem:16}{''.join(cells)}  {gap}", flush=True)


if __name__ == "__main__":
    main()

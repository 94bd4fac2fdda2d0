"""Opens a model in each runtime. Every opener returns a function from a feed to outputs."""

import os
import sys
import tempfile
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# OpenVINO loads a stub that sends nothing when this package cannot be imported.
sys.modules["openvino_telemetry"] = None

OURS, REFERENCE = "onnxjit", "onnxruntime"


def open_session(runtime, model, threads, **fields):
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    for name, value in fields.items():
        setattr(options, name, value)
    return runtime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def open_onnxjit(path, threads, precision):
    import onnxjit

    session = open_session(onnxjit, path, threads, precision=precision)
    return lambda feed: session.run(None, feed)


def count_operations(path, feed, precision):
    """The multiplications and additions that our GEMMs and convolutions execute."""
    import onnxjit

    session = open_session(onnxjit, path, 1, enable_profiling=True, precision=precision)
    session.run(None, feed)
    return sum(event.operations for event in session.get_profile())


def open_onnxruntime(path, threads, precision):
    import onnxruntime

    session = open_session(onnxruntime, path, threads)
    return lambda feed: session.run(None, feed)


def open_optimized_onnxruntime(path, threads, precision):
    """After the offline transformer optimizer, in the model family that fuses the most."""
    import logging

    import onnx
    from onnxruntime.transformers import optimizer

    logging.disable(logging.CRITICAL)
    graph = onnx.load(path, load_external_data=False).graph
    if not any(node.op_type == "Softmax" for node in graph.node) or len(graph.node) < 100:
        raise ValueError("not a transformer")
    candidates = (
        optimizer.optimize_model(str(path), family, opt_level=0)
        for family in ("bert", "gpt2", "vit")
    )
    # The wrong family may take the attention mask for a causal one, and drop it.
    candidates = (x for x in candidates if len(x.model.graph.input) == len(graph.input))
    with tempfile.TemporaryDirectory() as folder:
        optimized = Path(folder, "model.onnx")
        min(candidates, key=lambda model: len(model.nodes())).save_model_to_file(str(optimized))
        return open_onnxruntime(optimized, threads, precision)


def open_openvino(path, threads, precision):
    if os.environ.get("ONNXJIT_TARGET") == "avx2":
        os.environ["ONEDNN_MAX_CPU_ISA"] = "AVX2"
    import openvino

    settings = {
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": {"float32": "f32", "bfloat16": "bf16"}[precision],
        "PERFORMANCE_HINT": "LATENCY",
    }
    request = openvino.Core().compile_model(str(path), "CPU", settings).create_infer_request()
    return lambda feed: list(request.infer(feed, share_inputs=True).values())


OPENERS = {
    OURS: open_onnxjit,
    REFERENCE: open_onnxruntime,
    "optimized": open_optimized_onnxruntime,
    "openvino": open_openvino,
}

"""ONNX Runtime's opinion. It checks the oracle, which alone judges us."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def _run(case):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(case.model.SerializeToString(), options)
    return [session.run(None, feed) for feed in case.feeds]


def opinion(case, expectations):
    """Returns "agrees", "cannot run", or the first operator on which it differs; and details."""
    try:
        results = _run(case)
    except Exception as error:
        return "cannot run", str(error)
    if not any(
        expected.difference(name, got)
        for expected, outputs in zip(expectations, results, strict=True)
        for name, got in zip(case.outputs, outputs, strict=True)
    ):
        return "agrees", ""
    makers = {name: node for node in case.model.graph.node for name in node.output}
    makers = {name: node for name, node in makers.items() if case.values[0][name].dtype.kind != "V"}
    for expected, outputs in zip(expectations, _run(case.with_outputs(makers)), strict=True):
        for (name, node), got in zip(makers.items(), outputs, strict=True):
            if difference := expected.difference(name, got):
                return f"differs on {node.op_type}", difference
    return "differs", "only when it hides its intermediate values"

"""Builds small models, and runs them on us and on ONNX Runtime."""

import copy
import os
import re
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

import onnxjit

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("ONNXJIT_CACHE_DIR", "off")

ROOT = Path(__file__).parents[1]
OPSETS = {"": 21, "ai.onnx.ml": 5, "com.microsoft": 1}
PRODUCTS = {"Conv", "ConvTranspose", "Einsum", "FusedMatMul", "Gemm", "MatMul"}


def parse(text, opset=21, **initializers):
    """Make a model of a graph in ONNX's text syntax, with arrays as further initializers."""
    model = _wrap(onnx.parser.parse_graph(text), {**OPSETS, "": opset})
    for name, array in initializers.items():
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
    return model


def _wrap(graph, opsets):
    imports = [helper.make_opsetid(*entry) for entry in opsets.items()]
    return helper.make_model(graph, opset_imports=imports, ir_version=10)


def node_model(
    op_type, *inputs, opset=None, domain="", outputs=1, constants=(), dynamic=False, **attributes
):
    """Return a model of one node, and its feeds.

    An input of None is left out, and those whose numbers are in `constants` become initializers.
    With `dynamic`, no size is declared. An attribute named like a parameter ends in "_".
    """
    names = ["" if x is None else f"x{number}" for number, x in enumerate(inputs)]
    arrays = {name: np.asarray(x) for name, x in zip(names, inputs, strict=True) if name}
    fixed = [numpy_helper.from_array(arrays.pop(names[n]), names[n]) for n in constants]
    declared = [
        helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(x.dtype), [None] * x.ndim if dynamic else x.shape
        )
        for name, x in arrays.items()
    ]
    results = [f"y{number}" for number in range(outputs)]
    attributes = {name.removesuffix("_"): value for name, value in attributes.items()}
    node = helper.make_node(op_type, names, results, domain=domain, **attributes)
    untyped = [helper.make_empty_tensor_value_info(name) for name in results]
    graph = helper.make_graph([node], "test", declared, untyped, fixed)
    return _wrap(graph, {**OPSETS, domain: opset or OPSETS.get(domain, 1)}), arrays


def run_op(op_type, *inputs, **options):
    """Run one node. Returns its output, or a list if it has several."""
    model, feeds = node_model(op_type, *inputs, **options)
    results = onnxjit.InferenceSession(model).run(None, feeds)
    return results[0] if len(results) == 1 else results


def run_onnxruntime(model, feeds):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def assert_close(got, expected, tolerance=1e-5):
    """Types and shapes match exactly, and floats within `tolerance` of the finite range."""
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    if "float" not in got.dtype.name:
        np.testing.assert_array_equal(got, expected)
        return
    got, expected = got.astype(np.float64), expected.astype(np.float64)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance * scale)


def exact_and_terms(function, *operands):
    """What a product or convolution gives in float64, and the sum of its terms' magnitudes."""
    wide = [np.asarray(x, np.float64) for x in operands]
    return function(*wide), function(*map(abs, wide))


def assert_within_terms(got, exact, terms, tolerance=1e-5):
    """Each element is off by at most `tolerance` of the sum of the magnitudes of its own terms."""
    assert got.shape == exact.shape
    got, exact, terms = (np.atleast_1d(x).astype(np.float64) for x in (got, exact, terms))
    is_finite = np.isfinite(terms)
    np.testing.assert_array_equal(got[~is_finite], exact[~is_finite])
    errors, terms = abs(got[is_finite] - exact[is_finite]), terms[is_finite]
    with np.errstate(divide="ignore"):
        worst = np.divide(errors, terms, out=np.zeros_like(terms), where=errors != 0).max(initial=0)
    assert worst <= tolerance, f"a result is off by {worst:.2g} of its terms"
    return worst


def assert_product(got, function, *operands, tolerance=1e-5):
    """`function` is NumPy's form of the product or convolution that gave `got`."""
    assert got.dtype == operands[0].dtype
    return assert_within_terms(got, *exact_and_terms(function, *operands), tolerance)


def _of_magnitudes(model, feeds):
    """The model and feeds that give the sums of the magnitudes of a product's terms."""
    model = copy.deepcopy(model)
    for tensor in model.graph.initializer:
        tensor.CopyFrom(numpy_helper.from_array(abs(numpy_helper.to_array(tensor)), tensor.name))
    for attribute in model.graph.node[0].attribute:
        if attribute.name in ("alpha", "beta"):
            attribute.f = abs(attribute.f)
    return model, {name: abs(x) for name, x in feeds.items()}


def assert_like_peer(outputs, model, feeds, tolerance=1e-5, peer=run_onnxruntime):
    """A lone product or convolution of floats is judged by the terms of each element."""
    is_product = [node.op_type in PRODUCTS for node in model.graph.node] == [True]
    for got, expected in zip(outputs, peer(model, feeds), strict=True):
        assert_close(got, expected, tolerance)
        if is_product and got.dtype.kind == "f":
            [terms] = peer(*_of_magnitudes(model, feeds))
            assert_within_terms(got, expected, terms, tolerance)


def assert_like_onnxruntime(model, *feeds, tolerance=1e-5):
    """Run each of `feeds` on one session, compare, and return that session."""
    session = onnxjit.InferenceSession(model)
    for each in feeds:
        assert_like_peer(session.run(None, each), model, each, tolerance)
    return session


def blocks(page, language):
    """The code that a page of the manual gives in this language."""
    text = (ROOT / page).read_text(encoding="utf-8")
    return "".join(re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL))

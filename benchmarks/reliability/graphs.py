"""Graphs of any number of nodes, each with a NumPy function that gives its result."""

from collections.abc import Callable

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

WIDTH = 8
Built = tuple[onnx.ModelProto, Callable[[np.ndarray], np.ndarray]]


def model_of(nodes, weights, width=WIDTH) -> onnx.ModelProto:
    """A model from `v0`, which has any number of rows, to the last node's output."""
    x, y = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, ["rows", width])
        for name in ("v0", nodes[-1].output[0])
    )
    initializers = [
        w if isinstance(w, TensorProto) else numpy_helper.from_array(w, name)
        for name, w in weights.items()
    ]
    graph = helper.make_graph(nodes, "reliability", [x], [y], initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)


def _sequence(operations, weights) -> Built:
    """Each operation is an operator, its NumPy twin, and the name of a weight or None."""
    nodes = [
        helper.make_node(operator, [f"v{n}", *filter(None, [weight])], [f"v{n + 1}"])
        for n, (operator, _, weight) in enumerate(operations)
    ]

    def compute(x):
        for _, function, weight in operations:
            x = function(x, weights[weight]) if weight else function(x)
        return x

    return model_of(nodes, weights), compute


def layers(count: int, seed: int = 0) -> Built:
    """A deep network: GEMMs, biases and activations, each with weights of its own."""
    random, operations, weights = np.random.default_rng(seed), [], {}
    for n in range(count // 3):
        weights[f"w{n}"] = random.standard_normal((WIDTH, WIDTH), np.float32) / WIDTH
        weights[f"b{n}"] = random.standard_normal(WIDTH, np.float32)
        operations += [
            ("MatMul", np.matmul, f"w{n}"),
            ("Add", np.add, f"b{n}"),
            ("Tanh", np.tanh, None),
        ]
    return _sequence(operations, weights)


def chain(count: int, seed: int = 0) -> Built:
    """Element-wise operators in random order, so that no two kernels share their code."""
    random = np.random.default_rng(seed)
    weights = {"shift": random.random(WIDTH, np.float32), "half": np.float32(0.5)}
    choices = [
        ("Add", np.add, "shift"),
        ("Sub", np.subtract, "shift"),
        ("Mul", np.multiply, "half"),
        ("Abs", np.abs, None),
    ]
    return _sequence([choices[n] for n in random.integers(len(choices), size=count)], weights)


def fan(count: int, seed: int = 0) -> Built:
    """Parallel branches, and one node that reads them all."""
    shifts = np.random.default_rng(seed).random((count - 1, WIDTH), np.float32)
    weights = {f"b{n}": shift for n, shift in enumerate(shifts)}
    nodes = [helper.make_node("Add", ["v0", name], [f"v{name}"]) for name in weights]
    nodes.append(helper.make_node("Max", [node.output[0] for node in nodes], ["y"]))
    return model_of(nodes, weights), lambda x: x + shifts.max(axis=0)

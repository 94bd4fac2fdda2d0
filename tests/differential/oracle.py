"""The expected values: onnx.reference node by node, corrected where it departs from the text.

An operator that may round in its own way is computed in float64 and rounded once. With `noise`, its
operands and results are also disturbed by a few units in the last place, and each element of a
product within its own bound. That shows how far a right answer may lie from the expected one.
"""

import warnings
from collections import ChainMap
from functools import lru_cache

import ml_dtypes
import numpy as np
from onnx import NodeProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from tests.differential import specification
from tests.differential.products import PRODUCTS, Product
from tests.differential.specification import Undefined, is_float


def words(text):
    return text.split()


SUMS = words(
    "Attention AveragePool BatchNormalization CumSum "
    "GlobalAveragePool GridSample GroupNormalization GRU InstanceNormalization "
    "LayerNormalization LogSoftmax LpNormalization LpPool LSTM Mean ReduceL1 ReduceL2 "
    "ReduceLogSum ReduceLogSumExp ReduceMean ReduceProd ReduceSum ReduceSumSquare Resize "
    "RMSNormalization RNN Softmax Sum"
)
ROUNDING = SUMS + words(
    "Acos Acosh Asin Asinh Atan Atanh Celu Cos Cosh Elu Erf Exp Gelu HardSigmoid HardSwish Log "
    "Mish Pow Selu Sigmoid Sin Sinh Softplus Softsign Swish Tan Tanh LeakyRelu Shrink"
)
# These may return either zero.
ANY_ZERO = words(
    "Clip GlobalMaxPool Max MaxPool Min Mod PRelu ReduceMax ReduceMin Relu ScatterElements "
    "ScatterND Sign ThresholdedRelu TopK DequantizeLinear DynamicQuantizeLinear"
)
# They add to 1 or subtract from it, so their error is relative to 1.
_ABSOLUTE = words("Celu Gelu GRU HardSigmoid HardSwish LSTM RNN LogSoftmax ReduceLogSumExp")
_NOISE_ULP = 4
ML_OPSET = 3

BITWISE, BUT_FOR_ZEROS, REORDERED, ROUNDED = range(4)


def _kind(node):
    """A scatter that adds or multiplies may take its updates in any order."""
    combines = any(
        each.name == "reduction" and each.s in (b"add", b"mul") for each in node.attribute
    )
    return "Sum" if combines else node.op_type


def subgraphs(node):
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def reads(node):
    """The names that a node reads, also from inside its bodies."""
    names = set(node.input)
    for graph in subgraphs(node):
        names.update((x.name for x in graph.output), *map(reads, graph.node))
    return names - {""}


def arguments(node, scope):
    """A node's inputs, with None for those left out, and its attributes."""
    inputs = [scope[name] if name else None for name in node.input]
    return inputs, {each.name: helper.get_attribute_value(each) for each in node.attribute}


def mark_layer(nodes, dtype):
    """Note in each step of a spelled-out layer the name and the type of the layer's result."""
    for node in nodes:
        node.doc_string = f"{nodes[-1].output[0]} {dtype}"


def layers(graph):
    inner = (layers(body) for node in graph.node for body in subgraphs(node))
    return {node.doc_string for node in graph.node if node.doc_string}.union(*inner)


def precisions(graph, values):
    """How closely each value must match: BITWISE, BUT_FOR_ZEROS, REORDERED or ROUNDED."""

    def own(node):
        inner = [own(each) for body in subgraphs(node) for each in body.node]
        is_integer = all(x in values and not is_float(values[x].dtype) for x in node.input if x)
        if _kind(node) in ROUNDING and not is_integer:
            return ROUNDED
        if node.op_type in PRODUCTS and not is_integer:
            return REORDERED
        return max([BUT_FOR_ZEROS * (node.op_type in ANY_ZERO), *inner])

    found = {}
    for node in graph.node:
        level = max([own(node), *(found.get(name, BITWISE) for name in reads(node))])
        found.update(dict.fromkeys(node.output, level))
    return found


@lru_cache(maxsize=256)
def _reference(serialized, opset):
    node = NodeProto.FromString(serialized)
    declared = (
        [helper.make_empty_tensor_value_info(x) for x in names if x]
        for names in (dict.fromkeys(node.input), node.output)
    )
    return ReferenceEvaluator(
        helper.make_graph([node], "node", *declared), opsets={"": opset, "ai.onnx.ml": ML_OPSET}
    )


class Oracle:
    def __init__(self, opset, noise=None, *, product_reach=1, wide_layers=()):
        """The 16-bit layers in `wide_layers` compute in float32, as they do in ONNX Runtime."""
        self.opset, self.noise = opset, noise
        self.product_reach, self.wide_layers = product_reach, wide_layers

    def run(self, graph, given):
        """Every value of a graph."""
        own = {x.name: numpy_helper.to_array(x) for x in graph.initializer}
        scope = ChainMap(own, given)
        for node in graph.node:
            own.update(zip(node.output, self.evaluate(node, scope), strict=True))
        return scope

    def evaluate(self, node, scope):
        inputs, attributes = arguments(node, scope)
        if node.op_type in ("If", "Loop", "Scan"):
            return getattr(self, f"_{node.op_type.lower()}")(scope, *inputs, **attributes)
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            if node.doc_string not in self.wide_layers:
                return self._apply(node, inputs, attributes)
            wide = [x.astype(np.float32) if is_float(x.dtype) else x for x in inputs]
            [y] = self._apply(node, wide, attributes)
            result, dtype = node.doc_string.split()
            return [y.astype(dtype) if result in node.output else y]

    def _apply(self, node, inputs, attributes):
        if self.noise is None:
            # Einsum's partial products and sums may be larger than any sum of its terms.
            is_sum = _kind(node) in [*SUMS, "Einsum"]
            specification.check(node.op_type, inputs, attributes, is_sum=is_sum)
        dtype = inputs[0].dtype
        if is_float(dtype) and node.op_type in PRODUCTS:
            return [self._multiplied(Product(node.op_type, inputs, attributes))]
        if not is_float(dtype) or _kind(node) not in ROUNDING:
            results = self._compute(node, inputs, attributes)
            return [self._any_zero(y) for y in results] if node.op_type in ANY_ZERO else results
        wide = [self._widened(x, dtype, node) for x in inputs]
        return [self._rounded(y, dtype, node) for y in self._compute(node, wide, attributes)]

    def _multiplied(self, product):
        if self.noise is None:
            product.check()
            return product.exact.astype(product.dtype)
        y = product.disturbed(self.noise, self.product_reach)
        return self._any_zero(y.astype(product.dtype))

    def _compute(self, node, inputs, attributes):
        if node.op_type in specification.OPERATORS:
            results = specification.OPERATORS[node.op_type](*inputs, **attributes)
            results = results if isinstance(results, tuple) else (results,)
        else:
            feeds = {name: x for name, x in zip(node.input, inputs, strict=True) if name}
            try:
                results = _reference(node.SerializeToString(), self.opset).run(None, feeds)
            except Exception as error:
                raise Undefined(f"onnx.reference fails on {node.op_type}") from error
        if node.op_type.startswith("Reduce"):
            return [np.asarray(results[0]).astype(inputs[0].dtype)]  # NumPy widens integers.
        return [np.asarray(y) for y in results[: len(node.output)]]

    def _jitter(self, shape, dtype, node):
        dtype = np.dtype(node.doc_string.split()[1]) if node.doc_string else dtype
        ulp = _NOISE_ULP if dtype.itemsize > 2 else 1
        return self.noise.uniform(-ulp, ulp, shape) * float(ml_dtypes.finfo(dtype).eps)

    def _widened(self, x, dtype, node):
        if x is None or x.dtype != dtype or (node.op_type == "Resize" and x.ndim == 1):
            return x
        x = x.astype(np.float64)
        if self.noise is None or _kind(node) not in [*SUMS, "Sigmoid", "Swish"]:
            return x
        return np.asarray(x * (1 + self._jitter(x.shape, dtype, node)))

    def _rounded(self, y, dtype, node):
        if self.noise is not None:
            y = y * (1 + self._jitter(y.shape, dtype, node))
            y = np.asarray(y + (node.op_type in _ABSOLUTE) * self._jitter(y.shape, dtype, node))
            is_subnormal = np.abs(y) < float(ml_dtypes.finfo(dtype).tiny)
            y = np.where(is_subnormal & (self.noise.random(y.shape) < 0.5), 0, y)
        return self._any_zero(y.astype(dtype))

    def _any_zero(self, y):
        if self.noise is None or not is_float(y.dtype):
            return y
        return np.where((y == 0) & (self.noise.random(y.shape) < 0.5), -y, y)

    # The reference stacks a loop's outputs wrongly, and takes no axes or directions in a scan.

    def _call(self, body, scope, arguments):
        given = dict(zip((x.name for x in body.input), arguments, strict=True))
        values = self.run(body, ChainMap(given, scope))
        return [values[y.name] for y in body.output]

    def _if(self, scope, condition, *, then_branch, else_branch):
        return self._call(then_branch if condition.item() else else_branch, scope, [])

    def _loop(self, scope, trips, condition, *state, body):
        rows, goes_on = [], np.array(True) if condition is None else condition
        while (trips is None or len(rows) < trips) and (condition is None or goes_on):
            goes_on, *results = self._call(body, scope, [np.array(len(rows)), goes_on, *state])
            state, row = results[: len(state)], results[len(state) :]
            rows.append(row)
        return [*state, *_stacked(rows, len(body.output) - 1 - len(state))]

    def _scan(self, scope, *inputs, body, num_scan_inputs, **options):
        *state, scanned = inputs
        [axis], [backward] = options["scan_input_axes"], options["scan_input_directions"]
        rows = []
        for element in np.moveaxis(scanned, axis, 0)[:: -1 if backward else 1]:
            *state, row = self._call(body, scope, [*state, np.asarray(element)])
            rows.append([row])
        [axis], [backward] = options["scan_output_axes"], options["scan_output_directions"]
        return [*state, np.moveaxis(_stacked(rows[:: -1 if backward else 1], 1)[0], 0, axis)]


def _stacked(rows, count):
    columns = [[row[number] for row in rows] for number in range(count)]
    if any(len({x.shape for x in column}) != 1 for column in columns):
        raise Undefined("a scan output has no one shape")
    return [np.stack(column) for column in columns]

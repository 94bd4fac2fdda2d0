"""Spoils the numbers of a corpus case: indices, lengths, coordinates, attributes and sizes.

No answer is expected. Under guard pages, the run must end with a result or with a clear error.
"""

import copy
import random
from collections import defaultdict
from functools import cache

import numpy as np
from onnx import AttributeProto, numpy_helper

from onnxjit.base.errors import OnnxJitError, RuntimeException
from tests.conformance import corpus
from tests.differential import extra_cases
from tests.differential.case import Case
from tests.differential.specification import is_float

_INTEGERS = (
    -1,
    0,
    -7,
    7,
    100,
    -100,
    2**31 - 1,
    2**31,
    -(2**31),
    2**32 + 1,
    2**61,
    2**62,
    2**63 - 1,
    -(2**63),
)
_FLOATS = (np.nan, np.inf, -np.inf, 3e38, -3e38, 2.0**31, 2.0**63, -1.0, 0.0, 1e-30)


@cache
def _cases_by_operator():
    """Leaves out what has no number to spoil but its data, which the generator covers."""
    found = defaultdict(list)
    for case in [*corpus.generate(), *extra_cases.generate()]:
        nodes, inputs = case.model.graph.node, case.data_sets[0][0]
        is_small = all(isinstance(x, np.ndarray) and x.size < 20_000 for x in inputs)
        # A huge trip count is a long run, and no fault.
        is_plain = len(nodes) == 1 and nodes[0].op_type != "Loop"
        if is_plain and is_small and (len(inputs) > 1 or nodes[0].attribute or nodes[0].domain):
            found[nodes[0].op_type].append(case)
    return sorted(found.items())


def _spoil_element(choose, case):
    feed = case.feeds[0]
    names = [name for name, x in feed.items() if x.size and x.dtype.kind in "iuf"]
    integers = [name for name in names if feed[name].dtype in (np.int32, np.int64)]
    if names:
        name = choose.choice(integers * 3 + names)
        array = feed[name] = feed[name].copy()
        value = np.array(choose.choice(_FLOATS if is_float(array.dtype) else _INTEGERS))
        with np.errstate(all="ignore"):
            array.flat[choose.choice((choose.randrange(array.size), slice(None)))] = value.astype(
                array.dtype
            )


def _spoil_size(choose, case):
    feed = case.feeds[0]
    declared = [x for x in case.model.graph.input if feed[x.name].ndim and feed[x.name].size]
    if declared:
        value = choose.choice(declared)
        array = feed[value.name]
        axis = choose.randrange(array.ndim)
        old = array.shape[axis]
        new = choose.choice((0, 1, old - 1, old + 1, old // 2, old * 2))
        feed[value.name] = np.take(array, np.arange(new) % old, axis)
        value.type.tensor_type.shape.dim[axis].dim_value = new


def _spoil_attribute(choose, case):
    if not (attributes := case.model.graph.node[0].attribute):
        return _spoil_element(choose, case)
    attribute, value = choose.choice(attributes), choose.choice(_INTEGERS)
    if attribute.type == AttributeProto.INT:
        attribute.i = value
    elif attribute.type == AttributeProto.FLOAT:
        attribute.f = choose.choice(_FLOATS)
    elif attribute.ints and choose.random() < 0.85:
        attribute.ints[choose.randrange(len(attribute.ints))] = value
    else:
        for values in (attribute.ints, attribute.floats, attribute.strings):
            del values[-1:]
    return None


def generate(seed):
    choose = random.Random(f"hostile {seed}")
    source = choose.choice(choose.choice(_cases_by_operator())[1])
    graph = (model := copy.deepcopy(source.model)).graph
    feed = {x.name: array for x, array in zip(graph.input, source.data_sets[0][0], strict=True)}
    case = Case(model, [feed])
    for _ in range(choose.choice((1, 1, 2))):
        choose.choice((_spoil_element, _spoil_size, _spoil_attribute))(choose, case)
    for value in graph.output:
        if value.type.HasField("tensor_type"):
            value.type.tensor_type.ClearField("shape")
    way = choose.randrange(3)
    if way == 0:
        for size in (size for x in graph.input for size in x.type.tensor_type.shape.dim):
            size.Clear()
    while way == 1 and len(graph.input) > 1:
        name = graph.input.pop().name
        graph.initializer.append(numpy_helper.from_array(feed.pop(name), name))
    return case


def is_clear(error):
    """A `RuntimeException` stands for an exception that nobody foresaw."""
    return isinstance(error, OnnxJitError) and not isinstance(error, RuntimeException)

"""Makes a failing case smaller while it fails in the same way."""

import os
import pickle

import numpy as np
from onnx import numpy_helper

from tests.differential.case import Case
from tests.differential.specification import Undefined, is_float


def isolated(function):
    """Call `function` in a child process, so that a crash becomes a result."""
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        try:
            os.write(writing, pickle.dumps(function()))
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading, "rb") as pipe:
        answer = pipe.read()
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return pickle.loads(answer) if answer else f"Crash: status {status}"


def shrink(case, fault_of):
    """`fault_of(case)` gives None, or a text whose part before the colon is the kind of fault."""
    kind = fault_of(case).partition(":")[0]

    def fails(candidate):
        try:
            candidate.values  # noqa: B018
        except (Undefined, ValueError, IndexError):
            return False
        return (fault_of(candidate) or "").partition(":")[0] == kind

    for step in (_fewer_calls, _earlier_output, _cut, _shorter_sizes, _plainer_data):
        while smaller := next(filter(fails, step(case)), None):
            case = smaller
    return case


def _fewer_calls(case):
    for number in range(len(case.feeds) if len(case.feeds) > 1 else 0):
        yield Case(case.model, case.feeds[:number] + case.feeds[number + 1 :])


def _earlier_output(case):
    names = [name for node in case.model.graph.node for name in node.output]
    choices = [[name] for name in names if [name] != case.outputs]
    if len(case.outputs) == 1:
        choices = [each for each in choices if each[0] not in case.model.graph.node[-1].output]
    elif len(case.outputs) > 2:
        choices += [[name for name in case.outputs if name != left] for left in case.outputs]
    for outputs in choices:
        yield case.with_outputs(outputs).prune()


def _cut(case):
    for node in reversed(case.model.graph.node):
        if set(node.output).isdisjoint(case.outputs):
            yield case.cut(node, case.values).prune()


def _shorter_sizes(case):
    """Shorten all axes of one length together, which tends to keep a graph valid."""
    constants = [numpy_helper.to_array(x) for x in case.model.graph.initializer]
    fed = [array for feed in case.feeds for array in feed.values()]
    for old in sorted({size for array in fed for size in array.shape if size > 2}, reverse=True):
        for new in dict.fromkeys((2, max(2, old // 2))):

            def shortened(array):
                return array[(..., *(slice(new if n == old else None) for n in array.shape))].copy()

            smaller = case.copy()
            smaller.feeds = [{name: shortened(x) for name, x in f.items()} for f in case.feeds]
            for tensor, array in zip(smaller.model.graph.initializer, constants, strict=True):
                if array.dtype != np.int64:
                    tensor.CopyFrom(numpy_helper.from_array(shortened(array), tensor.name))
            for size in (
                d for x in smaller.model.graph.input for d in x.type.tensor_type.shape.dim
            ):
                if size.dim_value == old:
                    size.dim_value = new
            if not any(node.op_type in _TIED_TO_SIZES for node in case.model.graph.node):
                yield smaller


# The reference does not check that their operands fit their attributes.
_TIED_TO_SIZES = {"Conv", "ConvInteger", "ConvTranspose", "Split", "Reshape", "TopK", "Attention"}


def _plainer_data(case):
    for call, feed in enumerate(case.feeds):
        for name, array in feed.items():
            if is_float(array.dtype) and not np.isfinite(array).all():
                smaller = case.copy()
                smaller.feeds[call][name] = np.where(np.isfinite(array), array, np.ones_like(array))
                yield smaller

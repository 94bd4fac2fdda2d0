"""Every kind of data with every kind of weights, at sizes that reach the tuned kernels."""

import numpy as np
import pytest

from tests.differential import data, peer, trial
from tests.differential.builds import Build
from tests.differential.case import Case
from tests.differential.graph import F32, Graph
from tests.support import node_model

# The operator and its attributes, then the shape and the features' axis of the data and weights.
LAYERS = {
    "product": ("MatMul", {}, ((32, 768), 1), ((768, 256), 0)),
    "few rows": ("Gemm", {"transB": 1}, ((2, 512), 1), ((128, 512), 1)),
    "convolution": ("Conv", {"pads": [1] * 4}, ((1, 64, 16, 16), 1), ((64, 64, 3, 3), 1)),
}
WEIGHTS = dict.fromkeys((data.ordinary, *data.WEIGHTS))


def hard_case(layer, weight_kind):
    op_type, attributes, x, w = LAYERS[layer]
    g = Graph(0)
    weights, kinds = data.draw(g, weight_kind, F32, *w), dict.fromkeys((data.ordinary, *data.DATA))
    arrays = [data.draw(g, kind, F32, *x) for kind in kinds]
    model, _ = node_model(op_type, arrays[0], weights, constants=[1], **attributes)
    return Case(model, [{"x0": np.clip(array, -1e20, 1e20)} for array in arrays])


@pytest.mark.parametrize("weight_kind", WEIGHTS)
@pytest.mark.parametrize("layer", LAYERS)
def test_each_element_is_within_its_own_bound(layer, weight_kind):
    case = hard_case(layer, weight_kind)
    expected = trial.expectations(case)
    assert peer.opinion(case, expected) == ("agrees", "")
    assert trial.fault(case, Build(paired=True), expected) is None

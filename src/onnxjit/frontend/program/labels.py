"""Keeps a classifier compiled when its labels are strings."""

from __future__ import annotations

from dataclasses import replace

from onnxjit.frontend.load.graph import Node
from onnxjit.frontend.ops.ml.common import ML

_NUMBERED = {
    "LinearClassifier": "classlabels_ints",
    "SVMClassifier": "classlabels_ints",
    "TreeEnsembleClassifier": "classlabels_int64s",
}


def split_string_labels(node: Node) -> tuple[Node, Node] | None:
    """The classifier with numbers for labels, and a node that turns its label into the string."""
    if node.domain != ML or node.op_type not in _NUMBERED or not any(node.outputs[:1]):
        return None
    attributes, numbered = dict(node.attributes), _NUMBERED[node.op_type]
    strings = attributes.pop("classlabels_strings", ())
    if not strings or attributes.get(numbered):
        return None
    numbers, label = tuple(range(len(strings))), node.outputs[:1]
    table = {"cats_int64s": numbers, "cats_strings": strings}
    to_string = Node(ML, "CategoryMapper", f"{node.label}/label", label, label, table)
    return replace(node, attributes={**attributes, numbered: numbers}), to_string

"""Finds the sequences to which a loop only appends, as scripted Python lists export.

Their new elements can be stacked like scan outputs, and so the loop can be compiled.
"""

from __future__ import annotations

import dataclasses
from collections import Counter

from onnxjit.base.signature import ValueInfo, ValueType
from onnxjit.frontend.load.graph import Graph
from onnxjit.frontend.program.toposort import names_read


def without_appending(body: Graph, states: int) -> tuple[Graph, list[int]]:
    """Turn the states that are only appended to into last outputs. Also returns their numbers."""
    if len(body.inputs) != 2 + states or len(body.outputs) <= states:
        return body, []
    uses = Counter(name for node in body.nodes for name in names_read(node))
    uses.update(value.name for value in body.outputs)
    appends = {
        (node.inputs[0], *node.outputs): node
        for node in body.nodes
        if (node.domain, node.op_type, node.attributes) == ("", "SequenceInsert", {})
        and len(node.inputs) == 2
        and all(node.inputs)
    }
    pairs = zip(body.inputs[2:], body.outputs[1:], strict=False)
    found = {
        number: appends[old.name, new.name]
        for number, (old, new) in enumerate(pairs)
        if (old.name, new.name) in appends and uses[old.name] == uses[new.name] == 1
    }
    elements = [ValueInfo(node.inputs[1], ValueType("unknown")) for node in found.values()]
    shortened = dataclasses.replace(
        body,
        nodes=[node for node in body.nodes if node not in found.values()],
        inputs=[value for n, value in enumerate(body.inputs, -2) if n not in found],
        outputs=[value for n, value in enumerate(body.outputs, -1) if n not in found] + elements,
    )
    return shortened, list(found)

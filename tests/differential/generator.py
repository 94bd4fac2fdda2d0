"""Makes the case of a seed."""

from itertools import count

from tests.differential import oracle
from tests.differential.case import Case
from tests.differential.comparison import Expectation
from tests.differential.graph import Graph
from tests.differential.moves import elementwise, flow, hard, movement, neural, patterns, trees  # noqa: F401
from tests.differential.moves.table import play

_SIZED_BY_DATA = ("Compress", "If", "Loop", "NonZero", "Scan")


def generate(seed):
    return next(filter(_can_be_judged, (_draw(seed + (number << 32)) for number in count())))


def _can_be_judged(case):
    """Where rounding decides a size, as in NonZero of a sum that cancels, no shape is right."""
    graph = case.model.graph
    precisions = oracle.precisions(graph, case.values[0])
    is_at_risk = any(
        node.op_type in _SIZED_BY_DATA and precisions[node.output[0]] != oracle.BITWISE
        for node in graph.node
    )
    return all(
        Expectation(case, call).has_settled_shapes(under_noise=is_at_risk)
        for call in range(len(case.feeds))
    )


def _draw(seed):
    graph, outputs = Graph(seed), []
    for _ in range(graph.one_of(1, 1, 1, 2, 2, 2, 2, 2, 2, 3, 3, 5)):
        outputs += play(graph)
    read = {name for node in graph.nodes for name in node.input}
    kept = [x for x in outputs if x is outputs[-1] or x.name not in read or graph.chance(0.12)]
    if graph.chance(0.12):
        # From the middle of a pattern, whose rule must then keep it.
        name = graph.choice(graph.nodes).output[0]
        if all(x.name != name for x in kept):
            kept.append(graph.value(name))
    case = Case(graph.model(list(dict.fromkeys(kept))), graph.scopes).prune()
    case.values = graph.scopes
    return case

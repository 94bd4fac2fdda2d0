"""Runs random graphs on many sizes and values, checks each result, and counts the compilations."""

import argparse
import sys
from collections import Counter
from contextlib import suppress
from unittest import mock

import numpy as np

import onnxjit
from onnxjit.engine.engine import Engine
from tests.differential import generator  # noqa: F401  (It registers the moves.)
from tests.differential.case import Case
from tests.differential.comparison import Expectation
from tests.differential.graph import F32, F64, I32, I64, NUMBERS, Graph
from tests.differential.moves.movement import sizes
from tests.differential.moves.table import play
from tests.differential.specification import Undefined

CALLS = 200
# For each place in a graph where compiled code starts.
MAX_COMPILATIONS = 4


class VariedGraph(Graph):
    """A graph of many calls, whose free sizes are drawn anew for each."""

    def __init__(self, seed, calls):
        super().__init__(seed)
        self.is_dynamic, self.is_large, self.calls = True, False, calls
        self.scopes = [{} for _ in range(calls)]

    def size(self, choices=None, *, may_vary=True):
        # Among so many calls one would have a size of 1, which rules out half of the moves.
        if choices is None and self.chance(0.4):
            choices = range(2, self.one_of(6, 12, 40))
        return super().size(choices, may_vary=may_vary)

    def fed(self, draw, dtype=I64):
        """An input that is `draw(call)` in each call."""
        return self.input([np.array(draw(call), dtype) for call in range(self.calls)])


def _image(g):
    sides = [tuple(g.randint(3, 9) for _ in range(g.calls)) for _ in "hw"]
    return g.leaf(F32, [1, g.one_of(1, 2), *sides], constant=0, tame=True)


def _resize(g, x, *operands):
    mode, places = g.one_of("nearest", "linear"), g.one_of("half_pixel", "asymmetric")
    return g.add("Resize", x, None, *operands, mode=mode, coordinate_transformation_mode=places)


def resize_by_scales(g):
    # Eighths are exact in float32, so the reference's floats round no size and no tie.
    scales = g.fed(lambda _: [1, 1, g.randint(3, 20) / 8, g.randint(3, 20) / 8], F32)
    return _resize(g, _image(g), scales)


def resize_to_sizes(g):
    x = _image(g)
    sides = [tuple(n * g.one_of(1, 1, 2, 4) for n in side) for side in x.shape[2:]]
    return _resize(g, x, None, sizes(g, [*x.shape[:2], *sides]))


def one_hot(g):
    depth = g.fed(lambda _: g.uniform(3, 20), g.one_of(F32, F64, I32, I64))
    positions = g.made([g.size()], lambda _, shape: g.data.integers(0, 3, shape))
    whole = g.add("OneHot", positions, depth, g.constant([0, 1], F32))
    g.require(whole.shape[1] == tuple(int(each) for each in depth.arrays))
    return whole


def slice_(g):
    x = g.pick(least_rank=1)
    axes = g.axes(x.rank)[:2]

    def positions(before):
        spans = [x.shape[axis] for axis in axes]
        return g.fed(lambda call: [g.randint(-n[call] - before, n[call] + 2) for n in spans])

    if g.chance(0.3):
        steps = g.fed(lambda _: [g.one_of(1, 2, 3, -1, -2) for _ in axes])
    else:
        steps = g.constant([g.one_of(1, 1, 2, -1) for _ in axes], I64)
    # Going backward, the reference does not clamp a start that lies before the axis.
    return g.add("Slice", x, positions(0), positions(2), g.constant(axes, I64), steps)


def pad(g):
    x = g.pick(least_rank=1)
    mode = g.one_of("constant", "edge", "reflect")
    most = [3 if mode == "constant" else min(3, min(size) - 1) for size in x.shape * 2]
    g.require(x.size < 500 and min(most) >= 0)
    return g.add("Pad", x, g.fed(lambda _: [g.randint(0, n) for n in most]), mode=mode)


def center_crop_pad(g):
    x = g.pick(least_rank=1)
    axes = g.axes(x.rank)[:3]
    shape = g.fed(lambda _: [g.randint(1, 9) for _ in axes])
    return g.add("CenterCropPad", x, shape, axes=axes)


def tile(g):
    x = g.pick(least_rank=1)
    g.require(x.size < 500)
    return g.add("Tile", x, g.fed(lambda _: [g.randint(1, 3) for _ in x.shape]))


def top_k(g):
    x = g.pick(NUMBERS, least_rank=1)
    g.require(min(x.shape[-1]))
    return g.add("TopK", x, g.fed(lambda call: [g.randint(1, x.shape[-1][call])]), outputs=2)[0]


def range_(g):
    start, limit = (g.fed(lambda _: g.randint(-9, 9)) for _ in "sl")
    return g.add("Range", start, limit, g.fed(lambda _: g.one_of(-3, -2, -1, 1, 2, 3)))


_FED_MOVES = (
    *(resize_by_scales, resize_to_sizes, one_hot, slice_, slice_),
    *(pad, center_crop_pad, tile, top_k, range_),
)


def generate(seed, calls=CALLS):
    """The generator's moves, mixed with operators whose sizes come from the values of inputs."""
    graph, outputs = VariedGraph(seed, calls), []
    for _ in range(graph.one_of(1, 2, 2, 3, 4)):
        with suppress(Undefined):
            if graph.chance(0.3):
                graph.visible.append(graph.choice(_FED_MOVES)(graph))
                outputs.append(graph.visible[-1])
        outputs += play(graph)
    read = {name for node in graph.nodes for name in node.input}
    kept = [x for x in outputs if x is outputs[-1] or x.name not in read]
    case = Case(graph.model(list(dict.fromkeys(kept))), graph.scopes).prune()
    case.values = graph.scopes
    return case


def run(case):
    """Returns the first wrong result or None, and the compilations at each place."""
    counts, adopt = Counter(), Engine._adopt

    def counting(engine, segment):
        before, linked = engine.compilations, adopt(engine, segment)
        counts[segment.pc] += engine.compilations - before
        return linked

    with mock.patch.object(Engine, "_adopt", counting):
        session = onnxjit.InferenceSession(case.model.SerializeToString())
        for call, feed in enumerate(case.feeds):
            expected = Expectation(case, call)
            for name, got in zip(case.outputs, session.run(None, feed), strict=True):
                if difference := expected.difference(name, got):
                    return f"in call {call}, {difference}", +counts
    return None, +counts


def fault(seed, calls=CALLS):
    """Describe what is wrong with the graph of a seed, or return None."""
    wrong, counts = run(generate(seed, calls))
    if not wrong and max(counts.values(), default=0) > MAX_COMPILATIONS:
        return f"compilations by place: {dict(counts)}"
    return wrong


def main():
    parser = argparse.ArgumentParser("python -m tests.differential.plan_counts", None, __doc__)
    parser.add_argument("count", type=int)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    options, failed = parser.parse_args(), 0
    for seed in range(options.first, options.first + options.count):
        if found := fault(seed):
            print(seed, found, flush=True)
            failed += 1
    print(f"{options.count} graphs of {CALLS} calls, {failed} failed")
    sys.exit(failed > 0)


if __name__ == "__main__":
    main()

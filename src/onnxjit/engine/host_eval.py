"""Evaluates a traced operator in NumPy, for inputs that compiled code cannot hold, as strings."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxjit import ir
from onnxjit.base import dtypes, forking
from onnxjit.base.dtypes import Array
from onnxjit.base.errors import InvalidGraph
from onnxjit.frontend.program.instructions import Apply
from onnxjit.frontend.registry import UseHost
from onnxjit.ir import Tensor
from onnxjit.ir.analysis.shape_values import NeedsValue, exact_ratios
from onnxjit.ir.evaluator import evaluate
from onnxjit.ir.primitives import leaves
from onnxjit.runtime.readings import Reading

_MAX_GRAPHS = 64
# Beyond these sizes, the time to evaluate a graph is small beside that of moving the strings.
_MAX_STRINGS, _MAX_OTHER_BYTES = 1 << 13, 256


class _WatchedInput:
    """An input, which notes whether the trace depends on its elements."""

    def __init__(self, array: Array) -> None:
        self.array: Array | None = array
        self.is_read = False

    def read_exactly(self) -> Array:
        assert self.array is not None
        self.is_read = True
        return self.array.copy()

    def read_dims(self) -> Array:
        return self.read_exactly().astype(np.int64).astype(object)

    def read_ratios(self, reading: Reading) -> Array:
        return exact_ratios(self.read_exactly(), reading)


@dataclass(frozen=True)
class _TracedGraph:
    inputs: Sequence[Tensor | None]
    results: Sequence[Tensor | None]
    exact: dict[int, list[Any]]  # The elements that the trace read, by input.


def _count_moved(inputs: Sequence[Array | None]) -> int:
    """The number of leading string inputs, if all inputs are small and the rest are integers.

    Otherwise 0, which says that remembering the moves would not pay.
    """
    count = total = 0
    for number, x in enumerate(inputs):
        if x is not None and x.dtype.hasobject and number == count:
            count, total = count + 1, total + x.size
        elif x is None or x.dtype.kind != "i" or x.nbytes > _MAX_OTHER_BYTES:
            return 0
    return count if total <= _MAX_STRINGS else 0


class HostEvaluator:
    """Traces an instruction once for each set of shapes, and remembers how it moves strings."""

    def __init__(self, instruction: Apply) -> None:
        assert instruction.compiled is not None
        self._function = instruction.compiled
        self._given = [number for number, slot in enumerate(instruction.inputs) if slot is not None]
        self._graphs: dict[tuple[Any, ...], _TracedGraph] = {}
        self._moves: dict[tuple[Any, ...], list[Array] | None] = {}

    def __call__(self, *inputs: Any) -> Sequence[Array | None]:
        if not all(isinstance(inputs[number], np.ndarray) for number in self._given):
            raise InvalidGraph("the operator takes only tensors, not sequences, maps or optionals")
        if not (count := _count_moved(inputs)):
            return self._evaluate(inputs)
        strings, others = inputs[:count], inputs[count:]
        key = (*[x.shape for x in strings], *[(x.dtype, x.shape, x.tobytes()) for x in others])
        try:
            moves = self._moves[key]
        except KeyError:
            if len(self._moves) >= _MAX_GRAPHS:
                self._moves.clear()
            moves = self._moves[key] = self._find_moves(strings, others)
        if moves is None:
            return self._evaluate(inputs)
        pool = strings[0] if count == 1 else np.concatenate(strings, axis=None)
        return [pool.take(positions.ravel()).reshape(positions.shape) for positions in moves]

    def _find_moves(self, strings: Sequence[Array], others: Sequence[Array]) -> list[Array] | None:
        """Where each result's elements come from, if all come from the inputs."""
        counter = itertools.count()
        numbered = [np.fromiter(counter, object, x.size).reshape(x.shape) for x in strings]
        moves = []
        for result in self._evaluate([*numbered, *others]):
            if result is None or not result.dtype.hasobject or str in map(type, result.flat):
                return None
            moves.append(result.astype(np.intp))
        return moves

    def _evaluate(self, inputs: Sequence[Any]) -> list[Array | None]:
        key = tuple(x if x is None else (x.dtype, x.shape) for x in inputs)
        graph = self._graphs.get(key)
        if graph is None or any(inputs[n].tolist() != x for n, x in graph.exact.items()):
            try:
                graph = self._trace(key, inputs)
            except UseHost:
                raise InvalidGraph("the operator does not take inputs of these types") from None
        known = {x: array for x, array in zip(graph.inputs, inputs, strict=True) if x is not None}
        arrays = iter(evaluate([x for x in graph.results if x is not None], known))
        return [None if x is None else next(arrays) for x in graph.results]

    @forking.postponed()
    def _trace(self, key: tuple[Any, ...], inputs: Sequence[Array | None]) -> _TracedGraph:
        sources = {n: _WatchedInput(x) for n, x in enumerate(inputs) if x is not None}
        tensors = [
            x if x is None else leaves.placeholder(dtypes.from_numpy(x.dtype), x.shape, sources[n])
            for n, x in enumerate(inputs)
        ]
        try:
            results = self._function(*tensors)
        except NeedsValue:
            # The operator computes on the elements themselves, so this trace serves one call.
            tensors = [x if x is None else ir.constant(x, key=object()) for x in inputs]
            return _TracedGraph(tensors, self._function(*tensors), {})
        exact = {n: each.read_exactly().tolist() for n, each in sources.items() if each.is_read}
        for source in sources.values():
            source.array = None
        if len(self._graphs) >= _MAX_GRAPHS:
            self._graphs.clear()
        graph = self._graphs[key] = _TracedGraph(tensors, results, exact)
        return graph

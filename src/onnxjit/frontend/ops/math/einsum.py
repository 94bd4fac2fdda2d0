"""Einsum, as a chain of matmuls."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from onnxjit import ir
from onnxjit.base.dtypes import INT32
from onnxjit.base.errors import Fail, InvalidGraph
from onnxjit.frontend.registry import op
from onnxjit.ir import Dim, Tensor, dims

# A letter, or for an axis under the ellipsis its number from the end.
Label = str | int
_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


class _Labeled(NamedTuple):
    tensor: Tensor
    labels: Sequence[Label]

    def size(self, labels: Sequence[Label]) -> list[Dim]:
        return [self.tensor.shape[self.labels.index(label)] for label in labels]

    def has(self, labels: Collection[Label]) -> bool:
        return set(labels) <= set(self.labels)

    def arranged(self, *groups: Sequence[Label]) -> Tensor:
        """One axis for each group of labels. A label that this operand lacks has size 1."""
        groups = tuple([label for label in group if label in self.labels] for group in groups)
        order = [self.labels.index(label) for group in groups for label in group]
        return self.tensor.permute(order).reshape([dims.product(self.size(g)) for g in groups])

    def keeping(self, needed: Collection[Label]) -> _Labeled:
        summed = [axis for axis, label in enumerate(self.labels) if label not in needed]
        return _Labeled(self.tensor.sum(summed), [x for x in self.labels if x in needed])


def _labels(term: str, ellipsis: int) -> list[Label]:
    before, dots, after = term.partition("...")
    return [*before, *(range(-ellipsis, 0) if dots else ()), *after]


def _contract(a: _Labeled, b: _Labeled, needed: Collection[Label]) -> _Labeled:
    shared = [label for label in a.labels if label in b.labels]
    batch = [label for label in shared if label in needed]
    summed = [label for label in shared if label not in needed]
    rows = [label for label in a.labels if label not in shared]
    columns = [label for label in b.labels if label not in shared]
    if not (summed and (rows or columns)):
        labels = [*a.labels, *columns]
        each = [[label] for label in labels]
        return _Labeled(a.arranged(*each) * b.arranged(*each), labels).keeping(needed)
    each = [[label] for label in batch]
    product = a.arranged(*each, rows, summed) @ b.arranged(*each, summed, columns)
    shape = a.size(batch + rows) + b.size(columns)
    return _Labeled(product.reshape(shape), batch + rows + columns)


@op("Einsum", since=12)
class Einsum:
    def __init__(self, *, equation: str) -> None:
        left, arrow, right = equation.replace(" ", "").partition("->")
        self.equation, self.terms = equation, left.split(",")
        counts = Counter(filter(str.isalpha, left))
        self.output = (
            right if arrow else "..." + "".join(sorted(x for x in counts if counts[x] < 2))
        )
        if not all(map(_TERM.fullmatch, [*self.terms, self.output])):
            raise InvalidGraph(f'"{equation}" is not an equation')
        letters = self.output.replace(".", "")
        if len(set(letters)) != len(letters) or not set(letters) <= counts.keys():
            raise InvalidGraph(f'the result of "{equation}" must have distinct letters of inputs')

    def __call__(self, *inputs: Tensor) -> Tensor:
        if len(inputs) != len(self.terms):
            raise InvalidGraph(f'"{self.equation}" does not have {len(inputs)} operands')
        labels = [
            _labels(term, x.rank - len(term.replace(".", "")))
            for term, x in zip(self.terms, inputs, strict=True)
        ]
        sizes: dict[Label, Dim] = {}
        for x, term, own in zip(inputs, self.terms, labels, strict=True):
            if len(own) != x.rank:
                raise Fail(f'the term "{term}" does not fit {x}')
            for label, size in zip(own, x.shape, strict=True):
                [sizes[label]] = ir.broadcast_shapes([sizes.get(label, 1)], [size])
        output = _labels(self.output, sum(isinstance(label, int) for label in sizes))
        operands = [_labeled(x, own, sizes) for x, own in zip(inputs, labels, strict=True)]

        def needed_beside(*taken: int) -> set[Label]:
            rest = (each.labels for number, each in enumerate(operands) if number not in taken)
            return set(output).union(*rest)

        def cost(pair: tuple[int, int]) -> tuple[int, int]:
            """Prefer the smallest result, and then the least work."""
            labels = {*operands[pair[0]].labels, *operands[pair[1]].labels}
            kept = labels & needed_beside(*pair)
            result, work = (dims.product(sizes[label] for label in each) for each in (kept, labels))
            return dims.hint(result), dims.hint(work)

        operands = [each.keeping(needed_beside(number)) for number, each in enumerate(operands)]
        while len(operands) > 1:
            first, second = min(itertools.combinations(range(len(operands)), 2), key=cost)
            needed = needed_beside(first, second)
            a, b = operands[first], operands.pop(second)
            # A matmul is fastest with weights, or else the result's last axis, on the right.
            if (a.tensor.foldable, a.has(output[-1:])) > (b.tensor.foldable, b.has(output[-1:])):
                a, b = b, a
            operands[first] = _contract(a, b, needed)
        return operands[0].arranged(*([label] for label in output)).cast(inputs[0].dtype)


def _labeled(x: Tensor, labels: Sequence[Label], sizes: dict[Label, Dim]) -> _Labeled:
    """Stretch axes of size 1, and take the diagonal where a label repeats."""
    # Narrow integers wrap alike when their sums are taken in 32 bits.
    x = x.cast(INT32) if x.dtype.bits < 32 else x
    distinct = list(dict.fromkeys(labels))
    diagonal = ir.reindex(
        x.broadcast([sizes[label] for label in labels]),
        [sizes[label] for label in distinct],
        lambda *index: [index[distinct.index(label)] for label in labels],
    )
    return _Labeled(diagonal, distinct)

"""Reading a tensor between its elements."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import NamedTuple

from onnxjit import ir
from onnxjit.base.dtypes import FLOAT32, FLOAT64, INT64, DType
from onnxjit.base.errors import InvalidGraph
from onnxjit.ir import Dim, Tensor


class Filter(NamedTuple):
    """The weight of an element by its distance, which is zero from `radius` on."""

    radius: int
    weight: Callable[[Tensor], Tensor]


LINEAR = Filter(1, lambda distance: ir.maximum(1 - distance, 0))


def cubic(slope: float) -> Filter:
    """Keys' cubic convolution, with the given slope at a distance of one."""

    def weight(distance: Tensor) -> Tensor:
        near = (distance * (slope + 2) - (slope + 3)) * distance * distance + 1
        far = (distance - 1) * (distance - 2) * (distance - 2) * slope
        return ir.where(distance <= 1, near, ir.where(distance >= 2, 0, far))

    return Filter(2, weight)


class Tap(NamedTuple):
    """An int64 position, and how much the element there counts."""

    position: Tensor
    weight: Tensor


def taps_around(coordinate: Tensor, kind: Filter) -> list[Tap]:
    floor = ir.floor(coordinate)
    # Far outside any axis, all positions are alike. The limit keeps their arithmetic exact.
    position = ir.clip(floor, -(2.0**40), 2.0**40).cast(INT64)
    return [
        Tap(position + step, kind.weight(abs(coordinate - floor - step)))
        for step in range(1 - kind.radius, 1 + kind.radius)
    ]


def is_inside(position: Tensor, size: Dim) -> Tensor:
    return (position >= 0) & (position < size)


def corners(axes: Sequence[Sequence[Tap]], sizes: Sequence[Dim]) -> list[Tap]:
    """Combine the taps of several axes into row-major offsets. -1 stands for "outside"."""
    result = []
    for taps in itertools.product(*axes):
        offset: Tensor | int = 0
        for tap, size in zip(taps, sizes, strict=True):
            offset = offset * size + tap.position
        inside = (is_inside(tap.position, size) for tap, size in zip(taps, sizes, strict=True))
        weight = reduce(operator.mul, (tap.weight for tap in taps))
        result.append(Tap(ir.where(reduce(operator.and_, inside), offset, -1), weight))
    return result


def weighted(taps: Iterable[Tap], read: Callable[[Tensor], Tensor]) -> list[Tensor]:
    """What each of `corners` contributes. Outside the tensor that is zero."""
    return [ir.where(tap.position < 0, 0, read(tap.position)) * tap.weight for tap in taps]


def total(terms: Iterable[Tensor]) -> Tensor:
    return reduce(operator.add, terms)


def blending_type(dtype: DType) -> DType:
    """The float type in which to interpolate elements of `dtype`."""
    if not (dtype.is_float or dtype.is_integer):
        raise InvalidGraph(f'elements of {dtype} can be sampled in the mode "nearest" only')
    return FLOAT32 if dtype is FLOAT32 or dtype.bits <= 16 else FLOAT64


def choose(name: str, value: str, options: Iterable[str]) -> str:
    if value not in options:
        raise InvalidGraph(f'{name} must be one of {", ".join(options)}, not "{value}"')
    return value

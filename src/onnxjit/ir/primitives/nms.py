"""Greedy non-maximum suppression."""

from __future__ import annotations

import numpy as np

from onnxjit.base.dtypes import INT64, Array
from onnxjit.ir.dims import Dim, hint
from onnxjit.ir.tensor import Primitive, Role, Tensor, node


def _evaluate_suppression(
    tensor: Tensor, boxes: Array, scores: Array, eligible: Array, limit: Array, most_overlap: Array
) -> Array:
    picks: list[int] = []
    for group, (image, label) in enumerate(np.ndindex(scores.shape[:2])):
        low, high = boxes[image, :, :2], boxes[image, :, 2:]
        areas, row = (high - low).prod(1), scores[image, label]
        left = len(row) - 1 - np.argsort(row[::-1], stable=True)[::-1]
        left, end = left[eligible[image, label, left]], len(picks) + int(limit)
        while len(left) and len(picks) < end:
            best, left = left[0], left[1:]
            picks.append(group * len(row) + best)
            sides = np.minimum(high[best], high[left]) - np.maximum(low[best], low[left])
            shared = np.maximum(sides, 0).prod(1)
            left = left[~(shared / (areas[best] + areas[left] - shared) > most_overlap)]
    result = np.zeros(hint(tensor.size), np.int64)
    result[: 1 + len(picks)] = len(picks), *picks
    return result


NON_MAX_SUPPRESSION = Primitive(
    "suppression", Role.ANCHOR, _evaluate_suppression, in_memory=(0,), takes_epilogue=False
)


def suppress(
    boxes: Tensor, scores: Tensor, eligible: Tensor, limit: Tensor, most_overlap: Tensor, room: Dim
) -> Tensor:
    """In each row of `scores`, pick the best eligible boxes that overlap no better pick too much.

    `boxes` is [images, boxes, 4], with the low corner first. `scores` and `eligible` are
    [images, classes, boxes]. A row has at most `limit` picks, and `room` is at least as many as
    it can have. The result holds the number of picks, then the flat position in `scores` of each,
    and after that no set values.
    """
    images, classes, _ = scores.shape
    inputs = [boxes, scores, eligible, limit, most_overlap]
    return node(NON_MAX_SUPPRESSION, inputs, INT64, (1 + images * classes * (room + 1),), room=room)

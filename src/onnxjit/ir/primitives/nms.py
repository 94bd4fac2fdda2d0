"""Greedy non-maximum suppression."""

from __future__ import annotations

import numpy as np

from onnxjit.base.dtypes import INT64, Array
from onnxjit.ir.dims import Dim, hint
from onnxjit.ir.tensor import Primitive, Role, Tensor, node


def _evaluate_suppression(
    tensor: Tensor, boxes: Array, scores: Array, eligible: Array, limit: Array, max_overlap: Array
) -> Array:
    kept: list[int] = []
    for group, (image, label) in enumerate(np.ndindex(scores.shape[:2])):
        low, high = boxes[image, :, :2], boxes[image, :, 2:]
        areas, class_scores = (high - low).prod(1), scores[image, label]
        # Best first, and of equal scores the earlier box.
        order = len(class_scores) - 1 - np.argsort(class_scores[::-1], stable=True)[::-1]
        candidates, end = order[eligible[image, label, order]], len(kept) + int(limit)
        while len(candidates) and len(kept) < end:
            best, others = candidates[0], candidates[1:]
            kept.append(group * len(class_scores) + best)
            sides = np.minimum(high[best], high[others]) - np.maximum(low[best], low[others])
            shared = np.maximum(sides, 0).prod(1)
            overlap = shared / (areas[best] + areas[others] - shared)
            candidates = others[~(overlap > max_overlap)]
    result = np.zeros(hint(tensor.size), np.int64)
    result[: 1 + len(kept)] = len(kept), *kept
    return result


NON_MAX_SUPPRESSION = Primitive(
    "suppression", Role.ANCHOR, _evaluate_suppression, in_memory=(0,), takes_epilogue=False
)


def suppress(
    boxes: Tensor, scores: Tensor, eligible: Tensor, limit: Tensor, max_overlap: Tensor, room: Dim
) -> Tensor:
    """For each image and class, keep the best eligible boxes that overlap no better one too much.

    `boxes` is [images, boxes, 4], with the low corner first. `scores` and `eligible` are
    [images, classes, boxes]. A class keeps at most `limit` boxes, and `room` is at least as many as
    it can keep. The result holds the number kept, then the flat position in `scores` of each. Its
    remaining elements are undefined.
    """
    images, classes, _ = scores.shape
    inputs = [boxes, scores, eligible, limit, max_overlap]
    return node(NON_MAX_SUPPRESSION, inputs, INT64, (1 + images * classes * (room + 1),), room=room)

"""Distances between all pairs of rows."""

from __future__ import annotations

import numpy as np

from onnxjit import ir
from onnxjit.base.errors import Unsupported
from onnxjit.frontend.ops.contrib.common import contrib, floating, shaped
from onnxjit.ir import Tensor


def squared_distances(a: Tensor, b: Tensor) -> Tensor:
    """[rows of a, rows of b], as |a|² + |b|² - 2ab so that a matmul does the work."""
    # Far from the origin those terms would cancel, so move the origin into `b`.
    center = ir.where(abs(b) < np.inf, b, 0).mean(0, keepdims=True)
    a, b = a - center, b - center
    norms = (a * a).sum(1, keepdims=True) + (b * b).sum(1)
    return ir.maximum(a @ (b * -2).transposed + norms, 0)


@contrib("CDist")
def distances(a: Tensor, b: Tensor, *, metric: str = "sqeuclidean") -> Tensor:
    if metric not in ("sqeuclidean", "euclidean"):
        raise Unsupported(f'the metric "{metric}" is not implemented')
    a = shaped("A", floating(a), None, None)
    squares = squared_distances(a, shaped("B", b, None, a.shape[1]))
    return squares if metric == "sqeuclidean" else ir.sqrt(squares)

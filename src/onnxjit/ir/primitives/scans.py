"""Running totals along an axis."""

from __future__ import annotations

import numpy as np

from onnxjit.base.dtypes import Array
from onnxjit.base.errors import Unsupported
from onnxjit.ir.tensor import Primitive, Role, Tensor, node


def _evaluate_scan(tensor: Tensor, x: Array) -> Array:
    dtype = np.float64 if tensor.dtype.is_float else x.dtype
    return getattr(np, tensor.attrs["combine"]).accumulate(x, tensor.attrs["axis"], dtype)


SCAN = Primitive("scan", Role.ANCHOR, _evaluate_scan)


def scan(combine: str, x: Tensor, axis: int) -> Tensor:
    """Combine each element with all before it along `axis`, in any grouping.

    `combine` is "add", "multiply" or, for floats, "logaddexp".
    """
    if not x.dtype.has_arithmetic:
        raise Unsupported(f"cannot accumulate {x.dtype}")
    if combine not in ("add", "multiply") and not (combine == "logaddexp" and x.dtype.is_float):
        raise Unsupported(f"cannot accumulate {x.dtype} by {combine!r}")
    return node(SCAN, [x], x.dtype, x.shape, combine=combine, axis=x.axis(axis))

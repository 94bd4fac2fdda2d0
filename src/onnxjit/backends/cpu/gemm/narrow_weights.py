"""Keeps float32 weights in 16 bits where that loses nothing, as for most converted checkpoints."""

from __future__ import annotations

import numpy as np

from onnxjit.backends.cpu.gemm.weight_facts import remembered
from onnxjit.backends.cpu.template import LoweringContext
from onnxjit.base.dtypes import BFLOAT16, FLOAT16, FLOAT32, Array, DType
from onnxjit.ir import Tensor, dims
from onnxjit.ir.dims import Dim
from onnxjit.ir.evaluator import evaluate
from onnxjit.ir.primitives import leaves
from onnxjit.ir.tensor import topological

# Fewer weights stay in a cache anyway.
_MIN_WEIGHTS = 1 << 16
# A product that always has more rows than this does not wait for memory.
_MAX_ROWS = 12
_SAMPLE = 256


def narrowed(weights: Tensor, rows: Dim, machine: LoweringContext) -> Tensor:
    is_matrix = dims.product(weights.shape[:-2]) == 1
    if not (
        weights.foldable and weights.dtype is FLOAT32 and is_matrix and machine.settings.optimize
    ):
        return weights
    # Without the instructions of this level, widening costs more than it saves.
    if not machine.target.has_fma or dims.hint(weights.size) < _MIN_WEIGHTS:
        return weights
    if dims.evaluate(rows, lambda _: 1) > _MAX_ROWS:
        return weights
    return weights.cast(_narrowest_type(weights))


@remembered
def _narrowest_type(weights: Tensor) -> DType:
    return _exact_type(evaluate([weights])[0]) if _may_be_narrow(weights) else FLOAT32


def _may_be_narrow(weights: Tensor) -> bool:
    """A look at a sample of the stored values spares most models the evaluation."""
    constants = [x for x in topological([weights]) if x.op is leaves.CONSTANT]
    stored = max((x.attrs["data"].array for x in constants), key=np.size, default=None)
    if stored is None or stored.dtype != np.float32:
        return stored is not None and stored.dtype.itemsize <= 4
    return _exact_type(stored.flat[:: max(1, stored.size // _SAMPLE)]) is not FLOAT32


@np.errstate(all="ignore")
def _exact_type(values: Array) -> DType:
    used = int(np.bitwise_or.reduce(values.view(np.uint32), axis=None))
    if not used & 0xFFFF:
        return BFLOAT16
    return FLOAT16 if not used & 0x1FFF and (values.astype(np.float16) == values).all() else FLOAT32

"""Keeps float32 weights in 16 bits where that loses nothing, as for most converted checkpoints."""

from __future__ import annotations

import numpy as np

from onnxjit.backends.cpu.gemm.weight_facts import weight_fact
from onnxjit.backends.cpu.template import LoweringContext
from onnxjit.base.dtypes import BFLOAT16, FLOAT16, FLOAT32, Array, DType
from onnxjit.ir import Tensor, dims
from onnxjit.ir.dims import Dim
from onnxjit.ir.evaluator import evaluate
from onnxjit.ir.primitives import leaves
from onnxjit.ir.tensor import topological

_SAMPLE_SIZE = 256


def narrowed(weights: Tensor, m: Dim, context: LoweringContext) -> Tensor:
    """The right side of a GEMM of `m` rows, in 16 bits if that is exact and pays."""
    tuning = context.target.tuning.gemm
    is_float_matrix = weights.dtype is FLOAT32 and dims.product(weights.shape[:-2]) == 1
    if not (weights.foldable and is_float_matrix and context.settings.optimize):
        return weights
    # Processors without multiply-adds also lack the instructions that widen cheaply.
    if not context.target.has_fma or dims.hint(weights.size) < tuning.min_weights_to_narrow:
        return weights
    smallest_m = dims.evaluate(m, lambda _: 1)
    if smallest_m > tuning.max_m_to_narrow:
        return weights
    return weights.cast(weight_fact(_narrowest_type, weights, context))


def _narrowest_type(weights: Tensor) -> DType:
    return _exact_type(evaluate([weights])[0]) if _may_be_narrow(weights) else FLOAT32


def _may_be_narrow(weights: Tensor) -> bool:
    """A look at a sample of the stored values spares most models the evaluation."""
    constants = [x for x in topological([weights]) if x.op is leaves.CONSTANT]
    stored = max((x.attrs["data"].array for x in constants), key=np.size, default=None)
    if stored is None or stored.dtype != np.float32:
        return stored is not None and stored.dtype.itemsize <= 4
    return _exact_type(stored.flat[:: max(1, stored.size // _SAMPLE_SIZE)]) is not FLOAT32


@np.errstate(all="ignore")
def _exact_type(values: Array) -> DType:
    used_bits = int(np.bitwise_or.reduce(values.view(np.uint32), axis=None))
    if not used_bits & 0xFFFF:
        return BFLOAT16
    # float16 has 13 fewer bits of mantissa, and a smaller range.
    fits_mantissa = not used_bits & 0x1FFF
    return FLOAT16 if fits_mantissa and (values.astype(np.float16) == values).all() else FLOAT32

"""Packs block-quantized weights in panels, and chooses the form of the activations."""

from __future__ import annotations

import numpy as np

from onnxjit import ir
from onnxjit.backends.cpu.gemm.packing import addressable, pack_panels
from onnxjit.backends.cpu.gemm.quantized.activations import quantize_activations
from onnxjit.backends.cpu.gemm.quantized.weights import VECTORS, BlockFormat
from onnxjit.backends.cpu.template import LoweringContext
from onnxjit.base.dtypes import BFLOAT16, FLOAT16, FLOAT32
from onnxjit.ir import Tensor, dims
from onnxjit.ir.evaluator import evaluate
from onnxjit.ir.primitives import quantized, views
from onnxjit.ir.tensor import Primitive, Role, node
from onnxjit.passes.rewrite.engine import Outcome, rule

# The left side; then words, scales and perhaps zero points, each in panels. With `int8`, the left
# side is what `quantize_activations` gives.
QUANTIZED_GEMM = Primitive("quantized_gemm", Role.ANCHOR, in_memory=(0, 1, 2, 3))


@rule(quantized.BLOCK_MATMUL)
def pack_quantized_weights(tensor: Tensor, context: LoweringContext) -> Outcome:
    left, packed, scales, zero_points = tensor.inputs
    k, bits, is_int8 = left.shape[1], tensor.attrs["bits"], tensor.attrs["int8"]
    if k == 0 or tensor.size == 0:
        return ir.full(tensor.shape, 0, FLOAT32)
    block_size = dims.pin(packed.shape[2]) * 8 // bits
    group_size = min(block_size, quantized.ACTIVATION_GROUP_SIZE) if is_int8 else block_size
    common_zero, scales = _common_value(zero_points), _narrowest(scales)
    zeros = zero_points.dtype if common_zero is None else common_zero
    block_format = BlockFormat(bits, block_size, group_size, scales.dtype, zeros)
    if is_int8:
        left = quantize_activations(left, group_size, bits, common_zero)
    else:
        left = addressable(left, 2, context, dense=True)
    words = packed.reshape((packed.shape[0], k * bits // 32, 4))
    weights = [words, scales, zero_points] if common_zero is None else [words, scales]
    width = VECTORS * context.target.lanes(FLOAT32)
    # These have N as their first axis.
    panels = [pack_panels(x.move_axis(0, 1), width, item_rank=x.rank - 2) for x in weights]
    return node(
        QUANTIZED_GEMM, [left, *panels], FLOAT32, tensor.shape, format=block_format, int8=is_int8
    )


def _common_value(zero_points: Tensor) -> int | None:
    base = views.base(zero_points)
    if not base.foldable:
        return None
    [values] = evaluate([base])
    first = values.flat[0]
    return int(first) if first in range(256) and (values == first).all() else None


def _narrowest(scales: Tensor) -> Tensor:
    """In 16 bits where that loses nothing, since decoding is bound by the bytes that it reads."""
    if not scales.foldable:
        return scales
    for dtype in (BFLOAT16, FLOAT16):
        exact, narrowed = evaluate([scales, scales.cast(dtype).cast(FLOAT32)])
        if np.array_equal(exact, narrowed):
            return scales.cast(dtype)
    return scales

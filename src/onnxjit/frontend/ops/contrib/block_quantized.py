"""Operators on weights that are quantized in blocks."""

from __future__ import annotations

from onnxjit import ir
from onnxjit.base.dtypes import FLOAT32, INT64, UINT8
from onnxjit.base.errors import Fail, InvalidGraph, Unsupported
from onnxjit.frontend.ops.contrib.common import contrib, floating, plus, refuse, shaped
from onnxjit.ir import Tensor, dims
from onnxjit.ir.primitives import quantized

_INT8_ACCURACY = 4


def _check_layout(bits: int, block_size: int) -> None:
    if bits not in (2, 4, 8):
        raise Unsupported(f"bits must be 2, 4 or 8, and is {bits}")
    if block_size < 16 or block_size.bit_count() != 1:
        raise InvalidGraph(f"block_size must be a power of two from 16 on, and is {block_size}")


@contrib("MatMulNBits")
class MatMulNBits:
    def __init__(
        self,
        *,
        K: int,
        N: int,
        block_size: int,
        accuracy_level: int = 0,
        bits: int = 4,
        weight_prepacked: int = 0,
    ) -> None:
        refuse(weight_prepacked=weight_prepacked)
        _check_layout(bits, block_size)
        self.k, self.n, self.bits, self.block_size = K, N, bits, block_size
        self.blocks = -(-K // block_size)
        self.int8 = accuracy_level == _INT8_ACCURACY

    def _zero_points(self, given: Tensor | None) -> Tensor:
        shape = (self.n, self.blocks)
        if given is None:
            return ir.full(shape, 1 << (self.bits - 1), UINT8)
        if given.dtype is not UINT8:
            return floating(given).cast(FLOAT32).reshape(shape)
        packed = given.reshape((self.n, -(-self.blocks * self.bits // 8)))
        return quantized.unpack(packed, self.bits).slice(1, 0, self.blocks)

    def __call__(
        self,
        a: Tensor,
        b: Tensor,
        scales: Tensor,
        zero_points: Tensor | None = None,
        groups: Tensor | None = None,
        bias: Tensor | None = None,
    ) -> Tensor:
        if a.dtype is not FLOAT32 or scales.dtype is not FLOAT32 or b.dtype is not UINT8:
            raise InvalidGraph(f"cannot multiply {a} by the weights {b} with the scales {scales}")
        a = shaped("A", a, *a.shape[:-1], self.k)
        if b.size < 1:  # Exporters leave a projection out by giving it empty weights.
            return plus(ir.full((*a.shape[:-1], self.n), 0, FLOAT32), bias)
        b = b.reshape((self.n, self.blocks, self.block_size * self.bits // 8))
        scales, zeros = scales.reshape(b.shape[:2]), self._zero_points(zero_points)
        if groups is None:
            int8 = self.int8 and zeros.dtype is UINT8
            return plus(
                quantized.block_matmul(a, b, scales, zeros, bits=self.bits, int8=int8), bias
            )
        # Each k index names its own block.
        blocks = ir.check_index(shaped("g_idx", groups, None).slice(0, 0, self.k), self.blocks)
        integers = quantized.unpack(b, self.bits).reshape((self.n, self.blocks * self.block_size))
        factors = (ir.take(each, blocks, 1) for each in (scales, zeros))
        weights = quantized.dequantize(integers.slice(1, 0, self.k), *factors)
        return plus(a @ weights.transposed, bias)


@contrib("GatherBlockQuantized", widen=False)
def gather_block_quantized(
    data: Tensor,
    indices: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    gathered, blocked = data.axis(gather_axis), data.axis(quantize_axis)
    if data.dtype is not UINT8:
        bits = 8
    if block_size or not data.dtype.is_float:
        _check_layout(bits, block_size)
    if bits < 8 and gathered == data.rank - 1:
        raise InvalidGraph("packed values cannot be gathered along the last axis")
    if not indices.dtype.is_integer:
        raise InvalidGraph(f"indices must be integers, and are {indices}")
    shape = (*data.shape[:-1], data.shape[-1] * (8 // bits))
    block = block_size or dims.maximum(shape[blocked], 1)
    coarse = (*shape[:blocked], dims.ceildiv(shape[blocked], block), *shape[blocked + 1 :])
    if scales.rank != data.rank or (zero_points is not None and zero_points.rank != data.rank):
        raise Fail(f"the scales and zero points must have the rank of {data}")

    size, indices = shape[gathered], indices.cast(INT64)
    positions = ir.where(indices < 0, indices + size, indices)

    def picked(parameter: Tensor) -> Tensor:
        repeated = quantized.repeat(parameter.broadcast(coarse), blocked, block, shape[blocked])
        return ir.take(repeated, positions, gathered)

    zeros = ir.constant(1 << (bits - 1), UINT8) if data.dtype is UINT8 else None
    if zero_points is not None:
        zeros = picked(quantized.unpack(zero_points, bits).slice(-1, 0, coarse[-1]))
    # Rows are picked before they are unpacked, so that a constant table stays packed.
    integers = quantized.unpack(ir.take(data, positions, gathered), bits)
    values = quantized.dequantize(integers, picked(floating(scales)), zeros)
    inside = (positions >= 0) & (positions < size)
    inside = inside.reshape((*indices.shape, *(1,) * (data.rank - gathered - 1)))
    return ir.where(inside, values, 0).cast(scales.dtype)
